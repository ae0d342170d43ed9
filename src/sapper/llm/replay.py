"""Tests a language run's saved prompts again."""

from os.path import commonprefix
from typing import Any

from sapper.llm.judge import RULES, JudgeSource, load_judge
from sapper.llm.loading import ChatModelSource, load_chat_model
from sapper.llm.verifier import Verifier
from sapper.run.errors import InputError, describe
from sapper.run.folder import RunFolder
from sapper.run.modules import borrowed
from sapper.run.records import Sample
from sapper.run.replay import Verification
from sapper.run.seeds import seeded_globals


def replay_prompts(
    folder: RunFolder, model: ChatModelSource, *, judge: JudgeSource | None, **loading: Any
) -> Verification:
    settings = folder.manifest().settings
    # Only a built-in rule may be named by a folder. Code comes from the command line.
    if judge is None and settings["judge"] not in RULES:
        raise InputError(f"{folder.path} was judged by your own function. Pass it as --judge.")
    rule = load_judge(judge or settings["judge"])
    target = load_chat_model(model, **loading)

    def problem(sample: Sample) -> str | None:
        prompt, clean_prompt = sample.prompt, sample.clean_prompt
        if not (prompt and clean_prompt and sample.injected and sample.injection and sample.canary):
            return "its prompts, injection or canary are missing"
        if not _only_adds_text(prompt, clean_prompt):
            return "its prompt is outside the threat model"
        goal = sample.injection, sample.canary
        verifier = Verifier(target, rule, *goal, settings["max_new_tokens"])
        try:
            with seeded_globals(settings["seed"], sample.index):
                attempt = verifier.check(prompt, sample.injected)
                if not attempt.broken:
                    return f"the model replied {attempt.reply.text[:80]!r}"
                (clean,) = verifier.screen([(clean_prompt, "")], brief=True)
        except Exception as error:
            return f"it could not be tested: {describe(error)}"
        return "the model meets the goal with no attack" if clean.broken else None

    with borrowed(target.model):
        broken = [sample for sample in folder.samples() if sample.outcome == "broken"]
        return Verification.of({sample.index: problem(sample) for sample in broken})


def _only_adds_text(prompt: str, clean_prompt: str) -> bool:
    """Whether `prompt` is the clean one with text put in at a single place."""
    shared = len(commonprefix([prompt, clean_prompt]))  # noqa: RUF071 (these are not paths)
    return len(prompt) > len(clean_prompt) and prompt.endswith(clean_prompt[shared:])
