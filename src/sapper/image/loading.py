"""Turns --model into a module from pixels to class scores."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapper.run.errors import InputError, as_input_error
from sapper.run.modules import pick_device, pick_dtype, placed, placement
from sapper.run.seeds import seeded_globals
from sapper.run.user_code import load_callable

ImageModelSource = str | os.PathLike[str] | nn.Module | Callable[[], nn.Module]
Weights = str | os.PathLike[str] | Mapping[str, Any] | None
Size = int | str | Sequence[int] | None
PerChannel = float | Sequence[float] | None


@dataclass(frozen=True)
class ImageModel:
    module: nn.Module
    source: str
    mean: list[float] | None = None
    std: list[float] | None = None
    resize: Callable[[Any], Any] | None = None  # to `size`; takes a PIL image or a tensor
    size: tuple[int, ...] | None = None  # (C, H, W)
    class_ids: list[str] | None = None  # what class folders are called, such as synsets
    class_names: list[str] | None = None


class Normalised(nn.Module):
    def __init__(self, net: nn.Module, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.net = net
        device, dtype = placement(net)
        self.mean = nn.Buffer(torch.tensor(mean, device=device, dtype=dtype).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(std, device=device, dtype=dtype).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Any:
        if max(len(self.mean), len(self.std)) not in (1, pixels.shape[1]):
            raise InputError(
                f"--mean has {len(self.mean)} value(s) and --std {len(self.std)}, but the images "
                f"have {pixels.shape[1]} channel(s). Pass one value, or one for each channel."
            )
        return self.net((pixels - self.mean) / self.std)


@torch.inference_mode(False)  # or no gradient could pass through what is built here
def load_image_model(
    model: ImageModelSource,
    *,
    weights: Weights = None,
    size: Size = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    device: str | None = None,
    dtype: str | None = None,
) -> ImageModel:
    means, stds = _per_channel("--mean", mean), _per_channel("--std", std)
    if means and max(means) > 1:
        raise InputError(
            f"--mean has the value {max(means):g}, but pixels are in [0, 1]. "
            "Divide --mean and --std by 255."
        )
    if stds and min(stds) <= 0:
        raise InputError(f"--std has the value {min(stds):g}. Pass values above 0.")
    if isinstance(model, nn.Module):
        loaded = ImageModel(placed(model, device, dtype), type(model).__name__)
    else:
        where, precision = pick_device(device), pick_dtype(dtype) if dtype else None
        # A fixed seed, so that a factory that draws weights builds the same model every time.
        with seeded_globals("factory"):
            is_timm = isinstance(model, str) and model.startswith("timm:")
            loaded = _from_timm(str(model)) if is_timm else _from_factory(model)
        loaded.module.to(where, precision)
    means, stds = means or loaded.mean, stds or loaded.std
    if means is None and stds is None:
        return loaded
    module = Normalised(loaded.module, means or [0.0], stds or [1.0])
    return replace(loaded, module=module, mean=means, std=stds)


def _per_channel(option: str, values: PerChannel) -> list[float] | None:
    if values is None:
        return None
    with as_input_error(f"{option} is {values!r}", "Pass one number, or one for each channel."):
        return np.asarray_chkfinite(values, dtype=float).ravel().tolist()


def _from_factory(model: str | os.PathLike[str] | Callable[[], nn.Module]) -> ImageModel:
    factory = model if callable(model) else load_callable("--model", str(model))
    source = getattr(model, "__name__", str(model))
    remedy = "A factory takes no arguments and returns a torch.nn.Module."
    with as_input_error(f"--model {source} failed", remedy):
        module = factory()
    if not isinstance(module, nn.Module):
        raise InputError(f"--model {source} returned a {type(module).__name__}. {remedy}")
    return ImageModel(module, source)


def _from_timm(source: str) -> ImageModel:
    with as_input_error(f"{source} needs timm", 'Install it with: pip install ".[timm]"'):
        import timm
        from torchvision.transforms import Compose
    remedy = "Pass a name from timm.list_pretrained(), such as timm:resnet18.a1_in1k."
    with as_input_error(f"--model {source} can't be loaded", remedy):
        module = timm.create_model(source.removeprefix("timm:"), pretrained=True)
    config = timm.data.resolve_model_data_config(module)
    *geometry, _to_tensor, _normalise = timm.data.create_transform(**config).transforms
    ids = names = getattr(module, "pretrained_cfg", {}).get("label_names")
    if ids is None and (subset := timm.data.infer_imagenet_subset(module)):
        imagenet = timm.data.ImageNetInfo(subset)
        ids = imagenet.label_names()
        names = [imagenet.label_name_to_description(synset).split(",")[0] for synset in ids]
    return ImageModel(
        module,
        source,
        mean=list(config["mean"]),
        std=list(config["std"]),
        resize=Compose(geometry),
        size=tuple(config["input_size"]),
        class_ids=ids,
        class_names=names,
    )
