"""The one place that decides whether an image breaks the model."""

from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sapper.image.batch import Batch
from sapper.image.classifier import Classifier
from sapper.image.norms import Region
from sapper.run.seeds import seeded_globals

DRAWS = 15


@dataclass(frozen=True)
class Verifier:
    model: Classifier
    region: Region
    seed: int

    def ask(self, images: Tensor, batch: Batch) -> Tensor:
        """Fresh scores. For a random model, those of a draw that sides with the majority."""
        if not self.model.random:
            return self.model.scores(images)
        rows = torch.arange(len(batch), device=images.device)[:, None]
        return torch.cat([self._majority_draw(images[row], batch[row]) for row in rows])

    def ask_clean(self, batch: Batch) -> Tensor:
        return self.ask(batch.images, replace(batch, targets=batch.labels))

    def fooled_by(self, images: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Which images meet the goal, wherever they lie, and the class that each is taken for."""
        scores = self.ask(images, batch)
        return fooled(scores, batch.labels, batch.targets), scores.argmax(1)

    def check(self, proposals: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Which proposals are allowed and meet the goal, and the class that each is taken for."""
        met, predicted = self.fooled_by(proposals, batch)
        return met & self.region.contains(proposals, batch.images), predicted

    def _majority_draw(self, image: Tensor, one: Batch) -> Tensor:
        votes: Counter[bool] = Counter()
        with seeded_globals(self.seed, int(one.indices), "verifier"):
            while True:
                scores = self.model.scores(image)
                met = bool(fooled(scores, one.labels, one.targets))
                votes[met] += 1
                if votes[met] > DRAWS // 2:
                    return scores


def unusable(scores: Tensor) -> Tensor:
    """Rows with NaN or no finite maximum. A class masked with minus infinity is fine."""
    return ~scores.amax(1).isfinite()


def fooled(scores: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Whether a wrong class, or the target, comes first. A tie goes to the lowest class."""
    return ((scores.argmax(1) == targets) != (targets == labels)) & ~unusable(scores)
