"""Random changes to an object at every frame, which keep a network from adapting to its exact pixels."""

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
from divnorm.stimuli.task import gaussian_noise


@dataclass(frozen=True)
class Augmentation:
    """The ranges of seven random changes that are made to an object at every frame.

    Each change but the noise is drawn uniformly, up to its limit in either direction.

    Parameters
    ----------
    rotation : float
        The largest rotation, in degrees.
    translation : float
        The largest shift along each axis, in pixels.
    scaling : float
        The largest change of size, as a fraction.
    shear : float
        The largest shear along the rows, in degrees.
    noise : float
        The standard deviation of Gaussian noise on each pixel.
    brightness : float
        The largest change of luminance, as a fraction.
    contrast : float
        The largest change of contrast, as a fraction.
    cumulative : bool
        Whether the changes build up from an object's onset, as the thesis says. By default each frame changes the
        clean object, as the author's experiments do.

    References
    ----------
    Lange (2023), section 2.2.

    Examples
    --------
    >>> import divnorm as dn
    >>> import numpy as np
    >>> import torch
    >>> augmentation = dn.stimuli.Augmentation(rotation=30)
    >>> pictures = torch.full((2, 1, 28, 28), 0.5)
    >>> augmentation.apply(pictures, np.array([3, 4]), np.random.default_rng(0)).shape
    torch.Size([7, 1, 28, 28])
    """

    rotation: float = 12
    translation: float = 4
    scaling: float = 0.1
    shear: float = 5
    noise: float = 0.1
    brightness: float = 0.2
    contrast: float = 0.2
    cumulative: bool = False

    def __post_init__(self) -> None:
        limits = {"scaling": 1, "brightness": 1, "contrast": 1, "shear": 90}
        for name, amount in vars(self).items():
            limit = limits.get(name, math.inf)
            if not 0 <= amount < limit:
                raise ValueError(f"{name} must be at least 0 and below {limit}, not {amount}.")

    def apply(self, pictures: Tensor, durations: Integers, rng: np.random.Generator) -> Tensor:
        """Repeat each picture for some frames, and in each frame move it, add noise, and change its luminance.

        Parameters
        ----------
        pictures : Tensor
            `[objects, channels, height, width]`, from 0 to 1 on mid-grey.
        durations : numpy.ndarray
            `[objects]`: the number of frames for each picture.
        rng : numpy.random.Generator
            The source of all randomness.

        Returns
        -------
        Tensor
            `[sum of durations, channels, height, width]`, from 0 to 1, with each picture's frames in turn.
        """
        count = int(durations.sum())
        transforms = self._random_transforms(count, rng)
        gains = 1 + rng.uniform(-1, 1, (count, 2)) * (self.brightness, self.contrast)
        noise = gaussian_noise((count, *pictures.shape[1:]), self.noise, rng)
        if self.cumulative:
            starts = durations.cumsum() - durations
            for age in range(1, durations.max()):
                now = starts[durations > age] + age
                transforms[now] = transforms[now] @ transforms[now - 1]
                gains[now] *= gains[now - 1]
                noise[now] += noise[now - 1]

        device = pictures.device
        # With the background subtracted, the zeros that a transform brings in from outside are mid-grey.
        frames = (pictures - BACKGROUND).repeat_interleave(upload(durations, device), 0, output_size=count)
        frames = _warp(frames, transforms).add_(upload(noise, device))
        brightness, contrast = upload(gains.T.astype(np.float32), device).view(2, count, 1, 1, 1)
        level = brightness * (BACKGROUND + frames.mean((1, 2, 3), keepdim=True) * (1 - contrast))
        return frames.mul_(brightness * contrast).add_(level).clamp_(0, 1)

    def _random_transforms(self, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
        """Draw matrices `[count, 3, 3]` that shear, scale, rotate and shift, in pixels from a picture's centre."""
        angle, slant, size, right, down = rng.uniform(-1, 1, (5, count))
        # Each column of a matrix is built as a complex number, x + iy.
        x_axis = (1 + self.scaling * size) * np.exp(1j * np.radians(self.rotation * angle))
        y_axis = x_axis * (np.tan(np.radians(self.shear * slant)) + 1j)
        columns = np.stack([x_axis, y_axis, self.translation * (right + 1j * down)], 1)
        return np.stack([columns.real, columns.imag, np.broadcast_to([0, 0, 1], columns.shape)], 1)


def _warp(pictures: Tensor, transforms: NDArray[np.float64]) -> Tensor:
    """Move each picture by its own affine matrix, which works in pixels from the picture's centre."""
    count, _, height, width = pictures.shape
    # The sampling grid says where each pixel comes from, in units of half the picture.
    half = np.array([width / 2, height / 2, 1])
    inverses = upload((np.linalg.inv(transforms) * half / half[:, None])[:, :2].astype(np.float32), pictures.device)
    identity = torch.eye(2, 3, dtype=torch.float32, device=pictures.device)[None]
    points = functional.affine_grid(identity, [1, 1, height, width], align_corners=False).view(1, -1, 2).mT
    grid = torch.baddbmm(inverses[..., 2:], inverses[..., :2], points.expand(count, -1, -1))
    return functional.grid_sample(pictures, grid.mT.reshape(count, height, width, 2), align_corners=False)


@dataclass(frozen=True)
class AugmentedTask(SceneTask):
    """A task of objects in which each object is changed at random at every frame, within its quadrant.

    Parameters
    ----------
    task : SceneTask
        The task to augment, such as a `NovelObjectTask`, one of its probes, or a `ReplacementTask`.
    augmentation : Augmentation
        The ranges of the changes. The default is that of Lange (2023), section 2.2.

    Examples
    --------
    >>> import divnorm as dn
    >>> probe = dn.stimuli.OneObjectProbe(dn.stimuli.load_dataset("digits").test)
    >>> frames, labels = next(dn.stimuli.batches(dn.stimuli.AugmentedTask(probe), size=4))
    >>> frames[:, 0].equal(frames[:, 1])
    False
    """

    task: SceneTask
    augmentation: Augmentation = Augmentation()

    def __post_init__(self) -> None:
        if not isinstance(self.task, SceneTask):
            raise TypeError(f"Augment a task, as in AugmentedTask(NovelObjectTask(images)), not {self.task!r}.")
        if type(self.task).frames is not SceneTask.frames:
            raise TypeError(
                f"{type(self.task).__name__} paints its frames in its own way, which augmenting it would replace. "
                "Augment a task only once, and put your own changes to whole frames in `finish`, not in `frames`."
            )

    @property
    def images(self) -> LabelledImages:  # type: ignore[override]
        """The images of the task that is augmented."""
        return self.task.images

    def scene(self, which: Integers, rng: np.random.Generator) -> Scene:
        """Describe the same sequences as the task that is augmented does."""
        return self.task.scene(which, rng)

    def frames(self, scene: Scene, rng: np.random.Generator, device: Device = CPU) -> Tensor:
        """Paint a scene with each object changed at every frame, and finish it as the inner task does."""
        return self.task.finish(scene.paint(self.images, partial(self.augmentation.apply, rng=rng), device), rng)

    def _works_on_any_device(self) -> bool:
        is_built_in = type(self.augmentation) is Augmentation
        return is_built_in and super()._works_on_any_device() and self.task._works_on_any_device()
