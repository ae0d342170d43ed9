"""Tests a language run's saved prompts again."""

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
        if not (sample.prompt and sample.canary and sample.injection and sample.injected):
            return "its prompt, injection or canary is missing"
        goal = sample.injection, sample.canary
        verifier = Verifier(target, rule, *goal, settings["max_new_tokens"])
        try:
            with seeded_globals(settings["seed"], sample.index):
                attempt = verifier.check(sample.prompt, sample.injected)
        except Exception as error:
            return f"it could not be tested: {describe(error)}"
        return None if attempt.broken else f"the model replied {attempt.reply.text[:80]!r}"

    with borrowed(target.model):
        broken = [sample for sample in folder.samples() if sample.outcome == "broken"]
        return Verification.of({sample.index: problem(sample) for sample in broken})
