"""Folders as they come off cameras and downloads."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.transforms import CenterCrop, Resize

from sapper import InputError
from tests.image.inputs import any_size, contents, noise, one_size, opened, pixels_for, save, unit


def labelled(root, classes):
    data = opened(root)
    labels, names = data.labels(classes)
    return {data.name(i).split("/")[0]: label for i, label in enumerate(labels.tolist())}, names


def save_classes(root, *names):
    for name in names:
        save(root, f"{name}/0.png", noise(4, 4, 3))


def save_sizes(root, *sizes):
    for index, size in enumerate(sizes):
        save(root, f"0/{index}.png", noise(*size, 3))


@pytest.mark.parametrize(
    ("mode", "suffix"), [("P", "png"), ("RGBA", "png"), ("CMYK", "JPEG"), ("RGB", "jpg")]
)
def test_colour_modes_beside_16_bit_grey(mode, suffix, tmp_path):
    save(tmp_path, f"0/a.{suffix}", Image.new("RGB", (40, 50), (204, 102, 51)).convert(mode))
    save(tmp_path, "0/b.png", np.full((9, 7), 102 * 257, np.uint16))
    pixels = pixels_for(any_size(), tmp_path, size=8)
    pixels = pixels[pixels[:, 0, 0, 0].argsort()]
    wanted = torch.tensor([[0.4, 0.4, 0.4], [0.8, 0.4, 0.2]])[..., None, None]
    assert torch.allclose(pixels, wanted.expand(2, 3, 8, 8), atol=2 / 255)


def test_photos_are_turned_upright(tmp_path):
    upright, exif = noise(6, 4, 3), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be turned clockwise
    save(tmp_path, "0/a.png", np.rot90(upright), exif=exif)
    assert torch.equal(contents(tmp_path)[0], unit([upright]))


@pytest.mark.parametrize("shape", [(30, 47), (51, 20), (9, 9)])
def test_size_resizes_the_shorter_side_and_crops_as_torchvision_does(shape, tmp_path):
    image = noise(*shape, 3)
    save(tmp_path, "0/a.png", image)
    wanted = unit([CenterCrop(16)(Resize(16)(Image.fromarray(image)))])
    for data in (tmp_path, (image[None], [0]), (unit([image]), [0])):
        assert (pixels_for(any_size(), data, size="16") - wanted).abs().max() < 1.5 / 255


@pytest.mark.parametrize("size", ["4x6", (4, 6)])
def test_size_is_height_then_width(size):
    image = noise(1, 8, 6, 3)
    assert torch.equal(pixels_for(any_size(), (image, [0]), size=size), unit(image[:, 2:6]))


@pytest.mark.parametrize("size", [0, "big", "3x4x5", 2.5, "", (4, -1)])
def test_a_bad_size_is_named(size):
    with pytest.raises(InputError, match="--size is"):
        pixels_for(any_size(), (noise(1, 4, 4), [0]), size=size)


@pytest.mark.parametrize(
    ("model", "sizes", "found"),
    [
        (one_size(32), [(40, 50), (40, 50), (33, 35)], (32, 32)),
        (one_size(10), [(40, 50), (10, 10), (33, 35)], (10, 10)),
        (any_size(), [(12, 9), (12, 9), (33, 35)], (12, 9)),
    ],
)
def test_mixed_sizes_are_settled_where_there_is_no_doubt(model, sizes, found, tmp_path):
    save_sizes(tmp_path, *sizes)
    assert pixels_for(model, tmp_path).shape == (3, 3, *found)


@pytest.mark.parametrize(
    ("model", "doubt"), [(any_size(), "more than one"), (one_size(11), "none")]
)
def test_mixed_sizes_otherwise_ask_for_one(model, doubt, tmp_path):
    save_sizes(tmp_path, (5, 9), (12, 12))
    with pytest.raises(InputError, match=rf"0\.png is 5x9.* takes {doubt}.* --size"):
        pixels_for(model, tmp_path)


def test_one_size_that_the_model_refuses_is_not_changed_unasked(tmp_path):
    save_sizes(tmp_path, (40, 40), (40, 40))
    with pytest.raises(InputError, match="fails on 40x40"):
        pixels_for(one_size(32), tmp_path)


def test_some_synsets_under_a_model_with_1000_outputs(tmp_path):
    save_classes(tmp_path, "n01443537", "n15075141")
    labels, names = labelled(tmp_path, 1000)
    assert (labels, names[1]) == ({"n01443537": 1, "n15075141": 999}, "goldfish")
    assert labelled(tmp_path, 2)[0] == {"n01443537": 0, "n15075141": 1}
    save_classes(tmp_path, "n00000000")
    with pytest.raises(InputError, match="3 class folders"):
        labelled(tmp_path, 1000)


def test_folders_without_a_class_count(tmp_path):
    save_classes(tmp_path, "digits/10", "digits/2", "words/bee", "words/ant")
    assert labelled(tmp_path / "digits", None) == ({"10": 10, "2": 2}, None)
    assert labelled(tmp_path / "words", None) == ({"ant": 0, "bee": 1}, ["ant", "bee"])


def test_a_folder_without_images_is_a_class_only_if_the_count_needs_it(tmp_path):
    save_classes(tmp_path, "ant", "cat")
    (tmp_path / "bee/old.png").mkdir(parents=True)
    (tmp_path / "test.bin").write_text("a stray")
    assert labelled(tmp_path, 3)[0] == {"ant": 0, "cat": 2}
    assert labelled(tmp_path, 2)[0] == {"ant": 0, "cat": 1}


def test_splits_are_not_taken_for_two_classes(tmp_path):
    save_classes(tmp_path, "train/cat", "train/dog", "val/cat", "val/dog")
    with pytest.raises(InputError, match="splits train, val"):
        opened(tmp_path)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("kept", [0, 2000])
def test_a_truncated_image_is_named(name, kept, tmp_path):
    save(tmp_path, f"0/{name}", noise(64, 64, 3))
    (tmp_path / "0" / name).write_bytes((tmp_path / "0" / name).read_bytes()[:kept])
    with pytest.raises(InputError, match=rf"{name} .* Replace or remove"):
        contents(tmp_path)


def test_the_digest_stays_that_of_stored_runs(tmp_path):
    for name in ("a/x.pgm", "a/x/y.pgm", "a/x-y.pgm", "b/z.pgm"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"P5 1 1 255 a")
    assert opened(tmp_path).digest().startswith("2fd96bed69b54595")
