"""What a set of images looks like, and so the shapes in which a model could be given them."""

from collections import Counter
from dataclasses import dataclass, field

from sapper.image.models.model import ImageModel

_USUAL_SIDES = (28, 32, 48, 64, 96, 128, 224, 256, 299, 384)
_COMMON_SIZES = 5


@dataclass
class Survey:
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)  # (H, W)
    _examples: dict[tuple[int, int], str] = field(default_factory=dict)
    _channels: int = 1
    _convertible: bool = True

    def add(self, name: str, shape: tuple[int, ...], *, is_array: bool) -> None:
        channels, height, width = shape
        self.sizes[height, width] += 1
        if len(self._examples) < 2:
            self._examples.setdefault((height, width), name)
        self._channels = max(self._channels, channels)
        self._convertible &= channels == 1 or not is_array

    def shapes(self, model: ImageModel) -> list[tuple[int, ...]]:
        """Grey and colour files are saved interchangeably, so the model may settle the channels."""
        counts = [self._channels]
        if self._convertible:
            counts = [model.channels] if model.channels else [self._channels, 4 - self._channels]
        sizes = (
            [model.size]
            if model.size
            else [size for size, _ in self.sizes.most_common(_COMMON_SIZES)]
        )
        if len(sizes) > 1:
            sizes += [(side, side) for side in _USUAL_SIDES if (side, side) not in sizes]
        return [(count, *size) for size in sizes for count in counts]

    def majority(self) -> tuple[int, int] | None:
        size, count = self.sizes.most_common(1)[0]
        return size if 2 * count > self.sizes.total() else None

    def contrast(self) -> str:
        return ", but ".join(f"{name} is {h}x{w}" for (h, w), name in self._examples.items())
