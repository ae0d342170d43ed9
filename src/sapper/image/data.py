"""Turns --data into images that fit the model."""

import os
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from sapper.image.arrays import ArrayImages
from sapper.image.classifier import Classifier
from sapper.image.folders import FolderImages
from sapper.image.loading import ImageModel
from sapper.run.errors import InputError

ImageDataSource = str | os.PathLike[str] | tuple[Any, Any]


class ImageData(Protocol):
    source: str

    def __len__(self) -> int: ...

    def shapes(self) -> list[tuple[int, ...]]:
        """The (C, H, W) in which the images can be had, likeliest first."""

    def images(self, start: int, stop: int, shape: tuple[int, ...]) -> Tensor:
        """Float32 pixels in [0, 1], as (N, C, H, W)."""

    def labels(self, classes: int | None) -> tuple[Tensor, list[str] | None]:
        """Every image's label, and the classes' names if they are known."""

    def name(self, index: int) -> str | None: ...

    def digest(self) -> str: ...


def open_images(
    data: ImageDataSource, model: ImageModel, *, limit: int | None, seed: int
) -> ImageData:
    if not isinstance(data, str | os.PathLike):
        return ArrayImages(data, model, limit)
    path = Path(data)
    if not path.exists():
        raise InputError(f"--data {path} does not exist. Pass an .npz file or a folder per class.")
    if path.is_dir():
        return FolderImages(path, model, limit, seed)
    return ArrayImages(path, model, limit)


def fit_classifier(model: ImageModel, data: ImageData) -> tuple[Classifier, tuple[int, ...]]:
    """The model, ready for the first of the data's shapes that it accepts."""
    refusals = []
    for shape in data.shapes():
        try:
            return Classifier(model.module, shape), shape
        except InputError as refusal:
            refusals.append(refusal)
    raise refusals[0]
