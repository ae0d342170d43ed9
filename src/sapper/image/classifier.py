"""The audited model as attacks see it: float32 scores and gradients, batched and counted."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from sapper.run.engine import Meter
from sapper.run.errors import InputError, as_input_error
from sapper.run.modules import fingerprint, placement
from sapper.run.seeds import generator, seeded_globals

# What a batch may keep for its backward pass. Small on a CPU, whose caches then hold it.
_BATCH_BYTES = {"cpu": 2**25}
_ACCELERATOR_BATCH_BYTES = 2**31
_REDRAWS = 24
_KERNEL_TOLERANCE = 1e-3  # kernels differ by batch size
_TF32 = 2**-10  # the precision in which a GPU convolves float32


class Classifier:
    """Learns what kind of model it has from a few passes over a fixed noise image."""

    def __init__(self, module: nn.Module, shape: tuple[int, ...]) -> None:
        self.module = module
        self.device, self.dtype = placement(module)
        self.meter = Meter()
        self._precision = max(
            torch.finfo(self.dtype).eps, _TF32 if self.device.type == "cuda" else 0
        )
        noise = torch.rand(2, *shape, generator=generator("probe")).to(self.device)
        channels, height, width = shape
        with (
            seeded_globals("probe"),
            as_input_error(
                f"The model fails on {height}x{width} images with {channels} channel(s)",
                "Pass data of the size that it was built for. It must take (N, C, H, W) batches.",
            ),
        ):
            scores = self._call(noise)
            last_step, image_bytes = self._try_backward(noise)
            alone = [self._call(noise[:1]) for _ in range(_REDRAWS)]
        self.classes = scores.shape[1]
        self.fingerprint = fingerprint(scores)
        self.differentiable = last_step is not None
        self.random = not all(self._agree(alone[0], redrawn) for redrawn in alone[1:])
        self.batch_dependent = not (self.random or self._agree(alone[0], scores[:1]))
        self.ends_in_sigmoid = last_step == "SigmoidBackward0"
        self.gives_probabilities = self.ends_in_sigmoid or _sums_to_one_or_100(scores)
        budget = _BATCH_BYTES.get(self.device.type, _ACCELERATOR_BATCH_BYTES)
        self.batch_size = max(2, budget // image_bytes)

    @property
    def rounding(self) -> float:
        """The share by which rounding alone may move a score."""
        return 4 * self._precision

    def scores(self, images: Tensor) -> Tensor:
        """The model's own outputs, (N, classes). Their first maximum is its prediction."""
        return torch.cat([self._call(batch) for batch in images.split(self.batch_size)])

    def as_logits(self, scores: Tensor) -> Tensor:
        if not self.gives_probabilities:
            return scores
        tiny = torch.finfo(scores.dtype).tiny
        logarithm = scores.clamp_min(tiny).log()
        return logarithm - (1 - scores).clamp_min(tiny).log() if self.ends_in_sigmoid else logarithm

    def scores_and_gradient(
        self, images: Tensor, objective: Callable[[Tensor, slice], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """`objective` maps the logits of a slice of the images to one value for each."""
        if not self.differentiable:
            return self.scores(images), torch.zeros_like(images)
        scores, gradients = [], []
        for start in range(0, len(images), self.batch_size):
            part = slice(start, start + self.batch_size)
            batch = images[part].detach().requires_grad_()
            with torch.enable_grad():
                scores.append(self._call(batch))
                total = objective(self.as_logits(scores[-1]), part).sum()
            gradients.append(torch.autograd.grad(total, batch)[0])
            self.meter.backward += len(batch)
        return torch.cat(scores).detach(), torch.cat(gradients).nan_to_num_(0.0)

    def _call(self, images: Tensor) -> Tensor:
        self.meter.forward += len(images)
        # A copy, because some models normalise their input in place.
        output = self.module(images.to(self.dtype, copy=True))
        scores = getattr(output, "logits", output)
        if isinstance(scores, Tensor) and len(images) == 1 and scores.ndim == 1:
            scores = scores[None]  # a final squeeze() drops a batch of one
        if not isinstance(scores, Tensor):
            found = f"a {type(scores).__name__}"
        elif scores.ndim != 2 or len(scores) != len(images):
            found = f"shape {tuple(scores.shape)} for {len(images)} images"
        elif scores.shape[1] < 2:
            raise InputError(
                "The model returns a single score for each image. Return one for each class: "
                "for a binary logit z, torch.cat([-z, z], dim=1)."
            )
        else:
            self._precision = max(
                self._precision, torch.finfo((0.0 * scores).dtype).eps
            )  # autocast
            return scores.float()
        raise InputError(f"The model returns {found}. Return a tensor of shape (N, classes).")

    def _agree(self, first: Tensor, second: Tensor) -> bool:
        """Up to rounding. The scale is a typical score's, as a masked class may have a huge one."""
        tolerance = max(_KERNEL_TOLERANCE, self.rounding)
        scale = float(first.abs().nan_to_num().median())
        return torch.allclose(first, second, tolerance, tolerance * scale, equal_nan=True)

    def _try_backward(self, images: Tensor) -> tuple[str | None, int]:
        """The model's last step if gradients reach the input, and the bytes held for each image."""
        weights = {weight.untyped_storage().data_ptr() for weight in self.module.parameters()}
        held: dict[int, int] = {}

        def measure(tensor: Tensor) -> Tensor:
            if (address := tensor.untyped_storage().data_ptr()) not in weights:
                held[address] = tensor.nbytes
            return tensor.detach()

        images = images.clone().requires_grad_()
        try:
            with torch.enable_grad(), saved_tensors_hooks(measure, lambda tensor: tensor):
                scores = self._call(images)
            torch.autograd.grad(scores, images, torch.ones_like(scores))
        except RuntimeError:
            return None, 100 * images[0].nbytes
        self.meter.backward += len(images)
        batch_bytes = 4 * images.nbytes + sum(held.values())
        return type(scores.grad_fn).__name__, batch_bytes // len(images)


def _sums_to_one_or_100(scores: Tensor) -> bool:
    """Loosely, since probabilities may have been computed in half precision."""
    totals = ((scores.sum(1) / total - 1).abs().max() for total in (1, 100))
    return bool((scores >= 0).all() and min(totals) < 0.01)
