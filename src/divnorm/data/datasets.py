"""Find, download and read CIFAR-10 and Fashion-MNIST, and draw the built-in digits.

The private functions raise `ValueError` or `OSError` for a missing or damaged file. `load_dataset` turns those into a
`DataError` that also says how to get the data set.
"""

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
from divnorm.errors import ArgumentError, DataError

MAX_BYTES = 1 << 30
"""The limit on the unpacked size of one file. The largest official file has 47 MB."""

CIFAR_BATCHES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
_CIFAR_RECORD = 1 + 3 * 32 * 32  # bytes: a label, and then an image
_FASHION_CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}
_DIGIT_FONTS = (
    *(f"DejaVu{style}" for style in ("Sans", "Sans-Bold", "Sans-Oblique", "SansMono", "Serif", "Serif-Bold")),
    *("STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic", "cmr10", "cmss10", "cmtt10"),
)
_SEARCH_DEPTH = 2  # folders below the one that the user names
_MAX_SEARCHED = 200_000  # files and folders
_DOWNLOAD_RETRIES = 3

_Splits = tuple[LabelledImages, LabelledImages]


def load_dataset(name: str, folder: str | os.PathLike[str] | None = None, *, download: bool = True) -> Dataset:
    """Load a data set of labelled images, and download it first if need be.

    Parameters
    ----------
    name : str
        `"cifar10"`, `"fashion-mnist"`, or `"digits"`, which is drawn on the spot and needs no files.
    folder : str or path, optional
        A folder that holds the data set's files, at most two folders down. By default they come from Debian's
        package if that is installed, and otherwise from a download that is kept in `$DIVNORM_DATA` or the user's cache.
    download : bool
        If false, a data set that has not been downloaded yet is an error.

    Returns
    -------
    Dataset
        The names of the classes, the training images and the test images.

    Raises
    ------
    DataError
        If the files are missing or damaged, or cannot be downloaded.

    References
    ----------
    CIFAR-10 is from Krizhevsky (2009), and Fashion-MNIST from Xiao et al. (2017).

    Examples
    --------
    >>> import divnorm as dn
    >>> dn.stimuli.load_dataset("digits").train.pixels.shape
    (10000, 1, 28, 28)
    """
    names = {_plain_name(dataset): dataset for dataset in DATASETS}
    if _plain_name(name) not in names:
        raise ArgumentError(f"There is no data set called {name!r}. Choose from {', '.join(DATASETS)}.")
    name = names[_plain_name(name)]
    if name == "digits":
        if folder is not None:
            raise ArgumentError("The digits are built in. Name no folder for them, so leave out any `data`.")
        return _digits()

    source = SOURCES[name]
    if folder is None and source.debian_folder and source.debian_folder.is_dir():
        folder = source.debian_folder
    try:
        files = _cached_files(name, download) if folder is None else _find_files(source, Path(folder).expanduser())
        return Dataset(name, source.classes, *source.read(files))
    except (ValueError, OSError) as error:
        raise DataError(f"{error}. {source.advice}") from error


def datasets_in(folder: str | os.PathLike[str]) -> list[str]:
    """Return the names of the data sets of which a folder holds at least one file.

    Parameters
    ----------
    folder : str or path
        The folder to search, down to two folders below it.

    Returns
    -------
    list of str
        Names that `load_dataset` takes.

    Examples
    --------
    >>> import divnorm as dn
    >>> from pathlib import Path
    >>> Path("test_batch.bin").touch()
    >>> dn.stimuli.datasets_in(".")
    ['cifar10']
    """
    present = {name for files in _list_files(Path(folder).expanduser()).values() for name in files}
    return [
        name
        for name, source in SOURCES.items()
        if any(_plain_name(file) in present for layout in source.layouts for file in layout)
    ]


def dataset_title(data: Dataset) -> str:
    """Return a data set's name as it is written in a report, such as CIFAR-10."""
    return SOURCES[data.name].title if data.name in SOURCES else data.name


