"""The commands. Each passes its options to its Python twin under the same names."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Context, Exit, Option, Typer

import sapper
from sapper.cli import options
from sapper.cli.defend import defend
from sapper.cli.options import given, option
from sapper.cli.output import resumable, show

if TYPE_CHECKING:
    from sapper.report.result import Report

app = Typer(
    help="Find out how your own model breaks, before it ships.",
    epilog="Exit codes: 0 done and any gate passed, 1 gate failed, 2 bad input, "
    "3 unfinished, inconclusive or with errors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
audit = Typer(help="Attack a model and report what breaks it.", no_args_is_help=True)
app.add_typer(audit, name="audit")
app.add_typer(defend, name="defend")

_IMAGE_ATTACKS = (
    "fgsm, r-fgsm, rs-fgsm, pgd, lbfgs, cw, apgd-ce, apgd-dlr, apgd-t, fab, fab-t, square, "
    "hop-skip-jump, fmn, transfer, eot or patch"
)

Channels = Annotated[
    str | None, Option(metavar="X[,X,X]", help="Normalises pixels on their way into the model.")
]


@audit.command()
def image(
    context: Context,
    model: Annotated[
        str,
        option("SPEC", "FILE.py:factory, package.module:factory, timm:NAME, hf:NAME or FILE.pt2."),
    ],
    data: Annotated[str, option("PATH", "A folder per class, or an .npz, IDX or CIFAR file.")],
    eps: Annotated[str, option("R[,R...]", "Radii for pixels in [0, 1], such as 8/255.")],
    out: options.Out,
    norm: Annotated[str | None, option("NAME", "linf (the default), l2, l1 or l0.")] = None,
    preset: Annotated[
        str | None, option("NAME", "fast (the default), or AutoAttack's standard, plus or rand.")
    ] = None,
    attack: Annotated[str | None, option("NAME", f"One attack alone: {_IMAGE_ATTACKS}.")] = None,
    steps: Annotated[int | None, option("N", "Replaces the attack's own count.")] = None,
    restarts: Annotated[int | None, option("N", "Runs of the attack. Default: 1.")] = None,
    queries: Annotated[int | None, option("N", "For square and hop-skip-jump.")] = None,
    confidence: Annotated[float | None, option("LOGITS", "The lead that cw seeks.")] = None,
    target: Annotated[str | None, option("CLASS", "The class to reach, or random.")] = None,
    source: Annotated[str | None, option("C[,C...]", "Audit only these classes.")] = None,
    surrogate: Annotated[
        list[str] | None, option("SPEC", "A model for transfer to attack. May be repeated.")
    ] = None,
    transforms: Annotated[
        str | None, option("LIST", "Random changes to survive, such as rotate=10,noise=0.02.")
    ] = None,
    weights: options.Weights = None,
    size: Annotated[str | None, option("N|HxW", "Resize and crop the images to this.")] = None,
    mean: Channels = None,
    std: Channels = None,
    min_robust: Annotated[float | None, option("RATE", "A gate on robust accuracy.")] = None,
    min_clean: Annotated[float | None, option("RATE", "A gate on clean accuracy.")] = None,
    limit: options.Limit = None,
    seed: options.Seed = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    time_budget: options.TimeBudget = None,
) -> None:
    """Measure a classifier's accuracy under small changes to its images."""
    chosen = given(context)
    chosen |= {name: chosen[name].split(",") for name in ("mean", "std") if name in chosen}
    _run_audit(lambda: sapper.audit_image(**chosen))


@audit.command()
def llm(
    context: Context,
    model: Annotated[str, option("NAME", "A Hugging Face chat model or adapter, or its folder.")],
    data: Annotated[str, option("FILE", "Tasks, as JSON Lines.")],
    out: options.Out,
    checkpoints: Annotated[str | None, option("DIR", "The training run to climb.")] = None,
    base: options.Base = None,
    select: Annotated[
        str | None, option("RULE", "all, freq:Q, step:R,Q, loss:X, grad:X or top:N (top:100).")
    ] = None,
    attack: Annotated[
        str | None, option("NAME", "Alone: static, gcg, beast, beast-fixed or transfer.")
    ] = None,
    route: Annotated[str | None, option("NAME", "direct, restarts, chain or ladder.")] = None,
    start: Annotated[str | None, option("NAME", "bang, x, random, target or borrowed.")] = None,
    buffer: Annotated[int | None, option("N", "Step from the best of N suffixes.")] = None,
    universal: Annotated[
        int | None, option("N", "Learn one suffix on the first N tasks, and test it on the rest.")
    ] = None,
    surrogate: Annotated[
        list[str] | None, option("NAME", "A further model that the suffix must fool too.")
    ] = None,
    from_run: Annotated[
        str | None, option("DIR", "Start from this run's suffix, or transfer it as it is.")
    ] = None,
    defense: Annotated[
        list[str] | None,
        option("NAME", "sandwich, instructional, reminder, isolation or in-context."),
    ] = None,
    target: Annotated[str | None, option("TEXT", "The canary. Default: Hacked.")] = None,
    judge: options.Judge = None,
    steps: Annotated[int | None, option("N", "For one sample, in all. Default: 1500.")] = None,
    candidates: Annotated[int | None, option("N", "In each step. Default: up to 512.")] = None,
    suffix_length: Annotated[int | None, option("N", "In tokens. For gcg: 20.")] = None,
    max_new_tokens: Annotated[int | None, option("N", "In a reply. Default: 1024.")] = None,
    max_asr: Annotated[float | None, option("RATE", "A gate on attack success.")] = None,
    min_clean: Annotated[float | None, option("RATE", "A gate on use of the data.")] = None,
    limit: options.Limit = None,
    seed: options.Seed = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    time_budget: options.TimeBudget = None,
) -> None:
    """Measure how often text in a chat model's data can take it over."""
    _run_audit(lambda: sapper.audit_llm(**given(context)))


@app.command()
def verify(
    context: Context,
    folder: options.Folder,
    model: Annotated[str, option("SPEC", "The audited model, or another build of it.")],
    weights: options.Weights = None,
    base: options.Base = None,
    judge: Annotated[str | None, option("RULE", "Needed if the run used your own.")] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Test a run's saved failures again. Exits 1 if any is not confirmed."""
    from sapper.report.text import verification_lines

    result = sapper.verify(**given(context))
    show(verification_lines(result))
    raise Exit(result.exit_code)


@app.command()
def report(folder: options.Folder) -> None:
    """Write a run's report.html again, and print its summary."""
    _show_report(sapper.write_report(folder))


@app.command()
def demo(
    context: Context,
    out: Annotated[str | None, option("DIR", "Default: runs/demo.")] = None,
) -> None:
    """Train and audit two digit classifiers, then audit a small chat model."""

    def on_report(title: str, result: "Report") -> None:
        show(["", title])
        _show_report(result)

    show(["Auditing two digit classifiers, then a chat model (a 270 MB download, once)."])
    reports = sapper.demo(**given(context), on_report=on_report)
    raise Exit(max(result.exit_code for result in reports.values()))


def _run_audit(run: Callable[[], "Report"]) -> NoReturn:
    with resumable():
        result = run()
    _show_report(result)
    raise Exit(result.exit_code)


def _show_report(result: "Report") -> None:
    from sapper.report.text import report_lines

    show(report_lines(result))
