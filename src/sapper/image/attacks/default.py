"""The default preset: gradients where they help, and queries where they don't."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sapper.image.attacks import square
from sapper.image.attacks.fast import climb_in_stages
from sapper.image.attacks.hop_skip_jump import hop_skip_jump
from sapper.image.library import Library
from sapper.image.losses import margin
from sapper.image.trial import Trial

SQUARE = "square"


@dataclass(frozen=True)
class Tier:
    """Square goes on to this many queries where its gap is under `reach` times its gain."""

    queries: int
    reach: float


TIERS = (Tier(100, torch.inf), Tier(400, 4), Tier(1500, 1), Tier(5000, 0.3), Tier(10000, 0.1))


def fast(trial: Trial, *, library: Library) -> None:
    if trial.model.labels_only:
        trial.keeper.attack = "hop-skip-jump"
        hop_skip_jump(trial, library=library)
        return
    climb_in_stages(trial)
    trial.keeper.attack = SQUARE
    _square_in_tiers(trial, trial.open & (~trial.had_gradient | trial.misleading))


def _square_in_tiers(trial: Trial, chosen: Tensor) -> None:
    if not chosen.any() or not trial.ball.eps:
        return
    runs = trial.open_runs()[chosen[trial.open]]
    search, spent = square.begin(trial, runs, SQUARE), 0
    for tier in TIERS:
        gains = search.margins - trial.clean_value(search.runs, margin)
        if spent:
            search = search[-search.margins < tier.reach * gains]
        search = square.advance(trial, search, range(spent, tier.queries), SQUARE)
        spent = tier.queries
