"""Data that comes in an order: files of arrays, and data sets in Python."""

import gzip
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from sapper import InputError
from tests.image.inputs import any_size, contents, noise, one_size, opened, pixels_for, unit

X, Y = noise(7, 5, 6, 3), [3, 1, 0, 2, 2, 0, 1]
GREY, CIFAR = X[..., :1], noise(7, 32, 32, 3)


def write_idx(folder, split="t10k", suffix="", images=GREY[..., 0], labels=Y):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in (("images-idx3", images), ("labels-idx1", np.uint8(labels))):
        content = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
        content += array.tobytes()
        file = folder / f"{split}-{name}-ubyte{suffix}"
        file.write_bytes(gzip.compress(content) if suffix else content)
    return folder / f"{split}-images-idx3-ubyte{suffix}"


def write_cifar(file, coarse=b""):
    records = (
        coarse + bytes([y]) + x.transpose(2, 0, 1).tobytes() for x, y in zip(CIFAR, Y, strict=True)
    )
    file.write_bytes(b"".join(records))
    return file


def write_npz(file, write=np.savez, x=X):
    write(file, y=np.resize(Y, len(x)), x=x)
    return file


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "x", [X, X.transpose(0, 3, 1, 2), unit(X).numpy().astype(">f8"), np.asfortranarray(X)]
)
def test_npz_gives_any_range_again_and_again(write, x, tmp_path, monkeypatch):
    monkeypatch.setattr("sapper.image.formats.disk._BLOCK_BYTES", 100)
    data = opened(write_npz(tmp_path / "data.npz", write, x), limit=6)
    assert (len(data), data.labels(4)[0].tolist()) == (6, Y[:6])
    for start, stop in ((4, 9), (0, 2), (4, 6)):
        assert torch.equal(data.images(start, stop, (3, 5, 6)), unit(X[:6][start:stop]))


@pytest.mark.parametrize("form", ["plain", "compressed", "fortran", "dataset"])
def test_images_are_not_held_in_memory(form, tmp_path, monkeypatch):
    monkeypatch.setattr("sapper.image.formats.disk._BLOCK_BYTES", 2**17)
    x = np.zeros((100, 128, 128, 3), np.uint8, order="F" if form == "fortran" else "C")
    write = np.savez_compressed if form == "compressed" else np.savez
    items = ((image.copy(), 0) for image in x)
    source = items if form == "dataset" else write_npz(tmp_path / "data.npz", write, x)
    tracemalloc.start()
    opened(source).digest()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_a_limit_reads_no_further_but_a_whole_read_checks_the_checksum(tmp_path):
    x = noise(200, 8, 8, 3)
    file = write_npz(tmp_path / "data.npz", x=x)
    file.write_bytes(file.read_bytes().replace(x[-1].tobytes(), bytes(x[-1].size)))
    assert torch.equal(contents(file, limit=3)[0], unit(x[:3]))
    with pytest.raises(InputError, match="CRC"):
        opened(file)


def test_digests_stay_those_of_stored_runs(tmp_path):
    x = np.arange(120, dtype=np.uint8).reshape(2, 4, 5, 3)
    for data in ((x, Y[:2]), write_npz(tmp_path / "data.npz", np.savez_compressed, x)):
        assert opened(data).digest().startswith("b3c386b109501095")


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_by_file_or_by_folder(suffix, tmp_path):
    raw = tmp_path / "MNIST/raw"
    file = write_idx(raw, suffix=suffix)
    write_idx(raw, suffix=".gz")
    write_idx(raw, "train", suffix, labels=[0] * 7)
    for path in (file, raw, tmp_path):
        pixels, labels, _ = contents(path, limit=5)
        assert torch.equal(pixels, unit(GREY[:5])) and labels == Y[:5]


def test_grey_arrays_reach_a_colour_model(tmp_path):
    assert torch.equal(pixels_for(any_size(), write_idx(tmp_path)), unit(GREY.repeat(3, axis=3)))


@pytest.mark.parametrize(
    ("name", "coarse", "names_file"),
    [("test_batch.bin", b"", "batches.meta.txt"), ("test.bin", b"\x13", "fine_label_names.txt")],
)
def test_cifar_by_file_or_by_folder(name, coarse, names_file, tmp_path):
    file = write_cifar(tmp_path / name, coarse)
    (tmp_path / "data_batch_1.bin").write_bytes(bytes(3073))
    assert contents(file)[1:] == (Y, None)
    (tmp_path / names_file).write_bytes(b"\xef\xbb\xbfant\r\nbee\r\nsea lion \r\ndog\r\n\r\n")
    pixels, labels, names = contents(tmp_path, classes=4, limit=6)
    assert torch.equal(pixels, unit(CIFAR[:6]))
    assert (labels, names) == (Y[:6], ["ant", "bee", "sea lion", "dog"])
    assert contents(file, classes=5)[2] is None


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_npz(folder / "data.npz"),
        lambda folder: write_idx(folder),
        lambda folder: write_idx(folder, suffix=".gz"),
        lambda folder: write_idx(folder).with_name("t10k-labels-idx1-ubyte"),
        lambda folder: write_cifar(folder / "test_batch.bin"),
    ],
)
@pytest.mark.parametrize("kept", [0, 2, 10, -1])
def test_a_truncated_file_is_named(write, kept, tmp_path):
    file = write(tmp_path)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=file.name):
        opened(file if file.suffix == ".npz" else tmp_path)


