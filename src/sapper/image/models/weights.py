"""Finds the state dict in --weights that fits a model, and loads all of it or fails."""

import argparse
import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from sapper.run.errors import InputError, as_input_error

Weights = str | os.PathLike[str] | Mapping[str, Any] | None
State = dict[str, Any]

_SAVE = "torch.save(model.state_dict(), FILE)"
_REMEDY = f"Pass a .safetensors file, or one written by {_SAVE}."


class Checkpoint:
    def __init__(self, weights: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        is_file = isinstance(weights, str | os.PathLike)
        self._source = f"--weights {weights}" if is_file else "weights="
        contents = self._read(Path(weights)) if isinstance(weights, str | os.PathLike) else weights
        self._states = dict(_state_dicts(contents, ""))
        self.aliases: dict[str, str] = {}  # other names for the model's tensors, to its own
        if not self._states:
            raise InputError(f"{self._source} holds no state dict. {_REMEDY}")

    def rows(self, name: str) -> int | None:
        """The length of the tensor with this name, under any prefix."""
        for state in self._states.values():
            for key, tensor in state.items():
                if f".{key}".endswith(f".{name}"):
                    return len(tensor)
        return None

    def load_into(self, module: nn.Module) -> None:
        """After an error the module is fit only to be thrown away."""
        names = list(module.state_dict())
        states = {
            place: _renamed(state, names, self.aliases) for place, state in self._states.items()
        }
        problems = {place: _try_loading(module, state) for place, state in states.items()}
        fitting = [place for place, problem in problems.items() if not problem]
        if not fitting:
            nearest = max(states, key=lambda place: len(states[place].keys() & names))
            raise InputError(
                f"{self._source}{nearest} does not fit the model: {problems[nearest]}. "
                "Pass the weights of this architecture, or the --model that they were trained in."
            )
        first, *others = (states[place] for place in fitting)
        if not all(_equal(first, other) for other in others):
            raise InputError(
                f"{self._source} holds different weights that fit, under {' and '.join(fitting)}. "
                f"Save those that you deploy alone: torch.save(checkpoint{fitting[-1]}, FILE)."
            )
        _try_loading(module, first)  # a later candidate may have overwritten some

    def _read(self, file: Path) -> object:
        if not file.is_file():
            raise InputError(f"{self._source} is not a file. {_REMEDY}")
        with as_input_error(f"{self._source} can't be read", _REMEDY):
            if file.suffix == ".safetensors":
                return load_file(file)
            try:
                # Training scripts often save their options beside the weights.
                with torch.serialization.safe_globals([argparse.Namespace]):
                    return torch.load(file, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError as error:  # torch's message advises the unsafe way
                raise InputError(
                    f"{self._source} is not a file of plain tensors. Other objects, such as a "
                    f"whole pickled model, could run code and are not loaded. {_REMEDY}"
                ) from error


def _state_dicts(contents: object, place: str) -> Iterator[tuple[str, State]]:
    """Every mapping of names to tensors, with the subscripts that lead to it."""
    if not isinstance(contents, Mapping) or not all(isinstance(key, str) for key in contents):
        return
    if any(isinstance(value, Tensor) for value in contents.values()):
        yield place, dict(contents)
    for key, value in contents.items():
        yield from _state_dicts(value, f"{place}[{key!r}]")


def _renamed(state: State, names: list[str], aliases: dict[str, str]) -> State:
    """Under the model's names, whichever of the two was compiled or wrapped in another module."""
    own = {name.replace("_orig_mod.", ""): name for name in names}
    while own and all(name.startswith("module.") for name in own):
        own = {name.removeprefix("module."): original for name, original in own.items()}
    own = aliases | own
    forms = [{key.replace("_orig_mod.", ""): value for key, value in state.items()}]
    while len({key.partition(".")[:2] for key in forms[-1]}) == 1 and "." in min(forms[-1]):
        forms.append({key.partition(".")[2]: value for key, value in forms[-1].items()})
    best = max(forms, key=lambda form: len(form.keys() & own.keys()))
    return {own.get(key, key): value for key, value in best.items()}


def _try_loading(module: nn.Module, state: State) -> str:
    """What is wrong with the state dict, or nothing."""
    own = module.state_dict(keep_vars=True)
    # Checked here as torch lists every such tensor, over many lines.
    for name, wanted in own.items():
        if isinstance(wanted, Tensor) and name in state and not nn.parameter.is_lazy(wanted):
            found = tuple(getattr(state[name], "shape", ()))
            if found != wanted.shape:
                return f"{name} has shape {found}, where the model has {tuple(wanted.shape)}"
    with as_input_error("--weights can't be loaded into the model", _REMEDY):
        missing, unexpected = module.load_state_dict(state, strict=False)
    loaded = {id(own[name]) for name in state.keys() & own.keys()}
    missing = [name for name in missing if id(own.get(name)) not in loaded]  # tied: saved once
    problems = (("it lacks", missing), ("the model has no", unexpected))
    return ", and ".join(f"{problem} {_some(keys)}" for problem, keys in problems if keys)


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def _equal(first: State, second: State) -> bool:
    tensors = (key for key in first.keys() & second.keys() if isinstance(first[key], Tensor))
    return all(torch.equal(first[key], second[key]) for key in tensors)
