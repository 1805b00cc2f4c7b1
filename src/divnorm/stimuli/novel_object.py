"""The novel-object task (Lange 2023, section 2.2)."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from divnorm.stimuli.images import LabelledImages
from divnorm.stimuli.task import Batch

_BACKGROUND = 0.5


@dataclass(frozen=True)
class NovelObjectTask:
    """Four objects appear in shuffled quadrants and stay. The answer at each frame is the newest one's class.

    One object is there from the first frame, and the others' onsets are uniform. Of objects that appear
    together, the one of highest contrast counts. Contrast is uniform from 0.1 to 1, since 0 has no answer.
    """

    images: LabelledImages
    time: int = 20

    def batch(self, which: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        count, (channels, height, width) = len(which), self.images.pixels.shape[1:]
        chosen = np.column_stack([which, rng.integers(len(self.images), size=(count, 3))])
        onsets = np.column_stack([np.zeros(count, int), rng.integers(self.time, size=(count, 3))])
        quadrants = rng.permuted(np.tile(np.arange(4), (count, 1)), axis=1)
        chosen, onsets = (np.take_along_axis(x, quadrants, 1) for x in (chosen, onsets))
        contrasts = rng.uniform(0.1, 1, (count, 4)).astype(np.float32)

        objects = self.images.luminance(chosen)
        objects -= objects.mean((2, 3, 4), keepdims=True)
        objects = (_BACKGROUND + contrasts[..., None, None, None] * objects).clip(0, 1)
        visible = np.arange(self.time)[:, None] >= onsets[:, None]  # [batch, time, quadrant]
        frames = np.full((count, self.time, channels, 2, height, 2, width), _BACKGROUND, np.float32)
        for (sample, quadrant), onset in np.ndenumerate(onsets):
            frames[sample, onset:, :, quadrant // 2, :, quadrant % 2] = objects[sample, quadrant]

        newest = np.where(visible, (2 * onsets + contrasts)[:, None], -1).argmax(-1)
        labels = self.images.labels[np.take_along_axis(chosen, newest, 1)]
        sequences = frames.reshape(count, self.time, channels, 2 * height, 2 * width)
        return Batch(torch.from_numpy(sequences), torch.from_numpy(labels).long())