@dataclass(frozen=True)
class DatasetSource:
    """A published data set: where to get it, which files hold it, and how to read them."""

    title: str
    classes: tuple[str, ...]
    url: str
    checksums: Mapping[str, str]
    """The name of each file to download, with the checksum that its publisher gives."""
    layouts: tuple[tuple[str, ...], ...]
    """Each layout is a list of files that together hold the whole data set."""
    read: Callable[[list[Path]], _Splits]
    debian_folder: Path | None = None
    """The folder in which Debian installs the data set. The package's name is `dataset-` and the folder's name."""

    @property
    def advice(self) -> str:
        """The sentences that tell a user how to get this data set."""
        package = f" On Debian or Ubuntu: apt install dataset-{self.debian_folder.name}." if self.debian_folder else ""
        return (
            f"To get {self.title}, download {', '.join(self.checksums)} from {self.url} into a folder and name that "
            f"folder (as `data`, for a study or an audit), or name no folder to have it downloaded.{package}"
        )


def _cached_files(name: str, download: bool) -> list[Path]:
    """Return a data set's files in the cache, after downloading those that are missing or damaged."""
    with warnings.catch_warnings():
        # In a notebook without ipywidgets, pooch's progress bar complains and then draws text.
        warnings.filterwarnings("ignore", "IProgress not found")
        import pooch

    source = SOURCES[name]
    folder = Path(os.environ.get("DIVNORM_DATA") or pooch.os_cache("divnorm")).expanduser() / name
    if not download:
        files = [folder / file for file in source.checksums]
        if not all(file.is_file() for file in files):
            raise ValueError(f"{source.title} has not been downloaded to {folder}")
        return files
    store = pooch.Pooch(folder, source.url, dict(source.checksums), retry_if_failed=_DOWNLOAD_RETRIES)
    downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16)
    try:
        return [Path(store.fetch(file, downloader=downloader)) for file in source.checksums]
    except ValueError as error:
        raise ValueError(f"The download of {source.title} did not match its checksum, and was deleted") from error
    except OSError as error:
        raise OSError(f"{source.title} could not be downloaded to {folder} ({error})") from error


def _find_files(source: DatasetSource, root: Path) -> list[Path]:
    """Return a data set's files from a user's folder, or from the one folder below it that holds them all."""
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    listing = _list_files(root)
    for layout in source.layouts:
        names = [_plain_name(name) for name in layout]
        complete = [folder for folder, files in listing.items() if all(name in files for name in names)]
        # MNIST's files have the same names as Fashion-MNIST's, and often lie in the next folder.
        labels = {folder: _plain_name(str(folder.relative_to(root))) for folder in complete}
        named = [folder for folder in complete if _plain_name(source.title)[:5] in labels[folder]]
        not_mnist = [folder for folder in complete if "mnist" not in labels[folder]]
        choices = [root] if root in complete else named or not_mnist
        if len(choices) > 1:
            raise ValueError(f"Both {choices[0]} and {choices[1]} look like {source.title}: name one of them")
        if choices:
            return [listing[choices[0]][name] for name in names]

    missing = ([name for name in source.layouts[0] if _plain_name(name) not in files] for files in listing.values())
    fewest_missing = min(missing, key=len)
    raise ValueError(f"{root} lacks {', '.join(fewest_missing) or source.title}")


def _list_files(root: Path) -> dict[Path, dict[str, Path]]:
    """Return the files in a folder and up to two folders below it, by folder and then by `_plain_name`."""
    listing: dict[Path, dict[str, Path]] = {root: {}}
    searched = 0
    for location, subfolders, names in os.walk(root, followlinks=True):
        folder = Path(location)
        listing[folder] = {_plain_name(name): folder / name for name in sorted(names) if not name.startswith(".")}
        searched += len(names) + len(subfolders)
        if searched > _MAX_SEARCHED:
            raise DataError(f"{root} holds over {_MAX_SEARCHED:,} files. Name the data set's own folder.")
        subfolders[:] = sorted(subfolders) if len(folder.relative_to(root).parts) < _SEARCH_DEPTH else []
    return listing


