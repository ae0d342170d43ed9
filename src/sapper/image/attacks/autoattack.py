"""AutoAttack's three versions (Croce and Hein, 2020). Each attack gets what the last left."""

from collections.abc import Callable
from functools import partial

from sapper.image.attacks.apgd import apgd_ce, apgd_dlr, apgd_t
from sapper.image.attacks.fab import fab, fab_t
from sapper.image.attacks.square import square
from sapper.image.norms import L1
from sapper.image.remedies import EOT_DRAWS, Remedy
from sapper.image.trial import Trial


def standard(trial: Trial) -> None:
    restarts, targets = (5, 5) if isinstance(trial.ball, L1) else (1, 9)
    _in_turn(
        trial, partial(apgd_ce, restarts=restarts), partial(apgd_t, targets=targets), fab_t, square
    )


def plus(trial: Trial) -> None:
    _in_turn(
        trial,
        partial(apgd_ce, restarts=5, staged=False),
        partial(apgd_dlr, restarts=5, staged=False),
        partial(fab, restarts=5),
        square,
        partial(apgd_t, staged=False),
        fab_t,
    )


def rand(trial: Trial) -> None:
    trial.remedy = Remedy(draws=EOT_DRAWS)
    _in_turn(trial, partial(apgd_ce, staged=False), partial(apgd_dlr, staged=False))


def _in_turn(trial: Trial, *attacks: Callable[[Trial], None]) -> None:
    for attack in attacks:
        trial.keeper.attack = getattr(attack, "func", attack).__name__.replace("_", "-")
        attack(trial)
