"""Each norm's geometry, against a general-purpose solver."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize

from sapper.image.norms import L1, L2, Area, Linf

SIZE = 12
seeds = pytest.mark.parametrize("seed", range(5))


def image(values):
    return torch.tensor(values).view(1, 3, 2, 2)


def problem(seed):
    draws = np.random.default_rng(seed)
    return draws.choice([0.0, 0.1, 0.5, 1.0], SIZE), draws.normal(size=SIZE)


@seeds
@pytest.mark.parametrize(("ball", "order"), [(L2(0.5), 2), (L1(1.3), 1)])
def test_projection_is_the_nearest_point_in_ball_and_box(ball, order, seed):
    around, change = problem(seed)
    caps = np.where(change > 0, 1 - around, around)
    amounts = minimize(
        lambda x: ((x - abs(change)) ** 2).sum(),
        np.zeros(SIZE),
        bounds=[(0, cap) for cap in caps],
        constraints={"type": "ineq", "fun": lambda x: ball.eps**order - (x**order).sum()},
        tol=1e-10,
    ).x
    projected = ball.project(image(around + change), image(around)).flatten()
    assert projected.tolist() == pytest.approx(around + np.sign(change) * amounts, abs=1e-4)


@seeds
@pytest.mark.parametrize("ball", [Linf(1), L2(1), L1(1)])
def test_the_move_to_a_plane_is_the_shortest_in_the_box(ball, seed):
    point, normal = problem(seed)
    slopes, caps, gain = abs(normal), np.where(normal < 0, 1 - point, point), -1.2
    bounds = [(0, cap) for cap in caps]
    if isinstance(ball, L2):
        reaches = {"type": "eq", "fun": lambda x: slopes @ x + gain}
        best = (
            minimize(lambda x: x @ x, caps, bounds=bounds, constraints=reaches, tol=1e-12).fun
            ** 0.5
        )
    elif isinstance(ball, L1):
        best = linprog(np.ones(SIZE), A_eq=[slopes], b_eq=[-gain], bounds=bounds).fun
    else:
        under_level = np.c_[np.eye(SIZE), -np.ones(SIZE)]
        costs, plane = np.eye(SIZE + 1)[-1], [np.r_[slopes, 0]]
        best = linprog(costs, under_level, np.zeros(SIZE), plane, [-gain], [*bounds, (0, 1)]).fun
    move = ball.to_plane(image(point), image(normal), torch.tensor([gain]))
    assert float(move.flatten() @ torch.tensor(normal)) == pytest.approx(gain, rel=1e-3)
    assert float(ball.length(move)) == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("ball", [Linf(1), L2(1), L1(1)])
def test_a_plane_out_of_reach_gives_the_nearest_corner(ball):
    point, normal = problem(0)
    move = ball.to_plane(image(point), image(normal), torch.tensor([100.0]))
    assert (point + move.flatten().numpy()).tolist() == pytest.approx((1.0 * (normal > 0)).tolist())


def test_l1_projection_stays_allowed_at_imagenet_size():
    draws = torch.Generator().manual_seed(0)
    around, change = torch.rand(2, 3, 3, 224, 224, generator=draws)
    for eps in (0.5, 75, 5000):
        points = L1(eps).project(around + change - 0.5, around)
        assert L1(eps).contains(points, around).all()
        assert (L1(eps).distance(points, around) > 0.999 * eps).all()


def test_scattered_pixels_are_not_a_small_patch():
    around = torch.zeros(2, 1, 20, 20)
    points = around.clone()
    points[0, 0, 3:5, 3:5] = points[1, 0, ::19, ::19] = 1
    assert Area(0.01).contains(points, around).tolist() == [True, False]
