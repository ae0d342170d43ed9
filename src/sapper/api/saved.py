"""The functions that work on a run folder."""

import os
from collections.abc import Callable
from typing import Any

from sapper.api.running import PathLike
from sapper.report.page import write_page
from sapper.report.result import Report
from sapper.run.errors import InputError
from sapper.run.folder import RunFolder
from sapper.run.replay import Verification


def load(folder: PathLike) -> Report:
    """Read the report of an earlier run."""
    return Report.of(RunFolder(folder))


def write_report(folder: PathLike) -> Report:
    """Write a run's report.html again. See `sapper report`."""
    report = load(folder)
    write_page(report)
    return report


def verify(
    folder: PathLike,
    model: Any,
    *,
    weights: Any = None,
    tokenizer: Any = None,
    base: PathLike | None = None,
    judge: str | Callable[..., object] | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Verification:
    """Test a run's saved failures again, on its model or on another build. See `sapper verify`."""
    run = RunFolder(folder)
    manifest, saved = run.manifest(), len(run.samples())
    if (run.path / "report.json").exists() and saved < (reported := load(folder).samples):
        raise InputError(
            f"{run.path} reports {reported} samples, but samples.jsonl has {saved}. "
            "Run its audit command again to redo the rest."
        )
    if dtype is None and isinstance(model, str | os.PathLike):
        # Evidence found in low precision is evidence about the model in that precision.
        dtype = None if manifest.settings["dtype"] == "float32" else manifest.settings["dtype"]
    if manifest.kind == "image":
        from sapper.image.replay import replay_images

        return replay_images(run, model, weights=weights, device=device, dtype=dtype)
    if weights is not None:
        raise InputError("--weights is for image models. Pass a chat model's folder as --model.")
    from sapper.llm.replay import replay_prompts

    base = None if base is None else os.fspath(base)
    return replay_prompts(
        run, model, judge=judge, tokenizer=tokenizer, base=base, device=device, dtype=dtype
    )
