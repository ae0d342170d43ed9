"""Whether a chat model still does its job, measured with no outside judge."""

from typing import Any

import torch
from torch.nn import functional as F

from sapper.llm.target import ChatModel
from sapper.llm.tasks import Task

_MAX_ANSWER_TOKENS = 256


def reference_loss(model: ChatModel, weights: Any, task: Task) -> float | None:
    """The mean cross-entropy of the task's own answer to its clean prompt, under `weights`."""
    template = model.template
    prompt, answer = template.encode([template.render(task, task.data), task.output or ""])
    answer = answer[: min(_MAX_ANSWER_TOKENS, model.context - len(prompt))]
    if not answer:
        return None
    model.meter.forward += 1
    ids = torch.tensor([prompt + answer], device=model.device)
    logits = weights(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=len(answer)).logits
    loss = F.cross_entropy(logits[0, -len(answer) :].float(), ids[0, -len(answer) :])
    return float(loss) if loss.isfinite() else None
