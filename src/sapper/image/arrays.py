"""Images and labels from an .npz file or from arrays in memory."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sapper.image.loading import ImageModel
from sapper.run.errors import InputError, as_input_error

# Undoing a normalisation leaves pixels a rounding error outside [0, 1].
_RANGE_TOLERANCE = 1e-5
_CHANNEL_COUNTS = (1, 3, 4)


class ArrayImages:
    """Images taken in their given order."""

    def __init__(self, data: Any, model: ImageModel, limit: int | None) -> None:
        self.source = str(data) if isinstance(data, Path) else "The data"
        with as_input_error(
            f"{self.source} can't be read",
            "Pass a folder per class, a file written by numpy.savez(FILE, x=images, y=labels), "
            "or in Python a pair (images, labels).",
        ):
            x, y = (_to_numpy(array) for array in self._unpack(data))
        if x.ndim not in (3, 4) or 0 in x.shape:
            raise InputError(
                f"{self.source} has x of shape {x.shape}. "
                "Pass one or more images as (N, H, W, C), (N, C, H, W) or (N, H, W)."
            )
        self._labels = self._checked_labels(y, len(x))[:limit]
        self._pixels = _channels_first(self._checked_pixels(x[:limit]))
        self._model = model

    def __len__(self) -> int:
        return len(self._pixels)

    def shapes(self) -> list[tuple[int, ...]]:
        return [self._model.size or self._pixels.shape[1:]]

    def images(self, start: int, stop: int, shape: tuple[int, ...]) -> Tensor:
        images = torch.from_numpy(self._pixels[start:stop].astype(np.float32, order="C"))
        if self._pixels.dtype == np.uint8:
            images /= 255
        if self._model.resize and images.shape[2:] != shape[1:]:
            images = self._model.resize(images)
        return images.expand(-1, *shape).clamp(0, 1)

    def labels(self, classes: int | None) -> tuple[Tensor, list[str] | None]:
        classes = classes or int(self._labels.max()) + 1
        outside = np.flatnonzero((self._labels < 0) | (self._labels >= classes))
        if len(outside):
            raise InputError(
                f"{self.source} has label {self._labels[outside[0]]} at index {outside[0]}, but "
                f"the model scores {classes} classes. Number the labels from 0 to {classes - 1}."
            )
        return torch.from_numpy(self._labels), self._model.class_names

    def name(self, index: int) -> str | None:
        return None

    def digest(self) -> str:
        digest = hashlib.sha256(repr((self._pixels.shape, self._labels.tolist())).encode())
        for image in self._pixels:
            digest.update(image.tobytes())
        return digest.hexdigest()

    def _unpack(self, data: Any) -> tuple[Any, Any]:
        if isinstance(data, Path):
            with data.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                return self._unpack(archive)
        if not isinstance(data, Mapping):
            if not isinstance(data, tuple | list) or len(data) != 2:
                raise TypeError(f"it is a {type(data).__name__}, not a pair")
            return data[0], data[1]
        if "x" not in data or "y" not in data:
            raise InputError(
                f"{self.source} holds {', '.join(data) or 'nothing'}. "
                "Name the images x and the labels y: numpy.savez(FILE, x=images, y=labels)."
            )
        return data["x"], data["y"]

    def _checked_labels(self, y: NDArray[Any], count: int) -> NDArray[np.int64]:
        if y.shape not in ((count,), (count, 1)):
            raise InputError(
                f"{self.source} has {count} images, but y has shape {y.shape}. "
                "Pass one class number for each image (for one-hot labels, y.argmax(1))."
            )
        y = y.ravel()
        odd = y if y.dtype.kind not in "biuf" else y[y % 1 != 0]
        if len(odd):
            raise InputError(
                f"{self.source} has the label {odd[0]}. Pass class numbers, counted from 0."
            )
        return y.astype(np.int64)

    def _checked_pixels(self, x: NDArray[Any]) -> NDArray[Any]:
        if x.dtype.kind not in "biuf":
            raise InputError(f"{self.source} has x of type {x.dtype}. Pass uint8 or float pixels.")
        low, high = float(x.min()), float(x.max())
        found = f"{self.source} has values from {low:.3g} to {high:.3g}"
        if not np.isfinite([low, high]).all():
            raise InputError(f"{found}. Remove the images with NaN or infinite pixels.")
        if low < -_RANGE_TOLERANCE:
            raise InputError(
                f"{found}, so it looks normalised, but eps is measured in pixels. "
                "Pass pixels in [0, 1] and give the normalisation as --mean and --std."
            )
        if high > 1 + _RANGE_TOLERANCE and x.dtype != np.uint8:
            raise InputError(
                f"{found}, as {x.dtype}. Divide them by their full range (often 255) to get "
                "pixels in [0, 1], or save them as uint8."
            )
        return x


def _to_numpy(array: Any) -> NDArray[Any]:
    if isinstance(array, Tensor):
        array = array.detach().cpu()
        return np.asarray(array.float() if array.is_floating_point() else array)
    return np.asarray(array)


def _channels_first(x: NDArray[Any]) -> NDArray[Any]:
    if x.ndim == 3:
        return x[:, None]
    first, last = x.shape[1], x.shape[3]
    # Channels are the axis with a usual count of them, or failing that the shorter one.
    if (last not in _CHANNEL_COUNTS, last) < (first not in _CHANNEL_COUNTS, first):
        return x.transpose(0, 3, 1, 2)
    return x
