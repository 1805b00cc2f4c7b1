"""Image files as luminance from 0 to 1, and random patches of them."""

import os
import warnings
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from divnorm.errors import DataError

SUFFIXES = (".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
MOST_PIXELS = 150_000_000

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601
_ORIENTATION = 274  # the EXIF tag
_ROUNDING = 1e-4  # by which floats may stray outside [0, 1]


def image_files(folder: str | os.PathLike[str]) -> list[Path]:
    """The images in and below a folder, by name. Hidden files and those of other types are passed over."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Give the folder that holds the images.")
    files, visited = [], set()
    for place, folders, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(place))
        folders[:] = [x for x in sorted(folders) if x[0] != "." and os.path.realpath(Path(place, x)) not in visited]
        files += [Path(place, name) for name in names if name.lower().endswith(SUFFIXES) and name[0] != "."]
    if not files:
        raise DataError(f"{root} holds no images. These types are read: {', '.join(SUFFIXES)}.")
    return sorted(files, key=lambda file: (file.with_suffix("").as_posix().lower(), file))


def sample_photographs() -> list[Path]:
    """Eight that scikit-image installs."""
    names = "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png coins.png brick.png"
    return [Path(str(resources.files("skimage.data") / name)) for name in names.split()]


def read_image(path: str | os.PathLike[str], *, colour: bool = False, most_pixels: int = MOST_PIXELS) -> Tensor:
    """An image as [height, width], or in `colour` as [3, height, width].

    It is upright, its transparent parts are mid-grey, and gamma is left as stored.
    """
    try:
        pixels: NDArray[Any] = np.atleast_3d(_unit_range(_decode(Path(path), most_pixels)))
    except Exception as error:  # each decoder fails in ways of its own
        raise DataError(f"{path} cannot be used: {error}. Mend or remove that file.") from error
    channels = pixels.shape[2]
    shades = pixels[..., :1] if channels < 3 else pixels[..., :3] if colour else (pixels[..., :3] @ _LUMA)[..., None]
    image = torch.from_numpy(shades if channels % 2 else 0.5 + pixels[..., -1:] * (shades - 0.5)).clamp(0, 1)
    return image.movedim(-1, 0).expand(3, -1, -1).contiguous() if colour else image[..., 0]


def read_frames(files: Sequence[str | os.PathLike[str]], shape: Sequence[int]) -> Tensor:
    """[files, *shape], for a shape of (1 or 3, height, width). Each image is cropped about its centre, and resized."""
    channels, height, width = shape
    if channels not in (1, 3):
        raise DataError(f"Image files give 1 or 3 channels, and frames of shape {list(shape)} need {channels}.")
    frames = []
    for file in files:
        image = read_image(file, colour=True) if channels == 3 else read_image(file)[None]
        scale = min(image.shape[1] / height, image.shape[2] / width)
        for axis, extent in (1, max(round(scale * height), 1)), (2, max(round(scale * width), 1)):
            image = image.narrow(axis, (image.shape[axis] - extent) // 2, extent)
        frames.append(functional.interpolate(image[None], (height, width), mode="bilinear", antialias=True))
    return torch.cat(frames).clamp(0, 1)


def random_patches(
    images: str | os.PathLike[str] | Sequence[Path], count: int, size: int = 21, seed: int = 0
) -> Tensor:
    """[count, size, size] from a folder or a list of files, shared equally among them and shuffled."""
    files = image_files(images) if isinstance(images, str | os.PathLike) else images
    if not files:
        raise DataError("Patches need at least one image.")
    rng = np.random.default_rng(seed)
    owners = rng.permutation(len(files))[rng.permutation(count) % len(files)]
    patches = torch.empty(count, size, size)
    for number in np.unique(owners):
        image, places = read_image(files[number]), np.flatnonzero(owners == number)
        if min(image.shape) < size:
            raise DataError(
                f"{files[number]} is {image.shape[1]}x{image.shape[0]} pixels, smaller than a patch of "
                f"{size}x{size}. Remove that file."
            )
        top, left = (rng.integers(extent - size + 1, size=len(places)) for extent in image.shape)
        patches[places] = image.unfold(0, size, 1).unfold(1, size, 1)[top, left]
    return patches


def _decode(path: Path, most_pixels: int) -> NDArray[Any]:
    """The first frame as [height, width], or with a last axis of grey or RGB and then perhaps alpha.

    Pillow knows the most formats, but misreads or truncates many with more than eight bits.
    """
    # Given a path and not a stream, Pillow maps an uncompressed TIFF into memory, and garbles it if it is rotated.
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        header = stream.read(26)
        if header[:2] in (b"II", b"MM"):
            with tifffile.TiffFile(path) as file:
                if np.max(file.pages.first.bitspersample) > 8:
                    _check_size(file.pages.first.imagewidth, file.pages.first.imagelength, most_pixels)
                    return _deep_tiff(file.pages.first)
        image = Image.open(stream)
        _check_size(*image.size, most_pixels)
        if image.format == "PNG" and header[24] == 16:
            return _upright(imagecodecs.png_decode(path.read_bytes()), image.getexif().get(_ORIENTATION, 1))
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):
            return np.asarray(upright, np.float32 if upright.mode == "F" else np.uint16)
        if upright.has_transparency_data:
            return np.asarray(upright.convert("RGBA"))
        return np.asarray(upright if upright.mode == "L" else upright.convert("RGB"))


def _deep_tiff(page: Any) -> NDArray[Any]:
    colours = {"MINISBLACK": 1, "MINISWHITE": 1, "RGB": 3}.get(page.photometric.name)
    if colours is None:
        raise ValueError(f"it is {page.photometric.name} with more than 8 bits, where only grey and RGB are read")
    pixels = np.atleast_3d(np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray())
    has_alpha = page.extrasamples[:1] == (tifffile.EXTRASAMPLE.UNASSALPHA,)
    pixels = _unit_range(pixels[..., : colours + has_alpha], page.bitspersample)
    if page.photometric.name == "MINISWHITE":
        pixels[..., 0] = 1 - pixels[..., 0]
    return _upright(pixels, page.tags.valueof(_ORIENTATION, 1))


def _upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Undo an EXIF orientation, from 1 to 8."""
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _unit_range(pixels: NDArray[Any], bits: int | None = None) -> NDArray[np.float32]:
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        if pixels.itemsize == 2 and 0 < pixels.max() <= 255:
            raise ValueError("it has 16 bits but no value above 255, so it may be an 8-bit image saved without scaling")
        return pixels.astype(np.float32) / (2 ** (bits or 8 * pixels.itemsize) - 1)
    if pixels.dtype.kind != "f" or not (pixels.min() >= -_ROUNDING and pixels.max() <= 1 + _ROUNDING):
        raise ValueError(f"its {pixels.dtype} values run from {pixels.min():g} to {pixels.max():g}, not from 0 to 1")
    return pixels.astype(np.float32)


def _check_size(width: int, height: int, most: int) -> None:
    if width * height > most:
        raise ValueError(f"it has {width * height:,} pixels, and the limit is {most:,}")
