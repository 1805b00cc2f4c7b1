"""Image files as luminance from 0 to 1, and random patches of them."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from divnorm.errors import DataError

SUFFIXES = (".bmp", ".gif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
MOST_PIXELS = 150_000_000

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601
_ROUNDING = 1e-4  # by which floats may stray outside [0, 1]


def image_files(folder: str | os.PathLike[str]) -> list[Path]:
    """The images in and below a folder, by name. Hidden files and those of other types are passed over."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Give the folder that holds the images.")
    files = [
        file
        for file in root.rglob("*")
        if file.suffix.lower() in SUFFIXES
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(root).parts)
    ]
    if not files:
        raise DataError(f"{root} holds no images. These types are read: {', '.join(SUFFIXES)}.")
    return sorted(files, key=lambda file: (file.with_suffix("").as_posix().lower(), file))


def read_image(path: str | os.PathLike[str]) -> Tensor:
    """An image as [height, width], upright. Transparent parts are mid-grey, and gamma is left as stored."""
    try:
        pixels = _unit_range(_decode(Path(path)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} cannot be used: {error}. Mend or remove that file.") from error
    if pixels.ndim == 3:
        channels = pixels.shape[2]
        grey = pixels[..., :3] @ _LUMA if channels >= 3 else pixels[..., 0]
        pixels = grey if channels % 2 else 0.5 + pixels[..., -1] * (grey - 0.5)
    return torch.from_numpy(pixels).clamp(0, 1)


def random_patches(
    images: str | os.PathLike[str] | Sequence[Path], count: int, size: int = 21, seed: int = 0
) -> Tensor:
    """[count, size, size] from a folder or a list of files, shared equally among them and shuffled."""
    files = image_files(images) if isinstance(images, str | os.PathLike) else images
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


def _decode(path: Path) -> NDArray[Any]:
    """[height, width], or with a last axis of grey or RGB and then perhaps alpha."""
    if path.suffix.lower() in (".tif", ".tiff"):
        with tifffile.TiffFile(path) as file:
            page: Any = file.pages.first
            # Pillow cannot read such files, or keeps only eight bits. It does know more compressions.
            deep = page.bitspersample > 8 and (page.samplesperpixel > 1 or page.bitspersample == 64)
            if (deep or page.dtype == np.float16) and page.compression in tifffile.TIFF.DECOMPRESSORS:
                _check_size(page.imagewidth, page.imagelength)
                pixels = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
                return _upright(pixels, page.tags.valueof("Orientation", 1))
    # Given a path, Pillow maps an uncompressed TIFF into memory, and then garbles it if it is rotated.
    with (
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        path.open("rb") as stream,
        Image.open(stream) as image,
    ):
        _check_size(*image.size)
        upright = ImageOps.exif_transpose(image)
        if upright.mode == "I" and image.format != "TIFF":  # Pillow widens the 16 bits of some formats
            return np.asarray(upright).astype(np.uint16)
        if upright.mode.startswith(("I", "F")):
            return np.asarray(upright)
        if upright.has_transparency_data:
            return np.asarray(upright.convert("RGBA"))
        return np.asarray(upright if upright.mode == "L" else upright.convert("RGB"))


def _upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Undo an EXIF orientation, from 1 to 8."""
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _unit_range(pixels: NDArray[Any]) -> NDArray[np.float32]:
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        if pixels.itemsize == 2 and 0 < pixels.max() <= 255:
            raise ValueError("it has 16 bits but no value above 255, so it may be an 8-bit image saved without scaling")
        return pixels.astype(np.float32) / np.iinfo(pixels.dtype).max
    if pixels.dtype.kind != "f" or not (pixels.min() >= -_ROUNDING and pixels.max() <= 1 + _ROUNDING):
        raise ValueError(f"its {pixels.dtype} values run from {pixels.min():g} to {pixels.max():g}, not from 0 to 1")
    return pixels.astype(np.float32)


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise ValueError(f"it has {width * height:,} pixels, and the limit is {MOST_PIXELS:,}")
