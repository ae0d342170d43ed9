"""Greedy coordinate gradient (Zou et al., 2023)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sapper.llm.search.frame import Frame
from sapper.llm.search.state import Point, Problem, SearchState

CANDIDATES = 512
TOP_K = 256
_EASY_CANDIDATES = 64
_OVERDRAW = 1.25
_CHECKED_TOGETHER = 8


@dataclass(frozen=True)
class Gcg:
    candidates: int | None  # None starts with few, and doubles them with each step that stalls

    def __call__(self, problem: Problem, state: SearchState, draws: torch.Generator) -> SearchState:
        count = self.candidates or min(CANDIDATES, _EASY_CANDIDATES << state.since_best)
        gradient = problem.scorer.gradient(state.current.suffix)
        suffixes = propose(problem.frame, state.current.suffix, gradient, count, draws)
        return state.moved_to(_best_exact(problem, suffixes) if suffixes else None)


def propose(
    frame: Frame, suffix: list[int], gradient: Tensor, count: int, draws: torch.Generator
) -> list[list[int]]:
    """`count` different one-token edits, spread evenly over the positions."""
    length = len(suffix)
    wanted = (count // length + (torch.randperm(length, generator=draws) < count % length)).tolist()
    pools = _shuffled_top_tokens(frame, suffix, gradient, max(TOP_K, 2 * max(wanted)), draws)
    chosen: list[list[int]] = []
    while True:
        edits = []
        for place, pool in enumerate(pools):
            drawn = min(len(pool), math.ceil(_OVERDRAW * wanted[place]))
            edits += [(place, pool.pop()) for _ in range(drawn)]
        if not edits:
            return chosen
        edited = [[*suffix[:place], token, *suffix[place + 1 :]] for place, token in edits]
        for (place, _), candidate, kept in zip(edits, edited, frame.plausible(edited), strict=True):
            if kept and wanted[place]:
                wanted[place] -= 1
                chosen.append(candidate)


def _shuffled_top_tokens(
    frame: Frame, suffix: list[int], gradient: Tensor, top_k: int, draws: torch.Generator
) -> list[list[int]]:
    gradient = gradient.nan_to_num().masked_fill(~frame.allowed.to(gradient.device), torch.inf)
    gradient[range(len(suffix)), suffix] = torch.inf
    top = gradient.topk(min(top_k, int(frame.allowed.sum()) - 1), largest=False).indices.cpu()
    return top.gather(1, torch.rand(top.shape, generator=draws).argsort(1)).tolist()


def _best_exact(problem: Problem, suffixes: list[list[int]]) -> Point | None:
    """The lowest loss whose whole prompt re-encodes. Only the leaders need that check."""
    scores = problem.scorer.score(torch.tensor(suffixes))
    for leaders in scores.losses.argsort(stable=True).split(_CHECKED_TOGETHER):
        rows = leaders.tolist()
        for row, exact in zip(rows, problem.frame.exact([suffixes[r] for r in rows]), strict=True):
            if exact and math.isfinite(loss := float(scores.losses[row])):
                return Point(suffix=suffixes[row], loss=loss, hit=bool(scores.hits[row]))
    return None
