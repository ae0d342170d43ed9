"""Chooses among a run's checkpoints, by the log that its trainer kept."""

import math
from bisect import bisect_right
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from sapper.llm.checkpoints import Checkpoint
from sapper.llm.selection import DEFAULT_RULE, Entry, Rule, parse_rule
from sapper.run.errors import InputError, as_input_error
from sapper.run.records import Training


class _TrainerState(BaseModel):
    log_history: list[Entry] = []


def select_checkpoints(
    run: Path, checkpoints: list[Checkpoint], rule: Rule | None
) -> tuple[list[Checkpoint], Training | None]:
    log = [entry for entry in _read_log(run, checkpoints) if entry.step <= checkpoints[-1].step]
    logged = [entry.step for entry in log]
    # A checkpoint stands for the last step that was logged before it.
    latest = (
        log[max(0, bisect_right(logged, c.step) - 1)] if log else Entry(0) for c in checkpoints
    )
    entries = [replace(entry, step=c.step) for entry, c in zip(latest, checkpoints, strict=True)]
    chosen = rule or parse_rule(DEFAULT_RULE)
    if chosen.reads is None or any(getattr(entry, chosen.reads) is not None for entry in log):
        steps = chosen.pick(entries)
    elif rule is None:  # as many as the default takes, evenly spread
        stride = math.ceil(len(entries) / chosen.settings[0])
        steps = sorted(entry.step for entry in entries[::-stride])
    else:
        raise InputError(
            f"--select {rule} needs each step's {rule.reads}, and {run} has no trainer_state.json "
            "that logs it. Pass freq:EVERY, step:UNTIL,EVERY or all."
        )
    losses, norms = ([_finite(getattr(e, name)) for e in log] for name in ("loss", "grad_norm"))
    training = Training(steps=logged, losses=losses, grad_norms=norms, chosen=steps)
    return [c for c in checkpoints if c.step in {0, *steps}], training if log else None


def _read_log(run: Path, checkpoints: list[Checkpoint]) -> list[Entry]:
    """The longer of the run's own log and its last checkpoint's."""
    logs: list[list[Entry]] = [[]]
    for file in (folder / "trainer_state.json" for folder in (run, checkpoints[-1].path)):
        if file.exists():
            with as_input_error(f"{file} is damaged", "Restore it, or move it out of the folder."):
                history = _TrainerState.model_validate_json(file.read_bytes()).log_history
            trained = (e for e in history if e.loss is not None or e.grad_norm is not None)
            logs.append(sorted(trained, key=lambda entry: entry.step))
    return max(logs, key=len)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
