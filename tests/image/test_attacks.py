import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch import nn

from sapper import audit_image
from sapper.image.attacks import ATTACKS, PRESETS
from sapper.image.norms import L2, NORMS
from tests.checks import codes, outcomes
from tests.linear import Apply, LinearCase

METHODS = [{"attack": name} for name in ATTACKS] + [{"preset": name} for name in PRESETS]
RADII = {"linf": 0.02, "l2": 0.11}
every_method = pytest.mark.parametrize("method", METHODS, ids=str)
every_norm = pytest.mark.parametrize("norm", NORMS)


@every_method
@every_norm
def test_breaks_exactly_the_points_within_reach(method, norm):
    case = LinearCase.build(classes=2)
    report = audit_image(case.model, case.data, eps=RADII[norm], norm=norm, **method)
    assert 0 < len(report.broken) < 60
    assert report.broken == case.closer_than(RADII[norm], norm)


@every_norm
@pytest.mark.parametrize("classes", [3, 5, 10, 1000])
def test_the_default_is_exact_for_any_number_of_classes(classes, norm):
    case, eps = LinearCase.build(classes, count=200), RADII[norm] / 2
    report = audit_image(case.model, case.data, eps=eps, norm=norm)
    assert report.broken == case.closer_than(eps, norm)
    assert report.cost.backward < 40 * 200  # no Jacobian
    assert codes(report) == []


@every_method
@every_norm
def test_evidence_is_allowed_and_fools_a_fresh_prediction(case, method, norm):
    images = (3 * case.images - 1).clamp(0, 1)  # many pixels on the edge of the box
    labels, eps = case.model(images).argmax(1), 3 * RADII[norm]
    report = audit_image(case.model, (images, labels), eps=eps, norm=norm, **method)
    arrays = next(report.examples())
    found, index = torch.from_numpy(arrays["image"]), arrays["index"]
    lengths = (found - images[index]).flatten(1).norm(p=2 if norm == "l2" else torch.inf, dim=1)
    assert lengths.max() <= eps + 1e-6
    assert found.min() >= 0 and found.max() <= 1
    assert (case.model(found).argmax(1) != labels[index]).all()


@every_method
def test_verdicts_do_not_depend_on_the_batch(method, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 30), nn.ReLU(), nn.Linear(30, 5)).double()
    images = torch.rand(40, 3, 4, 4)
    data = images, model(images.double()).argmax(1)
    together = audit_image(model, data, eps=0.04, **method)
    monkeypatch.setattr("sapper.image.audit._UNIT_PIXELS", {"cpu": 1})
    assert 0 < len(together.broken) < 40
    assert audit_image(model, data, eps=0.04, **method).broken == together.broken


@every_method
def test_nothing_left_to_attack(case, method):
    one = audit_image(case.model, case.data, eps=1, limit=1, **method)
    assert outcomes(one) == ["broken"]
    wrong = audit_image(case.model, (case.images, (case.labels + 1) % 4), eps=0.1, **method)
    assert (wrong.outcomes.invalid, wrong.robust.rate, wrong.attack_success) == (60, 0, None)
    assert wrong.cost.backward == 2  # the probe alone
    assert codes(wrong) == ["chance-accuracy"]


@every_method
@every_norm
def test_a_constant_model_gives_no_nan(case, method, norm):
    def constant(images):
        assert images.isfinite().all()
        return 0 * images.sum((1, 2, 3))[:, None] + torch.tensor([1.0, 0.0])

    report = audit_image(Apply(constant), (case.images, [0] * 60), eps=0.5, norm=norm, **method)
    assert report.outcomes.held == 60


@pytest.mark.parametrize(("attack", "steps"), [("fgsm", 1), ("pgd", 20)])
def test_named_attacks_take_their_published_steps(case, attack, steps):
    few, more = (
        audit_image(case.model, case.data, eps=1e-7, attack=attack, limit=n) for n in (30, 31)
    )
    assert more.cost.backward - few.cost.backward == steps
    assert attack in more.headline


def test_cost_counts_every_pass(case):
    seen = {"forward": 0, "backward": 0}

    def count(direction, batch):
        seen[direction] += len(batch)

    def counted(logits):
        count("forward", logits)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: count("backward", gradient))
        return logits

    cost = audit_image(nn.Sequential(case.model, Apply(counted)), case.data, eps=0.02).cost
    assert seen == {"forward": cost.forward, "backward": cost.backward}


def test_l2_projection_is_the_nearest_point_in_ball_and_box():
    rng = np.random.default_rng(0)
    around = rng.choice([0.0, 0.1, 0.5, 1.0], 12)
    point = around + rng.normal(size=12)
    nearest = minimize(
        lambda x: ((x - point) ** 2).sum(),
        around,
        bounds=[(0, 1)] * 12,
        constraints={"type": "ineq", "fun": lambda x: 0.25 - ((x - around) ** 2).sum()},
        tol=1e-10,
    ).x
    projected = L2(0.5).project(*(torch.tensor(x).view(1, 3, 2, 2) for x in (point, around)))
    assert projected.flatten().tolist() == pytest.approx(nearest, abs=1e-4)
