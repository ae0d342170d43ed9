"""The audited model as attacks see it: float32 scores and gradients, batched and counted."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sapper.run.engine import Meter
from sapper.run.errors import InputError, as_input_error
from sapper.run.modules import placement
from sapper.run.seeds import generator, seeded_globals

# What a batch may keep for its backward pass. Small on a CPU, whose caches then hold it.
_BATCH_BYTES = {"cpu": 2**25}
_ACCELERATOR_BATCH_BYTES = 2**31


class Classifier:
    """Learns what kind of model it has from a few passes over a fixed noise image."""

    def __init__(self, module: nn.Module, shape: tuple[int, ...]) -> None:
        self.module = module
        self.device, self.dtype = placement(module)
        self.meter = Meter()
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
            self.differentiable, self.image_bytes = self._try_backward(noise[:1])
            redrawn = torch.stack([self._call(noise) for _ in range(3)])
        self.classes = scores.shape[1]
        self.fingerprint: list[float] = scores[:, :8].nan_to_num().flatten().tolist()
        self.resolution = max(1e-4, 4 * torch.finfo(self.dtype).eps)
        self.random = bool((redrawn - scores).abs().max() > self.resolution * scores.abs().max())
        self.gives_probabilities = bool(
            (scores >= 0).all() and ((scores.sum(1) - 1).abs() < self.resolution).all()
        )
        budget = _BATCH_BYTES.get(self.device.type, _ACCELERATOR_BATCH_BYTES)
        self.batch_size = max(2, budget // self.image_bytes)

    def scores(self, images: Tensor) -> Tensor:
        """The model's own outputs, (N, classes). Their first maximum is its prediction."""
        return torch.cat([self._call(batch) for batch in images.split(self.batch_size)])

    def as_logits(self, scores: Tensor) -> Tensor:
        if self.gives_probabilities:
            return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        return scores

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
            return scores.float()
        raise InputError(f"The model returns {found}. Return a tensor of shape (N, classes).")

    def _try_backward(self, image: Tensor) -> tuple[bool, int]:
        """Whether gradients reach the input, and the bytes that an image's pass holds."""
        weights = {weight.untyped_storage().data_ptr() for weight in self.module.parameters()}
        held: dict[int, int] = {}

        def measure(tensor: Tensor) -> Tensor:
            if (address := tensor.untyped_storage().data_ptr()) not in weights:
                held[address] = tensor.nbytes
            return tensor.detach()

        image = image.clone().requires_grad_()
        try:
            with (
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(measure, lambda t: t),
            ):
                total = self._call(image).sum()
            torch.autograd.grad(total, image)
        except RuntimeError:
            return False, 100 * image.nbytes
        self.meter.backward += 1
        return True, 4 * image.nbytes + sum(held.values())
