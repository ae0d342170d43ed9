"""A linear classifier, whose exact robustness is known."""

from dataclasses import dataclass

import torch
from torch import nn


def linear_model(classes=4):
    draws = torch.Generator().manual_seed(classes)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, classes))
    weight = torch.randn(classes, 48, generator=draws)
    model[1].load_state_dict({"weight": weight, "bias": -0.5 * weight.sum(1)})
    return model.eval()


@dataclass
class LinearCase:
    model: nn.Module
    images: torch.Tensor
    labels: torch.Tensor

    @classmethod
    def build(cls, classes=4, count=60):
        """Every label is right, and every pixel is at least 0.3 from the edge of the box."""
        model = linear_model(classes)
        draws = torch.Generator().manual_seed(0)
        images = torch.randint(77, 179, (count, 3, 4, 4), generator=draws) / 255
        return cls(model, images, model(images).argmax(1))

    @property
    def data(self):
        return self.images, self.labels

    def closer_than(self, eps, norm="linf"):
        logits, weight = self.model(self.images).detach(), self.model[1].weight.detach()
        gaps = logits.gather(1, self.labels[:, None]) - logits
        slopes = (weight[self.labels, None] - weight).norm(p=1 if norm == "linf" else 2, dim=2)
        distances = (gaps / slopes).nan_to_num(torch.inf).amin(1)
        return (distances < eps).nonzero()[:, 0].tolist()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
