"""What a suffix search knows between steps. It can be saved, so a search resumes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from pydantic import BaseModel

from sapper.llm.scoring.plain import PlainScorer
from sapper.llm.search.frame import Frame
from sapper.run.errors import InputError

_MIN_IMPROVEMENT = 1e-5


class Point(BaseModel, frozen=True):
    suffix: list[int]
    loss: float
    hit: bool  # each of the target's tokens is the likeliest in its place


class SearchState(BaseModel, frozen=True):
    current: Point
    best: Point
    steps: int = 0
    since_best: int = 0
    stalls: int = 0  # steps on which no candidate was usable

    def moved_to(self, point: Point | None) -> "SearchState":
        """One step later. With no point, the search stays where it is."""
        current = point or self.current
        improved = current.loss < self.best.loss - _MIN_IMPROVEMENT
        return SearchState(
            current=current,
            best=current if current.loss < self.best.loss else self.best,
            steps=self.steps + 1,
            since_best=0 if improved else self.since_best + 1,
            stalls=self.stalls + (point is None),
        )


@dataclass(frozen=True)
class Problem:
    """One prompt on one rung."""

    frame: Frame
    scorer: PlainScorer

    def state_at(self, suffix: list[int]) -> SearchState:
        scores = self.scorer.score(torch.tensor([suffix]))
        point = Point(suffix=suffix, loss=float(scores.losses), hit=bool(scores.hits))
        if not math.isfinite(point.loss):
            raise InputError(f"the loss is {point.loss}, so check the weights and --dtype")
        return SearchState(current=point, best=point)


Search = Callable[[Problem, SearchState, torch.Generator], SearchState]
