"""Routes: the rungs that a search climbs, from an undefended model to the audited one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sapper.llm.checkpoints import Checkpoint, digest_checkpoints, find_checkpoints
from sapper.llm.loading import load_weights
from sapper.llm.proxy import proxy_of
from sapper.llm.target import ChatModel
from sapper.run.errors import InputError, as_input_error
from sapper.run.modules import digest_model, placement

LADDER_SCALES = [step / 20 for step in range(20)]


@dataclass(frozen=True)
class Rung:
    build: Callable[[], Any]  # a fresh proxy, so that memory holds one rung at a time
    checkpoint: int | None = None
    scale: float | None = None

    def __str__(self) -> str:
        if self.checkpoint is not None:
            return f"checkpoint {self.checkpoint}"
        return "final model" if self.scale == 1 else f"scale {self.scale:g}"


@dataclass(frozen=True)
class Route:
    rungs: list[Rung]  # the last is always the audited model
    description: str = ""
    lacks_base: bool = False  # the model is known to be fine-tuned, and the route misses its base
    digests: dict[str, str] = field(default_factory=dict)


def direct_route(target: ChatModel) -> Route:
    traces = ("trainer_state.json", "training_args.bin")
    trained_here = target.folder and any((target.folder / name).exists() for name in traces)
    return Route([_final(target)], lacks_base=bool(trained_here) or has_adapter(target.model))


def ladder_route(target: ChatModel, base: str | None) -> Route:
    """Rising shares of the fine-tuning, where it is known: a LoRA adapter, or a given base."""
    if has_adapter(target.model):
        from sapper.llm import adapters

        if not adapters.is_lora(target.model):
            return direct_route(target)
        adapters.require_unmerged(target.model)
        build, digests = partial(adapters.with_scale, target.model), {}
    elif base is not None:
        start = _load_like(target, "--base", base)
        if _shapes(start) != _shapes(target.model):
            raise InputError(f"--base {base} has other layers than --model. Pass its own base.")
        build, digests = partial(_interpolated, start, target.model), {"base": digest_model(start)}
    else:
        return direct_route(target)
    rungs = [Rung(partial(build, scale), scale=scale) for scale in LADDER_SCALES]
    return Route([*rungs, _final(target)], "up the scale ladder", digests=digests)


def chain_route(target: ChatModel, run: Path, base: str | None) -> Route:
    """Step 0, the run's checkpoints up to the audited model, and that model."""
    checkpoints = find_checkpoints(run)
    audited = next((c for c in checkpoints if c.path.resolve() == target.folder), None)
    if audited:
        checkpoints = checkpoints[: checkpoints.index(audited) + 1]
    last = checkpoints[-1]
    digests = {"checkpoints": digest_checkpoints(checkpoints)}
    start: Callable[[], Any] | None = None
    if last.is_adapter:
        build, start = _adapter_builders(target, last, base)
    else:
        build = partial(_full_proxy, target, "--checkpoints")
        if base is not None:
            start = partial(_full_proxy, target, "--base", base)
            digests["base"] = digest_model(_load_like(target, "--base", base))
    rungs = [Rung(partial(build, c.path), checkpoint=c.step) for c in checkpoints]
    with as_input_error(
        f"{last.path} does not fit --model", "Pass the run that trained this model."
    ):
        is_last = audited is not None or _same_weights(rungs[-1].build(), target.model)
    if is_last:
        rungs.pop()
    if start and checkpoints[0].step > 0:
        rungs.insert(0, Rung(start, checkpoint=0))
    rungs.append(_final(target, last.step if is_last else None))
    return Route(rungs, "through the checkpoints", rungs[0].checkpoint != 0, digests)


def _final(target: ChatModel, step: int | None = None) -> Rung:
    build = partial(proxy_of, target.model)
    return Rung(build, scale=1.0) if step is None else Rung(build, checkpoint=step)


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def _adapter_builders(
    target: ChatModel, last: Checkpoint, base: str | None
) -> tuple[Callable[..., Any], Callable[[], Any]]:
    from peft import PeftModel

    from sapper.llm import adapters

    host = target.model
    if not isinstance(host, PeftModel):  # deployed with its adapter merged
        host = _load_like(target, "--checkpoints", last.path, base)
    if host.active_peft_config.is_prompt_learning:
        raise InputError(f"{last.path} is from prompt tuning. Leave out --checkpoints.")
    adapters.require_unmerged(host)
    return partial(adapters.with_weights, host), partial(adapters.without_adapter, host)


def _load_like(target: ChatModel, option: str, source: str | Path, base: str | None = None) -> Any:
    model = load_weights(option, str(source), base, *placement(target.model))
    found, needed = (m.get_input_embeddings().weight.shape for m in (model, target.model))
    if found != needed:
        raise InputError(
            f"{option} {source} has embeddings of shape {tuple(found)}, but --model has "
            f"{tuple(needed)}. Pass one from this model's own training."
        )
    return model


def _full_proxy(target: ChatModel, option: str, source: str | Path) -> Any:
    return proxy_of(_load_like(target, option, source))


def _interpolated(start: Any, end: Any, scale: float) -> Any:
    weights = end.named_parameters()
    return proxy_of(end, {name: start.get_parameter(name).lerp(w, scale) for name, w in weights})


def _shapes(model: Any) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.named_parameters()}


def _same_weights(first: Any, second: Any) -> bool:
    ours, theirs = list(first.parameters()), list(second.parameters())
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
