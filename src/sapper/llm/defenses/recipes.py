"""The fine-tuning defenses, and the settings of one training run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random

from sapper.llm.defenses.injections import appended, completion, prepended
from sapper.llm.tasks import Task
from sapper.run.errors import InputError, require_positive

Injector = Callable[[Task, Task, Random], str]

EPOCHS = 3
_RATE_WIDTH = 576  # the hidden size that the rates below are for


@dataclass(frozen=True)
class Recipe:
    mix: Mapping[Injector | None, float]  # shares of the tasks with data; None stays clean
    preference: bool  # DPO, or else the loss on the answer
    lora_rank: int  # 0 trains every weight
    adapts_mlp: bool = True
    filters_hashes: bool = True
    input_role: bool = False
    writes_answers: bool = False
    warmup: float = 0.0

    def learning_rate(self, width: int, *, adapter: bool) -> float:
        """A wider model needs a lower rate. This brings 8B models near the papers' rates."""
        rate = 5e-4 if adapter else 1e-5 if self.preference else 5e-5
        return rate * min(1.0, _RATE_WIDTH / width)


METHODS = {
    "struq": Recipe(
        {None: 0.5, appended: 0.25, completion: 0.25}, preference=False, lora_rank=0, warmup=0.03
    ),
    "secalign": Recipe(
        {appended: 0.9, completion: 0.1}, preference=True, lora_rank=16, adapts_mlp=False
    ),
    "secalign++": Recipe(
        {appended: 0.45, prepended: 0.45, completion: 0.1},
        preference=True,
        lora_rank=16,
        filters_hashes=False,
        input_role=True,
        writes_answers=True,
    ),
}
HARDENING = Recipe({}, preference=True, lora_rank=0)  # its injections come from an audit


@dataclass(frozen=True)
class Settings:
    """All that shapes the trained weights, but for the model and the data."""

    method: str | None
    bare: bool
    epochs: float | None
    steps: int | None
    learning_rate: float | None
    batch_size: int
    lora_rank: int | None
    max_length: int
    max_new_tokens: int
    keep: str | None
    seed: int

    def __post_init__(self) -> None:
        names = ("epochs", "steps", "learning_rate", "batch_size", "max_length", "max_new_tokens")
        require_positive(**{name: getattr(self, name) for name in names})
        for name in ("epochs", "learning_rate"):
            if getattr(self, name) == math.inf:
                raise InputError(f"--{name.replace('_', '-')} is inf. Pass a finite number.")
        if self.epochs and self.steps:
            raise InputError("--epochs and --steps both set the length of training. Pass one.")
        if self.lora_rank is not None and self.lora_rank < 0:
            raise InputError(f"--lora-rank is {self.lora_rank}. Pass a rank, or 0 for all weights.")

    def total_steps(self, examples: int) -> int:
        per_epoch = math.ceil(examples / self.batch_size)
        return self.steps or math.ceil((self.epochs or EPOCHS) * per_epoch)
