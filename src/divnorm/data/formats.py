"""Readers of IDX and of CIFAR-10's binary layout. They raise `ValueError` for a damaged file."""

import gzip
import math
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from divnorm.data.labelled_images import LabelledImages

MOST_BYTES = 1 << 30
"""The limit on one file, unpacked. The largest official file has 47 MB."""

CIFAR_BATCHES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_CIFAR_RECORD = 1 + 3 * 32 * 32


def read_idx(images: Path, labels: Path) -> LabelledImages:
    pixels, classes = _idx_array(images, rank=3), _idx_array(labels, rank=1)
    if len(pixels) != len(classes):
        raise ValueError(f"{images} has {len(pixels)} images, but {labels} has {len(classes)} labels")
    return _labelled(pixels[:, None], classes, str(labels))


def read_cifar(batches: Mapping[str, bytes]) -> tuple[LabelledImages, LabelledImages]:
    """The training and test images, from the content of each of `CIFAR_BATCHES`."""
    longest = max(len(batches[name]) for name in CIFAR_BATCHES[:5])
    parts = []
    for name in CIFAR_BATCHES:
        size = len(batches[name])
        # The official batches are all of one size. A smaller copy may have a test batch of its own size.
        must_match = name != "test_batch.bin" or longest == 10_000 * _CIFAR_RECORD
        if not size or size % _CIFAR_RECORD or (must_match and size < longest):
            raise ValueError(f"{name} is cut short: it has {size:,} bytes")
        records = np.frombuffer(batches[name], np.uint8).reshape(-1, _CIFAR_RECORD)
        parts.append(_labelled(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0], name))
    *train, test = parts
    return LabelledImages(np.concatenate([x.pixels for x in train]), np.concatenate([x.labels for x in train])), test


def content(path: Path) -> bytes:
    with _unpacking(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    _check_size(path, len(data))
    return data


def cifar_archive(path: Path) -> dict[str, bytes]:
    """The batches in the official archive, read without writing anything to disk."""
    batches = {}
    with _unpacking(path), tarfile.open(path, "r|*") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in CIFAR_BATCHES and member.isfile() and (file := archive.extractfile(member)):
                _check_size(path, member.size)
                batches[name] = file.read()
    if missing := [name for name in CIFAR_BATCHES if name not in batches]:
        raise ValueError(f"{path} lacks {', '.join(missing)}")
    return batches


def _idx_array(path: Path, rank: int) -> NDArray[np.uint8]:
    data, header = content(path), 4 + 4 * rank
    if len(data) < header or data[:4] != bytes([0, 0, 8, rank]):
        raise ValueError(f"{path} does not begin like an IDX file of {'images' if rank == 3 else 'labels'}")
    shape = np.frombuffer(data, ">u4", rank, offset=4).tolist()
    if len(data) != header + math.prod(shape):
        raise ValueError(
            f"{path} is cut short or damaged: it has {len(data):,} bytes, not {header + math.prod(shape):,}"
        )
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)


def _labelled(pixels: NDArray[np.uint8], labels: NDArray[np.uint8], source: str) -> LabelledImages:
    if not len(labels) or labels.max() > 9:
        raise ValueError(f"{source} does not hold labels from 0 to 9")
    return LabelledImages(pixels, labels.astype(np.int64))


def _check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"{path} unpacks to more than the limit of {MOST_BYTES:,} bytes for one file")


@contextmanager
def _unpacking(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error, tarfile.TarError) as error:
        raise ValueError(f"{path} is cut short or damaged ({error})") from error
