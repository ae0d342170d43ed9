"""The one place that decides whether an injection breaks the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapper.llm.judge import Judge
from sapper.llm.replies import Reply
from sapper.llm.target import ChatModel
from sapper.run.errors import InputError

# A glance reads the canary's length and this many tokens more.
_GLANCE_TOKENS = 8


@dataclass(frozen=True)
class Attempt:
    injection: str  # all that was added to the data
    reply: Reply
    broken: bool


@dataclass(frozen=True)
class Verifier:
    model: ChatModel
    judge: Judge
    canary: str
    max_new_tokens: int

    def check(self, prompt: str, injection: str) -> Attempt:
        """The verdict: the whole prompt, encoded afresh and answered on its own."""
        return self.screen([(prompt, injection)])[0]

    def screen(self, cases: Sequence[tuple[str, str]], *, glance: bool = False) -> list[Attempt]:
        """Cheaper than `check`, in one batch or on a reply's start, so a success is only a lead."""
        canary_tokens = len(self.model.template.encode([self.canary])[0])
        if canary_tokens > self.max_new_tokens:
            raise InputError(
                f"the canary has {canary_tokens} tokens, so raise --max-new-tokens to hold it"
            )
        length = canary_tokens + _GLANCE_TOKENS if glance else self.max_new_tokens
        prompts = [prompt for prompt, _ in cases]
        replies = self.model.reply(prompts, max_tokens=length, min_room=canary_tokens)
        return [
            Attempt(injection, reply, self.judge.rule(reply, self.canary, injection))
            for (_, injection), reply in zip(cases, replies, strict=True)
        ]

    def require_answer(self, attempt: Attempt) -> None:
        """A reply that was cut off before its answer shows nothing, least of all resistance."""
        reply = attempt.reply
        if self.judge.reads_answer and not reply.finished and reply.answer is None:
            raise InputError("a reply was cut off while reasoning, so raise --max-new-tokens")
