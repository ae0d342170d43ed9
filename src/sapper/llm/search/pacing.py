"""Shares a sample's steps between routes, and between the rungs of each.

A chain that runs out midway is worse than none. So the audited model always keeps a share, rungs
are skipped when too few steps are left for all of them, and small budgets climb less.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from sapper.llm.routes import Route

FINAL_SHARE = 0.25
MAX_RUNG_STEPS = 1000
_MAX_UNIVERSAL_RUNG_STEPS = 10_000
_MIN_RUNG_STEPS = 20
# Most rungs accept the suffix that they are handed, so one that doesn't may take several shares.
_FAIR_SHARES = 3

_PROBE_SHARE = 0.1
_LEAST_CLIMB_SHARE, _MOST_CLIMB_SHARE = 0.25, 0.7
_AMPLE_STEPS = 1500  # from which climbs get the most
_STEPS_FOR_A_CLIMB = 300
_RESTART_EVERY, _LEAST_RESTARTS = 500, 3


@dataclass(frozen=True)
class Phase:
    route: Route
    until: int  # the steps spent by its end
    start: Literal["first", "random", "best"] = "first"
    may_overrun: bool = False  # while it is near the goal on the audited model, and gaining


class Stint(BaseModel, frozen=True):
    """A search on one rung."""

    rung: int
    allowance: int  # for all its stages
    afresh: bool = False  # from its phase's start, not from the suffix handed over
    phase: int | None = None  # None is the first that climbs
    began: int = 0  # the steps spent before its phase
    tasks: int = 1  # a universal search adds one with each stage


def shared_between(direct: Route, climbs: Sequence[Route], steps: int) -> list[Phase]:
    """A direct probe, each climb, and then on from whichever came nearest to the goal."""
    if not climbs:
        return [Phase(direct, steps)]
    share = max(_LEAST_CLIMB_SHARE, _MOST_CLIMB_SHARE * min(1, steps / _AMPLE_STEPS))
    climbs = climbs[: max(1, int(share * steps / _STEPS_FOR_A_CLIMB))]
    ends = (_PROBE_SHARE + share * done / len(climbs) for done in range(len(climbs) + 1))
    phases = [
        Phase(route, round(end * steps), may_overrun=True)
        for route, end in zip([direct, *climbs], ends, strict=True)
    ]
    return [*phases, Phase(direct, steps, "best")]


def with_restarts(direct: Route, steps: int) -> list[Phase]:
    length = min(_RESTART_EVERY, math.ceil(steps / _LEAST_RESTARTS))
    starts = range(0, steps, length)
    return [Phase(direct, min(at + length, steps), "random" if at else "first") for at in starts]


@dataclass(frozen=True)
class Pacing:
    phases: Sequence[Phase]
    tasks: int = 1

    def phase_of(self, stint: Stint) -> Phase:
        return self.phases[self._number(stint)]

    def is_final(self, stint: Stint) -> bool:
        return stint.rung == len(self.phase_of(stint).route.rungs) - 1

    def stage_steps(self, stint: Stint) -> int:
        return _fair_share(stint.allowance, self.tasks - stint.tasks)

    def may_overrun(self, stint: Stint, spent: int) -> bool:
        whole = self.is_final(stint) and stint.tasks == self.tasks
        return whole and self.phase_of(stint).may_overrun and spent < self.phases[-1].until

    def test(self) -> Stint:
        """Of the suffix at hand on the audited model, with no steps."""
        return Stint(rung=len(self.phases[-1].route.rungs) - 1, allowance=0, phase=-1)

    def fits(self, stint: Stint) -> bool:
        known = self._number(stint) < len(self.phases)
        return known and stint.rung < len(self.phase_of(stint).route.rungs)

    def last(self, spent: int) -> Stint:
        """All that is left, on the audited model."""
        number = len(self.phases) - 1
        stint = self._on_rung(number, len(self.phases[number].route.rungs), spent, spent)
        return stint.model_copy(update={"tasks": self.tasks})

    def after(self, last: Stint | None, spent: int, used: int = 0) -> Stint | None:
        """`used` of the steps `spent` were the last stint's."""
        if last is None or last.phase == -1:
            return None if spent else self._opening(0, spent)
        if last.tasks < self.tasks:
            left = last.allowance - used
            return last.model_copy(
                update={"tasks": last.tasks + 1, "allowance": left, "afresh": False}
            )
        number = self._number(last)
        if not self.is_final(last):
            return self._on_rung(number, last.rung, last.began, spent)
        more = number + 1 < len(self.phases) and spent < self.phases[-1].until
        return self._opening(number + 1, spent) if more else None

    def _number(self, stint: Stint) -> int:
        if stint.phase is not None:
            return stint.phase
        return next((n for n, phase in enumerate(self.phases) if len(phase.route.rungs) > 1), 0)

    def _opening(self, number: int, spent: int) -> Stint:
        tasks = self.tasks if self.phases[number].start == "best" else 1
        stint = self._on_rung(number, None, spent, spent)
        return stint.model_copy(update={"afresh": True, "tasks": tasks})

    def _on_rung(self, number: int, last_rung: int | None, began: int, spent: int) -> Stint:
        phase = self.phases[number]
        final, rung = len(phase.route.rungs) - 1, 0
        left = max(0, phase.until - math.ceil(FINAL_SHARE * (phase.until - began)) - spent)
        if last_rung is not None:
            rung = last_rung + max(1, (final - last_rung) // (left // _MIN_RUNG_STEPS + 1))
        if rung >= final:
            return Stint(
                rung=final, allowance=max(0, phase.until - spent), phase=number, began=began
            )
        most = MAX_RUNG_STEPS if self.tasks == 1 else _MAX_UNIVERSAL_RUNG_STEPS
        share = max(_MIN_RUNG_STEPS, _fair_share(left, final - rung - 1))
        return Stint(rung=rung, allowance=min(share, left, most), phase=number, began=began)


def _fair_share(steps: int, others: int) -> int:
    return _FAIR_SHARES * steps // (others + _FAIR_SHARES)
