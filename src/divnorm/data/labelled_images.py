"""Labelled images, held as bytes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from divnorm.devices import as_tensor
from divnorm.store.files import digest


@dataclass(frozen=True, eq=False, repr=False)
class LabelledImages:
    pixels: NDArray[np.uint8]
    """[images, channels, height, width]"""
    labels: NDArray[np.integer[Any]]

    def __post_init__(self) -> None:
        for name in "pixels", "labels":  # tensors and lists will do
            if type(values := getattr(self, name)) is not np.ndarray:
                object.__setattr__(self, name, as_tensor(values).numpy(force=True))
        if self.pixels.dtype != np.uint8 or self.pixels.ndim != 4 or not len(self.pixels):
            raise ValueError(
                "Pixels must be a uint8 array of shape [images, channels, height, width] with at least one image, "
                f"not {self.pixels.dtype} of shape {list(self.pixels.shape)}."
            )
        if self.pixels.shape[1] > 4 and self.pixels.shape[3] in (1, 3, 4):
            raise ValueError(
                f"Pixels of shape {list(self.pixels.shape)} seem to have their channels last. "
                "Give [images, channels, height, width], as np.moveaxis(pixels, -1, 1) does."
            )
        if self.labels.shape != self.pixels.shape[:1] or self.labels.dtype.kind not in "iu":
            raise ValueError(f"Give one whole-number label for each of the {len(self.pixels)} images.")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: slice) -> "LabelledImages":
        return LabelledImages(self.pixels[which], self.labels[which])

    def __repr__(self) -> str:
        return f"LabelledImages({list(self.pixels.shape)}, checksum={self.checksum})"

    @cached_property
    def checksum(self) -> str:
        return digest(
            {"pixels": torch.from_numpy(self.pixels.copy()), "labels": torch.from_numpy(self.labels.astype(np.int64))}
        )

    def luminance(self, which: NDArray[np.int64]) -> NDArray[np.float32]:
        """Some of the images, from 0 to 1."""
        return np.multiply(self.pixels[which], np.float32(1 / 255))


@dataclass(frozen=True)
class Dataset:
    name: str
    classes: tuple[str, ...]
    train: LabelledImages
    test: LabelledImages
