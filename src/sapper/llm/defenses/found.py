"""Reads the injections that a language audit found."""

import os

from sapper.llm.defenses.examples import Found
from sapper.run.errors import InputError
from sapper.run.folder import RunFolder


def read_found(run: str | os.PathLike[str], *, bare: bool) -> list[Found]:
    """A task that held gives its best attempt, so that a weaker audit can serve as a control.

    A static injection gives its bare instruction, since the next audit tests with that wording.
    """
    folder = RunFolder(run)
    if folder.manifest().kind != "llm":
        raise InputError(f"--from-run {run} is not a language audit. Pass the --out of one.")
    found = [
        Found(text, sample.canary)
        for sample in folder.samples()
        if sample.outcome in ("broken", "held")
        and sample.canary
        and (text := sample.injected if sample.suffix and not bare else sample.injection)
    ]
    if not found:
        raise InputError(f"--from-run {run} holds no injections. Let that audit finish some tasks.")
    return found
