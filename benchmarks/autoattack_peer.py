"""AutoAttack's verdicts on a model, in the form of the reference folder's stored ones."""

import time
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn


class Counted(nn.Module):
    """Counts passes from the outside, one per image, the same way for sapper and its peer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.passes = {"forward": 0, "backward": 0}

    def forward(self, images: Tensor) -> Tensor:
        self._count("forward", images)
        scores = self.model(images)
        if scores.requires_grad:
            scores.register_hook(lambda gradient: self._count("backward", gradient))
        return scores

    def _count(self, direction: str, batch: Tensor) -> None:
        self.passes[direction] += len(batch)


def run_autoattack(
    model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: str
) -> dict[str, Any]:
    from pyautoattack import AutoAttack

    counted = Counted(model).eval()
    attack = AutoAttack(
        counted, norm=norm.capitalize(), eps=float(Fraction(eps)), seed=0, device="cpu"
    )
    started = time.perf_counter()
    adversarial, _ = attack.run_standard_evaluation(images, labels, batch_size=250)
    seconds = time.perf_counter() - started
    with torch.no_grad():
        survivors = model(adversarial).argmax(1) == labels
    return {
        "norm": norm,
        "eps": eps,
        "images": len(images),
        "robust": int(survivors.sum()),
        "survivors": "".join(str(int(flag)) for flag in survivors),
        "seconds": seconds,
        **counted.passes,
    }
