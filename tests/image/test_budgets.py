"""A famous name gets its published budget, and the report says where it did not."""

import pytest
import torch
from torch import nn

from sapper import audit_image
from sapper.image.attacks.apgd import _shrinking_windows
from sapper.image.attacks.registry import ATTACKS, PRESETS, Attack
from sapper.image.losses import margin
from tests.checks import codes
from tests.linear import Apply, LinearCase


def passes_on_one_that_holds(name, classes=10, **options):
    case = LinearCase.build(classes, count=26)
    options |= {"attack" if name in ATTACKS else "preset": name, "eps": 1e-7}
    few, more = (audit_image(case.model, case.data, limit=n, **options) for n in (25, 26))
    assert more.outcomes.held == 26 and name in more.headline
    return more.cost.forward - few.cost.forward - 1, more.cost.backward - few.cost.backward


@pytest.mark.parametrize(
    ("name", "options", "forward", "backward"),
    [
        ("fgsm", {}, 2, 1),
        ("pgd", {}, 21, 20),
        ("pgd", {"steps": 7, "restarts": 3}, 24, 21),
        ("apgd-ce", {}, 101, 101),
        ("apgd-t", {}, 909, 909),
        ("apgd-t", {"classes": 3}, 202, 202),
        ("fab-t", {}, 1800 + 12 + 1, 900),  # then bisection, and the verifier
        ("square", {}, 5001, 0),
        ("standard", {}, 101 + 909 + 1800 + 5001, 1910),
        ("standard", {"norm": "l1"}, 10 * 103 + 1800 + 5001, 1930),
        ("plus", {}, 1010 + 1000 + 5001 + 909 + 1800, 2819 + 500 * 9),
        ("rand", {}, 4040, 4040),
    ],
)
def test_passes_on_an_unbreakable_image(name, options, forward, backward):
    assert passes_on_one_that_holds(name, **options) == (forward, backward)


def test_hop_skip_jump_keeps_to_its_queries():
    forward, backward = passes_on_one_that_holds("hop-skip-jump", queries=900)
    assert 700 < forward <= 900 + 1 and backward == 0


def test_apgd_reviews_its_step_size_when_autoattack_does():
    ends = torch.tensor(_shrinking_windows(100)).cumsum(0).tolist()
    assert ends == [22, 41, 57, 70, 80, 87, 93, 99, 100]


def test_overrides_are_reported(case):
    report = audit_image(case.model, case.data, eps=0.02, attack="apgd-ce", steps=5, restarts=2)
    assert report.headline.endswith("against apgd-ce alone with --steps 5 --restarts 2")


def test_carlini_wagner_searches_its_constant():
    """Logits this flat need a c a thousand times that at which the search begins."""
    case = LinearCase.build(classes=2, count=8)
    flat = nn.Sequential(case.model, Apply(lambda logits: logits / 100))
    report = audit_image(flat, case.data, eps=1, norm="l2", attack="cw", steps=200)
    found = [record.distance for record in report.records()]
    assert found == pytest.approx(case.distances("l2").tolist(), rel=0.05, abs=5e-3)


def test_carlini_wagner_reaches_its_confidence(case):
    options = {"norm": "l2", "attack": "cw", "steps": 200, "limit": 8}
    report = audit_image(case.model, case.data, eps=2, confidence=3, **options)
    logits = case.model(torch.from_numpy(next(report.examples())["image"]))
    leads = margin(logits, case.labels[:8], case.labels[:8])
    assert 3 <= leads.min() <= leads.max() < 3.1


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_dlr_gives_way_to_the_margin_on_few_classes(classes):
    case = LinearCase.build(classes, count=20)
    report = audit_image(case.model, case.data, eps=0.01, attack="apgd-t")
    assert report.broken == case.closer_than(0.01) and report.outcomes.held
    assert codes(report) == ["few-classes"] * (classes < 4)


def test_one_headline_over_attacks_that_break_different_images(monkeypatch):
    def two_attacks(trial):
        trial.value_and_gradient(trial.open_runs(), trial.images, margin)
        for trial.keeper.attack, rows in (("apgd-ce", [0, 1, 2]), ("square", [3, 4])):
            runs = trial.open_runs()[torch.tensor(rows) - (rows[0] > 0) * 3]
            trial.value(runs, trial.images[runs.rows] + 0.2, margin)

    monkeypatch.setitem(PRESETS, "standard", Attack(two_attacks, 1))
    threshold = Apply(lambda x: torch.cat([0.5 - x, x - 0.5], 1).flatten(1))
    data = torch.full((10, 1, 1, 1), 0.4), [0] * 10
    report = audit_image(threshold, data, eps=0.2, preset="standard")
    assert report.headline.startswith("Robust accuracy 50.0%")
    assert report.attacks == {"apgd-ce": 3, "square": 2}
    assert codes(report) == ["square-wins"]


def test_a_failure_within_eps_counts_although_it_lacks_the_confidence(case):
    options = {"norm": "l2", "attack": "cw", "steps": 100, "limit": 20}
    report = audit_image(case.model, case.data, eps=0.11, confidence=3, **options)
    assert {index for index in case.closer_than(0.06, "l2") if index < 20} <= set(report.broken)
