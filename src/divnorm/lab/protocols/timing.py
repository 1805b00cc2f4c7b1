"""A protocol's times, in frames or in milliseconds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from divnorm.devices import as_tensor

MOST_FRAMES = 100_000


@dataclass(frozen=True)
class Clock:
    """Times are in frames, or in milliseconds if a frame's length is given. Defaults are always in frames."""

    frame_ms: float | None

    def __post_init__(self) -> None:
        if self.frame_ms is not None and not 0 < self.frame_ms < math.inf:
            raise ValueError(f"frame_ms must be positive, not {self.frame_ms}.")

    def frames(self, name: str, time: float | None, default: int, fewest: int = 1) -> int:
        """Milliseconds are rounded to the nearest frame."""
        if time is None:
            return default
        exact = float(time) / (self.frame_ms or 1)
        if self.frame_ms is None and math.isfinite(exact) and exact % 1:
            raise ValueError(
                f"{name} is {time}, which is not a whole number of frames. For milliseconds, give frame_ms."
            )
        if not max(fewest - 0.5, 0) <= exact <= MOST_FRAMES:
            raise ValueError(
                f"{name} is {exact:g} frames, and must be from {fewest} to {MOST_FRAMES:,}. Change it, or frame_ms."
            )
        return math.floor(exact + 0.5)

    def settling(self, time: float | None) -> int | None:
        """Return the frames of blank to start with, or None to show it until the model is steady."""
        return None if time is None else self.frames("settling", time, 0, 0)

    def series(self, name: str, times: Sequence[float] | None, default: Sequence[int], fewest: int = 1) -> list[int]:
        if times is None:
            return list(default)
        counts = sorted(self.frames(name, time, 0, fewest) for time in as_tensor(times).flatten().tolist())
        if not counts or len(set(counts)) < len(counts):
            raise ValueError(f"{name} must be times that differ by at least a frame, not {times}.")
        return counts

    def axis(self, name: str, frames: Sequence[int]) -> xr.Variable:
        """The times that were really shown."""
        units = {"units": "ms" if self.frame_ms else "frames"}
        return xr.Variable(name, np.multiply(frames, self.frame_ms or 1), units)
