"""Images from a folder per class, read as they are needed."""

import hashlib
import random
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from sapper.image.loading import ImageModel
from sapper.run.errors import InputError, as_input_error

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_UNREADABLE = "Replace or remove that file."


class FolderImages:
    """Images in a seeded order that takes one from each class in turn."""

    def __init__(self, root: Path, model: ImageModel, limit: int | None, seed: int) -> None:
        self.source = str(root)
        self._root, self._model = root, model
        folders = sorted(path for path in root.iterdir() if path.is_dir() and _visible(path.name))
        self._classes = [folder.name for folder in folders]
        shuffle = random.Random(seed).shuffle
        groups = [_image_files(folder) for folder in folders]
        for group in groups:
            shuffle(group)
        shuffle(groups)
        self._files = [file for file in chain(*zip_longest(*groups)) if file][:limit]
        if not self._files:
            raise InputError(
                f"{root} has no class folders with images. Lay it out as {root}/CLASS/IMAGE.png."
            )
        self._size, self._coloured = self._survey()

    def __len__(self) -> int:
        return len(self._files)

    def shapes(self) -> list[tuple[int, ...]]:
        """Grey and colour files are saved interchangeably, so the model may settle the channels."""
        if self._model.size:
            return [self._model.size]
        return [(channels, *self._size) for channels in ((3, 1) if self._coloured else (1, 3))]

    def images(self, start: int, stop: int, shape: tuple[int, ...]) -> Tensor:
        return torch.stack([self._read(file, shape[0]) for file in self._files[start:stop]])

    def labels(self, classes: int | None) -> tuple[Tensor, list[str] | None]:
        known, names = self._model.class_ids or [], self._model.class_names
        classes = classes or max(
            [len(self._classes), *(int(n) + 1 for n in self._classes if n.isdecimal())]
        )
        if set(self._classes) <= set(known):
            numbers = {name: number for number, name in enumerate(known)}
        elif all(name.isdecimal() and int(name) < classes for name in self._classes):
            numbers = {name: int(name) for name in self._classes}
        elif len(self._classes) == classes:
            numbers = {name: number for number, name in enumerate(self._classes)}
            names = self._classes
        else:
            raise InputError(
                f"{self._root} has {len(self._classes)} class folders "
                f"({', '.join(self._classes[:3])}, ...), but the model scores {classes} classes. "
                f"Give every class a folder, or name folders by class number, 0 to {classes - 1}."
            )
        folders = (file.relative_to(self._root).parts[0] for file in self._files)
        return torch.tensor([numbers[folder] for folder in folders]), names

    def name(self, index: int) -> str | None:
        return self._files[index].relative_to(self._root).as_posix()

    def digest(self) -> str:
        digest = hashlib.sha256(repr(self._classes).encode())
        for index, file in enumerate(self._files):
            digest.update(repr(self.name(index)).encode() + file.read_bytes())
        return digest.hexdigest()

    def _survey(self) -> tuple[tuple[int, int], bool]:
        """From the headers alone: the images' (H, W), and whether any is in colour."""
        sizes: dict[tuple[int, int], Path] = {}
        coloured = False
        for file in self._files:
            with as_input_error(f"{file} is not an image", _UNREADABLE), Image.open(file) as image:
                sideways = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
                sizes.setdefault(image.size if sideways else image.size[::-1], file)
                coloured |= Image.getmodebase(image.mode) != "L"
                if image.mode in ("I", "F"):
                    raise InputError(f"{file} has 32-bit pixels. Save it with 8 or 16 bits.")
        if len(sizes) > 1 and not self._model.size:
            found = [f"{file} is {height}x{width}" for (height, width), file in sizes.items()]
            raise InputError(
                f"{found[0]}, but {found[1]}. Resize all images to the size that the model takes."
            )
        return next(iter(sizes)), coloured

    def _read(self, file: Path, channels: int) -> Tensor:
        with as_input_error(f"{file} can't be decoded", _UNREADABLE), Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # convert() would clip these, not scale them
                image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
            image = image.convert("L" if channels == 1 else "RGB")
        pixels = np.array(self._model.resize(image) if self._model.resize else image)
        return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1) / 255


def _visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _image_files(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in _SUFFIXES and all(map(_visible, file.relative_to(folder).parts))
    )
