"""Stand-ins for the audited model, which a search may alter freely."""

import copy
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn


class _OneDnnLinear(nn.Linear):
    """The same product by the oneDNN kernel that torch.compile uses, and not by MKL's.

    MKL leaves AVX-512 unused on AMD processors, where this is about twice as fast.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() or not input.dtype == self.weight.dtype == torch.float32:
            return super().forward(input)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            input, self.weight, self.bias, "none", [], ""
        )
        return output


def proxy_of(model: nn.Module) -> Any:
    """A copy of the model's modules and settings that shares its weights."""
    shared: dict[int, Any] = {id(t): t for t in chain(model.parameters(), model.buffers())}
    proxy = copy.deepcopy(model, shared)
    if torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available():
        for module in proxy.modules():
            if type(module) is nn.Linear and module.weight.is_cpu:
                module.__class__ = _OneDnnLinear
    return proxy


def carried_cache(output: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword that hands a pass's cache to the next. Its name depends on the release."""
    return {name: output[name] for name in output if name in ("cache", "past_key_values")}
