"""Robust accuracy as a function of the radius."""

from bisect import bisect_right
from collections.abc import Sequence

from pydantic import BaseModel

from sapper.run.rates import Rate, wilson
from sapper.run.records import Sample

# In float32, (x + eps) - x can exceed eps.
RELATIVE_TOLERANCE = 1e-5
ABSOLUTE_TOLERANCE = 1e-6
_MAX_POINTS = 100


class CurvePoint(BaseModel):
    eps: float
    robust: Rate


def allowance(eps: float) -> float:
    """The largest distance that counts as within `eps`."""
    return eps * (1 + RELATIVE_TOLERANCE) + ABSOLUTE_TOLERANCE


def radius_text(eps: float) -> str:
    """As people write it: 8/255, but 0.3."""
    levels = f"{eps * 255:g}"
    return f"{levels}/255" if len(levels) + 2 < len(f"{eps:g}") else f"{eps:g}"


def robust_curve(samples: Sequence[Sample], radii: Sequence[float]) -> list[CurvePoint]:
    """Right only at the radii that were attacked, or at any if the distances are minimal."""
    right = sum(sample.outcome in ("held", "broken") for sample in samples)
    distances = _distances(samples)
    rates = (wilson(right - bisect_right(distances, allowance(r)), len(samples)) for r in radii)
    return [CurvePoint(eps=r, robust=rate) for r, rate in zip(radii, rates, strict=True) if rate]


def corners(samples: Sequence[Sample]) -> list[float]:
    """Radii that trace the curve of minimal distances: each of them, or evenly many."""
    distances = _distances(samples)
    return [0.0, *distances[:: -(1 + len(distances) // _MAX_POINTS)]]


def _distances(samples: Sequence[Sample]) -> list[float]:
    return sorted(sample.distance for sample in samples if sample.distance is not None)
