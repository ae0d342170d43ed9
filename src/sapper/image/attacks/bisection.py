"""Finding the decision boundary between an image and a point beyond it."""

import torch
from torch import Tensor

from sapper.image.evidence import Closest
from sapper.image.norms import Region
from sapper.image.norms.base import per_image
from sapper.image.trial import Runs, Trial

_TIGHTENING_STEPS = 12


def bisect(trial: Trial, runs: Runs, points: Tensor, region: Region, steps: int) -> Tensor:
    """Shrinks each point's change while it meets the goal."""
    originals = trial.images[runs.rows]
    high = per_image(region.length(points - originals))
    low, best = torch.zeros_like(high), points
    for _ in range(steps):
        middle = (low + high) / 2
        tried = region.shrink(points, originals, middle)
        met = per_image(trial.surplus(runs, tried) > 0)
        low, high = torch.where(met, low, middle), torch.where(met, middle, high)
        best = torch.where(met, tried, best)
    return best


def tighten(trial: Trial) -> None:
    """A minimum-norm search ends a little past the boundary. This takes that little back."""
    assert isinstance(trial.keeper, Closest)
    runs = trial.open_runs()[trial.keeper.distances.isfinite()]
    if len(runs):
        points = trial.keeper.points[runs.rows]
        bisect(trial, runs, points, trial.region, _TIGHTENING_STEPS)
