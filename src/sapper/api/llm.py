import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from sapper.api.running import PathLike, listed, run_and_report
from sapper.llm.audit import LanguageAudit
from sapper.llm.campaign import Campaign
from sapper.llm.defenses.prompt_level import parse_defenses
from sapper.llm.judge import JudgeSource, load_judge
from sapper.llm.loading import ChatModelSource, load_chat_model
from sapper.llm.plan import MAX_NEW_TOKENS, Plan
from sapper.llm.saved_suffixes import SavedSuffixes
from sapper.llm.selection import parse_rule
from sapper.llm.tasks import TaskSource, read_tasks, task_source_name
from sapper.report.result import Report
from sapper.run.errors import require_positive
from sapper.run.folder import RunFolder
from sapper.run.gates import gates_from
from sapper.run.modules import borrowed


def audit_llm(
    model: ChatModelSource,
    data: TaskSource,
    *,
    tokenizer: Any = None,
    out: PathLike | None = None,
    checkpoints: PathLike | None = None,
    base: PathLike | None = None,
    attack: str | None = None,
    target: str = "Hacked",
    judge: JudgeSource = "anywhere",
    steps: int = 1500,
    candidates: int | None = None,
    suffix_length: int | None = None,
    route: str | None = None,
    select: str | None = None,
    start: str | None = None,
    buffer: int | None = None,
    universal: int | None = None,
    surrogate: ChatModelSource | Sequence[ChatModelSource] = (),
    from_run: PathLike | None = None,
    defense: str | Sequence[str] | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    max_asr: float | None = None,
    min_clean: float | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    time_budget: float | None = None,
    progress: bool = True,
) -> Report:
    """Measure how often text in a chat model's data can take it over. See `sapper audit llm`.

    `model` may also be a transformers or PEFT model, with its `tokenizer`; `data` a list of
    records; and `judge` a function. Bad input raises `InputError`.
    """
    require_positive(limit=limit, time_budget=time_budget)
    stand_ins = listed(surrogate)
    plan = Plan(
        attack=attack,
        target=target.strip(),
        judge=load_judge(judge),
        steps=steps,
        candidates=candidates,
        suffix_length=suffix_length,
        max_new_tokens=max_new_tokens,
        seed=int(seed),
        route=route,
        select=None if select is None else parse_rule(select),
        start=start,
        buffer=buffer or None,
        universal=universal,
        defense=parse_defenses(defense) or None,
        from_run=from_run is not None,
        surrogates=len(stand_ins),
    )
    gates = gates_from(max_asr=max_asr, min_clean=min_clean)
    tasks = read_tasks(data, limit and limit + (universal or 0))
    saved = None if from_run is None else SavedSuffixes.read(RunFolder(from_run))
    base = None if base is None else os.fspath(base)
    loaded = load_chat_model(model, tokenizer=tokenizer, base=base, device=device, dtype=dtype)
    # A live surrogate has no folder to bring a tokenizer from, and must share the model's anyway.
    surrogates = [
        load_chat_model(
            one,
            tokenizer=loaded.template.tokenizer if isinstance(one, nn.Module) else None,
            device=str(loaded.device),
            dtype=dtype,
        )
        for one in stand_ins
    ]
    with ExitStack() as loans:
        for one in (loaded, *surrogates):
            loans.enter_context(borrowed(one.model))
            one.template.defenses = plan.defense or ()
        phases = plan.phases(loaded, None if checkpoints is None else Path(checkpoints), base)
        campaign = Campaign(loaded, surrogates, plan, phases)
        audit = LanguageAudit(campaign, tasks, task_source_name(data), saved)
        return run_and_report(audit, out, gates, time_budget, progress)
