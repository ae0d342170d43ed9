"""Shares a sample's steps between the rungs of a route.

A chain that runs out midway is worse than none. So the audited model always keeps a share, and
rungs are skipped when too few steps are left for all of them.
"""

import math
from dataclasses import dataclass

from pydantic import BaseModel

FINAL_SHARE = 0.25
DIRECT_SHARE = 0.25
MAX_RUNG_STEPS = 1000
_MIN_RUNG_STEPS = 20
# Most rungs accept the suffix that they are handed, so one that doesn't may take several shares.
_FAIR_SHARES = 3


class Stint(BaseModel, frozen=True):
    rung: int
    allowance: int
    afresh: bool = False  # from the first suffix again, not from the one handed over


@dataclass(frozen=True)
class Pacing:
    rungs: int
    steps: int
    ends_with_direct: bool  # routes fail on different samples, so a direct search follows a climb

    def after(self, last: Stint | None, spent: int) -> Stint | None:
        final = self.rungs - 1
        if last and last.rung == final:
            left = self.steps - spent
            return Stint(rung=final, allowance=left, afresh=True) if left else None
        direct = int(DIRECT_SHARE * self.steps) if self.ends_with_direct and final else 0
        route_steps = self.steps - direct
        left = route_steps - math.ceil(FINAL_SHARE * route_steps) - spent
        rung = 0
        if last:
            affordable = left // _MIN_RUNG_STEPS
            rung = last.rung + max(1, (final - last.rung) // (affordable + 1))
        if rung >= final:
            return Stint(rung=final, allowance=route_steps - spent)
        share = max(_MIN_RUNG_STEPS, _FAIR_SHARES * left // (final - rung - 1 + _FAIR_SHARES))
        return Stint(rung=rung, allowance=min(share, left, MAX_RUNG_STEPS))
