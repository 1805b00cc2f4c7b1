"""Additive adaptation on several time scales, whose sum approximates a power law."""

from collections import namedtuple
from collections.abc import Sequence
from functools import cache
from typing import Any, Unpack

import numpy as np
from torch import Tensor

from divnorm.parameters import Fraction, Numbers
from divnorm.temporal.mechanism import Mechanism, Options, known

_SLOWEST, _FASTEST = 0.96, 0.75


class PowerLaw(Mechanism):
    """Each unit subtracts several running averages of its own past responses from its rectified drive L.

        G_k(t) = α_k G_k(t-1) + (1-α_k) R(t-1)
        R(t) = relu(L(t) - β Σ_k G_k(t))

    The parameters are `alpha1`, `alpha2`... and `beta`. The state is `feedback1`, `feedback2`... and `response`.

    Args:
        alphas: For each trace, the share that is *kept* at each frame. By default 0.96 and 0.75.
        beta: The strength of suppression.
        traces: In place of `alphas`, this many, with 1-α spaced geometrically between those two.
        options: See `Mechanism`.
    """

    _fixed_settings = "channels", "traces"

    def __init__(
        self,
        alphas: Sequence[Numbers] | None = None,
        beta: Numbers = 0.15,
        *,
        traces: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        spread = 1 - np.geomspace(1 - _SLOWEST, 1 - _FASTEST, 2 if traces is None else traces)
        kept: Any = spread if alphas is None else alphas
        if not hasattr(kept, "__len__") or not len(kept) or traces not in (None, len(kept)):
            raise ValueError("Give alphas as a list with an entry for each trace, or else a number of traces from 1.")
        self.traces = len(kept)
        named: dict[str, Any] = {f"alpha{k}": Fraction(x) for k, x in enumerate(kept, start=1)}
        super().__init__(**named, beta=beta, **known(options))

    @property
    def State(self) -> Any:
        return _state_with(self.traces)

    def step(self, drive: Tensor, state: Any, p: Any) -> tuple[Tensor, Any]:
        alphas = [getattr(p, f"alpha{k + 1}") for k in range(self.traces)]
        traces = [alpha * trace + (1 - alpha) * state.response for alpha, trace in zip(alphas, state, strict=False)]
        response = (drive - p.beta * sum(traces[1:], traces[0])).relu()
        return response, self.State(*traces, response)

    def settings(self) -> dict[str, Any]:
        return {"traces": self.traces, **super().settings()}


@cache
def _state_with(traces: int) -> Any:
    fields = namedtuple("fields", [*(f"feedback{k + 1}" for k in range(traces)), "response"])  # type: ignore[misc]
    # Pickle cannot find this class by its name.
    return type("State", (fields,), {"__slots__": (), "__reduce__": lambda state: (_state_of, tuple(state))})


def _state_of(*fields: Tensor) -> Any:
    return _state_with(len(fields) - 1)(*fields)
