"""The seven augmentations of Lange (2023), section 2.2."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from divnorm.data.labelled_images import LabelledImages
from divnorm.devices import CPU, Device, upload
from divnorm.stimuli.scenes import BACKGROUND, Integers, Scene, SceneTask
from divnorm.stimuli.task import normal

Reals = NDArray[np.float64]


@dataclass(frozen=True)
class Augmentation:
    """How far each change can go in one frame, either way. Each but the noise is uniform."""

    rotation: float = 12
    """Degrees."""
    translation: float = 4
    """Pixels, along each axis."""
    scaling: float = 0.1
    shear: float = 5
    """Degrees, along the rows."""
    noise: float = 0.1
    """The standard deviation of Gaussian noise."""
    brightness: float = 0.2
    contrast: float = 0.2
    cumulative: bool = False
    """Whether the changes build up from an object's onset, as the thesis says. By default each frame
    changes the clean object, as the author's experiments do."""

    def __post_init__(self) -> None:
        limits = {"scaling": 1, "brightness": 1, "contrast": 1, "shear": 90}
        for name, amount in vars(self).items():
            if not 0 <= amount < (limit := limits.get(name, math.inf)):
                raise ValueError(f"{name} must be at least 0 and below {limit}, not {amount}.")

    def apply(self, pictures: Tensor, durations: Integers, rng: np.random.Generator) -> Tensor:
        """Each picture as often as its duration says, moved, then noisy, brightened, stretched and clamped."""
        count, (height, width) = int(durations.sum()), pictures.shape[2:]
        moves = self._moves(count, rng)
        gains = 1 + rng.uniform(-1, 1, (count, 2)) * (self.brightness, self.contrast)
        noise = normal((count, *pictures.shape[1:]), self.noise, rng)
        if self.cumulative:
            starts = durations.cumsum() - durations
            for age in range(1, durations.max()):
                now = starts[durations > age] + age
                moves[now] = moves[now] @ moves[now - 1]
                gains[now] *= gains[now - 1]
                noise[now] += noise[now - 1]

        # The grid says where each pixel comes from, in units of half the picture.
        half, device = np.array([width / 2, height / 2, 1]), pictures.device
        sources = upload((np.linalg.inv(moves) * half / half[:, None])[:, :2].astype(np.float32), device)
        places = functional.affine_grid(
            torch.eye(2, 3, dtype=torch.float32, device=device)[None], [1, 1, height, width], align_corners=False
        )
        grid = torch.baddbmm(sources[..., 2:], sources[..., :2], places.view(1, -1, 2).mT.expand(count, -1, -1))
        moved = functional.grid_sample(
            (pictures - BACKGROUND).repeat_interleave(upload(durations, device), 0, output_size=count),
            grid.mT.reshape(count, height, width, 2),
            align_corners=False,
        ).add_(upload(noise, device))
        brightness, contrast = upload(gains.T.astype(np.float32), device).view(2, count, 1, 1, 1)
        mean = moved.mean((1, 2, 3), keepdim=True)
        level = brightness * (BACKGROUND + mean * (1 - contrast))
        return moved.mul_(brightness * contrast).add_(level).clamp_(0, 1)

    def _moves(self, count: int, rng: np.random.Generator) -> Reals:
        """[count, 3, 3]: shear, scale, rotate and shift, in pixels from the picture's centre."""
        angle, slant, size, *shift = rng.uniform(-1, 1, (5, count))
        turn = (1 + self.scaling * size) * np.exp(1j * np.radians(self.rotation * angle))
        upright = turn * (np.tan(np.radians(self.shear * slant)) + 1j)
        columns = np.stack([turn, upright, self.translation * (shift[0] + 1j * shift[1])], 1)
        return np.stack([columns.real, columns.imag, np.broadcast_to([0, 0, 1], columns.shape)], 1)


@dataclass(frozen=True)
class AugmentedTask(SceneTask):
    """A novel-object task or probe in which each object changes at every frame, within its quadrant."""

    task: SceneTask
    augmentation: Augmentation = Augmentation()

    def __post_init__(self) -> None:
        if not isinstance(self.task, SceneTask):
            raise TypeError(f"Augment a task, as in AugmentedTask(NovelObjectTask(images)), not {self.task!r}.")

    @property
    def images(self) -> LabelledImages:  # type: ignore[override]
        return self.task.images

    def scene(self, which: Integers, rng: np.random.Generator) -> Scene:
        return self.task.scene(which, rng)

    def frames(self, scene: Scene, rng: np.random.Generator, device: Device = CPU) -> Tensor:
        return self.task.finish(scene.paint(self.images, partial(self.augmentation.apply, rng=rng), device), rng)

    def _paints_anywhere(self) -> bool:
        return super()._paints_anywhere() and self.task._paints_anywhere() and type(self.augmentation) is Augmentation
