"""Models from Hugging Face, timm and exports, and weights for them."""

import argparse
import copy

import pytest
import safetensors.torch
import timm
import torch
import transformers as hf
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sapper import InputError, audit_image, verify
from sapper.image.data import open_images
from sapper.image.loading import load_image_model
from tests.image.inputs import noise, pixels_for, save, unit
from tests.linear import linear_model

PHOTO = noise(45, 70, 3)
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
SQUARE = {"height": 32, "width": 32}


def resnet(**config):
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, **config)).eval()


def vit():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = hf.ViTConfig(**sizes, num_attention_heads=1, image_size=32, initializer_range=0.5)
    return hf.ViTForImageClassification(config).eval()


def published(folder, model, processor=None):
    model.save_pretrained(folder)
    (processor or hf.ViTImageProcessor(size=SQUARE)).save_pretrained(folder)
    return f"hf:{folder}"


def labels_for(model, root):
    return open_images(root, load_image_model(model), limit=None, seed=0).labels


@pytest.mark.parametrize(
    ("build", "processor"),
    [
        (vit, hf.ViTImageProcessor(size=SQUARE)),
        (resnet, hf.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8, **IMAGENET)),
        (resnet, hf.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=SQUARE)),
        (resnet, hf.EfficientNetImageProcessor(size=SQUARE, rescale_offset=True, **IMAGENET)),
    ],
    ids=["squashed", "crop_pct", "blue first", "offset"],
)
def test_hf_models_see_what_their_processor_gives(build, processor, tmp_path):
    model, photo = build(), Image.fromarray(PHOTO)
    source = published(tmp_path / "model", model, processor)
    save(tmp_path, "data/0/photo.png", photo)
    pixels = pixels_for(source, tmp_path / "data")
    assert torch.equal(pixels, pixels_for(source, (PHOTO[None], [0])))
    assert (pixels - pixels_for(source, (unit([PHOTO]), [0]))).abs().mean() < 1 / 255
    loaded = load_image_model(source)
    wanted = model(**processor(photo, return_tensors="pt")).logits
    assert torch.allclose(loaded.module(pixels).logits, wanted, atol=1e-4)


def test_hf_pixels_are_the_processor_s_before_it_rescales(tmp_path):
    processor = hf.ConvNextImageProcessor(size={"shortest_edge": 32}, **IMAGENET)
    source = published(tmp_path, resnet(), processor)
    raw = processor(PHOTO, do_rescale=False, do_normalize=False, return_tensors="pt")
    pixels = pixels_for(source, (PHOTO[None], [0]))
    assert torch.equal(pixels, raw.pixel_values / 255)
    assert torch.equal(pixels_for(source, (pixels, [0])), pixels)
    loaded = load_image_model(source)
    assert [loaded.mean, loaded.std] == list(IMAGENET.values())


@pytest.mark.parametrize(("resizes", "size"), [(True, (32, 32)), (False, (45, 70))])
def test_hf_processors_without_one_size(resizes, size, tmp_path):
    processor = hf.ViTImageProcessor(size={"shortest_edge": 32}, do_resize=resizes)
    assert (
        pixels_for(published(tmp_path, resnet(), processor), (PHOTO[None], [0])).shape[2:] == size
    )


def test_hf_class_names_number_the_folders(tmp_path):
    source = published(tmp_path / "model", resnet(id2label={0: "sea lion", 1: "cat", 2: "ant"}))
    save(tmp_path, "data/Sea_Lion/0.png", PHOTO)
    labels, names = labels_for(source, tmp_path / "data")(3)
    assert (labels.tolist(), names) == ([0], ["sea lion", "cat", "ant"])


def test_synsets_apply_only_to_hf_models_with_imagenet_s_names(tmp_path):
    names = timm.data.ImageNetInfo().label_descriptions()
    save(tmp_path, "data/n01443537/0.png", PHOTO)
    source = published(tmp_path / "same", resnet(id2label=dict(enumerate(names))))
    assert labels_for(source, tmp_path / "data")(1000)[0].tolist() == [1]
    source = published(tmp_path / "other", resnet(id2label=dict(enumerate(names[::-1]))))
    with pytest.raises(InputError, match="1 class folders"):
        labels_for(source, tmp_path / "data")(1000)


def test_an_hf_backbone_gets_no_random_head(tmp_path):
    with pytest.raises(InputError, match="no weights for classifier"):
        load_image_model(published(tmp_path, resnet().resnet))


