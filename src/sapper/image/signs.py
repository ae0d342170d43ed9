"""Cheap signs of how far a model's gradients can be trusted (after Pintor et al., 2022)."""

from dataclasses import replace
from statistics import fmean, median
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from sapper.image.attacks import square
from sapper.image.attacks.ascent import ascend, cosine
from sapper.image.attacks.fast import FULL_STEP, STAGES, climb, pair_margin
from sapper.image.evidence import Keeper
from sapper.image.losses import margin
from sapper.image.norms import Linf, unit_length
from sapper.image.trial import Runs, Trial

MIN_COSINE = 0.3
MAX_GRADIENT_ERROR = 0.3
_MAX_BLIND = 0.25
_MAX_QUERY_WINS = 0.25
_MAX_UNBOUNDED_FAILURES = 0.5

_LONG_STEPS = 12
_PROBED_IMAGES, _PROBE_QUERIES = 4, 60
_UNBOUNDED_STEPS = 10
# A small nudge sees past curvature, and a large one past rounding that the gradient steps over.
_NUDGES = (1e-4, 1e-3, 1e-2)
# Bounds the cost on a model whose scores are mostly noise.
_MAX_ROUGHNESS = 0.25
_UNMEASURED_ROUGHNESS = 0.05


class Signs(BaseModel):
    cosines: list[float] = []  # of each image's gradient with the one a full step later
    late_gains: list[float] = []  # what a long search added to a short one's gain, as a share
    slopes: list[list[float]] = []  # for each nudge, the margin's change and the gradient's error
    # Shares of the images:
    blind: float = 0.0  # with no gradient
    query_wins: float = 0.0  # on which a few queries beat the gradient
    unbounded_failures: float = 0.0  # that held although every pixel was free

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

    @property
    def symptom(self) -> str | None:
        """The plainest sign of masking, in words."""
        if self.blind <= _MAX_BLIND and self.cosines and median(self.cosines) < MIN_COSINE:
            return (
                "The model's gradients mislead: one step turns them almost completely (median "
                f"cosine {median(self.cosines):.2f}, where {MIN_COSINE} or more is normal)."
            )
        return self.falsehood

    @property
    def falsehood(self) -> str | None:
        """A sign that the gradient is not the model's true one, or leads nowhere."""
        if self.blind > _MAX_BLIND:
            return f"The gradient was zero or missing on {self.blind:.0%} of the pilot's images."
        if self.gradient_error > MAX_GRADIENT_ERROR:
            return f"The gradient misses {self.gradient_error:.0%} of how the scores really change."
        if self.query_wins > _MAX_QUERY_WINS:
            return f"{_PROBE_QUERIES} random queries did better than following the gradient."
        if self.unbounded_failures > _MAX_UNBOUNDED_FAILURES:
            return "Following the gradient failed even with no limit on the change."
        return None


def likeliest_runs(trial: Trial) -> Runs:
    return Runs(trial.open_runs().rows, trial.ranked_targets(1)[:, 0])


def measure(trial: Trial) -> Signs:
    """The trial must keep no evidence, so that every search runs to its end."""
    runs, images, objective = likeliest_runs(trial), trial.images, pair_margin(trial)
    _, before = trial.value_and_gradient(runs, images, objective)
    sighted = before.flatten(1).abs().amax(1) > 0
    signs = Signs(blind=1 - float(sighted.float().mean()))
    if not sighted.any():
        return signs
    runs, images, before = runs[sighted], images[sighted], before[sighted]
    points = trial.ball.step(images, before, FULL_STEP, images)
    _, after = trial.value_and_gradient(runs, points, objective)
    points, short = climb(trial, runs, points, STAGES[0].steps)
    _, long = climb(trial, runs, points, _LONG_STEPS)
    gains = (short - trial.clean_value(runs, objective)).clamp_min(torch.finfo(short.dtype).tiny)
    signs.cosines = _finite((unit_length(before) * unit_length(after)).sum((1, 2, 3)))
    signs.late_gains = _finite(((long - short) / gains).clamp(0, 1))
    # Those furthest from breaking are the ones whose verdict rests on the gradient.
    probed = long.argsort()[:_PROBED_IMAGES]
    signs.unbounded_failures = _unbounded_failures(trial, runs.rows[probed])
    if not trial.model.random:
        signs.slopes = _finite(_slopes(trial, runs))
        signs.query_wins = _query_wins(trial, runs[probed], long[probed])
    return signs


def _slopes(trial: Trial, runs: Runs) -> Tensor:
    """Central differences along a random direction, then how far the gradient is from each."""
    shape, objective = trial.model.shape, pair_margin(trial)
    jitter, signs = trial.noise(runs, "slopes", 2, *shape).unbind(1)
    direction, room = (signs - 0.5).sign(), max(_NUDGES)
    # Off the edge of the box, and off the ties that flat backgrounds give max pooling.
    centres = room + (1 - 2 * room) * trial.images[runs.rows].lerp(jitter, 0.03)
    _, gradient = trial.value_and_gradient(runs, centres, objective)
    slope = (gradient * direction).sum((1, 2, 3))
    rounding = trial.model.rounding * trial.logit_scale[runs.rows]
    changes, errors = [], []
    for nudge in _NUDGES:
        up, down = (trial.value(runs, centres + s * direction, objective) for s in (nudge, -nudge))
        changes.append((up - down).abs())
        errors.append(((up - down - 2 * nudge * slope).abs() - rounding).clamp_min(0))
    return torch.stack(changes + errors, dim=1)


def _query_wins(trial: Trial, runs: Runs, climbed: Tensor) -> float:
    search = square.begin(trial, runs, "probe", pair_margin(trial))
    search = square.advance(trial, search, range(_PROBE_QUERIES), "probe", pair_margin(trial))
    return float((search.margins > climbed + trial.keeper.lead[runs.rows]).float().mean())


def _unbounded_failures(trial: Trial, rows: Tensor) -> float:
    batch = trial.batch[rows]
    verifier = replace(trial.verifier, region=Linf(1.0))
    free = Trial(verifier, replace(batch, targets=batch.labels), trial.clean_logits[rows], Keeper)
    free.remedy = trial.remedy
    sizes = cosine(_UNBOUNDED_STEPS, 0.5)
    _, margins = ascend(free, free.open_runs(), batch.images, margin, sizes, momentum=0.5)
    return float((margins <= 0).float().mean())


def _finite(values: Tensor) -> list[Any]:
    return values[values.isfinite().view(len(values), -1).all(1)].tolist()
