"""--transforms: random changes that every image goes through on its way to the model."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sapper.run.errors import InputError, as_input_error, choose

Transforms = str | Mapping[str, float] | None

# The most that each may be set to.
_LIMITS = {"rotate": 180, "shift": 1, "scale": 0.9, "brightness": 1, "contrast": 1, "noise": 1}


class Transformed(nn.Module):
    """A random model, so that attacks average over it and the verifier takes a majority."""

    def __init__(self, net: nn.Module, amounts: Mapping[str, float]) -> None:
        super().__init__()
        self.net = net
        self._amounts = dict.fromkeys(_LIMITS, 0.0) | dict(amounts)

    def forward(self, images: Tensor) -> Any:
        def draw(name: str, count: int = 1) -> Tensor:
            return self._amounts[name] * (2 * torch.rand(len(images), count).to(images) - 1)

        if any(self._amounts[name] for name in ("rotate", "scale", "shift")):
            turns, zooms = draw("rotate")[:, 0] * math.pi / 180, 1 + draw("scale")[:, 0]
            images = warped(images, turns, zooms, draw("shift", 2))
        grey = images.mean((1, 2, 3), keepdim=True)
        images = images + (images - grey) * draw("contrast")[:, :, None, None]
        images = images + draw("brightness")[:, :, None, None]
        if self._amounts["noise"]:
            images = images + self._amounts["noise"] * torch.randn_like(images)
        return self.net(images.clamp(0, 1))


def parse_transforms(transforms: Transforms) -> dict[str, float] | None:
    if transforms is None:
        return None
    remedy = "Pass names and amounts, such as rotate=10,shift=0.1."
    with as_input_error(f"--transforms {transforms!r} can't be read", remedy):
        if isinstance(transforms, str):
            pairs = [part.split("=") for part in transforms.split(",")]
            transforms = {name.strip(): float(amount) for name, amount in pairs}
        amounts = {name: float(amount) for name, amount in transforms.items()}
    for name, amount in amounts.items():
        if not 0 <= amount <= (limit := choose("--transforms", name, _LIMITS)):
            raise InputError(f"--transforms has {name}={amount:g}. Pass from 0 to {limit}.")
    return amounts or None


def warped(
    images: Tensor, turns: Tensor, zooms: Tensor | float = 1.0, shifts: Tensor | None = None
) -> Tensor:
    """Turned by radians and zoomed about the centre, then shifted by shares of the sides."""
    aspect = images.shape[2] / images.shape[3]
    cos, sin = turns.cos() / zooms, turns.sin() / zooms
    across, down = (0 * turns, 0 * turns) if shifts is None else 2 * shifts.T
    matrices = torch.stack([cos, -sin * aspect, across, sin / aspect, cos, down], 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def centred(images: Tensor, height: int, width: int) -> Tensor:
    """Padded with zeros, or cropped, about the centre."""
    down, across = height - images.shape[2], width - images.shape[3]
    return F.pad(images, (across // 2, across - across // 2, down // 2, down - down // 2))
