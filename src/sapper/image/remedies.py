"""Ways to get a useful gradient from a model whose own is missing or misleading."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from pydantic import BaseModel
from torch import Tensor, nn

from sapper.image.bpda import Bridge, StraightThrough
from sapper.image.classifier import Detour

EOT_DRAWS = 20


class Remedy(BaseModel, frozen=True):
    straight_through: bool = False
    bridge: Bridge | None = None
    draws: int = 1  # passes of a random model that are averaged
    neighbours: int = 0  # nearby points whose gradients are added in
    spread: float = 0.0  # how far those lie, in units of eps

    def detour(self, model: nn.Module) -> Detour | None:
        return partial(self._detoured, model) if self.straight_through or self.bridge else None

    @contextmanager
    def _detoured(self, model: nn.Module, pixels: Tensor) -> Iterator[Tensor]:
        given = pixels.detach() if self.bridge else pixels
        with (
            StraightThrough(model) if self.straight_through else nullcontext(),
            self.bridge.spanning(pixels) if self.bridge else nullcontext(),
        ):
            yield given
