"""Additive adaptation on several time scales, whose sum approximates a power law."""

from collections import namedtuple
from collections.abc import Sequence
from functools import cache
from typing import Any, Unpack

import numpy as np
from torch import Tensor

from divnorm.parameters import Fraction, Numbers
from divnorm.temporal.mechanism import Mechanism, MechanismOptions, check_options

_SLOWEST_ALPHA = 0.96
_FASTEST_ALPHA = 0.75


class PowerLaw(Mechanism):
    """A layer in which each unit subtracts several running averages of its own past responses from its drive.

    Each average, or *trace*, decays at its own rate, and their sum approximates a power law. The layer takes
    `[batch, time, ...]` and returns the response R in the same shape. With L the rectified input:

        G_k(t) = α_k G_k(t-1) + (1-α_k) R(t-1)
        R(t) = relu(L(t) - β Σ_k G_k(t))

    The parameters are called `alpha1`, `alpha2`... and `beta`. The state has the fields `feedback1`, `feedback2`...
    and `response`.

    Parameters
    ----------
    alphas : sequence of float, optional
        For each trace, the fraction that is *kept* at each frame. By default they are 0.96 and 0.75.
    beta : float or sequence of float, default 0.15
        The strength of suppression.
    traces : int, optional
        Use this many traces in place of `alphas`, with 1-α spaced geometrically between the two defaults.
    **options
        `channels`, `channel_dim`, `learn` and `rectify`, as in `Mechanism`.

    Examples
    --------
    The response to a constant stimulus falls quickly at first, and goes on falling slowly.

    >>> import torch
    >>> import divnorm as dn
    >>> response = dn.PowerLaw(beta=0.5)(torch.ones(1, 100))
    >>> [round(response[0, frame].item(), 2) for frame in (0, 5, 20, 99)]
    [1.0, 0.64, 0.55, 0.5]
    """

    _fixed_settings = ("channels", "traces")

    def __init__(
        self,
        alphas: Sequence[Numbers] | None = None,
        beta: Numbers = 0.15,
        *,
        traces: int | None = None,
        **options: Unpack[MechanismOptions],
    ) -> None:
        """Declare β, and one parameter `alpha1`, `alpha2`... for each running average of the responses."""
        if alphas is None:
            alphas = list(1 - np.geomspace(1 - _SLOWEST_ALPHA, 1 - _FASTEST_ALPHA, 2 if traces is None else traces))
        if not hasattr(alphas, "__len__") or len(alphas) == 0 or traces not in (None, len(alphas)):
            raise ValueError("Give alphas as a list with an entry for each trace, or else a number of traces from 1.")
        self.traces = len(alphas)
        decays: dict[str, Any] = {f"alpha{k}": Fraction(alpha) for k, alpha in enumerate(alphas, start=1)}
        super().__init__(**decays, beta=beta, **check_options(options))

    @property
    def State(self) -> Any:
        """Return the named tuple class of this layer's state, which holds each running average and the response."""
        return _state_class(self.traces)

    def step(self, drive: Tensor, state: Any, p: Any) -> tuple[Tensor, Any]:
        """Update each running average of the response, subtract β times their sum from the drive, and rectify.

        Return that response with the new state.
        """
        alphas = [getattr(p, f"alpha{k + 1}") for k in range(self.traces)]
        traces = [alpha * trace + (1 - alpha) * state.response for alpha, trace in zip(alphas, state, strict=False)]
        response = (drive - p.beta * sum(traces[1:], traces[0])).relu()
        return response, self.State(*traces, response)

    def settings(self) -> dict[str, Any]:
        """Return the constructor's arguments that are not parameters, as they are saved with a model."""
        return {"traces": self.traces, **super().settings()}


@cache
def _state_class(traces: int) -> Any:
    """Return the named tuple class for a `PowerLaw` state, with `feedback1` to `feedback<traces>` and `response`."""
    fields = namedtuple("fields", [*(f"feedback{k + 1}" for k in range(traces)), "response"])  # type: ignore[misc]
    # Pickle cannot find this class by its name, so it is told how to rebuild an instance.
    return type("State", (fields,), {"__slots__": (), "__reduce__": lambda state: (_unpickle_state, tuple(state))})


def _unpickle_state(*fields: Tensor) -> Any:
    """Rebuild the state of a `PowerLaw` layer from its pickled fields."""
    return _state_class(len(fields) - 1)(*fields)
