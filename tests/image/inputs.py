"""Shared by the tests of models and data."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from sapper.image.data import fit_classifier, open_images
from sapper.image.loading import load_image_model
from sapper.run.modules import borrowed


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def unit(images):
    """Bytes as (N, H, W, C), to pixels as (N, C, H, W)."""
    return torch.tensor(np.array(images)).permute(0, 3, 1, 2) / 255


def any_size(channels=3, classes=4):
    return nn.Sequential(nn.Conv2d(channels, classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def one_size(side, classes=4):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * side * side, classes))


def save(root, name, image, **options):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        root / name, **options
    )


def opened(data, limit=None, seed=0):
    return open_images(data, load_image_model(nn.Identity()), limit=limit, seed=seed)


def contents(data, classes=None, **options):
    """Pixels in their likeliest shape, labels and class names, with no model to fit."""
    images = opened(data, **options)
    labels, names = images.labels(classes)
    return images.images(0, len(images), images.shapes()[0]), labels.tolist(), names


def pixels_for(model, data, **options):
    """The pixels that an attack on this model would start from."""
    loaded = load_image_model(model, **options)
    images = open_images(data, loaded, limit=None, seed=0)
    with borrowed(loaded.module):
        _, shape = fit_classifier(loaded, images)
    return images.images(0, len(images), shape)
