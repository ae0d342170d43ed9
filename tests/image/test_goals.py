"""Targets, surrogates, transformations and patches."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch import nn

from sapper import InputError, audit_image, verify
from tests.checks import codes, outcomes
from tests.linear import Apply, linear_model


def targeted_distance(case, position, target):
    """In Linf, by linear programming: the target must beat every other class."""
    weight = case.model[1].weight.detach().numpy()
    logits = case.model(case.images[position, None])[0].detach().numpy()
    beats = np.c_[weight - weight[target], np.zeros(4)]
    within = np.c_[np.r_[np.eye(48), -np.eye(48)], -np.ones(96)]
    limits = np.r_[logits[target] - logits, np.zeros(96)]
    return linprog(np.eye(49)[-1], np.r_[beats, within], limits, bounds=(None, None)).fun


@pytest.mark.parametrize("target", [3, "random"])
def test_the_default_reaches_every_target_within_reach(case, target):
    report = audit_image(case.model, case.data, eps=0.03, target=target)
    records = report.records()
    assert len(records) == (60 if target == "random" else int((case.labels != 3).sum()))
    assert all(record.target != record.label for record in records)
    for record in records:
        distance = targeted_distance(case, record.position or record.index, record.target)
        if abs(distance - 0.03) > 3e-4:
            assert (record.outcome == "broken") == (distance < 0.03)
    assert 0 < len(report.broken) < len(records) and codes(report) == []


def test_verify_holds_evidence_to_its_target(case):
    report = audit_image(case.model, case.data, eps=0.05, target=3, source=0)
    swapped = nn.Sequential(case.model, Apply(lambda logits: logits[:, [0, 1, 3, 2]]))
    assert report.broken and verify(report.folder, swapped).confirmed == []


def test_transfer_follows_the_surrogates_alone(case):
    labels_only = nn.Sequential(case.model, Apply(lambda logits: logits.argmax(1)))
    options = {"eps": 0.02, "attack": "transfer"}
    twins = audit_image(labels_only, case.data, surrogate=[linear_model(), linear_model], **options)
    assert len(twins.broken) > 0.85 * len(case.closer_than(0.02))
    stranger = nn.Sequential(Apply(lambda images: images.flip(1)), linear_model())
    unlike = audit_image(labels_only, case.data, surrogate=stranger, **options)
    assert len(unlike.broken) < 0.6 * len(twins.broken) and codes(unlike) == ["transfer-failure"]


@pytest.mark.parametrize(
    ("surrogate", "message"),
    [
        (linear_model(5), "scores 5 classes, not 4"),
        (nn.Sequential(linear_model(), Apply(torch.detach)), "has no gradient"),
        (nn.Linear(7, 4), "--surrogate Linear: The model fails on 4x4"),
    ],
)
def test_an_unfit_surrogate_is_refused(case, surrogate, message):
    with pytest.raises(InputError, match=message):
        audit_image(case.model, case.data, eps=0.02, attack="transfer", surrogate=surrogate)


def test_eot_counts_only_what_survives_the_transformations():
    """A fine checkerboard sways the model twice as much as brightness, but shifts wash it out."""
    board = torch.tensor([[1.0, -1.0], [-1.0, 1.0]]).repeat(8, 8)
    model = Apply(lambda x: ((x - 0.5) * (1 + 2 * board)).mean((2, 3)) * torch.tensor([1.0, -1.0]))
    leads = torch.tensor([0.05, 0.07, 0.16, 0.18, 0.25])
    data = (0.5 + leads).view(-1, 1, 1, 1).expand(-1, 1, 16, 16), [0] * 5
    still = audit_image(model, data, eps=0.1, attack="eot")
    assert (still.broken, codes(still)) == ([0, 1, 2, 3], ["no-transforms"])
    moved = audit_image(model, data, eps=0.1, attack="eot", transforms="shift=0.125")
    assert (moved.broken, moved.exit_code) == ([0, 1], 0)
    assert "under random shift 0.125" in moved.headline
    assert verify(moved.folder, model).confirmed == [0, 1]


def test_a_patch_works_on_unseen_images_once_it_is_large_enough(tmp_path):
    """Class 1 wins if the mean pixel is over 0.3: a white patch needs an eighth of a 0.2 grey."""
    model = Apply(lambda x: (x.mean((1, 2, 3))[:, None] - 0.3) * torch.tensor([-1.0, 1.0]))
    data = torch.full((20, 3, 20, 24), 0.2), [0] * 20
    options = {"attack": "patch", "steps": 60, "target": 1, "out": tmp_path}
    report = audit_image(model, data, eps="0.11,0.14", **options)
    assert [point.robust.rate for point in report.curve] == [1, 0]
    assert outcomes(report) == ["broken"] * 10  # the other half taught it
    assert "under a patch on 14% of the image" in report.headline
    arrays = next(report.examples())
    covered = (arrays["image"] != arrays["original"]).any(1)
    assert covered.sum((1, 2)).tolist() == [67] * 10
    assert len({mask.tobytes() for mask in covered}) > 5
    assert verify(tmp_path, model).confirmed == list(range(10))
