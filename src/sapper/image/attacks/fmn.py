"""Fast minimum-norm attack: steps in a ball that shrinks on success (Pintor et al., 2021)."""

import torch

from sapper.image.attacks.ascent import cosine
from sapper.image.norms import Ball, unit_length
from sapper.image.norms.base import TINY, per_image, unblocked
from sapper.image.trial import Trial

# The first step's L2 length. The steps that follow fall to a hundredth of it.
_STRIDES = {"Linf": 10.0, "L2": 1.0, "L1": 1.0, "L0": 5.0}


def fmn(trial: Trial, *, steps: int = 100) -> None:
    region, runs, originals = trial.region, trial.open_runs(), trial.images
    points, stride = originals, _STRIDES[region.name]
    radii = torch.zeros_like(trial.logit_scale)
    closest = torch.full_like(radii, torch.inf)
    schedule = zip(cosine(steps, stride, stride / 100), cosine(steps, 0.05, 0.001), strict=True)
    for size, rate in schedule:
        surplus, gradient = trial.surplus_and_gradient(runs, points)
        gradient = unblocked(gradient, points)
        met, lengths = surplus > 0, region.length(points - originals)
        closest = torch.where(met, closest.minimum(lengths), closest)
        change = rate * radii
        if isinstance(region, Ball):
            ahead = lengths - surplus / region.reach(gradient).clamp_min(TINY)
            wider = torch.where(closest.isfinite(), radii + change, ahead * (1 + rate))
        else:
            change = change.floor().clamp_min(1)
            wider = radii + change
        radii = torch.where(met, (radii - change).minimum(closest), wider)
        radii = radii.nan_to_num(0).clamp(0, originals[0].numel())
        points = region.shrink(points + size * unit_length(gradient), originals, per_image(radii))
    trial.surplus(runs, points)
