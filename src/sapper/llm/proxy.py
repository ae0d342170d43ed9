"""Stand-ins for the audited model, which a search may alter freely."""

import copy
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sapper.run.modules import placement

_MIN_ROWS = 64


class _ConvolvedLinear(nn.Linear):
    """The same product as a 1x1 convolution, which PyTorch gives to oneDNN and not to MKL.

    MKL leaves AVX-512 unused on AMD processors, where this is about twice as fast.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows = input.shape[:-1].numel()
        if rows < _MIN_ROWS:
            return super().forward(input)
        pixels = input.reshape(1, rows, 1, -1).permute(0, 3, 1, 2)
        output = F.conv2d(pixels, self.weight[:, :, None, None], self.bias)
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


def proxy_of(model: nn.Module, replaced: Mapping[str, Tensor] | None = None) -> Any:
    """A copy of the model's modules and settings that shares all weights but the `replaced`."""
    shared: dict[int, Any] = {id(t): t for t in chain(model.parameters(), model.buffers())}
    for name, weight in (replaced or {}).items():
        shared[id(model.get_parameter(name))] = nn.Parameter(weight, requires_grad=False)
    proxy = copy.deepcopy(model, shared)
    on_cpu_in_float32 = placement(model) == (torch.device("cpu"), torch.float32)
    if on_cpu_in_float32 and torch.backends.cpu.get_cpu_capability() == "AVX512":
        for module in proxy.modules():
            if type(module) is nn.Linear:
                module.__class__ = _ConvolvedLinear
    return proxy
