"""The pilot: how a model behaves under attack, measured once on its first few images."""

from statistics import fmean, median
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from sapper.image.attacks.fast import FULL_STEP, STAGES, clean_margin, climb, ranked_targets
from sapper.image.norms import unit_length
from sapper.image.trial import Runs, Trial, target_margin

PILOT_IMAGES = 24
_LONG_STEPS = 12
# A small nudge sees past curvature, and a large one past rounding that the gradient steps over.
_NUDGES = (1e-4, 1e-3, 1e-2)
# Bounds the cost on a model whose scores are mostly noise.
_MAX_ROUGHNESS = 0.25
_UNMEASURED_ROUGHNESS = 0.05


class Pilot(BaseModel):
    cosines: list[float] = []  # of each image's gradient with the one a full step later
    late_gains: list[float] = []  # what a long search added to a short one's gain, as a share
    slopes: list[list[float]] = []  # for each nudge, the margin's change and the gradient's error

    @property
    def median_cosine(self) -> float | None:
        return median(self.cosines) if self.cosines else None

    @property
    def roughness(self) -> float:
        return min(fmean(self.late_gains or [_UNMEASURED_ROUGHNESS]), _MAX_ROUGHNESS)

    @property
    def gradient_error(self) -> float:
        """How much of the true slope the gradient misses, at the scale where it does best."""
        if not self.slopes:
            return 0.0
        changes, errors = torch.tensor(self.slopes).quantile(0.5, dim=0).view(2, -1)
        return float((errors / changes).nan_to_num(0, posinf=0).min())

    def measure(self, trial: Trial) -> None:
        trial.proposes = False  # so that every search runs to its end
        runs = Runs(trial.untargeted().rows, ranked_targets(trial)[:, 0])
        images = trial.images
        _, before = trial.value_and_gradient(runs, images, target_margin)
        points = trial.ball.step(images, before, FULL_STEP, images)
        _, after = trial.value_and_gradient(runs, points, target_margin)
        points, short = climb(trial, runs, points, STAGES[0].steps)
        _, long = climb(trial, runs, points, _LONG_STEPS)
        gains = (short - clean_margin(trial, runs)).clamp_min(torch.finfo(short.dtype).tiny)
        cosines = (unit_length(before) * unit_length(after)).sum((1, 2, 3))
        self.cosines += _usable(cosines, trial)
        self.late_gains += _usable(((long - short) / gains).clamp(0, 1), trial)
        if not trial.model.random:
            self.slopes += _usable(_slopes(trial, runs), trial)


def _slopes(trial: Trial, runs: Runs) -> Tensor:
    """Central differences along a random direction, then how far the gradient is from each."""
    shape = trial.images.shape[1:]
    draws = [torch.rand(2, *shape, generator=draw) for draw in trial.generators(runs, "slopes")]
    jitter, signs = torch.stack(draws, dim=1).to(trial.images)
    direction, room = (signs - 0.5).sign(), max(_NUDGES)
    # Off the edge of the box, and off the ties that flat backgrounds give max pooling.
    centres = room + (1 - 2 * room) * trial.images.lerp(jitter, 0.03)
    _, gradient = trial.value_and_gradient(runs, centres, target_margin)
    slope = (gradient * direction).sum((1, 2, 3))
    rounding = trial.model.rounding * trial.logit_scale
    changes, errors = [], []
    for nudge in _NUDGES:
        up, down = (
            trial.value(runs, centres + s * direction, target_margin) for s in (nudge, -nudge)
        )
        changes.append((up - down).abs())
        errors.append(((up - down - 2 * nudge * slope).abs() - rounding).clamp_min(0))
    return torch.stack(changes + errors, dim=1)


def _usable(values: Tensor, trial: Trial) -> list[Any]:
    finite = values.isfinite().view(len(values), -1).all(1)
    return values[trial.had_gradient & finite].tolist()
