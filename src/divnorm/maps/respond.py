"""`dn.respond`: maps of a whole image."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch
import xarray as xr
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from divnorm.data.decoders import from_pillow
from divnorm.data.images import ImagePaths, as_image, random_patches, read_image, sample_photographs
from divnorm.devices import as_tensor
from divnorm.errors import DataError, RunError
from divnorm.maps import tiling
from divnorm.report.progress import share_done
from divnorm.spatial import Lattice, SpatialModel, ThirdOrder
from divnorm.spatial.attention import Cue, listed
from divnorm.spatial.estimation import no_grad_full_precision
from divnorm.spatial.filters import luminance
from divnorm.spatial.third_order import encoder
from divnorm.store.files import digest
from divnorm.store.models import load

DEFAULT_MODEL = "third-order-bsds500"
MOST_PIXELS = 64_000_000
USUAL_LOCATIONS = 40_000
"""Exact inference takes a few minutes for this many."""
MOST_NUTS_LOCATIONS = 1000
"""NUTS takes many seconds for each."""

_encoders: dict[str, nn.Module] = {}


@no_grad_full_precision()
def respond(
    image: Any,
    model: Any = DEFAULT_MODEL,
    *,
    preview: Any = False,
    stride: int | None = None,
    size: int | None = None,
    bits: int | None = None,
    progress: str | None = "Responding",
    **options: Any,
) -> xr.Dataset:
    """Maps of the `response` and the `gate` by (orientation, y, x), and of `salience`, the largest response.

    Args:
        image: A file, a Pillow image, or [height, width] as floats from 0 to 1 or as uint8.
        model: A spatial model or a lattice, or what `dn.load` takes.
        preview: Use a network in place of a third-order model's sampler: True, or one from `fit_encoder`. The
            result's attributes then give its error on this image. If that is over 10% at the 95th percentile, the
            result is exact inference after all, as its `method` says. That has a map of the Monte Carlo `error`.
        stride: Pixels between locations. By default 1 for a preview, and otherwise the least that gives at most
            40,000 locations. A lattice's is always 3.
        size: Shrink the image first, until its longer side has at most this many pixels. Cues, y and x stay
            in the pixels of the image as given.
        bits: How many bits of each sample are in use, in a file that has more. See `read_image`.
        progress: The label of the progress bar, or None for no bar.
        options: Those of the model's `estimate`, or of the lattice's `infer`, such as `seed` and `cue`.
    """
    preview = load(preview) if isinstance(preview, str | PathLike) else preview
    cues = {name: listed(options.pop(name, None)) for name in ("cue", "relevance")}
    model = checked_model(model, preview=bool(preview), stride=stride, attends=any(cues.values()))
    given = checked_image(image, bits)
    pixels = _shrunk(given, size, model.filters.kernels.shape[1:])
    exact_stride = stride or _usual_stride(pixels)
    if options.get("method") == "nuts" and (preview or _locations(pixels, exact_stride) > MOST_NUTS_LOCATIONS):
        raise RunError(
            f"NUTS is slow, so it maps at most {MOST_NUTS_LOCATIONS:,} locations and checks no preview. "
            "Use the default method, or a larger stride without a preview."
        )
    compute: Callable[..., xr.Dataset]
    if isinstance(model, Lattice):
        placed: dict[str, Any] = {name: [_placed(cue, given, pixels) for cue in own] for name, own in cues.items()}
        method, compute = "joint", partial(tiling.lattice_maps, model, pixels, **placed)
    elif not preview:
        method, compute = "exact", partial(tiling.exact_maps, model, pixels, exact_stride)
    else:
        network = preview if isinstance(preview, nn.Module) else _encoder_for(model, progress)
        method, compute = (
            "preview",
            partial(tiling.preview_maps, encoder.Amortized(model, network), pixels, stride or 1),
        )
    with share_done(progress) as report:
        found = compute(report, **options).assign_attrs(method=method)
    if method == "preview" and not tiling.is_close(found.attrs):
        with share_done(progress and f"{progress}, exactly") as report:
            exact = tiling.exact_maps(model, pixels, exact_stride, report, **options)
        found = exact.assign_attrs(found.attrs, method="exact")
    if pixels is given:
        return found
    sides = zip("yx", given.shape, pixels.shape, strict=True)
    return found.assign_coords({axis: (found[axis] + 0.5) * old / new - 0.5 for axis, old, new in sides})


def fit_encoder(
    model: ThirdOrder,
    images: ImagePaths | None = None,
    *,
    patches: int = 20_000,
    seed: int = 0,
    bits: int | None = None,
    progress: str | None = "Fitting a preview",
) -> nn.Module:
    """The network that previews this model, fitted on a folder or some files. By default, the sample photographs."""
    if patches < 1000:
        raise RunError(f"An encoder needs at least 1,000 patches, not {patches}.")
    model = checked_model(model, preview=True)
    height, width = model._front_end().kernels.shape[1:]
    files = sample_photographs() if images is None else images
    pixels = random_patches(files, patches, max(height, width), seed, bits=bits)[:, :height, :width]
    with share_done(progress) as report:
        return encoder.fit_encoder(model, pixels, seed, report)


def checked_model(model: Any, *, preview: bool, stride: int | None = None, attends: bool = False) -> Any:
    model = load(model) if isinstance(model, str | PathLike) else model
    if not isinstance(model, SpatialModel | Lattice) or model.filters is None:
        raise RunError(f"Maps need a spatial model that has filters, such as {DEFAULT_MODEL} or lattice-bsds500.")
    if preview and not isinstance(model, ThirdOrder):
        raise RunError(f"Only a third-order model has a preview. A {type(model).__name__} is quick without one.")
    if attends and not isinstance(model, Lattice):
        raise RunError("Only a lattice has attention. Use the model lattice-bsds500.")
    if stride is not None and (not _is_count(stride) or isinstance(model, Lattice)):
        raise RunError("The stride must be whole and at least 1, and a lattice takes none: its filters are 3 px apart.")
    return model


def checked_image(image: Any, bits: int | None = None) -> Tensor:
    """Luminance on the CPU, from a file, a Pillow image or an array."""
    if isinstance(image, str | PathLike):
        return read_image(image, bits=bits, most_pixels=MOST_PIXELS)
    is_pillow = isinstance(image, Image.Image)  # its array may hold a palette's indices
    if bits is not None and not is_pillow:
        raise DataError("bits is for files. Scale an array to floats from 0 to 1, and leave out bits.")
    pixels = _from_pillow(image, bits) if is_pillow else as_tensor(image)
    if pixels.dim() != 2:
        raise DataError(
            f"Give a file, or one image's luminance as [height, width], not {list(pixels.shape)}. "
            "The luminance of colour is 0.299 R + 0.587 G + 0.114 B."
        )
    if pixels.numel() > MOST_PIXELS:
        raise DataError(f"An image may have at most {MOST_PIXELS:,} pixels, not {pixels.numel():,}. Shrink it first.")
    return luminance(pixels).cpu()


def _from_pillow(image: Image.Image, bits: int | None) -> Tensor:
    samples = from_pillow(image)
    if bits is not None and bits > 8 * samples.values.itemsize:  # as of a colour file of 16 bits
        raise DataError(f"Pillow holds fewer than {bits} bits of this image. Give the path of its file.")
    try:
        return as_image(samples, bits=bits)
    except ValueError as error:
        raise DataError(f"This image cannot be used: {error}.") from error


def _shrunk(pixels: Tensor, size: int | None, patch: Sequence[int]) -> Tensor:
    if size is not None and not _is_count(size):
        raise RunError(f"size must be a whole number of pixels along the longer side, not {size!r}.")
    shape = pixels.shape
    if size is not None and size < max(shape):
        shape = torch.Size(round(side * size / max(shape)) for side in shape)
    if shape[0] < patch[0] or shape[1] < patch[1]:
        raise DataError(f"The image comes to {shape[1]}x{shape[0]} pixels, and the filters need {patch[1]}x{patch[0]}.")
    if shape == pixels.shape:
        return pixels
    return functional.interpolate(pixels[None, None], shape, mode="bicubic", antialias=True)[0, 0].clamp(0, 1)


def _placed(cue: Cue, given: Tensor, shrunk: Tensor) -> Cue:
    height, width = given.shape
    if not (-1 <= (cue.x or 0) <= width and -1 <= (cue.y or 0) <= height):
        raise DataError(f"A cue at x = {cue.x}, y = {cue.y} is outside the image of {width}x{height} pixels.")
    return cue.seen_from(0, 0, max(shrunk.shape) / max(given.shape))


def _usual_stride(pixels: Tensor) -> int:
    strides = range(1, max(pixels.shape))
    return next(x for x in strides if _locations(pixels, x) <= USUAL_LOCATIONS)


def _locations(pixels: Tensor, stride: int) -> int:
    return math.prod(math.ceil(side / stride) for side in pixels.shape)


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and bool(value >= 1)


def _encoder_for(model: ThirdOrder, progress: str | None) -> nn.Module:
    """The shipped one for the shipped model. Any other model gets its own, once in a process."""
    if not _encoders:
        _encoders[identity(load(DEFAULT_MODEL))] = load(f"{DEFAULT_MODEL}-encoder")
    if (key := identity(model)) not in _encoders:
        _encoders[key] = fit_encoder(model, progress=progress and "Fitting a preview")
    return _encoders[key].to(model.coupling.device)


def identity(model: Any) -> str:
    return f"{type(model).__name__} {digest(model.state_dict())} {model.settings()}"
