"""Decoders of image formats. Each gives the samples as stored, or raises an error that says why it cannot.

Pillow knows the most formats, but it misreads or truncates many whose samples do not have eight bits.
"""

import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageOps

_PILLOW_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "MPO", "PNG", "PPM", "TGA", "TIFF", "WEBP")
_ORIENTATION = 274  # the EXIF tag
_NETPBM_HEADER = re.compile(rb"P([2356])" + rb"(?:\s|#[^\r\n]*[\r\n])+(\d+)" * 3 + rb"\s")


class Samples(NamedTuple):
    """An upright image."""

    values: NDArray[Any]
    """[height, width, channels]: grey or RGB, and then perhaps alpha."""
    white: int | None = None
    """The value at full intensity, if the file states one apart from the size of its integers."""
    premultiplied: bool = False
    inverted: bool = False
    """Whether zero is white."""


def decode(path: Path, most_pixels: int) -> Samples:
    """Return the first frame of an image file, whose content decides its format."""
    # Given a path and not a stream, Pillow maps an uncompressed TIFF into memory, and garbles it if it is rotated.
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        header = stream.read(26)
        if header[:2] in (b"II", b"MM"):
            return _tiff(path, stream, most_pixels)
        image = Image.open(stream)
        _check_size(image.width * image.height, most_pixels)
        if image.format not in _PILLOW_FORMATS:
            raise ValueError(f"it is in the format {image.format}, which is not read. Export it as PNG or TIFF")
        if image.format == "PNG" and (header[24] == 16 or (header[24] < 8 and image.mode != "P")):
            return _png(path.read_bytes(), image.getexif().get(_ORIENTATION, 1))
        if image.format == "JPEG2000" and image.mode not in ("P", "PA"):
            return _jpeg_2000(path.read_bytes(), image)
        if image.format == "PPM" and header[1] in b"2356":
            return _netpbm(path.read_bytes())
        return from_pillow(image)


def from_pillow(image: Image.Image) -> Samples:
    """Return the samples of an image that Pillow has opened."""
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith(("I", "F")):
        return Samples(np.atleast_3d(np.asarray(upright)))
    if upright.has_transparency_data:
        return Samples(np.asarray(upright.convert("RGBA")))
    return Samples(np.atleast_3d(np.asarray(upright if upright.mode == "L" else upright.convert("RGB"))))


def _png(content: bytes, orientation: int) -> Samples:
    values = np.atleast_3d(imagecodecs.png_decode(content))
    chunks = content[: content.find(b"IDAT")]
    significant = re.search(rb"\0\0\0[\x01-\x04]sBIT(.)", chunks, re.DOTALL)
    return Samples(_upright(values, orientation), _unscaled_white(values, ord(significant[1])) if significant else None)


def _jpeg_2000(content: bytes, image: Image.Image) -> Samples:
    size_segment = content.index(b"\xff\x4f\xff\x51")  # ITU-T T.800, A.5.1
    components = int.from_bytes(content[size_segment + 40 : size_segment + 42])
    depths = {depth + 1 for depth in content[size_segment + 42 : size_segment + 42 + 3 * components : 3]}
    if depths == {8}:
        return from_pillow(image)
    if len(depths) > 1 or image.mode == "CMYK":
        raise ValueError("it is CMYK of over 8 bits, or its channels differ in depth. Export it as grey or RGB")
    values, bits = np.atleast_3d(imagecodecs.jpeg2k_decode(content)), depths.pop()
    return Samples(values, None if bits == 16 else 2**bits - 1)


