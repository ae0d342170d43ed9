from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from sapper import InputError, audit_image
from tests.checks import outcomes
from tests.linear import Apply

EPS = 0.02


def as_bytes(images):
    return (255 * images).round().byte().permute(0, 2, 3, 1).numpy()


def save_folders(root, pixels, labels, names):
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{index}.png")
    return root


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (as_bytes(x), y.numpy().astype(np.uint8)),
        lambda x, y: (as_bytes(x).transpose(0, 3, 1, 2), y[:, None]),
        lambda x, y: (x.double(), y.float()),
        lambda x, y: (np.asfortranarray(x.permute(0, 2, 3, 1)).astype(">f4"), y),
    ],
)
def test_arrays_in_any_usual_form(case, form, tmp_path):
    x, y = form(*case.data)
    np.savez_compressed(tmp_path / "data.npz", x=x, y=y)
    assert audit_image(case.model, tmp_path / "data.npz", eps=EPS).broken == case.closer_than(EPS)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: ((x - 0.5) / 0.2, y), r"from -0.99 to 0.99, so it looks normalised"),
        (lambda x, y: (255 * x, y), "from 77 to 178, as float32"),
        (lambda x, y: (x / 0 * 0, y), "NaN"),
        (lambda x, y: (x.flatten(1), y), r"shape \(60, 48\)"),
        (lambda x, y: (x[:0], y[:0]), r"shape \(0, 3, 4, 4\)"),
        (lambda x, y: (x, y[:5]), r"60 images, but y has shape \(5,\)"),
        (lambda x, y: (x, nn.functional.one_hot(y)), "one-hot"),
        (lambda x, y: (x, y + 1), "label 4 at index .* 0 to 3"),
        (lambda x, y: (x, y - 1), "label -1"),
        (lambda x, y: (x, 0 * y + 0.5), "label 0.5"),
        (lambda x, y: (x, ["cat"] * 60), "label cat"),
        (lambda x, y: {"images": x, "labels": y}, "holds images, labels"),
        (lambda x, y: x, "not a pair"),
    ],
)
def test_bad_arrays_are_named(case, spoil, message):
    with pytest.raises(InputError, match=message):
        audit_image(case.model, spoil(*case.data), eps=EPS)


def test_pickles_are_not_loaded(case, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.array([{}]), y=[0])
    with pytest.raises(InputError, match="can't be read"):
        audit_image(case.model, tmp_path / "data.npz", eps=EPS)


def test_a_rounding_error_below_zero_is_accepted(case):
    case.images[:, 0, 0, 0] = -3e-8
    report = audit_image(case.model, (case.images, case.model(case.images).argmax(1)), eps=EPS)
    assert next(report.examples())["original"].min() == 0


@pytest.mark.parametrize("names", [["ant", "bee", "cat", "dog"], ["0", "1", "2", "3"]])
def test_a_folder_per_class(case, names, tmp_path):
    save_folders(tmp_path, as_bytes(case.images), case.labels, names)
    (tmp_path / ".ipynb_checkpoints").mkdir()
    for stray in ("notes.txt", f"{names[0]}/Thumbs.db", f"{names[0]}/._0.png"):
        (tmp_path / stray).write_text("not an image")
    records = audit_image(case.model, tmp_path, eps=EPS).records()
    broken = [int(r.name.split("/")[1][:-4]) for r in records if r.outcome == "broken"]
    assert (len(records), sorted(broken)) == (60, case.closer_than(EPS))


def test_a_folder_s_order_is_seeded_and_balanced(case, tmp_path):
    save_folders(tmp_path, as_bytes(case.images), case.labels, "abcd")
    first, again, other = (
        audit_image(case.model, tmp_path, eps=0, limit=8, seed=seed).records() for seed in (0, 0, 1)
    )
    assert Counter(record.label for record in first) == {0: 2, 1: 2, 2: 2, 3: 2}
    assert first == again != other


def test_grey_images_in_any_mode_reach_a_grey_model(tmp_path):
    (tmp_path / "1").mkdir()
    grey = Image.new("L", (5, 3), 100)
    deep = Image.fromarray(np.full((3, 5), 100 * 257, np.uint16))
    for name, image in enumerate([grey, grey.convert("RGBA"), grey.convert("P"), deep]):
        image.save(tmp_path / "1" / f"{name}.PNG")
    near_100 = Apply(lambda x: torch.stack([(255 * x - 100).abs().amax(1), x[:, 0]], dim=1))
    model = nn.Sequential(nn.Unflatten(1, (1, 1)), nn.Flatten(), near_100)
    assert outcomes(audit_image(model, tmp_path, eps=0)) == ["held"] * 4


def test_bad_folders_are_named(case, tmp_path):
    with pytest.raises(InputError, match="no class folders"):
        audit_image(case.model, tmp_path, eps=EPS)
    save_folders(tmp_path, as_bytes(case.images), case.labels, "abcc")
    with pytest.raises(InputError, match=r"3 class folders .* scores 4"):
        audit_image(case.model, tmp_path, eps=EPS)
    (tmp_path / "a/wide.png").write_text("text")
    with pytest.raises(InputError, match=r"wide\.png is not an image"):
        audit_image(case.model, tmp_path, eps=EPS)


def test_timm_models_bring_their_preprocessing_and_class_names(tmp_path):
    import timm
    from sklearn.datasets import load_sample_image

    name, photo = "resnet18.a1_in1k", Image.fromarray(load_sample_image("flower.jpg"))
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    label = int(model(transform(photo)[None]).argmax())
    synset = timm.data.ImageNetInfo().index_to_label_name(label)
    (tmp_path / synset).mkdir()
    photo.save(tmp_path / synset / "flower.png")
    report = audit_image(f"timm:{name}", tmp_path, eps="4/255", attack="pgd")
    assert (outcomes(report), report.records()[0].label) == (["broken"], label)
    original = torch.from_numpy(next(report.examples())["original"][0])
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    assert torch.allclose((original - mean) / std, transform(photo), atol=1e-6)
    description = timm.data.ImageNetInfo().index_to_description(label).split(",")[0]
    assert f"<strong>{description}</strong> taken for" in report.page.read_text()
