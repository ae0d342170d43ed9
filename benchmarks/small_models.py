"""Small classifiers of different families, trained on first use, to test the audit's reach."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F


def load_images(reference: Path, name: str, split: str) -> tuple[Tensor, Tensor]:
    """NCHW uint8 images and labels. `pairs` sets two half-size digits side by side: 100 classes."""
    if name == "pairs":
        images, labels = load_images(reference, "mnist", split)
        images = images[..., ::2, ::2]
        return torch.cat([images, images.roll(1, 0)], dim=3), 10 * labels + labels.roll(1)
    if (name, split) == ("cifar10", "train"):
        sheet = np.array(Image.open(reference / "data/cifar10_train.jpg"))
        x = sheet.reshape(250, 32, 200, 32, 3).transpose(0, 2, 1, 3, 4).reshape(-1, 32, 32, 3)
        y = np.load(reference / "data/cifar10_train_labels.npy")
    else:
        arrays = np.load(reference / f"data/{name}_{split}.npz")
        x, y = arrays["x"], arrays["y"]
    return torch.from_numpy(x).permute(0, 3, 1, 2).contiguous(), torch.from_numpy(y).long()


def pooled_cnn(channels: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 8), (8, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)]
        layers += [activation(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(10))


def strided_cnn(channels: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 4, 2, 1), activation(), nn.Conv2d(16, 32, 4, 2, 1), activation()),
        *(nn.Flatten(), nn.LazyLinear(64), activation(), nn.Linear(64, 10)),
    )


def perceptron(classes: int) -> nn.Module:
    hidden = (nn.LazyLinear(128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, classes))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 8, 8)
        self.places = nn.Parameter(0.02 * torch.randn(16, 32))
        layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(32, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(4 * images - 2).flatten(2).transpose(1, 2) + self.places
        return self.head(self.encoder(tokens).mean(1))


@dataclass(frozen=True)
class Recipe:
    data: str
    build: Callable[[], nn.Module]
    threats: tuple[tuple[str, str], ...]
    training_eps: float = 0.0
    epochs: int = 3


# The default preset's constants were chosen on the reference models and on these.
TUNING = {
    "mnist_mlp": Recipe(
        "mnist", lambda: perceptron(10), (("linf", "0.05"), ("l2", "1"), ("l1", "5"))
    ),
    "pairs_mlp": Recipe("pairs", lambda: perceptron(100), (("linf", "0.04"),)),
    "mnist_pgd": Recipe(
        "mnist", lambda: strided_cnn(1), (("linf", "0.2"), ("l2", "2"), ("l1", "10")), 0.15, 2
    ),
    "cifar10_silu_pgd": Recipe(
        "cifar10", lambda: strided_cnn(3, nn.SiLU), (("linf", "8/255"),), 6 / 255
    ),
    "cifar10_transformer": Recipe("cifar10", Transformer, (("linf", "2/255"), ("l2", "0.25"))),
    "cifar10_pooled": Recipe("cifar10", lambda: pooled_cnn(3), (("linf", "1/255"), ("l1", "1"))),
    "mnist_pooled": Recipe("mnist", lambda: pooled_cnn(1), (("linf", "0.08"),), epochs=1),
    "mnist_tanh": Recipe(
        "mnist", lambda: strided_cnn(1, nn.Tanh), (("linf", "0.08"), ("l2", "1.2")), epochs=2
    ),
    "mnist_mlp_pgd": Recipe("mnist", lambda: perceptron(10), (("linf", "0.1"), ("l2", "1.5")), 0.1),
    "mnist_pgd_wide": Recipe("mnist", lambda: strided_cnn(1), (("linf", "0.3"),), 0.3, 5),
    "mnist_gelu_pgd": Recipe(
        "mnist",
        lambda: strided_cnn(1, nn.GELU),
        (("linf", "0.1"), ("l2", "1.2"), ("l1", "7")),
        0.08,
        2,
    ),
}
HELD_OUT = {
    "cifar10_mlp": Recipe(
        "cifar10", lambda: perceptron(10), (("linf", "2/255"), ("l2", "0.3"), ("l1", "4"))
    ),
    "cifar10_strided": Recipe(
        "cifar10", lambda: strided_cnn(3), (("linf", "2/255"), ("l2", "0.2"), ("l1", "2"))
    ),
    "cifar10_pooled_pgd": Recipe(
        "cifar10", lambda: pooled_cnn(3, nn.GELU), (("linf", "4/255"), ("l2", "0.5")), 4 / 255, 2
    ),
    "mnist_pooled_pgd": Recipe("mnist", lambda: pooled_cnn(1), (("linf", "0.3"),), 0.3, 3),
}
RECIPES = TUNING | HELD_OUT


def trained(name: str, reference: Path, cache: Path) -> nn.Module:
    recipe, weights = RECIPES[name], cache / f"{name}.safetensors"
    images, labels = load_images(reference, recipe.data, "train")
    torch.manual_seed(0)
    model = recipe.build()
    model(images[:2] / 255)  # sizes the lazy layers
    if not weights.exists():
        optimiser = torch.optim.Adam(model.parameters(), 2e-3)
        for _ in range(recipe.epochs):
            for rows in torch.randperm(len(images)).split(128):
                batch = perturbed(model, images[rows] / 255, labels[rows], recipe.training_eps)
                optimiser.zero_grad()
                F.cross_entropy(model(batch), labels[rows]).backward()
                optimiser.step()
        cache.mkdir(parents=True, exist_ok=True)
        save_file(model.state_dict(), weights)
    model.load_state_dict(load_file(weights))
    return model.eval().requires_grad_(False)


def perturbed(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    if not eps:
        return images
    change = torch.empty_like(images).uniform_(-eps, eps)
    for _ in range(3):
        loss = F.cross_entropy(model((images + change.requires_grad_()).clamp(0, 1)), labels)
        change = (change.detach() + eps / 2 * torch.autograd.grad(loss, change)[0].sign()).clamp(
            -eps, eps
        )
    return (images + change).clamp(0, 1)
