"""The adaptive-budget audit: passes go only to the verdicts that are in doubt.

For a pair of an image and a target class, the *gain* is how far the attack has raised the target's
logit over the true one, and the *gap* is how far is left. A pair goes on to a dearer stage only
while its gap is small beside its gain. Every rule looks at one image alone.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sapper.image.attacks.ascent import ascend
from sapper.image.trial import Runs, Trial, target_margin

MAX_TARGETS = 9
SURE_TARGETS = 2
TARGET_REACH = 3.0
FULL_STEP = 2.0  # the ball's diameter, in units of eps


@dataclass(frozen=True)
class Stage:
    reach: float  # runs on the pairs whose gap is under this many gains
    steps: int
    first_step: float = FULL_STEP
    momentum: float = 0.0
    restart: bool = False  # from a random corner, and not from the best point so far
    retries_stuck: bool = False  # also runs on the pairs with no gain at all

    def step_sizes(self) -> list[float]:
        angles = (math.pi * step / self.steps for step in range(self.steps))
        return [self.first_step * (1 + math.cos(angle)) / 2 for angle in angles]


STAGES = (
    Stage(reach=1.5, steps=3, first_step=1.0, retries_stuck=True),
    Stage(reach=0.35, steps=16, first_step=1.0, momentum=0.5),
    Stage(reach=0.08, steps=100, momentum=0.5, restart=True),
    Stage(reach=0.04, steps=100, momentum=0.5, restart=True),
)


def fast(trial: Trial) -> None:
    pairs, points, margins = _first_steps(trial)
    clean_margins = _clean_margins(trial, pairs)
    for number, stage in enumerate(STAGES):
        gains = margins - clean_margins
        in_doubt = (-margins < stage.reach * gains) | ((gains <= 0) & stage.retries_stuck)
        chosen = (in_doubt & trial.open[pairs.rows]).nonzero()[:, 0]
        if not len(chosen):
            continue
        runs, starts = pairs[chosen], points[chosen]
        if stage.restart:
            starts = trial.random_starts(runs, f"stage {number}", edge=True)
        reached, values = ascend(
            trial, runs, starts, target_margin, stage.step_sizes(), momentum=stage.momentum
        )
        better = values > margins[chosen]
        points[chosen[better]], margins[chosen[better]] = reached[better], values[better]


def ranked_targets(trial: Trial) -> Tensor:
    """Each image's wrong classes, likeliest first: (N, at most MAX_TARGETS)."""
    others = trial.clean_logits.scatter(1, trial.labels[:, None], -torch.inf)
    return others.topk(min(MAX_TARGETS, trial.model.classes - 1)).indices


def _first_steps(trial: Trial) -> tuple[Runs, Tensor, Tensor]:
    """One full step towards each target that the image's best gain so far might reach."""
    rows = trial.untargeted().rows
    best_gains = torch.zeros(len(rows), device=rows.device)
    tried = []
    for rank, targets in enumerate(ranked_targets(trial).T):
        runs = Runs(rows, targets)
        gaps = -_clean_margins(trial, runs)
        chosen = trial.open & ((gaps < TARGET_REACH * best_gains) | (rank < SURE_TARGETS))
        if not chosen.any():
            break
        runs = runs[chosen]
        points, margins = ascend(trial, runs, trial.images[chosen], target_margin, [FULL_STEP])
        best_gains[chosen] = best_gains[chosen].maximum(margins + gaps[chosen])
        tried.append((runs.rows, runs.targets, points, margins))
    rows, targets, points, margins = (torch.cat(column) for column in zip(*tried, strict=True))
    return Runs(rows, targets), points, margins


def _clean_margins(trial: Trial, runs: Runs) -> Tensor:
    return target_margin(trial.clean_logits[runs.rows], trial.labels[runs.rows], runs.targets)
