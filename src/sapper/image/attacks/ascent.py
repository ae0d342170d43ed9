"""Projected gradient ascent, the loop under every gradient attack."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sapper.image.norms import unit_length
from sapper.image.trial import Objective, Runs, Trial


def ascend(
    trial: Trial,
    runs: Runs,
    starts: Tensor,
    objective: Objective,
    step_sizes: Sequence[float],
    *,
    momentum: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Each run's best point and its value. Steps are in units of eps; broken images leave early."""
    best_points = starts.clone()
    best_values = torch.full((len(starts),), -torch.inf, device=starts.device)
    live = torch.arange(len(starts), device=starts.device)
    points, originals, velocity = starts, trial.images[runs.rows], torch.zeros_like(starts)

    def keep_best(values: Tensor) -> None:
        better = values > best_values[live]
        best_points[live[better]], best_values[live[better]] = points[better], values[better]

    for size in step_sizes:
        values, gradient = trial.value_and_gradient(runs[live], points, objective)
        keep_best(values)
        velocity = momentum * velocity + unit_length(gradient) if momentum else gradient
        points = trial.ball.step(points, velocity, size, originals)
        if not (still := trial.open[runs.rows[live]]).all():
            live, points, originals, velocity = (
                tensor[still] for tensor in (live, points, originals, velocity)
            )
        if not len(live):
            return best_points, best_values
    keep_best(trial.value(runs[live], points, objective))
    return best_points, best_values
