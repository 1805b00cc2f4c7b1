"""Times contenders in turn, so that all of them meet the same state of the machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm.errors import RunError

OURS = "divnorm"
_SHORTEST_TURN = 0.15  # seconds


class Result(NamedTuple):
    case: str
    contender: str
    value: float
    unit: str


def race(case: str, contenders: Mapping[str, Callable[[], object]], rounds: int) -> list[Result]:
    """The median time of a call. A quick contender is called several times a turn, as it would be in a loop."""
    calls = {}
    for name, contender in contenders.items():
        contender()
        calls[name] = max(1, round(_SHORTEST_TURN / _seconds(contender, 1)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(_seconds(contender, calls[name]))
    return [Result(case, name, 1e3 * statistics.median(own), "ms") for name, own in times.items()]


def check_agreement(name: str, theirs: Tensor, ours: Tensor) -> None:
    """A race means nothing unless all compute the same."""
    error = float(torch.linalg.vector_norm((theirs - ours).detach()) / torch.linalg.vector_norm(ours.detach()))
    if not error < 1e-3:
        raise RunError(f"The benchmark is void: {name} differs from divnorm by {error:.1e} of the output.")


def _seconds(contender: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        contender()
    return (time.perf_counter() - start) / calls
