"""Data sets, as people really store them, from files that the tests write."""

import gzip
import hashlib
import struct
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pytest

from divnorm.data import datasets
from divnorm.errors import DataError
from divnorm.stimuli import datasets_in, load_dataset

RNG = np.random.default_rng(0)
GREY, COLOUR = (RNG.integers(256, size=(12, *shape), dtype=np.uint8) for shape in ((1, 28, 28), (3, 32, 32)))
LABELS = np.arange(12, dtype=np.uint8) % 10


def write_fashion(folder, rename=str, pack=gzip.compress):
    folder.mkdir(parents=True, exist_ok=True)
    for split, part in ("train", slice(10)), ("t10k", slice(10, 12)):
        count = len(LABELS[part])
        images = struct.pack(">4I", 2051, count, 28, 28) + GREY[part].tobytes()
        labels = struct.pack(">2I", 2049, count) + LABELS[part].tobytes()
        (folder / rename(f"{split}-images-idx3-ubyte.gz")).write_bytes(pack(images))
        (folder / rename(f"{split}-labels-idx1-ubyte.gz")).write_bytes(pack(labels))


def write_cifar(folder):
    folder.mkdir(parents=True, exist_ok=True)
    records = np.column_stack([LABELS, COLOUR.reshape(12, -1)])
    for name, batch in zip(datasets.CIFAR_BATCHES, np.split(records, 6), strict=True):
        batch.tofile(folder / name)


def write_cifar_archive(folder):
    write_cifar(unpacked := folder.parent / "unpacked")
    folder.mkdir(exist_ok=True)
    with tarfile.open(folder / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(unpacked, "cifar-10-batches-bin")


def assert_holds(data, pixels):
    assert np.array_equal(np.concatenate([data.train.pixels, data.test.pixels]), pixels)
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == (list(range(10)), [0, 1])


def beside_mnist(folder):
    write_fashion(folder / "FashionMNIST" / "raw")
    write_fashion(folder / "MNIST" / "raw", pack=lambda data: b"other")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("fashion-mnist", write_fashion),
        ("fashion-mnist", partial(write_fashion, rename=str.upper)),
        (
            "fashion-mnist",
            partial(write_fashion, rename=lambda x: x[:-3].replace("-idx", ".idx"), pack=bytes),
        ),
        ("fashion-mnist", beside_mnist),
        ("cifar10", write_cifar),
        ("cifar10", lambda folder: write_cifar(folder / "cifar-10-batches-bin")),
        ("cifar10", write_cifar_archive),
    ],
)
def test_every_usual_layout_gives_the_same_images(name, write, tmp_path):
    write(tmp_path / "data")
    assert datasets_in(tmp_path / "data") == [name]
    assert_holds(load_dataset(name.upper(), tmp_path / "data"), COLOUR if name == "cifar10" else GREY)


def test_mnist_is_not_taken_for_fashion_mnist(tmp_path):
    write_fashion(tmp_path / "MNIST" / "raw")
    with pytest.raises(DataError, match="lacks Fashion-MNIST"):
        load_dataset("fashion-mnist", tmp_path)
    folder, labels = tmp_path / "MNIST" / "raw", np.uint8(np.arange(60_000) % 11 % 10).tobytes()
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(struct.pack(">4I", 2051, 60_000, 1, 1) + labels))
    (folder / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(struct.pack(">2I", 2049, 60_000) + labels))
    with pytest.raises(DataError, match="may be MNIST's"):
        load_dataset("fashion-mnist", folder)


