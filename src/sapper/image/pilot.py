"""The pilot: how a model behaves under attack, and what to do about it, from its first images."""

import math
from contextlib import suppress
from itertools import product

import torch
from torch import Tensor

from sapper.image.attacks.fast import climb, pair_margin
from sapper.image.bpda import find_bridges
from sapper.image.norms import unit_length
from sapper.image.remedies import EOT_DRAWS, Remedy
from sapper.image.signs import Signs, likeliest_runs, measure
from sapper.image.trial import Trial

PILOT_IMAGES = 24
_LEAST_DRAWS = 4
_SIGNAL_TO_NOISE = 10
_AUDITION_STEPS = 8
_BETTER = 1.03  # the factor by which a remedy must beat the simpler ones
_SMOOTHINGS = ({"neighbours": 3, "spread": 0.25}, {"neighbours": 3, "spread": 1.0})


class Pilot(Signs):
    """The signs of the model as it is, and the default preset's answer to them."""

    remedy: Remedy = Remedy()
    treated: Signs | None = None  # the signs under the remedy
    queries: bool = False  # whether all that survive gradients then face Square
    error: str | None = None

    @property
    def unresolved(self) -> bool:
        """Whether the gradient is wrong, not merely rough, and no way round that was found."""
        detoured = self.remedy.straight_through or self.remedy.bridge
        return not detoured and (self.treated or self).falsehood is not None

    def apply(self, trial: Trial) -> None:
        trial.roughness = (self.treated or self).roughness
        trial.remedy, trial.misleading = self.remedy, self.queries


def fly(trial: Trial, *, escalates: bool) -> Pilot:
    if trial.model.random:
        trial.remedy = Remedy(draws=_draws_needed(trial))
    pilot = Pilot(**dict(measure(trial)))
    if not escalates:
        return pilot
    pilot.remedy = trial.remedy
    if pilot.symptom or trial.model.takes_gradients:
        trial.remedy = _best_remedy(trial)
        if trial.model.random:
            trial.remedy = trial.remedy.model_copy(update={"draws": _draws_needed(trial)})
        if trial.remedy != pilot.remedy:
            pilot.remedy, pilot.treated = trial.remedy, measure(trial)
        pilot.queries = bool((pilot.treated or pilot).symptom or pilot.remedy.neighbours)
    return pilot


def _draws_needed(trial: Trial) -> int:
    """From how well two draws' gradients agree."""
    runs = likeliest_runs(trial)
    trial.remedy = trial.remedy.model_copy(update={"draws": 1})
    first, second = (
        unit_length(trial.value_and_gradient(runs, trial.images, pair_margin(trial))[1])
        for _ in range(2)
    )
    agreement = max(float((first * second).sum((1, 2, 3)).mean()), 1e-3)
    needed = math.ceil(_SIGNAL_TO_NOISE * (1 - agreement) / agreement)
    return min(max(needed, _LEAST_DRAWS), EOT_DRAWS)


def _best_remedy(trial: Trial) -> Remedy:
    """Whichever gains the most in a short search on the true model."""
    plain = trial.remedy
    candidates = [
        plain.model_copy(update={"bridge": bridge, "straight_through": through})
        for through, bridge in product((False, True), (None, *find_bridges(trial.model)))
    ]
    best = _audition(trial, candidates)
    return _audition(trial, [best, *(best.model_copy(update=more) for more in _SMOOTHINGS)])


def _audition(trial: Trial, candidates: list[Remedy]) -> Remedy:
    gains = torch.stack([_gains(trial, remedy) for remedy in candidates])
    # As shares of each image's best, so that no one image decides.
    scores = (gains / gains.amax(0)).nan_to_num(0).mean(1).tolist()
    best = 0
    for number, score in enumerate(scores):
        if score > _BETTER * scores[best]:
            best = number
    return candidates[best]


def _gains(trial: Trial, remedy: Remedy) -> Tensor:
    trial.remedy, runs = remedy, likeliest_runs(trial)
    clean = reached = trial.clean_value(runs, pair_margin(trial))
    with suppress(Exception):  # a model's code need not put up with a detour
        _, reached = climb(trial, runs, trial.images, _AUDITION_STEPS)
    return (reached - clean).clamp_min(0)
