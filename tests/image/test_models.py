"""Models as people really build them."""

import copy

import pytest
import torch
from torch import nn

from sapper import InputError, audit_image, verify
from tests.checks import codes, outcomes
from tests.linear import Apply, linear_model

EPS = 0.02


def test_a_model_s_own_names_and_in_place_steps_are_harmless(case):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.mean, self.device = case.model, 3.0, "mine"

        def normalize(self, images):
            return images.sub_(self.mean)

        def forward(self, images):
            return self.net(self.normalize(images) + self.mean)

    before = case.images.clone()
    assert audit_image(Model(), case.data, eps=EPS).broken == case.closer_than(EPS)
    assert torch.equal(case.images, before)


def test_train_mode_is_audited_as_eval_and_given_back(case):
    model = nn.Sequential(nn.BatchNorm2d(3, eps=1e-12), nn.Dropout(0.5), case.model).train()
    model[2].eval()
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones(3)
    before = copy.deepcopy(model)
    assert audit_image(model, case.data, eps=EPS).broken == case.closer_than(EPS)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in model.parameters()] == [True, False, True, True]
    assert all(map(torch.equal, model.state_dict().values(), before.state_dict().values()))
    assert model[0].weight.grad.tolist() == [1, 1, 1] and model[2][1].weight.grad is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(case, dtype):
    surely, possibly = set(case.closer_than(0.012)), set(case.closer_than(0.028))
    model = linear_model().to(dtype)
    report = audit_image(model, case.data, eps=EPS)
    assert surely <= {i for i, o in enumerate(outcomes(report)) if o != "held"} <= possibly
    assert model[1].weight.dtype == dtype
    assert verify(report.folder, model).failed == {}


def test_dtype_option_works_on_a_copy(case):
    assert audit_image(case.model, case.data, eps=EPS, dtype="float64").exit_code == 0
    assert case.model[1].weight.dtype == torch.float32


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_caller_s_grad_mode_does_not_blind_the_attack(case, mode):
    with mode():
        report = audit_image(case.model, case.data, eps=EPS, mean=0, std=1, dtype="float64")
    assert report.broken == case.closer_than(EPS)


def test_autocast(case):
    with torch.autocast("cpu", torch.bfloat16):
        report = audit_image(case.model, case.data, eps=EPS)
    assert set(case.closer_than(0.012)) <= {
        i for i, o in enumerate(outcomes(report)) if o != "held"
    }


@pytest.mark.parametrize(
    "head",
    [
        lambda z: z.softmax(1),
        lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2,
        lambda z: 100 * z.softmax(1),
        torch.sigmoid,
        lambda z: (1000 * z).softmax(1),
    ],
)
def test_probabilities_are_attacked_through_their_logarithm(case, head):
    report = audit_image(nn.Sequential(case.model, Apply(head)), case.data, eps=EPS)
    assert report.broken == case.closer_than(EPS)
    assert codes(report) == ["probabilities"]


def test_saturated_logits(case):
    model = nn.Sequential(case.model, Apply(lambda logits: 1000 * logits))
    assert audit_image(model, case.data, eps=EPS).broken == case.closer_than(EPS)
    alone = audit_image(model, case.data, eps=EPS, attack="fgsm")
    assert codes(alone) == ["gradient-masking"] and "zero" in alone.findings[0].message


def test_a_random_model_is_judged_by_a_majority(case):
    noisy = nn.Sequential(case.model, Apply(lambda z: z + 0.3 * torch.randn_like(z)))
    report = audit_image(noisy, case.data, eps=0)
    assert "random-model" in codes(report)
    assert report.robust == report.clean and report.clean.rate > 0.8


def test_a_tie_goes_to_the_first_class(case):
    tied = Apply(lambda x: 0 * x.flatten(1)[:, :2])
    assert outcomes(audit_image(tied, (case.images[:2], [0, 1]), eps=EPS)) == ["held", "invalid"]


def test_a_success_that_needs_all_of_eps_counts():
    images = torch.arange(1, 200).view(-1, 1, 1, 1) / 255
    for image in images[::9]:
        threshold = float(image) + 7.99 / 255
        model = Apply(lambda x, t=threshold: torch.cat([t - x, x - t], 1).flatten(1))
        assert audit_image(model, (image[None], [0]), eps="8/255").broken == [0]


def test_a_class_masked_with_minus_infinity(case):
    masked = Apply(lambda z: nn.functional.pad(z, (0, 2), value=-torch.inf))
    report = audit_image(nn.Sequential(case.model, masked), case.data, eps=EPS)
    assert (report.broken, report.exit_code) == (case.closer_than(EPS), 0)


@pytest.mark.parametrize("fault", ["nan", "exception"])
def test_one_failing_image_is_one_error(case, fault):
    def fragile(images):
        cursed = (images == case.images[7]).flatten(1).all(1)
        if fault == "exception" and cursed.any():
            raise ValueError("cursed")
        return case.model(images).masked_fill(cursed[:, None], torch.nan)

    report = audit_image(Apply(fragile), case.data, eps=EPS, min_robust=0.1)
    assert (report.outcomes.error, outcomes(report)[7], report.exit_code) == (1, "error", 3)
    assert report.broken == [index for index in case.closer_than(EPS) if index != 7]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(48, 1)), "single score"),
        (nn.Identity(), r"shape \(2, 3, 4, 4\)"),
        (Apply(lambda x: (x, x)), "returns a tuple"),
        (nn.Sequential(nn.Flatten(), nn.Linear(50, 4)), "fails on 4x4 images with 3 channel"),
        (lambda: "weights", "returned a str"),
    ],
)
def test_an_unfit_model_is_refused_at_the_start(case, model, message, tmp_path):
    with pytest.raises(InputError, match=message):
        audit_image(model, case.data, eps=EPS, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_mean_and_std_apply_inside_the_attack_and_in_verify(case):
    mean, std = torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1), 0.25
    model = nn.Sequential(Apply(lambda x: x * std + mean), case.model)
    report = audit_image(model, case.data, eps=EPS, mean=[0.1, 0.2, 0.3], std=std)
    assert report.broken == verify(report.folder, model).confirmed == case.closer_than(EPS)


@pytest.mark.parametrize(
    "head",
    [
        lambda z: z + torch.randn_like(z) * (torch.rand(()) < 0.2),
        lambda z: nn.functional.pad(z + torch.randn_like(z), (0, 1), value=-1e9),
    ],
)
def test_rare_or_dwarfed_randomness_is_noticed(case, head):
    report = audit_image(nn.Sequential(case.model, Apply(head)), case.data, eps=0, limit=5)
    assert "random-model" in codes(report)


def test_scores_that_depend_on_the_batch_are_flagged(case):
    model = nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), case.model)
    assert "batch-dependent" in codes(audit_image(model, case.data, eps=EPS))


def test_buffers_that_learn_in_eval_mode_are_given_back(case):
    model = nn.Sequential(Apply(lambda x: x + 0 * model.calls.add_(1)), case.model)
    model.calls = nn.Buffer(torch.zeros(()))
    audit_image(model, case.data, eps=EPS)
    assert model.calls == 0


@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.jit.freeze(torch.jit.trace(model, x)),
        lambda model, x: torch.export.export(
            model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},)
        ).module(),
        lambda model, x: nn.Sequential(model, Apply(torch.squeeze)),
    ],
    ids=["frozen", "exported", "squeezed"],
)
@pytest.mark.filterwarnings("ignore")
def test_deployed_forms(case, convert):
    model = convert(case.model, case.images)
    assert audit_image(model, case.data, eps=EPS).broken == case.closer_than(EPS)
