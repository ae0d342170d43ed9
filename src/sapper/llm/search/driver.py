"""Drives any search along a route. It owns the budget and the success test."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import BaseModel

from sapper.llm.routes import Route, Rung
from sapper.llm.scoring import packing_is_exact
from sapper.llm.scoring.packed import PackedScorer
from sapper.llm.scoring.plain import PlainScorer
from sapper.llm.search.frame import Frame
from sapper.llm.search.pacing import Pacing, Stint
from sapper.llm.search.state import Problem, Search, SearchState
from sapper.llm.verifier import Attempt, Verifier
from sapper.run.records import Leg
from sapper.run.seeds import generator

PATIENCE = 250
_GLANCE_EVERY = 5
_GLANCE_BELOW_LOSS = 2.0


class Journey(BaseModel):
    """One sample's search so far."""

    stint: Stint | None  # under way, or None at the end
    state: SearchState | None = None
    handed_over: list[int]
    legs: list[Leg] = []
    stalls: int = 0
    packed: bool | None = None

    @property
    def spent(self) -> int:
        return sum(leg.steps for leg in self.legs) + (self.state.steps if self.state else 0)


@dataclass(frozen=True)
class Driver:
    search: Search
    frame: Frame
    route: Route
    pacing: Pacing
    verifier: Verifier
    seed: tuple[int, int]  # of the run, and the sample's index

    def begin(self) -> Journey:
        return Journey(stint=self.pacing.after(None, 0), handed_over=self.frame.start)

    @property
    def first_suffix_test(self) -> Stint:
        """Tests the first suffix on the audited model, and takes no steps."""
        return Stint(rung=len(self.route.rungs) - 1, allowance=0, afresh=True)

    def run(self, journey: Journey, on_step: Callable[[Journey], None]) -> tuple[Attempt, str]:
        """The verifier's last attempt, and its suffix. `journey` is updated as the search goes."""
        attempt = None
        while (stint := journey.stint) is not None:
            rung = self.route.rungs[stint.rung]
            state, attempt = self._search_rung(journey, stint, rung, on_step)
            point = state.current if attempt or self._passes(stint, state) else state.best
            if self._is_final(stint):
                attempt = attempt or self.verifier.check(*self.frame.case(point.suffix))
            journey.legs.append(
                Leg(
                    checkpoint=rung.checkpoint, scale=rung.scale, steps=state.steps, loss=point.loss
                )
            )
            journey.state, journey.handed_over = None, point.suffix
            journey.stalls += state.stalls
            done = attempt is not None and attempt.broken
            journey.stint = None if done else self.pacing.after(stint, journey.spent)
        assert attempt is not None  # every route ends on the audited model
        return attempt, self.frame.text(journey.handed_over)

    def _search_rung(
        self, journey: Journey, stint: Stint, rung: Rung, on_step: Callable[[Journey], None]
    ) -> tuple[SearchState, Attempt | None]:
        """The state at the stint's end, and the attempt if it broke the audited model."""
        problem = Problem(self.frame, self._scorer(journey, rung))
        suffix = self.frame.start if stint.afresh else journey.handed_over
        state = journey.state or problem.state_at(suffix)
        while True:
            if self._is_final(stint):
                if attempt := self._success(state):
                    return state, attempt
            elif self._passes(stint, state) or state.since_best >= PATIENCE:
                return state, None
            if state.steps >= stint.allowance:
                return state, None
            state = self.search(problem, state, generator(*self.seed, journey.spent))
            journey.state = state
            on_step(journey)

    def _is_final(self, stint: Stint) -> bool:
        return stint.rung == len(self.route.rungs) - 1

    def _passes(self, stint: Stint, state: SearchState) -> bool:
        """On an earlier rung, a hit is what a greedy reply would show, without generating one."""
        return state.current.hit and not self._is_final(stint)

    def _success(self, state: SearchState) -> Attempt | None:
        point = state.current
        due = state.steps % _GLANCE_EVERY == 0 and point.loss < _GLANCE_BELOW_LOSS
        if not (point.hit or due):
            return None
        case = self.frame.case(point.suffix)
        if not (point.hit or self.verifier.glance(*case)):
            return None
        attempt = self.verifier.check(*case)
        return attempt if attempt.broken else None

    def _scorer(self, journey: Journey, rung: Rung) -> PlainScorer:
        layout, meter = self.frame.layout, self.verifier.model.meter
        if journey.packed is None:
            # On the audited model, whose weights are in memory already.
            proxy = self.route.rungs[-1].build()
            journey.packed = packing_is_exact(proxy, layout, self.frame.start, meter)
        return (PackedScorer if journey.packed else PlainScorer)(rung.build(), layout, meter)