@pytest.mark.parametrize(
    ("write", "file", "damage", "message"),
    [
        (write_fashion, "train-images-idx3-ubyte.gz", lambda data: data[:-50], "cut short"),
        (
            write_fashion,
            "t10k-images-idx3-ubyte.gz",
            lambda data: gzip.compress(gzip.decompress(data)[:-1]),
            "cut short",
        ),
        (write_fashion, "t10k-labels-idx1-ubyte.gz", lambda data: gzip.compress(b"<html>Not found"), "IDX"),
        (write_fashion, "train-labels-idx1-ubyte.gz", None, "lacks"),
        (write_cifar, "data_batch_3.bin", lambda data: data[:3073], "cut short"),
        (write_cifar, "test_batch.bin", lambda data: data[:-1], "cut short"),
        (write_cifar, "test_batch.bin", lambda data: b"\x63" + data[1:], "labels from 0 to 9"),
        (write_cifar, "data_batch_5.bin", None, "lacks"),
        (write_cifar_archive, "cifar-10-binary.tar.gz", lambda data: data[:5000], "cut short"),
    ],
)
def test_damage_is_named_with_the_way_to_get_the_data(write, file, damage, message, tmp_path):
    write(folder := tmp_path / "data")
    if damage is None:
        (folder / file).unlink()
    else:
        (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(DataError, match=message) as error:
        load_dataset(*datasets_in(folder), folder)
    assert file in str(error.value).partition("To get")[0]
    assert "download" in str(error.value)


def test_a_file_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    write_fashion(tmp_path)
    monkeypatch.setattr(datasets, "MAX_BYTES", 1000)
    with pytest.raises(DataError, match="limit of 1,000 bytes"):
        load_dataset("fashion-mnist", tmp_path)


def test_debians_package_is_used_where_installed(tmp_path, monkeypatch):
    write_fashion(tmp_path)
    source = replace(datasets.SOURCES["fashion-mnist"], debian_folder=tmp_path, url="unused:")
    monkeypatch.setitem(datasets.SOURCES, "fashion-mnist", source)
    assert_holds(load_dataset("fashion-mnist"), GREY)


class Handler(SimpleHTTPRequestHandler):
    breaks = 0
    """This many of the next downloads end early."""

    def copyfile(self, source, output):
        output.write(source.read(10 if Handler.breaks else -1))
        Handler.breaks = max(Handler.breaks - 1, 0)


@pytest.fixture(params=[("fashion-mnist", write_fashion, GREY), ("cifar10", write_cifar_archive, COLOUR)])
def published(request, tmp_path, monkeypatch):
    """Serve a data set on loopback, and yield its name, its pixels and the files that are served."""
    name, write, pixels = request.param
    write(site := tmp_path / "site")
    checksums = {
        file: f"sha256:{hashlib.sha256((site / file).read_bytes()).hexdigest()}"
        for file in datasets.SOURCES[name].checksums
    }
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        source = replace(datasets.SOURCES[name], url=url, checksums=checksums, debian_folder=None)
        monkeypatch.setitem(datasets.SOURCES, name, source)
        monkeypatch.setenv("DIVNORM_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield name, pixels, [site / file for file in checksums]
        server.shutdown()


def test_a_download_is_kept_and_repaired(published, tmp_path):
    name, pixels, served = published
    assert_holds(load_dataset(name), pixels)
    (tmp_path / "cache" / name / served[0].name).write_bytes(b"damaged")
    assert_holds(load_dataset(name), pixels)
    for file in served:
        file.unlink()
    assert_holds(load_dataset(name), pixels)


def test_a_download_shows_its_progress_and_is_tried_again(published, monkeypatch, capsys):
    name, pixels, _ = published
    monkeypatch.setattr(Handler, "breaks", 3)
    assert_holds(load_dataset(name), pixels)
    assert Handler.breaks == 0
    assert "100%" in capsys.readouterr().err


def test_nothing_is_downloaded_if_that_is_turned_off(published, capsys):
    name, pixels, _ = published
    with pytest.raises(DataError, match="has not been downloaded"):
        load_dataset(name, download=False)
    assert "GET" not in capsys.readouterr().err
    load_dataset(name)
    assert "GET" in capsys.readouterr().err
    assert_holds(load_dataset(name, download=False), pixels)


def test_a_bad_download_is_refused_and_not_kept(published, tmp_path):
    name, _, served = published
    served[0].write_bytes(served[0].read_bytes()[:-1])
    with pytest.raises(DataError, match="checksum"):
        load_dataset(name)
    served[0].unlink()
    with pytest.raises(DataError, match=r"could not be downloaded.*name that folder"):
        load_dataset(name)
    assert not list((tmp_path / "cache" / name).iterdir())


def test_the_digits_are_balanced_distinct_and_recognizable():
    data = load_dataset("digits")
    assert np.bincount(data.train.labels).tolist() == [1000] * 10
    train, test = (x.pixels.reshape(len(x), -1).astype(np.float32) for x in (data.train[:3000], data.test[:200]))
    distances = (train**2).sum(1) - 2 * test @ train.T + (test**2).sum(1, keepdims=True)
    assert distances.min() > 1000
    assert (data.train.labels[distances.argmin(1)] == data.test.labels[:200]).mean() > 0.7
