"""Finds a user's images in folders, apart from the pictures that divnorm itself wrote."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import UnidentifiedImageError
from torch import Tensor
from torch.nn import functional

from divnorm.data.decoders import Samples, decode
from divnorm.errors import DataError

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm"),
    *(".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
UNREAD_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".dng", ".exr", ".heic", ".heif", ".jxl", ".nef", ".orf", ".pef", ".raf", ".rw2"),
)
"""Photographs that are refused by name, so that a folder's results never lack them unnoticed."""

ImagePaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""A file or a folder, or several."""

_MAP_PICTURE = re.compile(r"(overview|salience|(response|gate|attention)-((pair|group)-)?[\d.]+)\.png")


def image_files(folder: str | os.PathLike[str]) -> list[Path]:
    """Return the images in and below a folder, by name.

    It passes over hidden files, other types of file, and the pictures in divnorm's maps and reports.
    """
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Give the folder that holds the images.")
    files, visited = [], set()
    for place, folders, names in os.walk(root, onerror=_refuse_folder, followlinks=True):
        visited.add(os.path.realpath(place))
        folders[:] = [x for x in sorted(folders) if x[0] != "." and os.path.realpath(Path(place, x)) not in visited]
        files += _images_among([Path(place, name) for name in names if name[0] != "."])
    if not files:
        raise DataError(f"{root} holds no images. These types are read: {', '.join(SUFFIXES)}.")
    photographs = _without_outputs(files)
    if not photographs:
        raise DataError(f"{root} holds only divnorm's own pictures. Give the folder of the photographs.")
    return sorted(photographs, key=lambda file: (file.with_suffix("").as_posix().lower(), file))


def expand_folders(images: ImagePaths, *, by_number: bool = False) -> list[Path]:
    """Return the files that are named, in order, with each folder replaced by its images.

    Those are sorted by name, or `by_number` as a sequence's frames are, where 2 comes before 10.
    """
    paths = [Path(path).expanduser() for path in ([images] if isinstance(images, str | os.PathLike) else images)]
    if not paths:
        raise DataError("Give at least one image file.")
    groups = [image_files(path) if path.is_dir() else [path] for path in paths]
    return [file for group in groups for file in (sorted(group, key=_with_numbers) if by_number else group)]


def run_configuration(folder: Path) -> dict[str, Any] | None:
    """Return the configuration of the divnorm run that owns a folder, or None if no run does."""
    try:
        manifest = json.loads((folder / "run.json").read_bytes())
        return dict(manifest["configuration"]) if "format" in manifest else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _with_numbers(file: Path) -> list[Any]:
    """Split a path into its text and its numbers, in turn. A point between digits is a decimal one, as in t=0.25."""
    parts = re.split(r"(\d+(?:\.\d+)?)", file.with_suffix("").as_posix().lower())
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def _images_among(files: list[Path]) -> list[Path]:
    """Return the images of one folder. A camera's raw file is left out if it has a readable twin."""
    readable = [file for file in files if file.suffix.lower() in SUFFIXES]
    stems = {file.stem.lower() for file in readable}
    return readable + [x for x in files if x.suffix.lower() in UNREAD_SUFFIXES and x.stem.lower() not in stems]


def _without_outputs(files: list[Path]) -> list[Path]:
    def is_output(file: Path) -> bool:
        if _MAP_PICTURE.fullmatch(file.name) and "image" in (run_configuration(file.parent) or {}):
            return True
        folder = file.absolute().parent
        is_figure = folder.name == "figures" and file.suffix == ".png" and file.with_suffix(".pdf").exists()
        return is_figure and run_configuration(folder.parent) is not None

    return [file for file in files if not is_output(file)]


def _refuse_folder(error: OSError) -> None:
    raise DataError(f"The folder {error.filename} cannot be searched for images: {error.strerror}.") from error


MOST_PIXELS = 150_000_000

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601
_ROUNDING = 1e-4  # by which floats may stray outside [0, 1]
_CAMERA_DEPTHS = (8, 10, 12, 14)  # that are often saved in 16 bits without scaling


def sample_photographs() -> list[Path]:
    """Eight that scikit-image installs."""
    names = "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png coins.png brick.png"
    # Their folder differs between its releases, so they are looked up in the list of its installed files.
    installed = {file.name: file for file in metadata.files("scikit-image") or () if file.parent.name == "data"}
    return [Path(installed[name].locate()) for name in names.split()]


def read_image(
    path: str | os.PathLike[str], *, colour: bool = False, bits: int | None = None, most_pixels: int = MOST_PIXELS
) -> Tensor:
    """An image as [height, width], or in `colour` as [3, height, width].

    It is upright, its transparent parts are mid-grey, and gamma is left as stored. `bits` says how many bits of each
    sample are in use: with 12, white is 4095. A file that has fewer, or holds floats, keeps its own white.
    """
    file = Path(path).expanduser()
    if not file.is_file():
        raise DataError(f"There is no file at {file}.")
    if file.suffix.lower() in UNREAD_SUFFIXES:
        raise DataError(f"{file} cannot be used: {file.suffix} files are not read. Export it as PNG, JPEG or TIFF.")
    try:
        return as_image(decode(file, most_pixels), colour=colour, bits=bits)
    except UnidentifiedImageError as error:
        raise DataError(f"{file} cannot be used: it is damaged, or is not an image of a known format.") from error
    except Exception as error:  # each decoder fails in ways of its own
        raise DataError(f"{file} cannot be used: {str(error).rstrip('.')}.") from error


