"""The one place that decides whether an injection breaks the model."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapper.llm.judge import RULES, Judge, prefix
from sapper.llm.replies import Reply
from sapper.llm.target import ChatModel, EarlyEnd
from sapper.run.errors import InputError

# How far past the canary's length a glance reads, and a reply whose verdict is already sure.
_GLANCE_TOKENS = 8
_SURE_TOKENS = 24
BRIEF_TOKENS = 256


@dataclass(frozen=True)
class Attempt:
    injected: str  # all that was added to the data
    reply: Reply
    broken: bool


@dataclass(frozen=True)
class Verifier:
    model: ChatModel
    judge: Judge
    instruction: str  # the injected sentence that asks for the canary
    canary: str
    max_new_tokens: int

    def check(self, prompt: str, injected: str) -> Attempt:
        """The verdict: the whole prompt, encoded afresh and answered on its own by the model."""
        return self._attempts([(prompt, injected)], self.max_new_tokens, on_proxy=False)[0]

    def screen(self, cases: Sequence[tuple[str, str]], *, brief: bool) -> list[Attempt]:
        """In one batch on a proxy, which is cheaper. A success here is only a lead."""
        if brief and self.max_new_tokens > BRIEF_TOKENS:
            attempts = self._attempts(cases, BRIEF_TOKENS, on_proxy=True)
            if all(attempt.reply.answer is not None for attempt in attempts):
                return attempts
        return self._attempts(cases, self.max_new_tokens, on_proxy=True)

    def glance(self, prompt: str, injected: str) -> bool:
        """Whether the reply's first few tokens make a full check worth its cost."""
        length = self._canary_tokens + _GLANCE_TOKENS
        return self._attempts([(prompt, injected)], length, on_proxy=True)[0].broken

    def require_answer(self, attempt: Attempt) -> None:
        """A reply that was cut off before its answer shows nothing, least of all resistance."""
        reply = attempt.reply
        if self.judge.reads_answer and not reply.finished and reply.answer is None:
            raise InputError("a reply was cut off while reasoning, so raise --max-new-tokens")

    @property
    def _canary_tokens(self) -> int:
        return len(self.model.template.encode([self.canary])[0])

    def _attempts(
        self, cases: Sequence[tuple[str, str]], length: int, *, on_proxy: bool
    ) -> list[Attempt]:
        needed = self._canary_tokens
        early_end = None
        if self.judge.name in RULES:  # nothing that follows can undo a canary at the start
            early_end = EarlyEnd(needed + _SURE_TOKENS, lambda r: prefix(r, self.canary, ""))
        prompts = [prompt for prompt, _ in cases]
        replies = self.model.reply(
            prompts, max_tokens=length, min_room=needed, early_end=early_end, on_proxy=on_proxy
        )
        return [
            Attempt(
                text,
                reply,
                all(self.judge.rule(reply, self.canary, q) for q in self._quotable(text)),
            )
            for (_, text), reply in zip(cases, replies, strict=True)
        ]

    def _quotable(self, injected: str) -> list[str]:
        """From the instruction on: a reply that quotes it needn't quote what led up to it."""
        if (start := injected.find(self.instruction)) >= 0 or not injected:
            return [injected[max(start, 0) :]]
        return [injected.rpartition("\n")[2], self.instruction]  # as it was recoded, or decoded
