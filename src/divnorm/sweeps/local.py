"""Runs cells on this machine. Each worker is a process that does one cell after another, and dies with the sweep."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from queue import SimpleQueue

import torch

from divnorm.errors import describe_error
from divnorm.store.launcher import VARIABLES
from divnorm.sweeps.jobs import ATTEMPTS, CellJob, Outcome

_BYTES_PER_PROCESS = 2 << 30
_REPLY_MARK = "divnorm cell: "  # It tells a worker's reply from whatever an imported library has printed.


def run_locally(jobs: Sequence[CellJob], processes: int | None, threads: int) -> Generator[Outcome, None, None]:
    """Run jobs on so many workers, each with so many threads, and yield each job's outcome as it ends."""
    gpus = _visible_gpus()
    count = min(processes or len(gpus) or _affordable_processes(threads), len(jobs))
    workers = [_Worker(threads, gpus[index % len(gpus)] if gpus else None) for index in range(count)]
    idle: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(job: CellJob) -> Outcome:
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
            worker.kill()
        pool.shutdown()
        for worker in workers:
            worker.close()


def serve() -> None:
    """Act as a worker: read a job from each line of standard input, run it, and reply with a line."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It is the sweep that acts on Ctrl-C.
    replies = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    # On Windows, a library that looks at standard input as it loads would wait for the thread that reads it.
    requests = os.fdopen(os.dup(0), encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    lines: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        for line in requests:
            lines.put(line)
        os._exit(0)  # The input closes when the sweep is gone, however it ended.

    threading.Thread(target=listen, daemon=True).start()
    while True:
        job, threads = pickle.loads(bytes.fromhex(lines.get()))
        replies.write(f"{_REPLY_MARK}{json.dumps(job.run(threads))}\n")


class _Worker:
    """The sweep's end of one worker process, which is started on first use and replaced whenever it dies."""

    def __init__(self, threads: int, gpu: str | None) -> None:
        self._threads = threads
        self._environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        self._environment["OMP_NUM_THREADS"] = str(threads)
        self._environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        self._environment["PYTHONIOENCODING"] = "utf-8:backslashreplace"
        if gpu:
            self._environment["CUDA_VISIBLE_DEVICES"] = gpu
        self._process: subprocess.Popen[str] | None = None
        self._is_killed = False
        self._start_lock = threading.Lock()

    def run(self, job: CellJob) -> str | None:
        """Run a job, and return the cause if it fails. If the process dies, a new one resumes the job."""
        for _ in range(ATTEMPTS):
            try:
                job.write_request()
                reply = self._send(job)
            except OSError as error:
                return job.folder.record_failure(describe_error(error))
            if reply == "null":
                return None
            exit_code = self.close()  # After a failure, the process's GPU may be in any state.
            if reply:
                return json.loads(reply)
            if self._is_killed:
                return "The sweep was stopped."
        ending = f"by {signal.strsignal(-exit_code)!r}" if exit_code < 0 else f"with exit code {exit_code}"
        advice = "If memory ran out, use fewer processes. Otherwise see its log."
        return job.folder.record_failure(f"Its process was ended {ATTEMPTS} times, last {ending}. {advice}")

    def kill(self) -> None:
        """Kill the process, and start no other."""
        with self._start_lock:
            self._is_killed = True
            if process := self._process:
                process.kill()

    def close(self) -> int:
        """End the process by closing its input, and return its exit code."""
        process = self._process
        self._process = None
        if process is None:
            return 0
        with suppress(OSError), process:
            pass
        return process.wait()

    def _send(self, job: CellJob) -> str:
        """Hand a job to the process, and return its reply as JSON, or an empty string if the process died."""
        with self._start_lock:
            if self._is_killed:
                return ""
            process = self._process = self._process or self._start(job)
        assert process.stdin
        assert process.stdout
        with suppress(OSError):  # A dead process's pipe is broken, or on Windows invalid.
            print(pickle.dumps((job, self._threads)).hex(), file=process.stdin, flush=True)
        return next((line.partition(_REPLY_MARK)[2].strip() for line in process.stdout if _REPLY_MARK in line), "")

    def _start(self, job: CellJob) -> subprocess.Popen[str]:
        """Start a worker process for the sweep. Any error as it loads goes to the log of `job`, which is its first."""
        with job.folder.log.open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "divnorm.sweeps"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._environment,
                encoding="utf-8",
                errors="replace",
            )


def _visible_gpus() -> list[str]:
    """Return the GPUs that this process can use, under the names that CUDA_VISIBLE_DEVICES takes."""
    count = torch.cuda.device_count()
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return names.split(",")[:count] if names else [str(index) for index in range(count)]


def _affordable_processes(threads: int) -> int:
    """Return how many processes with so many threads this machine's cores and memory allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [cores // threads]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_PROCESS)
    return max(1, min(limits))
