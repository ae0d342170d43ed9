"""What attacks raise. Each takes logits, labels and targets, and gives one value for each image.

A target equal to the label stands for any wrong class.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Objective = Callable[[Tensor, Tensor, Tensor], Tensor]

DLR_CLASSES, TARGETED_DLR_CLASSES = 3, 4


def cross_entropy(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return _away(F.cross_entropy(logits, targets, reduction="none"), labels, targets)


def margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """How far the goal is met: positive once a wrong class, or the target, leads all others."""
    rivals = logits.scatter(1, targets[:, None], -torch.inf).max(1).values
    return _away(rivals - _of(logits, targets), labels, targets)


def target_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The target's lead over the true class alone."""
    return _of(logits, targets) - _of(logits, labels)


def dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The margin in units of the logits' spread (Croce and Hein, 2020), where that is defined."""
    return margin(logits, labels, targets) / _spread(logits, DLR_CLASSES)


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return target_margin(logits, labels, targets) / _spread(logits, TARGETED_DLR_CLASSES)


def _spread(logits: Tensor, last_rank: int) -> Tensor | float:
    if logits.shape[1] < last_rank:
        return 1.0
    top = logits.topk(last_rank).values
    spread = top[:, 0] - top[:, 2:].mean(1) + 1e-12
    return torch.where(spread.isfinite(), spread, 1.0)  # a class may be masked with -inf


def _of(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def _away(values: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return torch.where(targets == labels, values, -values)
