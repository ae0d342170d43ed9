"""Threat models: the images that an attacker may reach. Tensors are (N, C, H, W)."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from sapper.image.norms.base import Ball, Region, unit_length
from sapper.image.norms.counts import L0, Area
from sapper.image.norms.l1 import L1
from sapper.image.norms.l2 import L2
from sapper.image.norms.linf import Linf
from sapper.run.errors import InputError, as_input_error

__all__ = ["L0", "L1", "L2", "NORMS", "Area", "Ball", "Linf", "Region", "unit_length"]

Radii = float | str | Sequence[float | str]

NORMS: dict[str, type[Region]] = {"linf": Linf, "l2": L2, "l1": L1, "l0": L0}
MAX_RADII = 64


def make_regions(kind: type[Region], eps: Radii) -> list[Region]:
    """One for each distinct radius, narrowest first."""
    if isinstance(eps, str):
        eps = eps.split(",")
    listed = np.ravel(eps).tolist()
    if not 0 < len(listed) <= MAX_RADII:
        raise InputError(f"--eps lists {len(listed)} radii. Pass from 1 to {MAX_RADII}.")
    return [kind(radius) for radius in sorted({_radius(kind, str(one)) for one in listed})]


def _radius(kind: type[Region], text: str) -> float:
    with as_input_error(f"--eps {text!r} is not a number", "Pass one such as 0.03 or 8/255."):
        numerator, _, denominator = text.partition("/")
        radius = float(Fraction(numerator.strip()) / Fraction(denominator.strip() or 1))
    if radius < 0:
        raise InputError(f"--eps {text} is negative. Pass a radius of 0 or more, such as 8/255.")
    if problem := kind.objection(radius):
        raise InputError(f"--eps {text} {problem}")
    return radius
