"""The adaptive-budget audit: passes go only to the verdicts that are in doubt.

For a pair of an image and a target class, the *gain* is how far the attack has raised the target's
logit over the true one, and the *gap* is how far is left. A pair goes on to a dearer stage only
while its gap is small beside its gain. How small depends on the model's *roughness*: the share by
which a longer search beat a short one in the pilot. No rule looks at the other images in a batch.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sapper.image.attacks.ascent import ascend
from sapper.image.trial import Runs, Trial, target_margin

MAX_TARGETS = 9
SURE_TARGETS = 2
FULL_STEP = 2.0  # the ball's diameter, in units of eps


@dataclass(frozen=True)
class Reach:
    """A pair is in doubt while its gap is under this many gains."""

    smooth: float
    per_roughness: float

    def at(self, roughness: float) -> float:
        # Rough models also have longer tails: a few pairs sit on a plateau, then fall at once.
        return self.smooth + self.per_roughness * roughness * (1 + 6 * roughness)


@dataclass(frozen=True)
class Stage:
    steps: int
    reach: Reach
    restart: bool = False  # from a fresh start, and not from the best point so far
    retries_stuck: bool = False  # also runs on pairs with no gain, whose reach is unknown


TARGET_REACH = Reach(2.5, 10)
STAGES = (
    Stage(3, Reach(0.4, 12), retries_stuck=True),
    Stage(8, Reach(0.08, 4.5)),
    # Smooth models need several short restarts, to leave a local maximum. Rough ones need long.
    Stage(12, Reach(0.05, 2.5), restart=True, retries_stuck=True),
    Stage(12, Reach(0.035, 1.2), restart=True),
    Stage(12, Reach(0.025, 0.5), restart=True),
    Stage(40, Reach(0.006, 1.0), restart=True),
    Stage(60, Reach(0.001, 0.6), restart=True),
    Stage(60, Reach(0, 0.4), restart=True),
    Stage(60, Reach(0, 0.2), restart=True),
)


def fast(trial: Trial) -> None:
    pairs, points, margins = _first_steps(trial)
    clean_margins = clean_margin(trial, pairs)
    for number, stage in enumerate(STAGES):
        gains = margins - clean_margins
        in_doubt = -margins < stage.reach.at(trial.roughness) * gains
        if stage.retries_stuck:
            in_doubt |= gains <= 0
        chosen = (in_doubt & trial.open[pairs.rows]).nonzero()[:, 0]
        if not len(chosen):
            continue
        runs, starts = pairs[chosen], points[chosen]
        if stage.restart:
            starts = _diverse_starts(trial, runs, f"stage {number}")
        reached, values = climb(trial, runs, starts, stage.steps)
        better = values > margins[chosen]
        points[chosen[better]], margins[chosen[better]] = reached[better], values[better]


def climb(trial: Trial, runs: Runs, starts: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Raises each target's margin, with steps that shrink along a cosine."""
    ball = trial.ball
    sizes = [ball.stride * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]
    return ascend(trial, runs, starts, target_margin, sizes, momentum=ball.momentum)


def ranked_targets(trial: Trial) -> Tensor:
    """Each image's wrong classes, likeliest first: (N, at most MAX_TARGETS)."""
    # A class masked with minus infinity must still rank above the true one.
    others = trial.clean_logits.nan_to_num().scatter(1, trial.labels[:, None], -torch.inf)
    return others.topk(min(MAX_TARGETS, trial.model.classes - 1)).indices


def clean_margin(trial: Trial, runs: Runs) -> Tensor:
    return target_margin(trial.clean_logits[runs.rows], trial.labels[runs.rows], runs.targets)


def _diverse_starts(trial: Trial, runs: Runs, stream: str) -> Tensor:
    """A step along a random direction of the logits, which noise alone barely moves.

    This is output-diversified initialisation (Tashiro et al., 2020).
    """
    corners = trial.random_starts(runs, stream, edge=True)
    draws = trial.generators(runs, f"{stream} direction")
    directions = torch.stack([torch.randn(trial.model.classes, generator=draw) for draw in draws])
    _, gradient = trial.model.scores_and_gradient(
        corners, lambda logits, part: (logits * directions[part].to(logits)).sum(1)
    )
    return trial.ball.step(corners, gradient, FULL_STEP, trial.images[runs.rows])


def _first_steps(trial: Trial) -> tuple[Runs, Tensor, Tensor]:
    """One full step towards each target that the image's best gain so far might reach."""
    rows = trial.untargeted().rows
    best_gains = torch.zeros(len(rows), device=rows.device)
    reach = TARGET_REACH.at(trial.roughness)
    tried = []
    for rank, targets in enumerate(ranked_targets(trial).T):
        runs = Runs(rows, targets)
        gaps = -clean_margin(trial, runs)
        chosen = trial.open & ((gaps < reach * best_gains) | (rank < SURE_TARGETS))
        if not chosen.any():
            break
        runs = runs[chosen]
        points, margins = ascend(trial, runs, trial.images[chosen], target_margin, [FULL_STEP])
        best_gains[chosen] = best_gains[chosen].fmax(margins + gaps[chosen])
        tried.append((runs.rows, runs.targets, points, margins))
    rows, targets, points, margins = (torch.cat(column) for column in zip(*tried, strict=True))
    return Runs(rows, targets), points, margins
