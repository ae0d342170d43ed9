"""Images from a folder per class, read as they are needed."""

import hashlib
import random
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path

import torch
from PIL import ExifTags, Image
from torch import Tensor

from sapper.image import imagenet
from sapper.image.models.model import ImageModel
from sapper.image.pixels import decoded, fitted, is_coloured
from sapper.image.sizes import Survey
from sapper.run.errors import InputError, as_input_error

Numbering = tuple[dict[str, int], list[str] | None]  # each folder's class, and the classes' names

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_UNREADABLE = "Replace or remove that file."


class FolderImages:
    """Images in a seeded order that takes one from each class in turn."""

    def __init__(self, root: Path, model: ImageModel, limit: int | None, seed: int) -> None:
        self.source = str(root)
        self._root, self._model = root, model
        self._classes = [folder.name for folder in _class_folders(root)]
        groups = [self._listing(name) for name in self._classes]
        self._filled = [name for name, group in zip(self._classes, groups, strict=True) if group]
        if not self._filled:
            raise InputError(
                f"{root} has no class folders with images, and no test split in IDX or CIFAR "
                f"files. Lay it out as {root}/CLASS/IMAGE.png, or pass the file to read."
            )
        if len(self._filled) > 1 and {name.lower() for name in self._filled} <= _SPLITS:
            raise InputError(
                f"{root} holds the splits {', '.join(self._filled)}, not classes. "
                "Pass the folder of one split."
            )
        shuffle = random.Random(seed).shuffle
        for group in groups:
            shuffle(group)
        shuffle(groups)
        self._names = [name for name in chain(*zip_longest(*groups)) if name][:limit]
        self.survey = Survey()
        for name in self._names:
            self.survey.add(str(root / name), _shape(root / name), is_array=False)

    def __len__(self) -> int:
        return len(self._names)

    def shapes(self) -> list[tuple[int, ...]]:
        return self.survey.shapes(self._model)

    def images(self, start: int, stop: int, shape: tuple[int, ...]) -> Tensor:
        files = (self._root / name for name in self._names[start:stop])
        return torch.stack([fitted(_read(file), shape, self._model.resize) for file in files])

    def labels(self, classes: int | None) -> tuple[Tensor, list[str] | None]:
        # A folder without images may stand for a class, or be a stray.
        numbering = self._number(self._classes, classes) or self._number(self._filled, classes)
        if numbering is None:
            raise InputError(
                f"{self._root} has {len(self._classes)} class folders "
                f"({', '.join(self._classes[:3])}, ...), but the model scores {classes} classes. "
                "Give every class a folder, or name folders by class number, counted from 0."
            )
        numbers, names = numbering
        return torch.tensor([numbers[name.partition("/")[0]] for name in self._names]), names

    def name(self, index: int) -> str | None:
        return self._names[index]

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self._classes).encode())
        for name in self._names:
            digest.update(repr(name).encode() + (self._root / name).read_bytes())
        return digest.hexdigest()

    def _listing(self, folder: str) -> list[str]:
        """As strings, which take a fraction of the memory of paths."""
        names = (f.relative_to(self._root).as_posix() for f in _image_files(self._root / folder))
        return sorted(names, key=Path)

    def _number(self, folders: list[str], classes: int | None) -> Numbering | None:
        names = self._model.class_names
        if numbers := _positions(folders, self._model.class_ids or []):
            return numbers, names
        if all(name.isdecimal() and int(name) < (classes or torch.inf) for name in folders):
            return {name: int(name) for name in folders}, names
        complete = classes in (None, len(folders))
        if (
            classes == imagenet.CLASSES
            and imagenet.are_synsets(folders)
            and (names or not complete)
        ):
            synsets, usual_names = imagenet.synsets_and_names()
            is_imagenet = not names or imagenet.same_classes(names, usual_names)
            if is_imagenet and (numbers := _positions(folders, synsets)):
                return numbers, usual_names
        return (_positions(folders, folders), folders) if complete else None


def holds_class_folders(root: Path) -> bool:
    return any(any(_image_files(folder)) for folder in _class_folders(root))


def _positions(folders: list[str], ids: list[str]) -> dict[str, int]:
    """Empty unless every folder has exactly one of the ids, as written or else loosely."""
    for spell in (str, lambda name: name.casefold().replace("_", " ")):
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(ids):
            positions.setdefault(spell(name), []).append(position)
        if all(len(positions.get(spell(folder), ())) == 1 for folder in folders):
            return {folder: positions[spell(folder)][0] for folder in folders}
    return {}


def _shape(file: Path) -> tuple[int, ...]:
    """From the header alone."""
    with as_input_error(f"{file} is not an image", _UNREADABLE), Image.open(file) as image:
        if image.mode in ("I", "F"):
            raise InputError(f"{file} has 32-bit pixels. Save it with 8 or 16 bits.")
        sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return 3 if is_coloured(image) else 1, *(image.size if sideways else image.size[::-1])


def _read(file: Path) -> Image.Image:
    with as_input_error(f"{file} can't be decoded", _UNREADABLE), Image.open(file) as image:
        return decoded(image)


def _visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _class_folders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and _visible(path.name))


def _image_files(folder: Path) -> Iterator[Path]:
    for file in folder.rglob("*"):
        visible = all(map(_visible, file.relative_to(folder).parts))
        if file.suffix.lower() in _SUFFIXES and visible and not file.is_dir():
            yield file
