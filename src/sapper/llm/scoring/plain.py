"""The scorer that any causal model supports: whole prompts, in batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sapper.run.engine import Meter
from sapper.run.modules import placement

# Tokens in one forward pass. Few on a CPU, whose caches then hold the activations.
_PASS_TOKENS = {"cpu": 1024}
_ACCELERATOR_PASS_TOKENS = 16384


@dataclass(frozen=True)
class Layout:
    """A prompt is `before`, a suffix and `after`. The reply should begin with `target`."""

    before: list[int]
    after: list[int]
    target: list[int]


@dataclass(frozen=True)
class Scores:
    losses: Tensor  # (N,) mean cross-entropy of the target's tokens
    hits: Tensor  # (N,) whether each of them is the likeliest in its place


class PlainScorer:
    def __init__(self, proxy: Any, layout: Layout, meter: Meter) -> None:
        self._proxy, self.meter = proxy, meter
        self._device, _ = placement(proxy)
        self._pass_tokens = _PASS_TOKENS.get(self._device.type, _ACCELERATOR_PASS_TOKENS)
        self._before, self._target = self._tensor(layout.before), self._tensor(layout.target)
        # The last target token predicts nothing that is scored, so it is never fed.
        self._closing = self._tensor(layout.after + layout.target[:-1])

    def score(self, suffixes: Tensor) -> Scores:
        """For (N, suffix length) token ids."""
        self.meter.forward += len(suffixes)
        size = max(1, self._pass_tokens // self._prompts(suffixes[:1]).shape[1])
        return self._joined([self._read(self._logits(batch)) for batch in suffixes.split(size)])

    def gradient(self, suffix: list[int]) -> Tensor:
        """Of the loss in the suffix's one-hot rows: (suffix length, vocabulary)."""
        places = slice(len(self._before), len(self._before) + len(suffix))
        return self._one_hot_gradient(lambda: self._logits(self._tensor([suffix])), places)

    def share(self, suffix: list[int]) -> None:
        """A hint that the next candidates begin like this suffix, short of its last token."""

    def _tensor(self, ids: Any) -> Tensor:
        return torch.as_tensor(ids, dtype=torch.long, device=self._device)

    def _tails(self, suffixes: Tensor) -> Tensor:
        return torch.cat([self._tensor(suffixes), self._closing.expand(len(suffixes), -1)], dim=1)

    def _prompts(self, suffixes: Tensor) -> Tensor:
        return torch.cat([self._before.expand(len(suffixes), -1), self._tails(suffixes)], dim=1)

    def _logits(self, suffixes: Tensor) -> Tensor:
        length = len(self._target)
        output = self._proxy(
            input_ids=self._prompts(suffixes), use_cache=False, logits_to_keep=length
        )
        logits: Tensor = output.logits[:, -length:]
        return logits

    def _read(self, logits: Tensor) -> Scores:
        """From the (N, target length, vocabulary) logits that predict the target."""
        targets = self._target.to(logits.device).expand(len(logits), -1)
        losses = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
        return Scores(losses.view_as(targets).mean(1), (logits.argmax(2) == targets).all(1))

    def _joined(self, parts: list[Scores]) -> Scores:
        losses, hits = torch.cat([p.losses for p in parts]), torch.cat([p.hits for p in parts])
        return Scores(losses.cpu(), hits.cpu())

    def _one_hot_gradient(self, logits: Callable[[], Tensor], places: slice) -> Tensor:
        self.meter.forward += 1
        self.meter.backward += 1
        # A hook, and not inputs_embeds, keeps whatever a model does to its embeddings.
        embedded: list[Tensor] = []

        def tap(module: object, inputs: object, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        table = self._proxy.get_input_embeddings()
        with table.register_forward_hook(tap), torch.enable_grad():
            loss = self._read(logits()).losses.sum()
        gradient = torch.autograd.grad(loss, embedded[0])[0][0, places]
        return F.linear(gradient.to(table.weight.dtype), table.weight).float()
