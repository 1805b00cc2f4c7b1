"""Every public function and command: cold, warm, and on ten times the input.

Cold is the first call in a new process with an empty cache of kernels, once divnorm's modules are imported.
"""

import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from divnorm._bench.calls import CALLS, COMMANDS, write_inputs
from divnorm._bench.timing import Result, race, seconds


def functions(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    for name in CALLS:
        with (
            TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, NUMBA_CACHE_DIR=folder),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            yield process.submit(_function, name, folder).result()


def _function(name: str, folder: str) -> list[Result]:
    with chdir(folder), redirect_stderr(StringIO()):
        small = CALLS[name](1)
        cold = Result(name, "cold", 1e3 * seconds(small, 1), "ms")
        [warm], large = race(name, {"warm": small}, 1), CALLS[name](10)
        return [warm, Result(name, "ten times the input", 1e3 * min(seconds(large, 1) for _ in range(2)), "ms"), cold]


def commands(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    """From start to exit. Each run gets a new folder, so nothing is resumed."""
    for command in COMMANDS:
        with TemporaryDirectory() as folder:
            write_inputs(Path(folder))
            cold, warm = (_run(command.format(out=out), folder) for out in ("first", "second"))
        yield [
            Result(f"divnorm {command.format(out='OUT')}", name, x, "s") for name, x in (("warm", warm), ("cold", cold))
        ]


def _run(command: str, folder: str) -> float:
    start, environment = time.perf_counter(), {**os.environ, "NUMBA_CACHE_DIR": folder}
    arguments = [sys.executable, "-m", "divnorm", *command.split()]
    subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start
