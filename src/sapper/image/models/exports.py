"""FILE.pt2, written by torch.export.save. Loading one can run code, as a FILE.py does."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sapper.image.models.model import ImageModel
from sapper.run.errors import InputError, as_input_error

_REMEDY = (
    "Write it with torch.export.save(torch.export.export(model.eval(), (images,)), FILE), "
    "where images is one float (N, C, H, W) tensor."
)


class AnyBatch(nn.Module):
    """Feeds an exported graph batches of the sizes that it was exported for."""

    def __init__(self, net: nn.Module, inputs: Any, smallest: int, largest: int | None) -> None:
        super().__init__()
        self.net, self._inputs = net, inputs
        self._smallest, self._largest = smallest, largest

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self._run(part) for part in images.split(self._largest or len(images))])

    def _run(self, images: Tensor) -> Tensor:
        count = len(images)
        if count < self._smallest:
            filler = images[:1].detach().expand(self._smallest - count, -1, -1, -1)
            images = torch.cat([images, filler])
        args, kwargs = self._inputs.unflatten([images])
        output = self.net(*args, **kwargs)
        scores = output.get("logits") if isinstance(output, dict) else output
        if not isinstance(scores, Tensor):
            raise InputError(
                f"The export returns a {type(output).__name__}. "
                "Export a module that returns a tensor of shape (N, classes)."
            )
        if len(images) == 1 and scores.shape[:1] != (1,):
            scores = scores[None]  # a final squeeze() drops a batch of one
        return scores[:count]


def from_export(source: str, device: torch.device) -> ImageModel:
    from torch.export.passes import move_to_device_pass

    if not Path(source).is_file():
        raise InputError(f"--model {source} does not exist. Check the path.")
    with as_input_error(f"--model {source} can't be loaded", _REMEDY):
        zipfile.ZipFile(source).close()  # torch would log a traceback for a damaged file
        program = move_to_device_pass(torch.export.load(source), device)
        batch, channels, height, width = _input_shape(program)
        module = AnyBatch(program.module(), program.call_spec.in_spec, *_bounds(program, batch))
    fixed = isinstance(height, int) and isinstance(width, int)
    return ImageModel(
        module,
        source,
        channels=channels if isinstance(channels, int) else None,
        size=(height, width) if fixed else None,
    )


def _input_shape(program: Any) -> tuple[Any, ...]:
    """Dynamic dimensions are symbols."""
    names = program.graph_signature.user_inputs
    if len(names) != 1:
        raise ValueError(f"it takes {len(names)} inputs")
    example = next(node.meta["val"] for node in program.graph.nodes if node.name == names[0])
    shape = tuple(example.shape)
    colours = [isinstance(length, int) and length in (1, 3) for length in shape]
    if len(shape) != 4 or (colours[3] and not colours[1]) or not example.is_floating_point():
        raise ValueError(f"it takes {example.dtype} of shape {shape}")
    return shape


def _bounds(program: Any, batch: Any) -> tuple[int, int | None]:
    if isinstance(batch, int):
        return batch, batch
    allowed = program.range_constraints[batch.node.expr]
    return int(allowed.lower), int(allowed.upper) if allowed.upper.is_Integer else None
