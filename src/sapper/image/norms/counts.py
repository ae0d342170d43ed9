"""Threat models that count changed pixels, all channels together."""

import math

import torch
from torch import Tensor

from sapper.image.norms.base import Radius, Region
from sapper.run.errors import InputError


class L0(Region):
    name = "L0"

    @classmethod
    def objection(cls, radius: float) -> str | None:
        return "is not a count of pixels. Pass a whole number for l0." if radius % 1 else None

    def length(self, change: Tensor) -> Tensor:
        return _changed(change).sum((1, 2)).to(change.dtype)

    def shrink(self, points: Tensor, around: Tensor, radius: Radius) -> Tensor:
        points = points.clamp(0, 1)
        sizes = (points - around).square().sum(1, keepdim=True)
        ranks = sizes.flatten(1).argsort(stable=True, dim=1, descending=True).argsort(1)
        return torch.where(ranks.view_as(sizes) + 1 <= radius, points, around)


class Area(Region):
    """A round patch that covers a share `eps` of the image."""

    name = "area"

    def __str__(self) -> str:
        return f"under a patch on {100 * self.eps:.3g}% of the image"

    @classmethod
    def objection(cls, radius: float) -> str | None:
        if radius <= 1:
            return None
        return "is more than the whole image. For a patch, pass the share that it covers, as 0.1."

    def require_room(self, shape: tuple[int, ...]) -> None:
        if self.eps * (pixels := math.prod(shape[1:])) < 1:
            raise InputError(
                f"--eps {self.eps:g} is less than one of the image's {pixels} pixels. "
                "For a patch, pass the share that it covers, as 0.1."
            )

    def length(self, change: Tensor) -> Tensor:
        """The changed pixels' share, or that of the least disc that could span them if larger."""
        changed = _changed(change)
        side = torch.maximum(_span(changed.any(1)), _span(changed.any(2))).to(change.dtype)
        disc = math.pi / 4 * (side - 2).clamp_min(0) ** 2  # rim pixels stick out of a true disc
        return disc.maximum(changed.sum((1, 2))) / math.prod(change.shape[2:])


def _changed(change: Tensor) -> Tensor:
    return (change != 0).any(1)


def _span(marked: Tensor) -> Tensor:
    """How many places lie from the first mark of each row to its last."""
    return ((marked.cumsum(1) > 0) & (marked.flip(1).cumsum(1).flip(1) > 0)).sum(1)
