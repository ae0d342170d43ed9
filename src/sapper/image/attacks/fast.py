"""The adaptive-budget audit: passes go only to the verdicts that are in doubt.

For a pair of an image and a target class, the *gain* is how far the attack has raised the target's
logit over the true one, and the *gap* is how far is left. A pair goes on to a dearer stage only
while its gap is small beside its gain. How small depends on the model's *roughness*: the share by
which a longer search beat a short one in the pilot. No rule looks at the other images in a batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sapper.image.attacks.apgd import Schedule, sparse_search
from sapper.image.attacks.ascent import ascend, cosine
from sapper.image.losses import Objective, margin, target_margin
from sapper.image.norms import L1
from sapper.image.trial import Runs, Trial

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
# In L1 a few pixels change a lot, so local maxima abound, and many short APGD runs do best.
_LINEAR, _USUAL_IN_L1, _RUGGED = 0.01, 0.145, 0.18  # roughnesses
_POLISH_REACH, _POLISH_STEPS = 0.04, 12
_BRIEF = Schedule(widenings=(5, 2.5), window=4, dense_start=False)
SPARSE_TARGET_REACH = Reach(4, 20)
SPARSE_STAGES = (
    Stage(7, Reach(0.4, 3.3), restart=True, retries_stuck=True),
    Stage(14, Reach(0.08, 2.1), restart=True, retries_stuck=True),
    *(Stage(27, Reach(0.1 * 0.6**n, 1.0 * 0.85**n), restart=True) for n in range(6)),
    *(Stage(60, Reach(0.01 * 0.7**n, 0.4 * 0.74**n), restart=True) for n in range(9)),
)


def climb_in_stages(trial: Trial) -> tuple[Runs, Tensor, Tensor]:
    """The pairs that were tried, and the best point and margin of each."""
    sparse = isinstance(trial.ball, L1)
    roughness = trial.roughness
    if sparse:  # the pilot's few images may miss the long tail of a model that seems mild
        roughness = max(roughness, min(2 * roughness, _USUAL_IN_L1))
    target_reach = SPARSE_TARGET_REACH if sparse else TARGET_REACH
    pairs, points, margins = _first_moves(trial, target_reach.at(roughness))
    clean_margins = trial.clean_value(pairs, pair_margin(trial))
    for number, stage in enumerate(SPARSE_STAGES if sparse else STAGES):
        gains = margins - clean_margins
        in_doubt = -margins < stage.reach.at(roughness) * gains
        if stage.retries_stuck:
            in_doubt |= gains <= 0
        chosen = (in_doubt & trial.is_open(pairs)).nonzero()[:, 0]
        if not len(chosen):
            continue
        runs, starts, stream = pairs[chosen], points[chosen], f"stage {number}"
        if not stage.restart:
            reached, values = climb(trial, runs, starts, stage.steps)
        elif sparse:
            reached, values = sparse_restart(trial, runs, stage.steps, stream)
        else:
            reached, values = climb(trial, runs, _diverse_starts(trial, runs, stream), stage.steps)
        better = values > margins[chosen]
        points[chosen[better]], margins[chosen[better]] = reached[better], values[better]
    return pairs, points, margins


def climb(trial: Trial, runs: Runs, starts: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Raises each target's margin, with steps that shrink along a cosine."""
    ball = trial.ball
    sizes, objective = cosine(steps, ball.stride), pair_margin(trial)
    return ascend(trial, runs, starts, objective, sizes, momentum=ball.momentum, glides=True)


def _first_move(trial: Trial, runs: Runs) -> tuple[Tensor, Tensor]:
    """One full step. In L1 that shows how far a search can get only on a linear model."""
    starts = trial.images[runs.rows]
    if not isinstance(trial.ball, L1) or trial.roughness < _LINEAR:
        return ascend(trial, runs, starts, pair_margin(trial), [FULL_STEP])
    if trial.roughness < _RUGGED:
        return climb(trial, runs, starts, 2)
    return sparse_restart(trial, runs, SPARSE_STAGES[0].steps, "first")


def pair_margin(trial: Trial) -> Objective:
    """A chosen target must beat every class. Otherwise beating the true one is enough."""
    return margin if trial.targeted else target_margin


def sparse_restart(trial: Trial, runs: Runs, steps: int, stream: str) -> tuple[Tensor, Tensor]:
    """APGD finds which pixels to change. Where it ends close, glides settle by how much."""
    points, margins = sparse_search(trial, runs, pair_margin(trial), steps, stream, _BRIEF)
    gains = margins - trial.clean_value(runs, pair_margin(trial))
    if (close := (-margins < _POLISH_REACH * gains) & trial.is_open(runs)).any():
        points[close], margins[close] = climb(trial, runs[close], points[close], _POLISH_STEPS)
    return points, margins


def _diverse_starts(trial: Trial, runs: Runs, stream: str) -> Tensor:
    """A step along a random direction of the logits, which noise alone barely moves.

    This is output-diversified initialisation (Tashiro et al., 2020).
    """
    corners = trial.random_starts(runs, stream, edge=True)
    classes = trial.model.classes
    directions = trial.draw(
        runs, f"{stream} direction", lambda g: torch.randn(classes, generator=g)
    )
    _, gradient = trial.logits_and_gradient(
        runs, corners, lambda logits, part: (logits * directions[part]).sum(1)
    )
    return trial.ball.step(corners, gradient, FULL_STEP, trial.images[runs.rows])


def _first_moves(trial: Trial, reach: float) -> tuple[Runs, Tensor, Tensor]:
    """One full step towards each target that the image's best gain so far might reach."""
    rows = trial.open_runs().rows
    best_gains = torch.zeros(len(rows), device=rows.device)
    tried = []
    for rank, targets in enumerate(trial.ranked_targets(MAX_TARGETS).T):
        runs = Runs(rows, targets)
        gaps = -trial.clean_value(runs, pair_margin(trial))
        chosen = trial.open & ((gaps < reach * best_gains) | (rank < SURE_TARGETS))
        if not chosen.any():
            break
        runs = runs[chosen]
        points, margins = _first_move(trial, runs)
        best_gains[chosen] = best_gains[chosen].fmax(margins + gaps[chosen])
        tried.append((runs.rows, runs.targets, points, margins))
    rows, targets, points, margins = (torch.cat(column) for column in zip(*tried, strict=True))
    return Runs(rows, targets), points, margins
