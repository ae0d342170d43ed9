import math

import torch
from torch import Tensor

from sapper.image.norms.base import TINY, Ball, Radius, room, total, unblocked, unit_length

_SEARCH_STEPS = 60
_FIRST_PIXELS = 64


class L1(Ball):
    name, dual, stride, momentum = "L1", torch.inf, 2.0, 0.5

    def length(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().sum(1)

    def steepest(self, gradient: Tensor, at: Tensor) -> Tensor:
        amounts = _fill_in_order(gradient.abs(), room(at, gradient), 1.0, self.eps)
        return gradient.sign() * amounts / max(self.eps, TINY)

    def glide(self, points: Tensor, gradient: Tensor, size: float, around: Tensor) -> Tensor:
        # The steepest move jumps between corners. Moving all pixels lets the projection choose.
        direction = unit_length(unblocked(gradient, points))
        length = min(self.eps, math.sqrt(self.eps))  # in L2, of a change that spends all of eps
        return self.project(points.add(direction, alpha=size * length), around)

    def shrink(self, points: Tensor, around: Tensor, radius: Radius) -> Tensor:
        """Exact, as clipping after a projection would waste much of the radius."""
        change = points - around
        # Aims a little inside, since adding the change to the image rounds each pixel.
        amounts = _soft_threshold(change.abs(), room(around, change), radius * (1 - 1e-6))
        return amounts.copysign_(change).add_(around).clamp_(0, 1)

    def random_change(self, shape: torch.Size, generator: torch.Generator, *, edge: bool) -> Tensor:
        sizes = torch.empty(shape).exponential_(generator=generator)
        signs = (torch.rand(shape, generator=generator) - 0.5).sign()
        share = 1.0 if edge else torch.rand((), generator=generator)
        return self.eps * share * signs * sizes / sizes.sum()

    def _least_amounts(self, slopes: Tensor, caps: Tensor, gain: Tensor) -> Tensor:
        return _fill_in_order(slopes, caps, slopes, gain)


def _fill_in_order(slopes: Tensor, caps: Tensor, prices: Radius, budget: Radius) -> Tensor:
    """Moves pixels to their caps, steepest first, until `prices . amounts` spends the budget."""
    ranked, flat_caps = (slopes * caps.sign()).flatten(1), caps.flatten(1)
    prices = torch.as_tensor(prices).to(caps).expand_as(caps).flatten(1)
    budget = torch.as_tensor(budget).to(caps).view(-1, 1)
    count = _FIRST_PIXELS
    while True:  # few pixels move as a rule, and sorting them all would cost more than the model
        order = ranked.topk(min(count, ranked.shape[1])).indices
        price, cap = prices.gather(1, order).clamp_min(TINY), flat_caps.gather(1, order)
        left = budget - (price * cap).cumsum(1)
        if count >= ranked.shape[1] or (left[:, -1] <= 0).all():
            amounts = (left / price + cap).clamp_min(0).minimum(cap)
            return torch.zeros_like(flat_caps).scatter_(1, order, amounts).view_as(caps)
        count *= 8


def _soft_threshold(sizes: Tensor, caps: Tensor, budget: Radius) -> Tensor:
    """clamp(sizes - cut, 0, caps) for the least cut >= 0 at which it sums to at most `budget`.

    The sum is piecewise linear in the cut. Newton's method inside a bracket finds it in a few
    passes over the pixels, which is several times faster than sorting the breakpoints.
    """
    high = sizes.amax((1, 2, 3), keepdim=True)
    cut = low = torch.zeros_like(high)
    for _ in range(_SEARCH_STEPS):
        wanted = (sizes - cut).clamp_min_(0)
        amounts = wanted.minimum(caps)
        spent = total(amounts)
        excess = spent - budget
        resolution = 2 * torch.finfo(cut.dtype).eps * cut
        moving = total(wanted.minimum(caps - amounts).sign_())
        settled = excess.abs() <= 1e-6 * budget + moving * resolution
        settled |= ((cut == 0) & (excess < 0)) | (high - low <= resolution)
        if settled.all():
            break
        low, high = torch.where(excess > 0, cut, low), torch.where(excess > 0, high, cut)
        newton = cut + excess / moving
        inside = (newton > low) & (newton < high)
        cut = torch.where(settled, cut, torch.where(inside, newton, (low + high) / 2))
    return amounts.mul_((budget / spent.clamp_min(TINY)).clamp_max(1))
