"""Data in Python: a pair of arrays, a Dataset or a DataLoader."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from sapper.image.formats.disk import Spool
from sapper.image.formats.labelled import (
    DATA_FORMS,
    Labelled,
    check_images,
    checked_labels,
    require_x_and_y,
    to_numpy,
)
from sapper.image.pixels import decoded
from sapper.run.errors import InputError, as_input_error

SOURCE = "The data"

_IMAGE_KEYS = ("image", "img", "pixel_values")
_LABEL_KEYS = ("label", "labels")
_ITEM_FORMS = (
    f"Make each item a pair (image, label), or a dict with one of {', '.join(_IMAGE_KEYS)} "
    f"and one of {', '.join(_LABEL_KEYS)}."
)


def read_object(data: Any, limit: int | None) -> Labelled:
    holds_arrays = isinstance(data, Mapping | tuple | list | Tensor | np.ndarray)
    if isinstance(data, Dataset | Iterable) and not holds_arrays:
        return _read_dataset(data, limit)
    with as_input_error(f"{SOURCE} can't be read", DATA_FORMS):
        if isinstance(data, Mapping):
            require_x_and_y(SOURCE, list(data))
            data = data["x"], data["y"]
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise TypeError(f"it is a {type(data).__name__}, not a pair")
        x, y = map(to_numpy, data)
    check_images(SOURCE, x.shape, x.dtype)
    return Labelled(x[:limit], checked_labels(SOURCE, y, len(x))[:limit])


def _read_dataset(data: Any, limit: int | None) -> Labelled:
    """Read once and kept, as a second pass may shuffle or transform the images differently."""
    images, labels = Spool(), []
    with as_input_error(f"The {type(data).__name__} can't be read", _ITEM_FORMS):
        for image, label in islice(_examples(data), limit):
            if isinstance(image, Image.Image):
                image = decoded(image)
            else:
                image = to_numpy(image)
                check_images(SOURCE, (1, *image.shape), image.dtype)
            images.append(image)
            # As Python numbers: a view would keep its whole batch alive.
            labels.append(to_numpy(label).tolist())
        y = np.array(labels)
    if not images:
        raise InputError(f"The {type(data).__name__} is empty. Pass one or more images.")
    names = getattr(data.dataset if isinstance(data, DataLoader) else data, "classes", None)
    has_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return Labelled(images, checked_labels(SOURCE, y, len(images)), names if has_names else None)


def _examples(data: Any) -> Iterator[tuple[Any, Any]]:
    items = data
    # Plain iteration would wait for an IndexError, which a Dataset need not raise.
    if (
        isinstance(data, Dataset)
        and isinstance(data, Sized)
        and not isinstance(data, IterableDataset)
    ):
        items = (data[index] for index in range(len(data)))
    batched = isinstance(data, DataLoader) and data.batch_sampler is not None
    for item in items:
        image, label = _image_and_label(item)
        if batched or getattr(image, "ndim", None) == 4:
            yield from zip(image, label, strict=True)
        else:
            yield image, label


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        images, labels = (
            [key for key in keys if key in item] for keys in (_IMAGE_KEYS, _LABEL_KEYS)
        )
        if not images or not labels:
            raise ValueError(f"an item has the keys {', '.join(map(str, item))}")
        return item[images[0]], item[labels[0]]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise TypeError(f"an item is a {type(item).__name__} with no label")
    return item[0], item[1]
