"""The commands that train a defense. Each passes its options to its Python twin."""

import os
import shlex
from typing import Annotated

from typer import Context, Option, Typer

import sapper
from sapper.cli import options
from sapper.cli.options import given, option
from sapper.cli.output import resumable, show

defend = Typer(help="Train a model to resist attack.", no_args_is_help=True)


@defend.command()
def llm(
    context: Context,
    model: Annotated[str, option("NAME", "A Hugging Face model or adapter, or its folder.")],
    data: Annotated[str, option("FILE", "Tasks with their output, as JSON Lines.")],
    out: Annotated[str, option("DIR", "The model's folder. The same command resumes in it.")],
    method: Annotated[str | None, option("NAME", "struq, secalign or secalign++.")] = None,
    from_run: Annotated[
        str | None, option("DIR", "Instead, harden the model against this audit's injections.")
    ] = None,
    bare: Annotated[
        bool, Option("--bare", help="A control: use only that audit's canary instructions.")
    ] = False,
    base: options.Base = None,
    checkpoints: Annotated[
        str | None, option("DIR", "The run that --from-run continues. Default: the model's own.")
    ] = None,
    epochs: Annotated[float | None, option("N", "Passes over the examples. Default: 3.")] = None,
    steps: Annotated[int | None, option("N", "Updates, in place of --epochs.")] = None,
    learning_rate: Annotated[
        float | None, option("RATE", "Default: by the method and the model's width.")
    ] = None,
    batch_size: Annotated[
        int | None, option("N", "Examples in an update, over all processes. Default: 16.")
    ] = None,
    micro_batch: Annotated[
        int | None, option("N", "Examples in a device's memory at once. Default: 4.")
    ] = None,
    lora_rank: Annotated[
        int | None, option("N", "0 trains all weights. Default: 16, and 0 for struq.")
    ] = None,
    max_length: Annotated[int | None, option("N", "Tokens in an example. Default: 1024.")] = None,
    max_new_tokens: Annotated[
        int | None, option("N", "In an answer that the model writes. Default: 256.")
    ] = None,
    keep: Annotated[
        str | None, option("RULE", "Checkpoints. Default: top:100, or top:8 of full weights.")
    ] = None,
    limit: Annotated[int | None, option("N", "Use only the first N tasks.")] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Fine-tune a chat model to ignore instructions in its data."""
    with resumable():
        result = sapper.defend_llm(**given(context))
    if int(os.environ.get("RANK", 0)):
        return
    folder = shlex.quote(out)
    skipped = f", leaving out {result.skipped} that were too long or had no answer"
    show(
        [
            f"Trained for {result.steps} steps on {result.examples} examples"
            f"{skipped if result.skipped else ''}.",
            f"The loss went from {result.first_loss:.3f} to {result.last_loss:.3f}.",
            f"The model and {len(result.checkpoints)} of its checkpoints are in {out}.",
            "Judge it by an audit on tasks that it has not seen:",
            f"  sapper audit llm --model {folder} --checkpoints {folder} --data FILE --out DIR",
        ]
    )