def _plain_name(name: str) -> str:
    """Return a name without the parts that unpacking and retyping change: letter case, punctuation and `.gz`."""
    return "".join(filter(str.isalnum, name.lower().removesuffix(".gz")))


def _read_fashion_mnist(files: list[Path]) -> _Splits:
    """Read the training and test images from Fashion-MNIST's four IDX files."""
    train = _read_idx_pair(*files[:2])
    test = _read_idx_pair(*files[2:])
    # MNIST has the same names and sizes, but its classes are not equally common.
    if len(train) == 60_000 and (np.bincount(train.labels) != 6000).any():
        raise ValueError(f"{files[1]} lacks Fashion-MNIST's 6,000 images of each class, and may be MNIST's")
    return train, test


def _read_idx_pair(image_file: Path, label_file: Path) -> LabelledImages:
    """Read an IDX file of grey images together with the IDX file of their labels."""
    pixels = _read_idx(image_file, axes=3)
    labels = _read_idx(label_file, axes=1)
    if len(pixels) != len(labels):
        raise ValueError(f"{image_file} has {len(pixels)} images, but {label_file} has {len(labels)} labels")
    return LabelledImages(pixels[:, None], _checked_labels(labels, label_file))


def _read_idx(path: Path, axes: int) -> NDArray[np.uint8]:
    """Read an IDX file that holds an array of bytes with this number of axes."""
    data = _read_bytes(path)
    header_size = 4 + 4 * axes
    if len(data) < header_size or data[:4] != bytes([0, 0, 8, axes]):
        raise ValueError(f"{path} does not begin like an IDX file of {'images' if axes == 3 else 'labels'}")
    shape = np.frombuffer(data, ">u4", axes, offset=4).tolist()
    size = header_size + math.prod(shape)
    if len(data) != size:
        raise ValueError(f"{path} is cut short or damaged: it has {len(data):,} bytes, not {size:,}")
    return np.frombuffer(data, np.uint8, offset=header_size).reshape(shape)


def _read_cifar(files: list[Path]) -> _Splits:
    """Read the training and test images from CIFAR-10's six binary batches, or from the archive that holds them."""
    batches = _read_cifar_archive(files[0]) if len(files) == 1 else list(map(_read_bytes, files))
    full_size = max(map(len, batches[:5]))
    pixels, labels = [], []
    for name, batch in zip(CIFAR_BATCHES, batches, strict=True):
        # The official batches are all of one size. A smaller copy may have a test batch of a size of its own.
        must_be_full = name != "test_batch.bin" or full_size == 10_000 * _CIFAR_RECORD
        if not batch or len(batch) % _CIFAR_RECORD or (must_be_full and len(batch) < full_size):
            raise ValueError(f"{name} is cut short: it has {len(batch):,} bytes")
        records = np.frombuffer(batch, np.uint8).reshape(-1, _CIFAR_RECORD)
        pixels.append(records[:, 1:].reshape(-1, 3, 32, 32))
        labels.append(_checked_labels(records[:, 0], name))
    return LabelledImages(np.concatenate(pixels[:5]), np.concatenate(labels[:5])), LabelledImages(pixels[5], labels[5])


def _read_cifar_archive(path: Path) -> list[bytes]:
    """Return the content of each batch in CIFAR-10's official archive, without writing anything to disk."""
    batches = {}
    with _unpacking(path), tarfile.open(path, "r|*") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in CIFAR_BATCHES and member.isfile() and (file := archive.extractfile(member)):
                _check_size(path, member.size)
                batches[name] = file.read()
    if missing := [name for name in CIFAR_BATCHES if name not in batches]:
        raise ValueError(f"{path} lacks {', '.join(missing)}")
    return [batches[name] for name in CIFAR_BATCHES]


