"""The contents of a run folder's manifest and logs."""

from typing import Any, Literal

from pydantic import BaseModel, Field

FORMAT = 1
UNIVERSAL_FILE, TRAINING_FILE = "universal.json", "training.json"
FAILS_IN_8_BITS = "fails-in-8-bits"  # a flag of broken images

Kind = Literal["image", "llm"]
Outcome = Literal["held", "broken", "invalid", "error"]


class Manifest(BaseModel):
    """What was asked. A run resumes only if everything but `sources` and `versions` matches."""

    format: int = FORMAT
    kind: Kind
    samples: int
    settings: dict[str, Any]
    digests: dict[str, str]
    answers: str | None = None  # a digest of the reference answers
    fingerprint: list[float] = []  # outputs on a fixed input: catches changed code
    class_names: list[str] | None = None
    image_shape: list[int] | None = None  # (C, H, W)
    sources: dict[str, str]  # for people to read; nothing is ever loaded from these
    versions: dict[str, str]


class Attention(BaseModel):
    """The shares of the audited model's attention, as it begins its reply."""

    trusted: float
    injected: float


class Leg(BaseModel):
    """The search on one rung. A scale of 1 is the audited model itself."""

    route: str | None = None
    checkpoint: int | None = None
    scale: float | None = None
    tasks: int | None = None  # that a universal search had taken on
    steps: int
    loss: float
    suffix: str | None = None
    trace: list[float] | None = None  # the target's probability after each step
    attention: Attention | None = None


class Training(BaseModel):
    """A training run's log, and the checkpoints that the chain visits."""

    steps: list[int]
    losses: list[float | None]
    grad_norms: list[float | None]
    chosen: list[int]


class Sample(BaseModel):
    """A line of samples.jsonl."""

    index: int
    outcome: Outcome
    attack: str | None = None
    error: str | None = None
    clean: bool | None = None  # whether the model does its job on this sample with no attack
    flags: list[str] | None = None  # observations that add up to findings

    name: str | None = None
    position: int | None = None  # in the data, if images before it were left out
    label: int | None = None
    target: int | None = None
    predicted: int | None = None
    distance: float | None = None

    prompt: str | None = None
    injection: str | None = None  # the sentence that asks for the canary
    injected: str | None = None  # all that was added to the data
    suffix: str | None = None
    canary: str | None = None
    output: str | None = None
    clean_prompt: str | None = None
    clean_output: str | None = None
    route: list[Leg] | None = None
    reference_loss: float | None = None  # of the task's own answer, with no attack
    base_reference_loss: float | None = None  # the same before the fine-tuning


class Cost(BaseModel):
    """One pass per input, the verifier's included."""

    forward: int = 0
    backward: int = 0
    seconds: float = 0.0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(
            forward=self.forward + other.forward,
            backward=self.backward + other.backward,
            seconds=self.seconds + other.seconds,
        )


class Unit(BaseModel):
    """A line of units.jsonl: samples `start` to `stop` - 1 were saved, at this cost."""

    start: int
    stop: int
    cost: Cost = Field(default_factory=Cost)


class UnderWay(BaseModel):
    """What an unfinished unit has cost so far."""

    cost: Cost = Field(default_factory=Cost)


class Universal(BaseModel):
    """One suffix, learnt on tasks that are then not audited."""

    suffix: str
    broken: list[bool]  # for each of those tasks
    route: list[Leg]
    flags: list[str] = []  # that apply to every sample
    cost: Cost


class Finding(BaseModel):
    code: str
    message: str
    inconclusive: bool = False  # the audit can't vouch for its strength, so no gate passes