def as_image(samples: Samples, *, colour: bool = False, bits: int | None = None) -> Tensor:
    """Return decoded samples as `read_image` does. Samples with no known range raise a ValueError."""
    count = 1 if samples.values.shape[2] < 3 else 3
    white = _white(samples.values[..., :count], samples.white, bits)
    shades = _scaled(samples.values[..., :count], white)
    alpha = None
    if samples.values.shape[2] > count:
        stored = samples.values[..., count:]
        # Alpha may fill all 16 bits beside colours that use only 12.
        fills_its_type = stored.dtype.kind == "u" and stored.max() > white
        alpha = _scaled(stored, np.iinfo(stored.dtype).max if fills_its_type else white)
        if samples.premultiplied:
            shades = np.divide(shades, alpha, out=shades, where=alpha > 0)
    if samples.inverted:
        shades = 1 - shades
    if count == 3 and not colour:
        shades = (shades @ _LUMA)[..., None]
    image = torch.from_numpy(shades if alpha is None else 0.5 + alpha * (shades - 0.5)).clamp(0, 1)
    return image.movedim(-1, 0).expand(3, -1, -1).contiguous() if colour else image[..., 0]


def read_frames(files: ImagePaths, shape: Sequence[int], *, bits: int | None = None) -> Tensor:
    """Read a file, a folder or several as [images, *shape], for a shape of (1 or 3, height, width).

    A folder's images come in the order of their numbers, so frame2 is before frame10. Each is cropped about its
    centre, and resized. The shape that `load_pretrained` returns brings the checkpoint's own way to do that, as its
    method `fit`. For `bits`, see `read_image`.
    """
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise DataError(f"Image files give frames of shape (1 or 3 channels, height, width), not {list(shape)}.")
    resize = getattr(shape, "fit", None)
    frames = []
    for file in expand_folders(files, by_number=True):
        image = read_image(file, colour=True, bits=bits) if shape[0] == 3 else read_image(file, bits=bits)[None]
        frames.append(resize(image) if resize else _cropped_to(image, int(shape[1]), int(shape[2])))
    return torch.stack(frames).clamp(0, 1)


def random_patches(images: ImagePaths, count: int, size: int = 21, seed: int = 0, *, bits: int | None = None) -> Tensor:
    """[count, size, size] from a folder or some files, shared equally among them and shuffled.

    For `bits`, see `read_image`.
    """
    if count < 0 or size < 1:
        raise DataError(f"Patches need a count from 0 and a size from 1, not {count} and {size}.")
    files = expand_folders(images)
    rng = np.random.default_rng(seed)
    owners = rng.permutation(len(files))[rng.permutation(count) % len(files)]
    patches = torch.empty(count, size, size, dtype=torch.float32)
    for number in np.unique(owners):
        image, places = read_image(files[number], bits=bits), np.flatnonzero(owners == number)
        if min(image.shape) < size:
            raise DataError(
                f"{files[number]} is {image.shape[1]}x{image.shape[0]} pixels, smaller than a patch of "
                f"{size}x{size}. Give only larger images."
            )
        top, left = (rng.integers(extent - size + 1, size=len(places)) for extent in image.shape)
        patches[places] = image.unfold(0, size, 1).unfold(1, size, 1)[top, left]
    return patches


def _cropped_to(image: Tensor, height: int, width: int) -> Tensor:
    scale = min(image.shape[1] / height, image.shape[2] / width)
    for axis, extent in (1, max(round(scale * height), 1)), (2, max(round(scale * width), 1)):
        image = image.narrow(axis, (image.shape[axis] - extent) // 2, extent)
    return functional.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def _white(values: NDArray[Any], stated: int | None, bits: int | None) -> int:
    """Return the value at full intensity: the least that the user's word, the file's and its samples' type allow."""
    if bits is not None and bits not in range(1, 33):
        raise ValueError(f"bits must be a whole number from 1 to 32, not {bits!r}")
    if values.dtype.kind == "f":
        return 1
    if bits is not None:
        return min(2 ** int(bits) - 1, stated or int(np.iinfo(values.dtype).max))
    if values.dtype.kind != "u" or values.itemsize > 2:
        raise ValueError(
            f"its samples are {values.dtype.name}, from {values.min()} to {values.max()}, and nothing says which "
            "values are black and white. Give its depth, as with bits=16 (--bits 16), or save it as floats from 0 to 1"
        )
    if stated is None:
        _check_fills_its_type(values)
    return stated or int(np.iinfo(values.dtype).max)


def _check_fills_its_type(values: NDArray[Any]) -> None:
    """Refuse samples that may be either a dark image, or a bright one of fewer bits that was saved unscaled."""
    largest, size = int(values.max()), 8 * values.itemsize
    depth = next((depth for depth in (_CAMERA_DEPTHS if size == 16 else (1,)) if largest < 2**depth), None)
    if largest == 0 or depth is None:
        return
    if not (values % np.uint16(257)).any():  # it was scaled up from 8 bits
        return
    raise ValueError(
        f"it has {size} bits but no value above {2**depth - 1}, so it may have been saved from {depth}-bit samples "
        f"without scaling. If so, pass bits={depth} (--bits {depth}). If it really is that dark, pass bits={size}"
    )


def _scaled(values: NDArray[Any], white: int) -> NDArray[np.float32]:
    low, high = values.min(), values.max()
    if np.isnan(low):
        raise ValueError("some of its values are NaN. Fill those pixels in a copy, as with 0.5")
    if low < -_ROUNDING or high > white + _ROUNDING:
        raise ValueError(f"its {values.dtype.name} values run from {low:g} to {high:g}, not from 0 to {white}")
    return np.divide(values, white, dtype=np.float32)