def test_hf_remote_code_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    )
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match="custom code"):
        load_image_model(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("saved", [True, False])
def test_hf_weights_from_a_later_checkpoint(saved, tmp_path):
    source, tuned, images = published(tmp_path / "base", vit()), vit(), torch.rand(2, 3, 32, 32)
    tuned.save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors" if saved else tuned.state_dict()
    loaded = load_image_model(source, weights=weights)
    assert torch.allclose(loaded.module(images).logits, tuned(2 * images - 1).logits, atol=1e-5)


def exported(file, model, *inputs, **options):
    torch.export.save(torch.export.export(model, inputs, **options), file)
    return file


@pytest.mark.parametrize(
    ("batch", "dynamic"),
    [(1, None), (3, None), (3, {}), (3, {"min": 3, "max": 4})],
)
def test_exports_take_any_batch_and_pass_gradients(case, batch, dynamic, tmp_path):
    shapes = None if dynamic is None else ({0: torch.export.Dim("batch", **dynamic)},)
    file = exported(tmp_path / "m.pt2", case.model, case.images[:batch], dynamic_shapes=shapes)
    module = load_image_model(file).module
    for count in (1, 3, 10):
        images = case.images[:count].clone().requires_grad_()
        scores = module(images)
        assert torch.allclose(scores, case.model(images), atol=1e-5)
        (gradient,) = torch.autograd.grad(scores[:, 2].sum(), images)
        assert torch.allclose(gradient.flatten(1), case.model[1].weight[2].expand(count, -1))


def test_a_fixed_batch_export_is_audited_as_its_module_is(case, tmp_path):
    file = exported(tmp_path / "m.pt2", case.model, case.images[:7])
    loader = DataLoader(TensorDataset(*case.data), batch_size=16)
    report = audit_image(file, loader, eps=0.02)
    assert report.broken == verify(report.folder, file).confirmed == case.closer_than(0.02)


def test_an_export_sets_the_size_and_takes_weights(case, tmp_path):
    file = exported(tmp_path / "m.pt2", case.model, case.images[:2])
    save(tmp_path, "data/0/grey.png", Image.new("L", (30, 20), 255))
    assert torch.equal(pixels_for(file, tmp_path / "data"), torch.ones(1, 3, 4, 4))
    zeros = {name: 0 * tensor for name, tensor in case.model.state_dict().items()}
    assert not load_image_model(file, weights=zeros).module(case.images).any()


def test_unusable_models_are_named(case, tmp_path):
    last = exported(tmp_path / "last.pt2", case.model, torch.rand(2, 4, 4, 3))
    (tmp_path / "cut.pt2").write_bytes(last.read_bytes()[:500])
    for model, message in [
        (last, r"shape \(2, 4, 4, 3\)"),
        (tmp_path / "cut.pt2", "can't be loaded"),
        (tmp_path / "absent.pt2", "does not exist"),
        (f"hf:{tmp_path}/absent", "does not exist"),
        ("best.pth", "Pass it as --weights"),
        ("microsoft/resnet-50", "hf:NAME"),
    ]:
        with pytest.raises(InputError, match=message):
            load_image_model(model)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def untrained():
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 4))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: prefixed("module._orig_mod.", state),
        lambda state: {"state_dict": prefixed("model.", state), "args": argparse.Namespace(lr=1)},
        lambda state: {"run": {"net": state, "copy": state}, "accuracy": torch.tensor(0.9)},
        lambda state: {"model": state, "critic": {"1.weight": torch.zeros(4, 48)}},
    ],
)
def test_weights_as_training_scripts_save_them(case, wrap, tmp_path):
    torch.save(wrap(case.model.state_dict()), tmp_path / "weights.pt")
    loaded = load_image_model(untrained, weights=tmp_path / "weights.pt")
    assert torch.equal(loaded.module(case.images), case.model(case.images))


def test_weights_go_into_a_copy_of_a_wrapped_live_module(case):
    live = nn.Sequential()
    live.module = untrained()
    before = copy.deepcopy(live)
    for model in (live, lambda: live):
        loaded = load_image_model(model, weights=case.model.state_dict())
        assert torch.equal(loaded.module(case.images), case.model(case.images))
        assert torch.equal(live(case.images), before(case.images))


def test_safetensors_hold_tied_weights_once(tmp_path):
    def tied():
        return nn.Sequential(*2 * [nn.Linear(3, 3)])

    trained = tied()
    safetensors.torch.save_model(trained, tmp_path / "tied.safetensors")
    loaded = load_image_model(tied, weights=str(tmp_path / "tied.safetensors"))
    assert torch.equal(loaded.module[1].weight, trained[0].weight)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: {"1.weight": state["1.weight"]}, "it lacks 1.bias"),
        (lambda state: {**state, "2.bias": torch.zeros(1)}, "the model has no 2.bias"),
        (
            lambda state: {"best": torch.zeros(()), "net": linear_model(5).state_dict()},
            r"\['net'\] does not fit.*1.weight has shape \(5, 48\), where the model has \(4, 48\)",
        ),
        (lambda state: {"net": state, "ema": untrained().state_dict()}, r"\['net'\] and \['ema'\]"),
        (lambda state: {"epoch": 3}, "holds no state dict"),
        (lambda state: untrained(), "could run code"),
    ],
)
def test_weights_that_do_not_fit_are_named(case, spoil, message, tmp_path):
    torch.save(spoil(case.model.state_dict()), tmp_path / "weights.pt")
    with pytest.raises(InputError, match=message):
        load_image_model(untrained, weights=tmp_path / "weights.pt")


@pytest.mark.parametrize("kept", [0, 300])
@pytest.mark.parametrize(
    ("name", "write"), [("w.pt", torch.save), ("w.safetensors", safetensors.torch.save_file)]
)
def test_truncated_weights_are_named(case, name, write, kept, tmp_path):
    write(case.model.state_dict(), tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{name} can't be read"):
        load_image_model(untrained, weights=tmp_path / name)


@pytest.mark.parametrize(("classes", "first_name"), [(1000, "tench"), (7, None)])
def test_timm_weights_need_no_download_and_may_change_the_head(classes, first_name, monkeypatch):
    monkeypatch.delattr("timm.models._builder.load_pretrained")
    tuned, images = timm.create_model("test_resnet", num_classes=classes).eval(), unit([PHOTO])
    weights = {"state_dict": prefixed("module.", tuned.state_dict())}
    loaded = load_image_model("timm:test_resnet", weights=weights, mean=0, std=1)
    assert torch.equal(loaded.module.eval()(images), tuned(images))
    assert (loaded.class_names or [None])[0] == first_name