def test_the_wrong_file_is_named(tmp_path):
    def refusal(path):
        with pytest.raises(InputError) as caught:
            opened(path)
        return str(caught.value)

    labels = write_idx(tmp_path, labels=Y[:5]).with_name("t10k-labels-idx1-ubyte")
    assert "has 7 images, but" in refusal(tmp_path)
    assert "holds labels, not images" in refusal(labels)
    labels.unlink()
    assert "no labels file" in refusal(tmp_path)
    write_cifar(tmp_path / "test.bin")
    assert "has both" in refusal(tmp_path)
    (tmp_path / "test.bin").write_bytes(b"\x70" * 3073)
    assert "label 112, so it is not CIFAR-10" in refusal(tmp_path / "test.bin")
    np.save(tmp_path / "x.npy", X)
    assert "no known format" in refusal(tmp_path / "x.npy")
    assert "Unpack it" in refusal(write_cifar(tmp_path / "cifar-10-binary.tar.gz"))


def test_cifar_s_pickles_are_refused(tmp_path):
    (tmp_path / "test_batch").write_bytes(pickle.dumps({b"data": CIFAR, b"labels": Y}, protocol=2))
    with pytest.raises(InputError, match=r"pickle.*binary version"):
        opened(tmp_path)


def test_labels_have_no_upper_bound_without_a_class_count():
    assert contents((X[:2], [0, 900]))[1] == [0, 900]
    with pytest.raises(InputError, match="label -1 at index 1"):
        contents((X[:2], [0, -1]))


class Items(Dataset):
    """Raises no IndexError past its end."""

    def __init__(self, make):
        self.make = make

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.make(X[index % len(X)], Y[index % len(X)])


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield from zip(unit(X), Y, strict=True)


@pytest.mark.parametrize(
    ("data", "limit"),
    [
        (TensorDataset(unit(X), torch.tensor(Y)), None),
        (Items(lambda x, y: (Image.fromarray(x).convert("RGBA"), y, "path")), None),
        (Items(lambda x, y: {"img": x, "label": np.array([y])}), None),
        (DataLoader(Items(lambda x, y: {"pixel_values": x, "labels": y}), batch_size=3), None),
        (DataLoader(Items(lambda x, y: (x, y)), batch_size=None), None),
        (Endless(), 7),
        (DataLoader(Endless(), batch_size=4), 7),
    ],
)
def test_data_sets_and_loaders(data, limit):
    pixels, labels, _ = contents(data, limit=limit)
    assert torch.equal(pixels, unit(X)) and labels == Y


def test_a_loader_s_batches_of_grey_images_are_not_taken_for_channels():
    loader = DataLoader(Items(lambda x, y: (x[..., 0], y)), batch_size=3)
    assert torch.equal(contents(loader)[0], unit(GREY))


def test_a_random_loader_is_read_once_by_the_seed():
    items = Items(lambda x, y: (y / 4 + torch.rand(3, 2, 2) / 4, y))
    items.classes = list("abcd")
    loader, state = DataLoader(items, batch_size=2, shuffle=True), torch.get_rng_state()
    first, again, other = (opened(loader, seed=seed) for seed in (0, 0, 1))
    assert first.digest() == again.digest() != other.digest()
    assert torch.equal(torch.get_rng_state(), state)
    pixels, (labels, names) = first.images(0, 7, (3, 2, 2)), first.labels(4)
    assert torch.equal(first.images(3, 5, (3, 2, 2)), pixels[3:5])
    assert torch.equal((4 * pixels[:, 0, 0, 0]).long(), labels) and names == items.classes


def test_a_data_set_of_mixed_sizes():
    items = Items(lambda x, y: (Image.new("L" if y else "RGB", (40 + y, 30), "white"), y))
    assert torch.equal(pixels_for(one_size(32), items), torch.ones(7, 3, 32, 32))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x, y: ((x / 255 - 0.5) / 0.25, y), "from -2 to 2, so it looks normalised"),
        (lambda x, y: x, "ndarray with no label"),
        (lambda x, y: {"photo": x, "label": y}, "keys photo, label"),
        (lambda x, y: (x, "cat"), "label cat"),
        (lambda x, y: (x, np.eye(4)[y]), "one-hot"),
        (lambda x, y: (x.ravel(), y), r"shape \(1, 90\)"),
        (lambda x, y: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_bad_items_are_named(make, message):
    with pytest.raises(InputError, match=message):
        opened(Items(make))


def test_an_empty_data_set_is_named():
    with pytest.raises(InputError, match="is empty"):
        opened(TensorDataset(torch.zeros(0, 3, 4, 4), torch.zeros(0)))
