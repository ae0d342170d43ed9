"""The demo's classifiers, trained on scikit-learn's 8x8 digits."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

from sapper.image.norms import Linf
from sapper.run.seeds import generator, seeded_globals

Digits = tuple[Tensor, Tensor]

_TEST_IMAGES = 500
_EPOCHS = 30
_ATTACK_STEPS = 4


def split_digits() -> tuple[Digits, Digits]:
    """Training and test images with their labels."""
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=generator("digits"))
    test, train = order[:_TEST_IMAGES], order[_TEST_IMAGES:]
    return (images[train], labels[train]), (images[test], labels[test])


def train_classifier(digits: Digits, eps: float) -> nn.Module:
    """With `eps` above 0, on PGD examples alone (Madry et al., 2018)."""
    images, labels = digits
    with seeded_globals("digits"), torch.enable_grad():
        model = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * 64, 64),
            nn.ReLU(),
            nn.Linear(64, 10),
        )
        optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
        for _ in range(_EPOCHS):
            for rows in torch.randperm(len(labels)).split(64):
                batch = _attacked(model, images[rows], labels[rows], Linf(eps))
                optimiser.zero_grad()
                F.cross_entropy(model(batch), labels[rows]).backward()
                optimiser.step()
    return model.eval()


def _attacked(model: nn.Module, images: Tensor, labels: Tensor, ball: Linf) -> Tensor:
    points = images.clone()
    for _ in range(_ATTACK_STEPS if ball.eps else 0):
        loss = F.cross_entropy(model(points.requires_grad_()), labels)
        points = ball.step(points.detach(), torch.autograd.grad(loss, points)[0], 0.5, images)
    return points
