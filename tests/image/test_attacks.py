"""The contract of every attack and preset, on a linear model whose true answer is known."""

import pytest
import torch
from torch import nn

from sapper import audit_image, verify
from sapper.image.attacks.registry import ATTACKS, PRESETS
from sapper.image.norms import NORMS
from tests.checks import codes, outcomes
from tests.linear import Apply, LinearCase

EVERY = ATTACKS | PRESETS
RADII = {"linf": 0.02, "l2": 0.11, "l1": 0.28, "l0": 1, "area": 0.4}
# The share of eps within which an attack must break every image, where that is not all of it.
REACH = {
    "r-fgsm": 0.2,
    "rs-fgsm": 0.6,
    "square": {"l2": 0.4, "l1": 0.4},
    "cw": {"linf": 0.85, "l2": 0.97},
    "hop-skip-jump": 0.9,
}
BRIEF = {
    "cw": {"steps": 100},
    "lbfgs": {"steps": 5},
    "square": {"queries": 1000},
    "hop-skip-jump": {"queries": 4000},
    "patch": {"steps": 30},
}


def norms_of(name):
    return [n for n, kind in NORMS.items() if issubclass(kind, EVERY[name].regions)] or ["area"]


def attack(name, model, data, *, norm=None, scale=1, **options):
    norm = norm or norms_of(name)[0]
    options |= {"attack" if name in ATTACKS else "preset": name, **BRIEF.get(name, {})}
    if name == "transfer":
        options["surrogate"] = model
    options.setdefault("eps", scale * RADII[norm])
    return audit_image(model, data, norm=norm.replace("area", "linf"), **options)


PAIRS = [(name, norm) for name in EVERY for norm in norms_of(name)]
every_method = pytest.mark.parametrize("name", EVERY)
every_pair = pytest.mark.parametrize(("name", "norm"), PAIRS)


@pytest.fixture(autouse=True)
def brief_square_in_presets(monkeypatch):
    monkeypatch.setitem(EVERY["square"].run.__kwdefaults__, "queries", 100)


@pytest.mark.parametrize(("name", "norm"), [pair for pair in PAIRS if pair[0] != "patch"])
def test_breaks_exactly_the_points_within_reach(name, norm):
    case = LinearCase.build(classes=2, count=30)
    report = attack(name, case.model, case.data, norm=norm)
    reach = REACH.get(name, 1)
    reach = reach.get(norm, 1) if isinstance(reach, dict) else reach
    sure, possible = (set(case.closer_than(share * RADII[norm], norm)) for share in (reach, 1))
    if norm == "l0":  # which pixels to change is a greedy guess
        assert len(possible - set(report.broken)) <= 0.1 * len(possible)
        sure = set()
    else:
        assert sure and len(possible) < 30
    assert sure <= set(report.broken) <= possible
    assert report.exit_code == 0


@every_pair
def test_evidence_is_allowed_and_fools_a_fresh_prediction(case, name, norm):
    images = (3 * case.images[:8] - 1).clamp(0, 1)  # many pixels on the edge of the box
    labels, eps = case.model(images).argmax(1), RADII[norm] * (1 if norm == "area" else 4)
    report = attack(name, case.model, (images, labels), norm=norm, eps=eps)
    arrays = next(report.examples())
    found, index = torch.from_numpy(arrays["image"]), arrays["index"]
    change = found - images[index]
    pixels = change.abs().amax(1).flatten(1).count_nonzero(1)
    orders = {"linf": torch.inf, "l2": 2, "l1": 1}
    counts = {"l0": pixels, "area": pixels / 16}
    lengths = counts[norm] if norm in counts else change.flatten(1).norm(p=orders[norm], dim=1)
    assert lengths.max() <= eps + 2e-6
    assert found.min() >= 0 and found.max() <= 1
    assert (case.model(found).argmax(1) != labels[index]).all()
    assert verify(report.folder, case.model).confirmed == report.broken


@pytest.mark.parametrize("name", [name for name in EVERY if EVERY[name].takes_target])
def test_reaches_a_chosen_target(case, name):
    report = attack(name, case.model, case.data, scale=2, target=2, source=[0, 1], limit=12)
    records = report.records()
    assert len(records) == 12 and {record.label for record in records} == {0, 1}
    assert all(case.labels[r.position or r.index] == r.label for r in records)
    found = torch.from_numpy(next(report.examples())["image"])
    assert case.model(found).argmax(1).tolist() == [2] * len(report.broken)
    assert "from class 0, class 1, towards class 2" in report.headline
    assert verify(report.folder, case.model).confirmed == report.broken


@every_method
def test_verdicts_do_not_depend_on_the_batch(name, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 30), nn.ReLU(), nn.Linear(30, 4)).double()
    images = torch.rand(8, 3, 4, 4)
    model[3].bias.data -= model(images.double()).mean(0).data  # so that classes compete
    data = images, model(images.double()).argmax(1)
    together = attack(name, model, data)
    monkeypatch.setattr("sapper.image.audit._UNIT_PIXELS", {"cpu": 1})
    assert together.broken
    assert attack(name, model, data).broken == together.broken


@every_method
def test_nothing_left_to_attack(case, name):
    eps = 1 if norms_of(name)[0] != "l2" else 10
    one = attack(
        name, case.model, case.data, eps=eps, limit=1, target=1 if name == "patch" else None
    )
    assert outcomes(one) == ["broken"]
    wrong = attack(name, case.model, (case.images, (case.labels + 1) % 4))
    assert wrong.outcomes.invalid == wrong.samples
    assert (wrong.robust.rate, wrong.attack_success) == (0, None)
    assert wrong.cost.backward == 2  # the probe alone
    assert codes(wrong)[-1] == "chance-accuracy"


@every_pair
def test_a_constant_model_gives_no_nan(case, name, norm):
    def constant(images):
        assert images.isfinite().all()
        return 0 * images.sum((1, 2, 3))[:, None] + torch.tensor([1.0, 0.0])

    report = attack(name, Apply(constant), (case.images[:2], [0, 0]), norm=norm)
    assert report.outcomes.held == report.samples


@every_method
def test_half_precision_gives_allowed_evidence(case, name):
    model = LinearCase.build().model.half()
    report = attack(name, model, case.data, scale=2, limit=6)
    assert report.broken and not report.outcomes.error
    assert verify(report.folder, model).failed == {}


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("classes", [3, 5, 10, 1000])
def test_the_default_is_exact_for_any_number_of_classes(classes, norm):
    case, eps = LinearCase.build(classes, count=200), RADII[norm] / 2
    report = audit_image(case.model, case.data, eps=eps, norm=norm)
    assert report.broken == case.closer_than(eps, norm)
    assert report.cost.backward < 100 * 200  # no Jacobian
    assert codes(report) == []


@pytest.mark.parametrize("name", [name for name in ATTACKS if ATTACKS[name].minimises])
def test_a_minimum_norm_attack_gives_each_distance_and_the_whole_curve(name):
    case = LinearCase.build(classes=2, count=20)
    report = attack(name, case.model, case.data, norm="l2", eps=0.05)
    found, true = [record.distance for record in report.records()], case.distances("l2")
    assert found == pytest.approx(true.tolist(), rel=0.08, abs=2e-3)
    assert max(found) > 0.1  # also beyond eps
    assert report.curve[0].robust.rate == 1 and report.curve[-1].robust.rate == 0
    for point in report.curve:
        assert point.robust.rate == sum(distance > point.eps + 1e-6 for distance in found) / 20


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
