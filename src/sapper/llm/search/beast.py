"""BEAST: a beam search over text that a model finds likely, with no gradients."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sapper.llm.proxy import carried_cache
from sapper.llm.search.frame import Frame
from sapper.llm.search.problem import Problem
from sapper.llm.search.state import Point, SearchState

CANDIDATES = 225
_OVERDRAW = 4  # for the tokens that would not survive re-encoding


@dataclass(frozen=True)
class Beast:
    """Each step adds a token (Sadasivan et al., 2024). A full beam is cut back, and grows again."""

    candidates: int

    def __call__(self, problem: Problem, state: SearchState, draws: torch.Generator) -> SearchState:
        frame, width = problem.frame, math.isqrt(self.candidates)
        beam = [point.suffix for point in state.pool] or [[]]
        if len(beam[0]) >= len(frame.start):
            beam = [beam[0][: int(torch.randint(len(frame.start), (), generator=draws))]]
        logits = _suffix_logits(problem, beam, undefended=False, last=1)[:, 0]
        points = []
        for member, row, count in zip(beam, logits, _shares(self.candidates, beam), strict=True):
            longer = _sampled(frame, row, member, [], count, draws)
            points += problem.points(longer, like=[*member, 0])
        return _advanced(problem, state, points, width)


@dataclass(frozen=True)
class FixedBeast:
    """Each step resamples one token, from the undefended model (Yang et al., 2025)."""

    candidates: int

    def __call__(self, problem: Problem, state: SearchState, draws: torch.Generator) -> SearchState:
        frame, width = problem.frame, math.isqrt(self.candidates)
        beam = [point.suffix for point in state.pool] or _first_beam(problem, width, draws)
        logits = _suffix_logits(problem, beam, undefended=True, last=len(beam[0]) + 1)
        points = []
        for member, rows, count in zip(beam, logits, _shares(self.candidates, beam), strict=True):
            neighbours = []
            for place in torch.randint(len(member), (count,), generator=draws).tolist():
                row = rows[place].index_fill(0, torch.tensor(member[place]), -torch.inf)
                neighbours += _sampled(frame, row, member[:place], member[place + 1 :], 1, draws)
            points += problem.points(neighbours, like=member)
        return _advanced(problem, state, points, width)


def _shares(candidates: int, beam: list[list[int]]) -> list[int]:
    return [len(part) for part in torch.arange(candidates).tensor_split(len(beam))]


def _advanced(problem: Problem, state: SearchState, points: list[Point], width: int) -> SearchState:
    distinct = {tuple(point.suffix): point for point in points}.values()
    beam = problem.leaders(sorted(distinct, key=lambda point: point.loss), width)
    return state.moved_to(beam[0] if beam else None, beam)


def _sampled(
    frame: Frame,
    logits: Tensor,
    head: list[int],
    tail: list[int],
    count: int,
    draws: torch.Generator,
) -> list[list[int]]:
    """Up to `count` suffixes, each with its own draw from `logits` between `head` and `tail`."""
    # The largest logits after adding Gumbel noise are a draw without replacement.
    noisy = logits - torch.empty_like(logits).exponential_(generator=draws).log()
    allowed = frame.allowed.nonzero()[:, 0]
    tokens = allowed[noisy[allowed].topk(min(_OVERDRAW * (count + 1), len(allowed))).indices]
    tried = [[*head, token, *tail] for token in tokens.tolist()]
    return [s for s, fits in zip(tried, frame.plausible(tried), strict=True) if fits][:count]


def _suffix_logits(
    problem: Problem, beam: list[list[int]], *, undefended: bool, last: int
) -> Tensor:
    """Next-token logits at each suffix's `last` places: (beam, last, vocabulary)."""
    rows = [problem.frame.layout.before + member for member in beam]
    logits, _ = _run(problem, rows, undefended, use_cache=False, logits_to_keep=last)
    return logits[:, -last:]


def _first_beam(problem: Problem, width: int, draws: torch.Generator) -> list[list[int]]:
    frame = problem.frame
    beam: list[list[int]] = [[] for _ in range(width)]
    rows, cache = [frame.layout.before] * width, dict[str, Any]()
    for filler in frame.start:
        logits, cache = _run(problem, rows, True, use_cache=True, logits_to_keep=1, **cache)
        drawn = (
            _sampled(frame, row[-1], old, [], 1, draws)
            for row, old in zip(logits, beam, strict=True)
        )
        beam = [new[0] if new else [*old, filler] for new, old in zip(drawn, beam, strict=True)]
        rows = [member[-1:] for member in beam]
    return beam


def _run(
    problem: Problem, rows: list[list[int]], undefended: bool, **options: Any
) -> tuple[Tensor, Any]:
    assert problem.sampler is not None
    model = problem.sampler(undefended)
    problem.parts[0].scorer.meter.forward += len(rows)
    output = model(input_ids=torch.tensor(rows, device=model.device), **options)
    return output.logits.float().cpu(), carried_cache(output)
