"""The novel-object task and its probes (Lange 2023, sections 2.2 and 3.3.1)."""

from dataclasses import dataclass

import numpy as np

from divnorm.stimuli.scenes import BOTTOM_RIGHT, QUADRANTS, TOP_LEFT, Scene, TimedTask, Whole, random_contrasts


@dataclass(frozen=True)
class NovelObjectTask(TimedTask):
    """Four objects appear in shuffled quadrants and stay. The answer at each frame is the newest one's class.

    One object is there from the first frame, and the others' onsets are uniform. Of objects that appear
    together, the one of highest contrast counts. Contrast is uniform from 0.1 to 1.
    """

    def scene(self, which: Whole, rng: np.random.Generator) -> Scene:
        count, cast = len(which), self._cast(which, 4, rng)
        onsets = np.column_stack([np.zeros(count, int), rng.integers(self.time, size=(count, 3))])
        quadrants = np.tile(QUADRANTS, (count, 1))
        order = rng.permuted(quadrants, axis=1)
        cast, onsets = (np.take_along_axis(x, order, 1) for x in (cast, onsets))
        contrasts = random_contrasts(cast.shape, rng)
        return Scene(self.time, cast, quadrants, contrasts, onsets, np.full_like(cast, self.time))


@dataclass(frozen=True, kw_only=True)
class OneObjectProbe(TimedTask):
    """One object, top left, from the first frame to the last."""

    contrast: float | None = None
    """None draws it as the task does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_contrasts(self.contrast)

    def scene(self, which: Whole, rng: np.random.Generator) -> Scene:
        return _probe(self.time, which[:, None], [0], [self.contrast], rng)


@dataclass(frozen=True, kw_only=True)
class TwoObjectProbe(TimedTask):
    """One object top left from the first frame, and a second bottom right from `onset`."""

    onset: int = 5
    contrasts: tuple[float | None, float | None] = (None, None)
    """Of the first object and the second. None draws it as the task does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.onset not in range(self.time):
            raise ValueError(f"onset must be a frame from 0 to {self.time - 1}, not {self.onset!r}.")
        if not isinstance(self.contrasts, tuple | list) or len(self.contrasts) != 2:
            raise ValueError(f"Give two contrasts, for the first object and the second, not {self.contrasts!r}.")
        _check_contrasts(*self.contrasts)

    def scene(self, which: Whole, rng: np.random.Generator) -> Scene:
        return _probe(self.time, self._cast(which, 2, rng), [0, self.onset], [*self.contrasts], rng)


def _probe(time: int, cast: Whole, onsets: list[int], fixed: list[float | None], rng: np.random.Generator) -> Scene:
    contrasts = random_contrasts(cast.shape, rng)
    for item, contrast in enumerate(fixed):
        if contrast is not None:
            contrasts[:, item] = contrast
    quadrants, comings = (np.tile(x, (len(cast), 1)) for x in ([TOP_LEFT, BOTTOM_RIGHT][: len(onsets)], onsets))
    return Scene(time, cast, quadrants, contrasts, comings, np.full_like(cast, time))


def _check_contrasts(*contrasts: float | None) -> None:
    for contrast in contrasts:
        if contrast is not None and not 0 <= contrast <= 1:
            raise ValueError(f"A contrast must be from 0 to 1, or None, not {contrast}.")
