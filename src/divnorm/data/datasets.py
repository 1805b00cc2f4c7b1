"""Readers of IDX and of CIFAR-10's binary layout. They raise `ValueError` for a damaged file."""

import gzip
import math
import os
import tarfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import matplotlib
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch.nn import functional

from divnorm.data.labelled_images import Dataset, LabelledImages
from divnorm.errors import DataError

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


_FONTS = (
    *(
        "DejaVuSans",
        "DejaVuSans-Bold",
        "DejaVuSans-Oblique",
        "DejaVuSansMono",
        "DejaVuSerif",
        "DejaVuSerif-Bold",
    ),
    *("STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic", "cmr10", "cmss10", "cmtt10"),
)
_SIZE = 28


@cache
def digits() -> Dataset:
    """10,000 training and 2,000 test images of 28x28 pixels, the same on every call."""
    glyphs = torch.tensor(np.array([[_glyph(font, digit) for digit in range(10)] for font in _FONTS]))
    rng = np.random.default_rng(0)
    return Dataset("digits", tuple("0123456789"), _jittered(glyphs, 10_000, rng), _jittered(glyphs, 2_000, rng))


def _glyph(font: str, digit: int) -> Image.Image:
    face = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font}.ttf"), 36)
    left, top, right, bottom = face.getbbox(str(digit))
    image = Image.new("L", (40, 40))
    ImageDraw.Draw(image).text((20 - (left + right) / 2, 20 - (top + bottom) / 2), str(digit), 255, face)
    return image


