"""Proxies of a PEFT model with its adapter switched off, scaled or replaced."""

from pathlib import Path
from typing import Any

from peft import load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper

from sapper.llm.proxy import proxy_of
from sapper.run.errors import InputError


def is_lora(model: Any) -> bool:
    return any(isinstance(module, LoraLayer) for module in model.modules())


def is_merged(model: Any) -> bool:
    return any(isinstance(module, BaseTunerLayer) and module.merged for module in model.modules())


def require_unmerged(model: Any) -> None:
    # PEFT unmerges in place when an adapter is switched off, and proxies share those weights.
    if is_merged(model):
        raise InputError("The model's adapter is merged. Call model.unmerge_adapter() first.")


def without_adapter(model: Any) -> Any:
    proxy = proxy_of(model)
    for module in proxy.modules():
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            module.enable_adapters(False)
    return proxy


def with_scale(model: Any, scale: float) -> Any:
    if scale == 0:
        return without_adapter(model)
    proxy = proxy_of(model)
    for module in proxy.modules():
        if isinstance(module, LoraLayer):
            module.scale_layer(scale)
    return proxy


def with_weights(model: Any, checkpoint: Path) -> Any:
    proxy = proxy_of(model)
    weights = load_peft_weights(str(checkpoint), device="cpu")
    # low_cpu_mem_usage assigns the tensors, where the default would overwrite the shared ones.
    loading: Any = set_peft_model_state_dict(
        proxy, weights, adapter_name=proxy.active_adapters[0], low_cpu_mem_usage=True
    )
    if loading.unexpected_keys:
        raise ValueError(f"the model has no {loading.unexpected_keys[0]}")
    return proxy