def _read_bytes(path: Path) -> bytes:
    """Return a file's content, which is unpacked if the file's name ends in `.gz`."""
    with _unpacking(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    _check_size(path, len(data))
    return data


def _checked_labels(labels: NDArray[np.uint8], file: Path | str) -> NDArray[np.int64]:
    """Return a file's labels as 64-bit integers, after checking that they name ten classes at most."""
    if not len(labels) or labels.max() > 9:
        raise ValueError(f"{file} does not hold labels from 0 to 9")
    return labels.astype(np.int64)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path} unpacks to more than the limit of {MAX_BYTES:,} bytes for one file")


@contextmanager
def _unpacking(path: Path) -> Iterator[None]:
    """Turn the errors of gzip and tarfile within the block into a `ValueError` that names the file."""
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error, tarfile.TarError) as error:
        raise ValueError(f"{path} is cut short or damaged ({error})") from error


@cache
def _digits() -> Dataset:
    """Draw the built-in data set of digits in the fonts that matplotlib installs. It is the same on every call."""
    glyphs = torch.tensor(np.array([[_draw_digit(font, digit) for digit in range(10)] for font in _DIGIT_FONTS]))
    rng = np.random.default_rng(0)
    return Dataset("digits", tuple("0123456789"), _jitter(glyphs, 10_000, rng), _jitter(glyphs, 2_000, rng))


def _draw_digit(font: str, digit: int) -> Image.Image:
    """Draw a white digit in the middle of a black image of 40 × 40 pixels."""
    face = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font}.ttf"), 36)
    left, top, right, bottom = face.getbbox(str(digit))
    image = Image.new("L", (40, 40))
    ImageDraw.Draw(image).text((20 - (left + right) / 2, 20 - (top + bottom) / 2), str(digit), 255, face)
    return image


def _jitter(glyphs: torch.Tensor, count: int, rng: np.random.Generator) -> LabelledImages:
    """Make images of 28 × 28 pixels from `[font, digit, height, width]`, each with a random font and affine warp."""
    labels = rng.permutation(count) % 10
    chosen = glyphs[rng.integers(len(glyphs), size=count), labels][:, None].float()
    angle = rng.uniform(-0.3, 0.3, count)
    shear = rng.uniform(-0.15, 0.15, count)
    rotation = np.array([[np.cos(angle), shear - np.sin(angle)], [np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1)
    warp = np.concatenate([rotation * rng.uniform(0.85, 1.2, (count, 2, 1)), rng.uniform(-0.2, 0.2, (count, 2, 1))], 2)
    grid = functional.affine_grid(torch.tensor(warp).float(), [count, 1, 28, 28], align_corners=False)
    pixels = functional.grid_sample(chosen, grid, align_corners=False).round().byte().numpy()
    pixels.flags.writeable = labels.flags.writeable = False  # Every caller gets these same arrays.
    return LabelledImages(pixels, labels)


SOURCES = {
    "cifar10": DatasetSource(
        title="CIFAR-10",
        classes=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
        url="https://www.cs.toronto.edu/~kriz/",
        checksums={_CIFAR_ARCHIVE: "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
        layouts=(CIFAR_BATCHES, (_CIFAR_ARCHIVE,)),
        read=_read_cifar,
    ),
    "fashion-mnist": DatasetSource(
        title="Fashion-MNIST",
        classes=("top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"),
        url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        checksums=_FASHION_CHECKSUMS,
        layouts=(tuple(_FASHION_CHECKSUMS),),
        read=_read_fashion_mnist,
        debian_folder=Path("/usr/share/datasets/fashion-mnist"),
    ),
}
DATASETS = (*SOURCES, "digits")
"""The names that `load_dataset` takes."""