def _netpbm(content: bytes) -> Samples:
    if not (header := _NETPBM_HEADER.match(content)):
        raise ValueError("its header is damaged. Export it again")
    kind, width, height, white = map(int, header.groups())
    shape = height, width, 3 if kind in (3, 6) else 1
    count, body = height * width * shape[2], content[header.end() :]
    if kind < 5:
        values = np.array(re.sub(rb"#[^\r\n]*", b"", body).split()[:count], np.uint16)
    else:
        dtype = np.dtype(">u2" if white > 255 else "u1")
        values = np.frombuffer(body, dtype, min(count, len(body) // dtype.itemsize))
    if len(values) < count:
        raise ValueError("it is truncated. Copy or export it again")
    return Samples(values.reshape(shape), None if white == np.iinfo(values.dtype).max else white)


def _tiff(path: Path, stream: Any, most_pixels: int) -> Samples:
    with tifffile.TiffFile(path) as file:
        page = _main_page(file)
        _check_size(page.imagewidth * page.imagelength * page.imagedepth, most_pixels)
        ends = (start + length for start, length in zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(ends) > file.filehandle.size:
            raise ValueError("it is truncated. Copy or export it again")
        names_its_axes = file.is_imagej or file.is_ome or '"axes"' in page.description
        sizes = dict(zip(file.series[0].axes, file.series[0].shape, strict=True)) if names_its_axes else {}
        if (channels := sizes.get("C", 1)) > page.samplesperpixel:
            raise ValueError(f"it holds {channels} channels as pages. Export one of them, or merge them into RGB")
        photometric, bits = page.photometric.name, int(np.max(page.bitspersample))
        if photometric in ("MINISBLACK", "MINISWHITE", "RGB") and bits >= 8:
            return _tiff_samples(page)
        if bits > 8 or page.sampleformat != tifffile.SAMPLEFORMAT.UINT or page.is_subifd:
            raise ValueError(f"it is {photometric} with {bits} bits, which is not read. Export it as grey or RGB")
        image = Image.open(stream)
        image.seek(page.index)
        if photometric == "PALETTE" and page.colormap.max() < 256:  # from older programs, which libtiff allows for too
            image.putpalette(page.colormap.T.astype(np.uint8).tobytes())
        return from_pillow(image)


def _main_page(file: Any) -> Any:
    """Return the first page, or the full image if that page is a thumbnail."""
    first = file.pages.first
    if not (first.is_reduced or first.subifds):
        return first
    pages = [first, *(first.pages or ())]
    if all(page.is_reduced for page in pages):
        pages += [page for page in file.pages if not page.is_reduced][:1]
    return max(pages, key=lambda page: page.imagewidth * page.imagelength)


def _tiff_samples(page: Any) -> Samples:
    colours = 3 if page.photometric.name == "RGB" else 1
    kinds = page.extrasamples or (tifffile.EXTRASAMPLE.UNASSALPHA,) * (page.samplesperpixel == colours + 1)
    alpha = [colours + number for number, kind in enumerate(kinds) if kind != tifffile.EXTRASAMPLE.UNSPECIFIED][:1]
    if colours == 1 and page.samplesperpixel > 1 + len(alpha):
        raise ValueError(f"it has {page.samplesperpixel} channels, and is not marked as RGB. Export it as grey or RGB")
    planes = page.asarray(squeeze=False)[:, 0]  # [planes, height, width, samples], of which one axis holds the channels
    values = np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)
    if values.shape[2] > colours + len(alpha):
        values = values[..., [*range(colours), *alpha]]
    return Samples(
        _upright(values, page.tags.valueof(_ORIENTATION, 1)),
        _tiff_white(page, values),
        premultiplied=any(kinds[channel - colours] == tifffile.EXTRASAMPLE.ASSOCALPHA for channel in alpha),
        inverted=page.photometric.name == "MINISWHITE",
    )


def _tiff_white(page: Any, values: NDArray[Any]) -> int | None:
    if page.bitspersample < 8 * values.itemsize:
        return 2**page.bitspersample - 1
    if significant := re.search(r'SignificantBits="(\d+)"', page.description):  # OME-TIFF
        return _unscaled_white(values, int(significant[1]))
    # Some programs put the image's own largest value in this tag, and that says nothing of its depth.
    largest = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    return _unscaled_white(values, largest.bit_length()) if largest in (255, 1023, 4095, 16383) else None


def _unscaled_white(values: NDArray[Any], bits: int) -> int | None:
    """Return white for 16-bit samples of which `bits` are in use, unless they were scaled up to fill all 16."""
    colours = values[..., : 1 if values.shape[2] < 3 else 3]
    return 2**bits - 1 if values.itemsize == 2 and bits < 16 and colours.max() < 2**bits else None


def _upright(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Undo an EXIF orientation, from 1 to 8."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _check_size(pixels: int, most: int) -> None:
    if pixels > most:
        raise ValueError(f"it has {pixels:,} pixels, and the limit is {most:,}. Shrink a copy of it")
