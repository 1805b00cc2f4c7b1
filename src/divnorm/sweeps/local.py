"""Cells on this machine. Each worker is a process that does one cell after another, and dies with the sweep."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import torch

from divnorm.errors import described
from divnorm.store.launcher import VARIABLES
from divnorm.sweeps.cell_folders import ATTEMPTS, CellFolder, Job, Outcome, Work

_BYTES_PER_PROCESS = 2 << 30
_REPLY = "divnorm cell: "  # an imported library may have printed first


def run_locally(
    module: str, jobs: Sequence[Job], processes: int | None, threads: int
) -> Generator[Outcome, None, None]:
    """Each job as it ends. `python -m module` must call `serve`."""
    gpus = _gpus()
    count = min(processes or len(gpus) or _room(threads), len(jobs))
    workers = [_Worker(module, threads, gpus[number % len(gpus)] if gpus else None) for number in range(count)]
    idle: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(job: Job) -> Outcome:
        worker = idle.get()
        try:
            return job, worker.run(job)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(max(count, 1))
    try:
        for future in as_completed([pool.submit(run, job) for job in jobs]):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.dismiss()
        pool.shutdown()
        for worker in workers:
            worker.end()


def serve(work: Work) -> None:
    """Be a worker: read a cell from each line of the input, and answer with a line."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the sweep to act on
    replies = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    # On Windows, a library that looks at standard input as it loads would wait for the thread that reads it.
    requests = os.fdopen(os.dup(0), encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    lines: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        for line in requests:
            lines.put(line)
        os._exit(0)  # the sweep is gone, however it ended

    threading.Thread(target=listen, daemon=True).start()
    while True:
        folder, threads = json.loads(lines.get())
        replies.write(_REPLY + json.dumps(CellFolder(Path(folder)).perform(work, threads)) + "\n")


class _Worker:
    def __init__(self, module: str, threads: int, gpu: str | None) -> None:
        self._command, self._threads = [sys.executable, "-P", "-m", module], threads
        self._environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        self._environment |= {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._environment |= {"PYTHONIOENCODING": "utf-8:backslashreplace"}
        self._environment |= {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}
        self._process: subprocess.Popen[str] | None = None
        self._is_dismissed, self._starting = False, threading.Lock()

    def run(self, job: Job) -> str | None:
        """The cause, if it fails. A process that is killed is replaced, and its cell resumes."""
        for _ in range(ATTEMPTS):
            try:
                job.request()
                reply = self._ask(job.folder)
            except OSError as error:
                return job.folder.fail(described(error))
            if reply == "null":
                return None
            code = self.end()  # after a failure, a GPU may be in any state
            if reply or self._is_dismissed:
                return json.loads(reply or '"The sweep was stopped."')
        ending = f"by {signal.strsignal(-code)!r}" if code < 0 else f"with exit code {code}"
        advice = "If memory ran out, use fewer processes. Otherwise see its log."
        return job.folder.fail(f"Its process was ended {ATTEMPTS} times, last {ending}. {advice}")

    def dismiss(self) -> None:
        with self._starting:
            self._is_dismissed = True
            if process := self._process:
                process.kill()

    def end(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(OSError), process:  # closing its input ends it
            pass
        return process.wait()

    def _ask(self, folder: CellFolder) -> str:
        """The reply, or nothing if the process died."""
        with self._starting:
            if self._is_dismissed:
                return ""
            if self._process is None:
                with folder.log.open("ab") as log:
                    pipe = subprocess.PIPE
                    self._process = subprocess.Popen(
                        self._command,
                        stdin=pipe,
                        stdout=pipe,
                        stderr=log,
                        env=self._environment,
                        encoding="utf-8",
                        errors="replace",
                    )
        assert self._process.stdin
        assert self._process.stdout
        with suppress(OSError):  # a dead process's pipe is broken, or on Windows invalid
            print(json.dumps([str(folder.path), self._threads]), file=self._process.stdin, flush=True)
        return next((line.partition(_REPLY)[2].strip() for line in self._process.stdout if _REPLY in line), "")


def _gpus() -> list[str]:
    """The visible ones, as CUDA_VISIBLE_DEVICES names them."""
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(number) for number in range(count)]


def _room(threads: int) -> int:
    """How many processes the cores and the memory allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [cores // threads]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_PROCESS)
    return max(1, min(limits))
