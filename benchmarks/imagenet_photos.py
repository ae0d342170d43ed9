"""Pretrained ImageNet models and the reference photos, as plain modules and tensors."""

from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import Compose, Normalize


def photo_case(name: str, reference: Path, count: int) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    net = timm.create_model(name, pretrained=True)
    config = timm.data.resolve_model_data_config(net)
    crop = Compose(timm.data.create_transform(**config).transforms[:-1])
    files = sorted(reference.glob("data/imagenet/*/*"))[:count]
    synsets = timm.data.ImageNetInfo().label_names()
    images = torch.stack([crop(Image.open(file).convert("RGB")) for file in files])
    labels = torch.tensor([synsets.index(file.parent.name) for file in files])
    model = nn.Sequential(Normalize(config["mean"], config["std"]), net)
    return model.eval().requires_grad_(False), (images, labels)
