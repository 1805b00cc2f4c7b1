"""The warm-up of a Hamiltonian sampler. Points are [variables, targets, chains]."""

import math

import torch
from torch import Tensor

DIVERGENT = 1000
"""The gain in energy at which a path is taken to have blown up."""
_ACCEPTANCE = 0.9
_FEWEST_POINTS = 8  # in a window, over its chains, for their spread to mean anything


class Tuning:
    """Each target's chains together tune its step, and the scale of each of its variables."""

    def __init__(self, x: Tensor, warmup: int) -> None:
        self._scale, self._log_step = torch.ones_like(x[..., :1]), torch.full_like(x[0, :, :1], math.log(0.1))
        self._window, self._windows_left, self._since = max(warmup // 4, 1), 3, 0
        self._mean, self._squares = torch.zeros_like(x), torch.zeros_like(x)

    @property
    def step(self) -> Tensor:
        """[variables, targets, 1]"""
        return self._scale * self._log_step.exp()

    def update(self, x: Tensor, acceptance: Tensor) -> None:
        """Learn from the points after a move, and from the probability [targets, chains] of accepting it."""
        self._since += 1
        self._log_step += 3 * self._since**-0.6 * (acceptance.mean(1, keepdim=True) - _ACCEPTANCE)
        count = self._since - self._window // 3  # the first third of a window is still settling
        if not self._windows_left or count < 1:
            return
        offset = x - self._mean
        self._mean += offset / count
        self._squares += offset * (x - self._mean)
        if self._since >= self._window and (count - 1) * x.shape[2] >= _FEWEST_POINTS:
            # Within chains, so that modes which lie far apart do not pass for one wide one.
            spread = (self._squares.mean(-1, keepdim=True) / count).sqrt()
            spread = spread.where(spread > 0, self._scale)
            self._log_step += (self._scale / spread).log().amax(0)
            self._scale, self._windows_left, self._since = spread, self._windows_left - 1, 0
            self._mean, self._squares = torch.zeros_like(x), torch.zeros_like(x)
