"""The binary version of CIFAR-10 and CIFAR-100."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sapper.image.formats.disk import Rows
from sapper.image.formats.labelled import Labelled
from sapper.run.errors import InputError, as_input_error

_SHAPE = (3, 32, 32)
_IMAGE_BYTES = math.prod(_SHAPE)
_BYTE = np.dtype(np.uint8)
_REMEDY = "Pass CIFAR-10's test_batch.bin or CIFAR-100's test.bin, as they were unpacked."


class _Layout(NamedTuple):
    label_bytes: int  # before each image; the last is the fine label
    classes: int
    names_file: str


_LAYOUTS = (_Layout(1, 10, "batches.meta.txt"), _Layout(2, 100, "fine_label_names.txt"))


def read_cifar(path: Path, limit: int | None) -> Labelled:
    size = path.stat().st_size
    # The length tells the two apart, but for a few lengths, where the name has to.
    layouts = _LAYOUTS if "batch" in path.name else _LAYOUTS[::-1]
    whole = [layout for layout in layouts if size % (layout.label_bytes + _IMAGE_BYTES) == 0]
    if not size or not whole:
        raise InputError(
            f"{path} has {size} bytes, so it is cut short or does not hold CIFAR records. {_REMEDY}"
        )
    label_bytes, classes, names_file = whole[0]
    record = label_bytes + _IMAGE_BYTES
    count = min(size // record, limit or size)
    labels = np.fromiter(Rows((count,), _BYTE, path, label_bytes - 1, gap=record - 1), np.int64)
    if labels.max() >= classes:
        raise InputError(
            f"{path} has the label {labels.max()}, so it is not CIFAR-{classes}. {_REMEDY}"
        )
    images = Rows((count, *_SHAPE), _BYTE, path, offset=label_bytes, gap=label_bytes)
    return Labelled(images, labels, _class_names(path.with_name(names_file)))


def _class_names(file: Path) -> list[str] | None:
    if not file.is_file():
        return None
    with as_input_error(f"{file} can't be read", "Save it as UTF-8, or remove it."):
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    return [line.strip() for line in lines if line.strip()]
