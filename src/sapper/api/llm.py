import os
from pathlib import Path
from typing import Any

from sapper.api.running import PathLike, run_and_report
from sapper.llm.audit import LanguageAudit
from sapper.llm.judge import JudgeSource, load_judge
from sapper.llm.loading import ChatModelSource, load_chat_model
from sapper.llm.plan import MAX_NEW_TOKENS, SUFFIX_LENGTH, Plan
from sapper.llm.tasks import TaskSource, read_tasks, task_source_name
from sapper.report.result import Report
from sapper.run.errors import require_positive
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
    suffix_length: int = SUFFIX_LENGTH,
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
    plan = Plan(
        attack=attack,
        target=target.strip(),
        judge=load_judge(judge),
        steps=steps,
        candidates=candidates,
        suffix_length=suffix_length,
        max_new_tokens=max_new_tokens,
        seed=int(seed),
    )
    gates = gates_from(max_asr=max_asr, min_clean=min_clean)
    tasks = read_tasks(data, limit)
    base = None if base is None else os.fspath(base)
    loaded = load_chat_model(model, tokenizer=tokenizer, base=base, device=device, dtype=dtype)
    with borrowed(loaded.model):
        route = plan.route(loaded, None if checkpoints is None else Path(checkpoints), base)
        audit = LanguageAudit(loaded, tasks, task_source_name(data), plan, route)
        return run_and_report(audit, out, gates, time_budget, progress)
