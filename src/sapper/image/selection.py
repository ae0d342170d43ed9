"""Which of the data's images are audited, and towards which class."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from sapper.image.batch import Batch
from sapper.image.classifier import Classifier
from sapper.image.data import ImageData
from sapper.run.errors import InputError, as_input_error
from sapper.run.records import Sample
from sapper.run.seeds import derive_seed

Classes = int | str | Iterable[int | str] | None

RANDOM = "random"
MAX_SPARE = 256


@dataclass(frozen=True)
class Wanted:
    source: Classes = None
    target: int | str | None = None
    limit: int | None = None
    spares: bool = False  # whether the attack learns on images that are then not audited

    @property
    def data_limit(self) -> int | None:
        """How many images must be read to find those wanted."""
        plain = self.source is None and self.target is None and not self.spares
        return self.limit if plain else None


class Selection:
    """Samples are numbered from 0. A *position* is an image's place in the whole data."""

    def __init__(self, data: ImageData, model: Classifier, wanted: Wanted, seed: int) -> None:
        self.data, self._model = data, model
        self.labels, self.class_names = data.labels(None if model.returns_labels else model.classes)
        model.classes = max(model.classes, int(self.labels.max()) + 1)
        self.source = None if wanted.source is None else self._listed(wanted.source)
        self.target: int | str | None = wanted.target
        self.targets = self.labels
        if wanted.target == RANDOM:
            shifts = [derive_seed(seed, place, "target") for place in range(len(data))]
            shifted = self.labels + 1 + torch.tensor(shifts) % (model.classes - 1)
            self.targets = shifted % model.classes
        elif wanted.target is not None:
            self.target = self._class("--target", wanted.target)
            self.targets = torch.full_like(self.labels, self.target)
        chosen = (self.targets != self.labels) | (self.target is None)
        if self.source is not None:
            chosen &= torch.isin(self.labels, torch.tensor(self.source))
        positions = chosen.nonzero()[:, 0]
        if len(positions) <= wanted.spares:
            raise InputError(
                f"{data.source} has {len(positions)} image(s) of the classes to attack. Pass more "
                "images, or another --source or --target."
            )
        audited = len(positions) - wanted.spares * min(MAX_SPARE, len(positions) // 2)
        self.positions, self.spare_positions = (
            positions[:audited][: wanted.limit],
            positions[audited:],
        )

    def __len__(self) -> int:
        return len(self.positions)

    def __str__(self) -> str:
        parts = []
        if self.source is not None:
            parts.append(f", from {', '.join(map(self._called, self.source))}")
        if self.target is not None:
            goal = self._called(self.target) if isinstance(self.target, int) else "a random class"
            parts.append(f", towards {goal}")
        return "".join(parts)

    def sample(self, index: int) -> Sample:
        """Its line of samples.jsonl, before any attack."""
        position = int(self.positions[index])
        return Sample(
            index=index,
            outcome="held",
            position=None if position == index else position,
            name=self.data.name(position),
            label=int(self.labels[position]),
            target=None if self.target is None else int(self.targets[position]),
        )

    def batch(self, start: int, stop: int) -> Batch:
        return self.read(self.positions[start:stop], first_index=start)

    def read(self, positions: Tensor, first_index: int = 0) -> Batch:
        # Consecutive images are read together.
        stretches = positions.tensor_split((positions.diff() != 1).nonzero()[:, 0] + 1)
        shape = self._model.shape
        images = torch.cat([self.data.images(int(s[0]), int(s[-1]) + 1, shape) for s in stretches])
        indices = first_index + torch.arange(len(positions))
        columns = (images.contiguous(), self.labels[positions], self.targets[positions], indices)
        return Batch(*(column.to(self._model.device) for column in columns))

    def _listed(self, classes: int | str | Iterable[int | str]) -> list[int]:
        if isinstance(classes, str) and classes not in (self.class_names or ()):
            classes = classes.split(",")
        listed = (
            classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
        )
        return sorted({self._class("--source", one) for one in listed})

    def _class(self, option: str, given: int | str) -> int:
        names = self.class_names or []
        with as_input_error(f"{option} is {given!r}", "Pass a class's number or name."):
            text = given.strip() if isinstance(given, str) else str(operator.index(given))
        if isinstance(given, str) and names.count(text) == 1:
            return names.index(text)
        if text.isdecimal() and int(text) < self._model.classes:
            return int(text)
        example = f", or a name that one class alone has, such as {names[0]!r}" if names else ""
        raise InputError(
            f"{option} {text!r} is not one of the model's classes. "
            f"Pass a number from 0 to {self._model.classes - 1}{example}."
        )

    def _called(self, number: int) -> str:
        return self.class_names[number] if self.class_names else f"class {number}"
