"""Threat models: the images that an attacker may reach. Tensors are (N, C, H, W)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

import torch
from torch import Tensor

from sapper.run.errors import InputError, as_input_error, choose

# In float32, (x + eps) - x can exceed eps.
RELATIVE_TOLERANCE = 1e-5
ABSOLUTE_TOLERANCE = 1e-6
_TINY = 1e-30


@dataclass(frozen=True)
class Ball(ABC):
    """The points within `eps` of an image whose pixels stay in [0, 1]."""

    eps: float
    name: ClassVar[str]
    # The first step, in units of eps, and the momentum with which a short search does best.
    stride: ClassVar[float]
    momentum: ClassVar[float]

    @abstractmethod
    def length(self, change: Tensor) -> Tensor:
        """The norm of each change, as (N,)."""

    @abstractmethod
    def steepest(self, gradient: Tensor, at: Tensor) -> Tensor:
        """The move of unit length from `at` that gains the most."""

    @abstractmethod
    def project(self, points: Tensor, around: Tensor) -> Tensor:
        """The nearest points in both the ball and the box."""

    @abstractmethod
    def random_change(self, shape: torch.Size, generator: torch.Generator, *, edge: bool) -> Tensor:
        """One (C, H, W) change, drawn from inside the ball or from its outermost points."""

    def step(self, points: Tensor, gradient: Tensor, size: float, around: Tensor) -> Tensor:
        """A projected step up the gradient. `size` is in units of eps."""
        return self.project(points + size * self.eps * self.steepest(gradient, points), around)

    def contains(self, points: Tensor, around: Tensor) -> Tensor:
        limit = self.eps * (1 + RELATIVE_TOLERANCE) + ABSOLUTE_TOLERANCE
        in_box = ((points >= 0) & (points <= 1)).flatten(1).all(1)
        return in_box & (self.length(points.double() - around.double()) <= limit)


class Linf(Ball):
    name, stride, momentum = "Linf", 1.0, 0.5

    def length(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().amax(1)

    def steepest(self, gradient: Tensor, at: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, points: Tensor, around: Tensor) -> Tensor:
        return points.clamp(around - self.eps, around + self.eps).clamp_(0, 1)

    def random_change(self, shape: torch.Size, generator: torch.Generator, *, edge: bool) -> Tensor:
        uniform = 2 * torch.rand(shape, generator=generator) - 1
        return self.eps * (uniform.sign() if edge else uniform)


class L2(Ball):
    name, stride, momentum = "L2", 3.0, 0.0

    def length(self, change: Tensor) -> Tensor:
        return _squared(change).sqrt().flatten()

    def steepest(self, gradient: Tensor, at: Tensor) -> Tensor:
        # A pixel at the edge of the box can't move outwards, so it gets none of the step.
        blocked = torch.where(gradient > 0, at >= 1, at <= 0)
        return unit_length(gradient.masked_fill(blocked, 0))

    def project(self, points: Tensor, around: Tensor) -> Tensor:
        # The answer is clip(around + s * change) for the largest s <= 1 that stays in the ball.
        # Newton's method on s squared climbs to it from below, so each iterate is allowed.
        change = points - around
        scale = (self.eps**2 / _squared(change).clamp_min(_TINY)).clamp_max(1)
        for _ in range(3):
            reached = around + scale.sqrt() * change
            inside = reached.clamp(0, 1)
            unspent = (self.eps**2 - _squared(inside - around)).clamp_min(0)
            slope = _squared(change * (reached == inside))
            scale = (scale + unspent / slope.clamp_min(_TINY)).clamp_max(1)
        return (around + scale.sqrt() * change).clamp_(0, 1)

    def random_change(self, shape: torch.Size, generator: torch.Generator, *, edge: bool) -> Tensor:
        direction = unit_length(torch.randn(1, *shape, generator=generator))[0]
        return self.eps * direction * (1.0 if edge else torch.rand((), generator=generator))


NORMS: dict[str, type[Ball]] = {"linf": Linf, "l2": L2}


def unit_length(vectors: Tensor) -> Tensor:
    """Scaled to an L2 norm of 1. Zero stays zero, and the squares of tiny values don't vanish."""
    vectors = vectors / vectors.abs().amax((1, 2, 3), keepdim=True).clamp_min(_TINY)
    return vectors / _squared(vectors).sqrt().clamp_min(_TINY)


def make_ball(norm: str, eps: float | str) -> Ball:
    kind = choose("--norm", norm.lower(), NORMS)
    with as_input_error(f"--eps {eps!r} is not a number", "Pass one such as 0.03 or 8/255."):
        numerator, _, denominator = str(eps).partition("/")
        radius = float(Fraction(numerator.strip()) / Fraction(denominator.strip() or 1))
    if radius < 0:
        raise InputError(f"--eps {eps} is negative. Pass a radius of 0 or more, such as 8/255.")
    if kind is Linf and radius > 1:
        raise InputError(
            f"--eps {eps} is more than a pixel's whole range of [0, 1]. "
            f"If it counts 8-bit levels, pass {radius:g}/255."
        )
    return kind(radius)


def _squared(vectors: Tensor) -> Tensor:
    return vectors.square().sum((1, 2, 3), keepdim=True)
