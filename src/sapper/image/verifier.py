"""The one place that decides whether an image breaks the model."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from sapper.image.classifier import Classifier
from sapper.image.norms import Ball
from sapper.run.seeds import seeded_globals

DRAWS = 15


@dataclass(frozen=True)
class Verifier:
    model: Classifier
    ball: Ball
    seed: int

    def ask(self, images: Tensor, indices: Tensor, labels: Tensor) -> Tensor:
        """Fresh scores. For a random model, those of a draw that sides with the majority."""
        if not self.model.random:
            return self.model.scores(images)
        cases = zip(images, indices.tolist(), labels.tolist(), strict=True)
        return torch.cat([self._majority_draw(*case) for case in cases])

    def check(
        self, proposals: Tensor, originals: Tensor, indices: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Which proposals are allowed and misclassified, and the scores that they got."""
        scores = self.ask(proposals, indices, labels)
        return self.ball.contains(proposals, originals) & misclassified(scores, labels), scores

    def _majority_draw(self, image: Tensor, index: int, label: int) -> Tensor:
        votes: Counter[bool] = Counter()
        with seeded_globals(self.seed, index, "verifier"):
            while True:
                scores = self.model.scores(image[None])
                right = int(scores.argmax()) == label
                votes[right] += 1
                if votes[right] > DRAWS // 2:
                    return scores


def unusable(scores: Tensor) -> Tensor:
    """Rows with NaN or no finite maximum. A class masked with minus infinity is fine."""
    return ~scores.amax(1).isfinite()


def misclassified(scores: Tensor, labels: Tensor) -> Tensor:
    """A tie goes to the lowest class, as with argmax."""
    return (scores.argmax(1) != labels) & ~unusable(scores)
