"""The pilot: how a model behaves under attack, measured once on its first few images."""

from statistics import fmean, median

import torch
from pydantic import BaseModel
from torch import Tensor

from sapper.image.attacks.fast import FULL_STEP, STAGES, clean_margin, climb, ranked_targets
from sapper.image.norms import unit_length
from sapper.image.trial import Runs, Trial, target_margin

PILOT_IMAGES = 24
_LONG_STEPS = 12
# Bounds the cost on a model whose scores are mostly noise.
_MAX_ROUGHNESS = 0.25


class Pilot(BaseModel):
    cosines: list[float] = []  # of each image's gradient with the one a full step later
    late_gains: list[float] = []  # what a long search added to a short one's gain, as a share

    @property
    def median_cosine(self) -> float | None:
        return median(self.cosines) if self.cosines else None

    @property
    def roughness(self) -> float:
        return min(fmean(self.late_gains or [0]), _MAX_ROUGHNESS)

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


def _usable(values: Tensor, trial: Trial) -> list[float]:
    return values[trial.had_gradient & values.isfinite()].tolist()
