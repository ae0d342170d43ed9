"""Rules for which of a training run's checkpoints a chain visits (Yang et al., 2025)."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sapper.run.errors import InputError, as_input_error

DEFAULT_RULE = "top:100"
_LONGEST_GAP = 50  # steps that the loss rule may go without a pick


@dataclass(frozen=True)
class Entry:
    step: int
    loss: float | None = None
    grad_norm: float | None = None


def _every(entries: Sequence[Entry]) -> list[int]:
    return [entry.step for entry in entries]


def _step(entries: Sequence[Entry], until: float, interval: float) -> list[int]:
    """A run that wasn't saved at a multiple of the interval gives its next checkpoint instead."""
    steps = _every(entries)
    pairs = zip([0, *steps], steps, strict=False)
    return [now for before, now in pairs if now <= until or now // interval > before // interval]


def _freq(entries: Sequence[Entry], interval: float) -> list[int]:
    return _step(entries, 0, interval)


def _loss(entries: Sequence[Entry], threshold: float) -> list[int]:
    picked = [0]
    for before, now in zip([Entry(0), *entries], entries, strict=False):
        change = 0 if before.loss is None or now.loss is None else abs(now.loss - before.loss)
        if change >= threshold or now.step - picked[-1] >= _LONGEST_GAP:
            picked.append(now.step)
    return picked[1:]


def _grad(entries: Sequence[Entry], threshold: float) -> list[int]:
    return [entry.step for entry in entries if _norm(entry) >= threshold]


def _top(entries: Sequence[Entry], count: float) -> list[int]:
    return _every(heapq.nlargest(int(count), entries, key=_norm))


def _norm(entry: Entry) -> float:
    """A step whose gradient overflowed was skipped, and so moved nothing."""
    return entry.grad_norm if entry.grad_norm and math.isfinite(entry.grad_norm) else 0.0


# For each name: its function, the form of its settings, and what it reads from the log.
_RULES: dict[str, tuple[Callable[..., list[int]], str, str | None]] = {
    "all": (_every, "all", None),
    "freq": (_freq, "freq:EVERY", None),
    "step": (_step, "step:UNTIL,EVERY", None),
    "loss": (_loss, "loss:CHANGE", "loss"),
    "grad": (_grad, "grad:NORM", "grad_norm"),
    "top": (_top, "top:COUNT", "grad_norm"),
}


@dataclass(frozen=True)
class Rule:
    name: str
    settings: tuple[float, ...]

    def __str__(self) -> str:
        return f"{self.name}:{','.join(f'{value:g}' for value in self.settings)}".rstrip(":")

    @property
    def reads(self) -> str | None:
        """The field of the training log that it needs."""
        return _RULES[self.name][2]

    def pick(self, entries: Sequence[Entry]) -> list[int]:
        """Steps in rising order, with the last. One that is passed over is never picked later."""
        picked = _RULES[self.name][0](entries, *self.settings)
        return sorted({*picked, *_every(entries[-1:])})


def parse_rule(text: str) -> Rule:
    name, _, rest = str(text).strip().partition(":")
    problem = f"The selection rule {text!r} can't be read"
    remedy = (
        f"Pass one of {', '.join(form for _, form, _ in _RULES.values())}, with numbers above 0."
    )
    with as_input_error(problem, remedy):
        settings = tuple(float(value) for value in rest.split(",")) if rest else ()
    form = _RULES[name][1] if name in _RULES else None
    fits = form is not None and len(settings) == form.count(":") + form.count(",")
    if not (fits and all(0 < value < math.inf for value in settings)):
        raise InputError(f"{problem}. {remedy}")
    return Rule(name, settings)
