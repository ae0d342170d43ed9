"""Single images: their 8-bit form, their channel order, and bringing them to a size."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

Picture = Image.Image | Tensor  # a tensor is (C, H, W), and uint8 or float32 in [0, 1]
Resize = Callable[[Picture], Picture]

_CHANNEL_COUNTS = (1, 3, 4)


def is_coloured(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) != "L"


def decoded(image: Image.Image) -> Image.Image:
    """Upright, and as 8-bit grey or RGB."""
    if image.mode in ("I", "F"):
        raise ValueError("it has 32-bit pixels, whose range is unknown")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # convert() would clip these, not scale them
        return Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    return image.convert("RGB" if is_coloured(image) else "L")


def channels_first(image: NDArray[Any]) -> NDArray[Any]:
    if image.ndim == 2:
        return image[None]
    first, _, last = image.shape
    # Channels are the axis with a usual count of them, or failing that the shorter one.
    if (last not in _CHANNEL_COUNTS, last) < (first not in _CHANNEL_COUNTS, first):
        return image.transpose(2, 0, 1)
    return image


def as_tensor(image: Picture) -> Tensor:
    if isinstance(image, Tensor):
        return image
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def as_pixels(image: Picture) -> Tensor:
    """Float32 in [0, 1]."""
    tensor = as_tensor(image)
    return tensor / 255 if tensor.dtype == torch.uint8 else tensor.clamp(0, 1)


def resize_and_crop(image: Picture, height: int, width: int) -> Tensor:
    """Scales the image until it just covers the size, and keeps its centre."""
    tensor = as_tensor(image)
    rows, columns = tensor.shape[1:]
    covering = max(height, rows * width // columns), max(width, columns * height // rows)
    if covering != (rows, columns):
        tensor = F.interpolate(tensor[None], covering, mode="bilinear", antialias=True)[0]
    top, left = round((covering[0] - height) / 2), round((covering[1] - width) / 2)
    return tensor[:, top : top + height, left : left + width]


def fitted(image: Image.Image | NDArray[Any], shape: tuple[int, ...], own: Resize | None) -> Tensor:
    """The image as pixels of this (C, H, W), by the model's `own` resizing if it has one."""
    channels, height, width = shape
    picture: Picture
    if isinstance(image, Image.Image):
        picture = image.convert("L" if channels == 1 else "RGB")
    else:
        kind = np.uint8 if image.dtype == np.uint8 else np.float32
        picture = torch.from_numpy(image.astype(kind, order="C")).expand(channels, -1, -1)
        if image.shape[1:] == (height, width):  # already prepared: don't crop it a second time
            return as_pixels(picture)
    return as_pixels(own(picture) if own else resize_and_crop(picture, height, width))
