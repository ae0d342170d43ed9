"""Several radii in one run."""

import json

import pytest
import torch

from sapper import InputError, audit_image, load, verify
from tests.linear import Apply

RADII = {"eps-1-255": 1 / 255, "eps-3-255": 3 / 255, "eps-0.02": 0.02}
EPS = "3/255,0.02,1/255"


@pytest.mark.parametrize("method", [{}, {"attack": "apgd-t"}, {"attack": "fab-t"}], ids=str)
def test_each_radius_is_a_run_and_the_top_is_the_worst(case, method, small_units, tmp_path):
    report = audit_image(case.model, case.data, eps=EPS, out=tmp_path, **method)
    assert report.broken == case.closer_than(0.02) and "eps 0.02" in report.headline
    curve = {point.eps: point.robust for point in report.curve}
    for name, eps in RADII.items():
        part = load(tmp_path / name)
        assert part.broken == case.closer_than(eps) == verify(part.folder, case.model).confirmed
        assert part.robust == curve[eps] and part.page.exists()
    assert "Robust accuracy by radius" in report.page.read_text()


def test_work_is_shared(case):
    def passes(eps):
        return audit_image(case.model, case.data, eps=eps, attack="apgd-t").cost.backward

    assert passes(EPS) < 0.7 * sum(map(passes, RADII.values()))


def test_a_step_that_overshoots_at_the_larger_radius_still_counts_there():
    band = Apply(lambda x: torch.cat([(x - 0.6).abs(), 0.05 + 0 * x], 1).flatten(1))
    data = torch.full((1, 1, 1, 1), 0.5), [0]
    assert audit_image(band, data, eps=0.3, attack="fgsm").broken == []
    assert audit_image(band, data, eps=[0.1, 0.3], attack="fgsm").broken == [0]


def test_resuming_fills_in_every_radius(case, small_units, tmp_path):
    audit_image(case.model, case.data, eps=EPS, out=tmp_path, time_budget=1e-9)
    assert (load(tmp_path / "eps-1-255").samples, load(tmp_path / "eps-1-255").exit_code) == (10, 3)
    with pytest.raises(InputError, match="its --eps is"):
        audit_image(case.model, case.data, eps=0.02, out=tmp_path)
    audit_image(case.model, case.data, eps=EPS, out=tmp_path)
    assert load(tmp_path / "eps-1-255").broken == case.closer_than(1 / 255)
    curve = json.loads((tmp_path / "report.json").read_text())["curve"]
    assert [point["eps"] for point in curve] == list(RADII.values())
