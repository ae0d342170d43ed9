"""The fast scorer. It gives a plain pass's losses, but computes each candidate from its edit on."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sapper.llm.scoring.attention import KeysAndValues, Pack, block_size, use_packed_attention
from sapper.llm.scoring.plain import Layout, PlainScorer, Scores
from sapper.run.engine import Meter

_PREFILL_TOKENS = 512


class PackedScorer(PlainScorer):
    """Candidates share the prompt's start, and the suffix whose gradient was taken last."""

    def __init__(self, proxy: Any, layout: Layout, meter: Meter) -> None:
        super().__init__(proxy, layout, meter)
        use_packed_attention(proxy)
        self._prefix: KeysAndValues = []
        for start in range(0, len(self._before), _PREFILL_TOKENS):
            _, self._prefix = self._extend(self._before[start : start + _PREFILL_TOKENS], start)
        self._shared = self._prefix
        self._shared_suffix = self._tensor([])

    def gradient(self, suffix: list[int]) -> Tensor:
        tail = self._tails(self._tensor([suffix]))[0]
        return self._one_hot_gradient(lambda: self._run_and_share(tail, suffix), slice(len(suffix)))

    def share(self, suffix: list[int]) -> None:
        self._run_and_share(self._tensor(suffix), suffix)

    def _run_and_share(self, tokens: Tensor, suffix: list[int]) -> Tensor:
        logits, shared = self._extend(tokens, len(self._before))
        end = len(self._before) + len(suffix) - 1
        self._shared = [(key[:, :end], value[:, :end]) for key, value in shared]
        self._shared_suffix = self._tensor(suffix[:-1])
        return logits

    def score(self, suffixes: Tensor) -> Scores:
        self.meter.forward += len(suffixes)
        tails = self._tails(suffixes)
        common = min(len(self._shared_suffix), suffixes.shape[1] - 1)
        same = tails[:, :common] == self._shared_suffix[:common]
        edits = same.long().cumprod(1).sum(1)
        ends = (tails.shape[1] - edits).cumsum(0)
        passes = -(-int(ends[-1]) // self._pass_tokens)
        sizes = ((ends - 1) * passes // ends[-1]).unique_consecutive(return_counts=True)[1].tolist()
        parts = zip(tails.split(sizes), edits.split(sizes), strict=True)
        return self._joined([self._read(self._packed_logits(*part)) for part in parts])

    def _extend(self, tokens: Tensor, start: int) -> tuple[Tensor, KeysAndValues]:
        """Runs tokens that follow the prefix. Gives their last logits, and all keys and values."""
        length = len(tokens)
        positions = torch.arange(start, start + length, device=self._device)
        recorded: KeysAndValues = []
        starts = torch.full_like(positions, start)
        pack = Pack(self._prefix, start, positions, starts, length, length, recorded)
        return self._run(tokens, pack, min(length, len(self._target))), recorded

    def _packed_logits(self, tails: Tensor, edits: Tensor) -> Tensor:
        count, length = tails.shape
        rows, columns = (torch.arange(length, device=self._device) >= edits[:, None]).nonzero().T
        shared_tokens = len(self._before) + len(self._shared_suffix)
        block = min(block_size(shared_tokens), len(rows))
        # Padding is at position 0, where a token sees only itself.
        tokens, positions, starts = (
            F.pad(values, (0, -len(rows) % block))
            for values in (
                tails[rows, columns],
                len(self._before) + columns,
                len(self._before) + edits[rows],
            )
        )
        pack = Pack(self._shared, shared_tokens, positions, starts, length, block)
        predicting = (columns >= length - len(self._target)).nonzero()[:, 0]
        return self._run(tokens, pack, predicting).view(count, len(self._target), -1)

    def _run(self, tokens: Tensor, pack: Pack, keep: int | Tensor) -> Tensor:
        logits: Tensor = self._proxy(
            input_ids=tokens[None],
            position_ids=pack.positions[None],
            use_cache=False,
            logits_to_keep=keep,
            pack=pack,
        ).logits
        return logits
