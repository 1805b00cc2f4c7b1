"""Measures and reports the time and memory of competing implementations, which are called contenders.

They take turns, so all meet the same state of the machine.
"""

import multiprocessing
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from divnorm.errors import RunError
from divnorm.store.writing import write_atomically

DIVNORM = "divnorm"
_PROCESS_STATUS = Path("/proc/self/status")  # Unlike getrusage, this does not count the parent's peak.
_MIN_TURN_SECONDS = 0.15


class BenchmarkRow(NamedTuple):
    """One measurement of one implementation, the `contender`, on one benchmark `case`, such as a time in ms."""

    case: str
    contender: str
    value: float
    unit: str


Contender = Callable[[], object]
"""A contender does the work that is measured, once for each call."""

Comparisons = Iterator[list[BenchmarkRow]]
"""Each comparison is a list of rows. The first row is the one with which the others are compared."""

Benchmark = Callable[[int, bool], Comparisons]
"""A benchmark takes the number of rounds to time, and whether to include the contenders that take minutes."""


def run_and_report(benchmarks: Iterable[Benchmark], *, quick: bool, out: Path | None) -> None:
    """Run benchmarks, print each comparison as it finishes, and write all of them to `out` as CSV.

    Each measurement comes with its ratio to the first one in its comparison.
    """
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {platform.machine()} with {capability}")
    records = []
    for benchmark in benchmarks:
        for rows in benchmark(3 if quick else 7, not quick):
            print(f"\n{rows[0].case}")
            for row in rows:
                ratio = row.value / rows[0].value
                records.append((*row, ratio))
                print(f"  {row.contender:<26}{row.value:>12,.2f} {row.unit:<4}{ratio:>10.3g}x", flush=True)
    if out is not None:
        table = pd.DataFrame(records, columns=[*BenchmarkRow._fields, "ratio"])
        write_atomically(out / "bench.csv" if out.is_dir() else out, table.to_csv(index=False))


def compare_times(case: str, contenders: Mapping[str, Contender], rounds: int) -> list[BenchmarkRow]:
    """Time some named functions in turn for so many rounds, and return each one's median milliseconds for a call.

    A quick function is called several times a turn, as it would be in a loop.
    """
    calls_per_turn = {}
    for name, contender in contenders.items():
        contender()  # The first call may compile.
        calls_per_turn[name] = max(1, round(_MIN_TURN_SECONDS / seconds_per_call(contender)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(seconds_per_call(contender, calls_per_turn[name]))
    return [BenchmarkRow(case, name, 1e3 * statistics.median(seconds), "ms") for name, seconds in times.items()]


def seconds_per_call(contender: Contender, calls: int = 1) -> float:
    """Call the function `contender` so many times in a row, and return the mean time of a call in seconds."""
    start = _synchronized_clock()
    for _ in range(calls):
        contender()
    return (_synchronized_clock() - start) / calls


def _synchronized_clock() -> float:
    """Wait until any GPU has finished its work, and return the time in seconds."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def compare_memory(case: str, contenders: Mapping[str, Contender]) -> Comparisons:
    """Call each named function in a new process, and yield the processes' peak memory, Python and torch included.

    This yields nothing except on Linux.
    """
    if not _PROCESS_STATUS.exists():
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        peaks = {name: processes.submit(_peak_megabytes, job).result() for name, job in contenders.items()}
    yield [BenchmarkRow(case, name, peak, "MB") for name, peak in peaks.items()]


def _peak_megabytes(contender: Contender) -> float:
    """Call the function `contender`, and return the most memory that this process has held so far, in megabytes."""
    contender()
    return int(re.findall(r"VmHWM:\s*(\d+)", _PROCESS_STATUS.read_text())[0]) * 1024 / 1e6


def check_agreement(name: str, baseline: Tensor, expected: Tensor, tolerance: float = 1e-3) -> None:
    """Raise an error if a baseline's output differs from divnorm's, since their times could then not be compared."""
    difference = torch.linalg.vector_norm((baseline - expected).detach())
    error = float(difference / torch.linalg.vector_norm(expected.detach()))
    if not (error < tolerance or torch.equal(baseline, expected)):
        raise RunError(f"The benchmark is void: {name} differs from divnorm by {error:.1e} of the output.")


def forward_and_backward(
    forward: Callable[[Tensor], Tensor], module: nn.Module, drive: Tensor, gradient: Tensor
) -> Contender:
    """Return a function to time, which computes `forward(drive)` and backpropagates `gradient` through it.

    The gradients are taken for `drive` and for the parameters of `module`.
    """
    inputs = [drive, *module.parameters()]
    return lambda: torch.autograd.grad(forward(drive), inputs, gradient, allow_unused=True)
