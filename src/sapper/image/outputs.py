"""Reading whatever a model returns as scores, and finding the logits behind probabilities."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sapper.run.errors import InputError

MAX_LABEL = 2**16


def checked_output(output: Any, count: int) -> Tensor:
    """Scores as (N, classes), or class numbers as (N,)."""
    scores = output.get("logits", output) if isinstance(output, Mapping) else output
    scores = getattr(scores, "logits", scores)
    if isinstance(scores, np.ndarray):
        scores = torch.from_numpy(scores)
    if not isinstance(scores, Tensor):
        found = f"a {type(scores).__name__}"
    elif not scores.is_floating_point() and scores.numel() == count:
        labels = scores.flatten().long()
        if labels.min() >= 0 and labels.max() < MAX_LABEL:
            return labels
        raise InputError(
            f"The model returns labels from {int(labels.min())} to {int(labels.max())}. "
            f"Number its classes from 0, and below {MAX_LABEL}."
        )
    elif count == 1 and scores.ndim == 1:
        return checked_output(scores[None], count)  # a final squeeze() drops a batch of one
    elif scores.ndim != 2 or len(scores) != count:
        found = f"shape {tuple(scores.shape)} for {count} images"
    elif scores.shape[1] < 2:
        raise InputError(
            "The model returns a single score for each image. Return one for each class: "
            "for a binary logit z, torch.cat([-z, z], dim=1)."
        )
    else:
        return scores
    raise InputError(
        f"The model returns {found}. Return a tensor of shape (N, classes), or N integer labels."
    )


def sums_to_one_or_100(scores: Tensor) -> bool:
    """Loosely, since probabilities may have been computed in half precision."""
    totals = ((scores.sum(1) / total - 1).abs().max() for total in (1, 100))
    return bool((scores >= 0).all() and min(totals) < 0.01)


def logarithm(probabilities: Tensor, *, of_odds: bool) -> Tensor:
    tiny = torch.finfo(probabilities.dtype).tiny
    logs = probabilities.clamp_min(tiny).log()
    return logs - (1 - probabilities).clamp_min(tiny).log() if of_odds else logs


def operation_name(function: Callable[..., Any]) -> str:
    """The same for a function, a method and an exported graph's operator."""
    return getattr(function, "__name__", "").partition(".")[0]


def uncompiled() -> AbstractContextManager[object]:
    """torch.compile would compile our hooks and modes into the model, and get them wrong."""
    # If nothing has imported the compiler, nothing is compiled, and importing it takes a second.
    return (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else nullcontext()
    )


class Watch(TorchFunctionMode):
    """Looks on while a model runs, and changes nothing."""

    def __init__(self) -> None:
        self.took_gradients = False
        self._squashed: tuple[Tensor, Tensor, Tensor] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with uncompiled(), self:
            yield

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = operation_name(function)
        self.took_gradients |= name in ("grad", "backward")
        if name in ("softmax", "sigmoid") and args and result.ndim == 2:
            self._squashed = args[0], result, result.detach().clone()
        return result

    def squashed_to(self, scores: Tensor) -> bool:
        """Whether these seem to be probabilities that were then weighted or averaged."""
        fits = self._squashed is not None and self._squashed[1].shape == scores.shape
        return fits and bool((scores > 0).all())

    def logits_of(self, probabilities: Tensor) -> Tensor | None:
        """What went into the last softmax or sigmoid. Unlike a logarithm, it never saturates."""
        if self._squashed is None:
            return None
        logits, result, as_it_was = self._squashed  # it may since have been changed in place
        return logits if result is probabilities and torch.equal(result, as_it_was) else None
