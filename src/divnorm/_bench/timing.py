"""Times contenders in turn, so that all of them meet the same state of the machine."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from divnorm.errors import RunError

OURS = "divnorm"
_STATUS = Path("/proc/self/status")  # unlike getrusage, it does not count the parent's peak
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
        calls[name] = max(1, round(_SHORTEST_TURN / seconds(contender, 1)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(seconds(contender, calls[name]))
    return [Result(case, name, 1e3 * statistics.median(own), "ms") for name, own in times.items()]


def peaks(case: str, jobs: Mapping[str, Callable[[], object]]) -> Iterator[list[Result]]:
    """The most memory that a new process holds for each job, Python and torch included. Linux only."""
    if _STATUS.exists():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
            yield [Result(case, name, processes.submit(_megabytes, job).result(), "MB") for name, job in jobs.items()]


def _megabytes(job: Callable[[], object]) -> float:
    job()
    return int(re.findall(r"VmHWM:\s*(\d+)", _STATUS.read_text())[0]) * 1024 / 1e6


def check_agreement(name: str, theirs: Tensor, ours: Tensor, tolerance: float = 1e-3) -> None:
    """A race means nothing unless all compute the same."""
    error = float(torch.linalg.vector_norm((theirs - ours).detach()) / torch.linalg.vector_norm(ours.detach()))
    if not (error < tolerance or torch.equal(theirs, ours)):
        raise RunError(f"The benchmark is void: {name} differs from divnorm by {error:.1e} of the output.")


def seconds(contender: Callable[[], object], calls: int) -> float:
    start = _now()
    for _ in range(calls):
        contender()
    return (_now() - start) / calls


def _now() -> float:
    """The time at which all the work given to a GPU is done too."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def both_ways(
    run: Callable[[Tensor], Tensor], owner: nn.Module, drive: Tensor, gradient: Tensor
) -> Callable[[], object]:
    """A contender: forward and backward, for the drive and the parameters of `owner`."""
    inputs = [drive, *owner.parameters()]
    return lambda: torch.autograd.grad(run(drive), inputs, gradient, allow_unused=True)
