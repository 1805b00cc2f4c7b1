"""A ten-class image set that needs no download: jittered digits in the fonts that matplotlib installs."""

from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch.nn import functional

from divnorm.data.labelled_images import Dataset, LabelledImages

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
