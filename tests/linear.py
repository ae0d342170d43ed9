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

    def distances(self, norm="linf"):
        """To the nearest boundary. Right for changes too small to meet the edge of the box."""
        logits, weight = self.model(self.images).detach(), self.model[1].weight.detach()
        gaps = logits.gather(1, self.labels[:, None]) - logits
        slopes = weight[self.labels, None] - weight
        if norm == "l0":  # each changed pixel goes to the corner of the box that gains the most
            pixels = self.images.flatten(1)[:, None]
            gains = (slopes * (pixels - (slopes < 0).float())).unflatten(2, (3, 16)).sum(2)
            needed = 1 + (gains.sort(descending=True).values.cumsum(2) < gaps[..., None]).sum(2)
            return needed.scatter(1, self.labels[:, None], 99).amin(1)
        dual = {"linf": 1, "l2": 2, "l1": torch.inf}[norm]
        return (gaps / slopes.norm(p=dual, dim=2)).nan_to_num(torch.inf).amin(1)

    def closer_than(self, eps, norm="linf"):
        return (self.distances(norm) <= eps).nonzero()[:, 0].tolist()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def through_numpy(tensor):
    return torch.from_numpy(tensor.detach().numpy().copy())
