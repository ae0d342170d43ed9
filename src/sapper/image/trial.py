"""What an attack works on: correctly classified images, and the evidence against them so far."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from sapper.image.verifier import Verifier, misclassified, unusable
from sapper.run.seeds import generator

# (logits, labels, target classes) to one value for each image, which attacks raise.
Objective = Callable[[Tensor, Tensor, Tensor], Tensor]

# How far past the boundary a search aims, relative to the logits, so that evidence replays.
_OVERSHOOT = 1e-3


def cross_entropy(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def target_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    return (logits.gather(1, targets[:, None]) - logits.gather(1, labels[:, None]))[:, 0]


@dataclass(frozen=True)
class Runs:
    """Searches side by side. Each has a row of the trial, which others may share, and a target."""

    rows: Tensor
    targets: Tensor

    def __getitem__(self, chosen: Tensor) -> "Runs":
        return Runs(self.rows[chosen], self.targets[chosen])


class Trial:
    """Every point that an attack evaluates passes through here, so no success goes unseen."""

    roughness = 0.0  # as the pilot measured it
    proposes = True

    def __init__(
        self, verifier: Verifier, images: Tensor, labels: Tensor, indices: Tensor, scores: Tensor
    ) -> None:
        self.verifier, self.model, self.ball = verifier, verifier.model, verifier.ball
        self.images, self.labels, self.indices = images, labels, indices
        self.clean_logits = self.model.as_logits(scores)
        self.open = torch.ones_like(labels, dtype=torch.bool)  # still worth attacking
        self.had_gradient = torch.zeros_like(self.open)
        self.had_unusable_scores = torch.zeros_like(self.open)
        self.evidence: dict[int, tuple[Tensor, int]] = {}  # row to image and predicted class
        self.logit_scale = self.clean_logits.topk(2).values.nan_to_num(neginf=0).abs().amax(1)
        self._overshoot = max(_OVERSHOOT, self.model.rounding) * self.logit_scale
        self._margins: dict[int, float] = {}

    def untargeted(self) -> Runs:
        """One run for each image."""
        return Runs(torch.arange(len(self.labels), device=self.labels.device), self.labels)

    def generators(self, runs: Runs, stream: str) -> Iterator[torch.Generator]:
        """Each run's draws depend on the seed, its sample's index and its target, not the batch."""
        keys = zip(self.indices[runs.rows].tolist(), runs.targets.tolist(), strict=True)
        return (generator(self.verifier.seed, *key, stream) for key in keys)

    def random_starts(self, runs: Runs, stream: str, *, edge: bool) -> Tensor:
        draws = self.generators(runs, stream)
        shape = self.images.shape[1:]
        changes = torch.stack([self.ball.random_change(shape, draw, edge=edge) for draw in draws])
        originals = self.images[runs.rows]
        return self.ball.project(originals + changes.to(originals), originals)

    def value(self, runs: Runs, points: Tensor, objective: Objective) -> Tensor:
        return self._observe(runs, points, objective, self.model.scores(points))

    def value_and_gradient(
        self, runs: Runs, points: Tensor, objective: Objective
    ) -> tuple[Tensor, Tensor]:
        labels = self.labels[runs.rows]
        scores, gradient = self.model.scores_and_gradient(
            points, lambda logits, part: objective(logits, labels[part], runs.targets[part])
        )
        self.had_gradient[runs.rows[gradient.flatten(1).abs().amax(1) > 0]] = True
        return self._observe(runs, points, objective, scores), gradient

    def _observe(self, runs: Runs, points: Tensor, objective: Objective, scores: Tensor) -> Tensor:
        labels = self.labels[runs.rows]
        self.had_unusable_scores[runs.rows[unusable(scores)]] = True
        promising = misclassified(scores, labels)
        if self.proposes and promising.any():
            self._propose(runs.rows[promising], points[promising])
        return objective(self.model.as_logits(scores), labels, runs.targets)

    def _propose(self, rows: Tensor, points: Tensor) -> None:
        labels = self.labels[rows]
        broken, scores = self.verifier.check(points, self.images[rows], self.indices[rows], labels)
        predicted = scores.argmax(1)
        margins = target_margin(self.model.as_logits(scores), labels, predicted)
        self.open[rows[broken & (margins > self._overshoot[rows])]] = False
        for place in broken.nonzero()[:, 0].tolist():
            row, margin = int(rows[place]), float(margins[place])
            if margin > self._margins.get(row, -1):
                self._margins[row] = margin
                self.evidence[row] = points[place].clone(), int(predicted[place])
