"""The search for how much weight an attack must give to its goal, against distance."""

import torch
from torch import Tensor


class Weights:
    """Each grows tenfold until it is enough, and is then bisected."""

    def __init__(self, first: Tensor) -> None:
        self.values = first
        self._low, self._high = torch.zeros_like(first), torch.full_like(first, torch.inf)

    def update(self, enough: Tensor) -> None:
        self._low = torch.where(enough, self._low, self.values)
        self._high = torch.where(enough, self.values, self._high)
        middle = (self._low + self._high) / 2
        self.values = torch.where(self._high.isfinite(), middle, 10 * self.values)