def _jittered(glyphs: torch.Tensor, count: int, rng: np.random.Generator) -> LabelledImages:
    labels = rng.permutation(count) % 10
    chosen = glyphs[rng.integers(len(glyphs), size=count), labels][:, None].float()
    angle, shear = rng.uniform(-0.3, 0.3, count), rng.uniform(-0.15, 0.15, count)
    rotation = np.array([[np.cos(angle), shear - np.sin(angle)], [np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1)
    warp = np.concatenate([rotation * rng.uniform(0.85, 1.2, (count, 2, 1)), rng.uniform(-0.2, 0.2, (count, 2, 1))], 2)
    grid = functional.affine_grid(torch.tensor(warp).float(), [count, 1, _SIZE, _SIZE], align_corners=False)
    pixels = functional.grid_sample(chosen, grid, align_corners=False).round().byte().numpy()
    pixels.flags.writeable = labels.flags.writeable = False  # every caller gets these same arrays
    return LabelledImages(pixels, labels)


_Splits = tuple[LabelledImages, LabelledImages]
_CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
_DEEPEST = 2  # folders below the given one in which to look
_MOST_FILES = 200_000  # to look at before giving up
_RETRIES = 3  # of a download that breaks off or is damaged


@dataclass(frozen=True)
class Source:
    """Where a data set comes from."""

    title: str
    classes: tuple[str, ...]
    url: str
    checksums: Mapping[str, str]
    """Of each file to download, as its publisher gives them."""
    layouts: tuple[tuple[str, ...], ...]
    """Each is a list of files that together hold the whole set."""
    read: Callable[[list[Path]], _Splits]
    debian: tuple[str, Path] | None = None
    """Debian's package, and where it puts the files."""

    @property
    def remedy(self) -> str:
        package = f" On Debian or Ubuntu: apt install {self.debian[0]}." if self.debian else ""
        return (
            f"To get {self.title}, download {', '.join(self.checksums)} from {self.url} into a folder and "
            f"pass --data FOLDER, or leave out --data to have it downloaded.{package}"
        )


def _read_fashion(files: list[Path]) -> _Splits:
    train, test = read_idx(*files[:2]), read_idx(*files[2:])
    # MNIST has the same names and sizes, but its classes are not equally common.
    if len(train) == 60_000 and (np.bincount(train.labels) != 6000).any():
        raise ValueError(f"{files[1]} lacks Fashion-MNIST's 6,000 images of each class, and may be MNIST's")
    return train, test


def _read_cifar(files: list[Path]) -> _Splits:
    if len(files) == 1:
        return read_cifar(cifar_archive(files[0]))
    return read_cifar(dict(zip(CIFAR_BATCHES, map(content, files), strict=True)))


_FASHION_FILES = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}
SOURCES = {
    "cifar10": Source(
        title="CIFAR-10",
        classes=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
        url="https://www.cs.toronto.edu/~kriz/",
        checksums={_CIFAR_ARCHIVE: "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
        layouts=(CIFAR_BATCHES, (_CIFAR_ARCHIVE,)),
        read=_read_cifar,
    ),
    "fashion-mnist": Source(
        title="Fashion-MNIST",
        classes=("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"),
        url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        checksums=_FASHION_FILES,
        layouts=(tuple(_FASHION_FILES),),
        read=_read_fashion,
        debian=("dataset-fashion-mnist", Path("/usr/share/datasets/fashion-mnist")),
    ),
}
DATASETS = (*SOURCES, "digits")


def dataset_title(data: Dataset) -> str:
    return SOURCES[data.name].title if data.name in SOURCES else data.name


def load_dataset(name: str, folder: str | os.PathLike[str] | None = None, *, download: bool = True) -> Dataset:
    """Read "cifar10" or "fashion-mnist", or draw the built-in "digits".

    Without a `folder`, the files come from Debian's package if it is installed, and otherwise from a
    checksummed download that is kept in `$DIVNORM_DATA` or the user's cache. With `download=False`, a data set
    that is not there yet is an error.
    """
    known = {_spelling(dataset): dataset for dataset in DATASETS}
    if _spelling(name) not in known:
        raise DataError(f"There is no data set called {name!r}. Choose from {', '.join(DATASETS)}.")
    name = known[_spelling(name)]
    if name == "digits":
        if folder is not None:
            raise DataError("The digits are built in, and are not read from a folder. Leave out --data.")
        return digits()

    source = SOURCES[name]
    if folder is None and source.debian and source.debian[1].is_dir():
        folder = source.debian[1]
    try:
        files = _cached(name, source, download) if folder is None else _locate(source, Path(folder).expanduser())
        return Dataset(name, source.classes, *source.read(files))
    except (ValueError, OSError) as error:
        raise DataError(f"{error}. {source.remedy}") from error


def datasets_in(folder: str | os.PathLike[str]) -> list[str]:
    """The data sets of which a folder holds at least one file."""
    present = {name for files in _listing(Path(folder).expanduser()).values() for name in files}
    return [
        name
        for name, source in SOURCES.items()
        if any(_spelling(file) in present for layout in source.layouts for file in layout)
    ]


def _cached(name: str, source: Source, download: bool) -> list[Path]:
    """Return the files in the cache, after downloading those that are missing or damaged."""
    with warnings.catch_warnings():  # in a notebook without ipywidgets, pooch's tqdm complains, and then draws text
        warnings.filterwarnings("ignore", "IProgress not found")
        import pooch

    home = Path(os.environ.get("DIVNORM_DATA") or pooch.os_cache("divnorm")).expanduser() / name
    if not download:
        if not all((home / file).is_file() for file in source.checksums):
            raise ValueError(f"{source.title} has not been downloaded to {home}")
        return [home / file for file in source.checksums]
    cache = pooch.Pooch(home, source.url, dict(source.checksums), retry_if_failed=_RETRIES)
    downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16)
    try:
        return [Path(cache.fetch(file, downloader=downloader)) for file in source.checksums]
    except ValueError as error:
        raise ValueError(f"The download of {source.title} did not match its checksum, and was deleted") from error
    except OSError as error:
        raise OSError(f"{source.title} could not be downloaded to {home} ({error})") from error


def _locate(source: Source, folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    listing = _listing(folder)
    for layout in source.layouts:
        keys = [_spelling(name) for name in layout]
        whole = [place for place, files in listing.items() if all(key in files for key in keys)]
        # MNIST's files have the same names as Fashion-MNIST's, and often lie next door.
        named = [place for place in whole if _spelling(source.title)[:5] in _spelling(str(place.relative_to(folder)))]
        choices = (
            [folder]
            if folder in whole
            else named or [x for x in whole if "mnist" not in str(x.relative_to(folder)).lower()]
        )
        if len(choices) > 1:
            raise ValueError(f"Both {choices[0]} and {choices[1]} look like {source.title}: name one of them")
        if choices:
            return [listing[choices[0]][key] for key in keys]

    wanted = source.layouts[0]
    missing = min(([name for name in wanted if _spelling(name) not in files] for files in listing.values()), key=len)
    raise ValueError(f"{folder} lacks {', '.join(missing) or source.title}")


def _listing(folder: Path) -> dict[Path, dict[str, Path]]:
    """The files in a folder and a little below it, by folder and by `_spelling`."""
    listing: dict[Path, dict[str, Path]] = {folder: {}}
    seen = 0
    for place, folders, names in os.walk(folder, followlinks=True):
        here = Path(place)
        listing[here] = {_spelling(name): here / name for name in sorted(names) if not name.startswith(".")}
        seen += len(names) + len(folders)
        deep_enough = len(here.relative_to(folder).parts) >= _DEEPEST
        folders[:] = [] if deep_enough else sorted(folders)
        if seen > _MOST_FILES:
            raise DataError(f"{folder} holds over {_MOST_FILES:,} files. Name the data set's own folder.")
    return listing


def _spelling(name: str) -> str:
    """A name without what unpacking and typing change: letter case, punctuation and `.gz`."""
    return "".join(filter(str.isalnum, name.lower().removesuffix(".gz")))


title_of = dataset_title  # SHIM
