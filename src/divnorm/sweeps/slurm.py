"""Runs cells as SLURM job arrays, through submitit.

A sweep learns of its jobs from `squeue` and from the cells' folders alone. So it needs no accounting database, finds
its jobs again after it was killed, and reads none of submitit's pickles.
"""

import json
import logging
import os
import shutil
import subprocess
import uuid
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from time import sleep, time_ns
from typing import Any, NamedTuple

from divnorm.errors import ArgumentError, RunError
from divnorm.store.launcher import VARIABLES
from divnorm.store.writing import write_atomically
from divnorm.sweeps.jobs import ATTEMPTS, FORMAT, CellFolder, CellJob, Outcome

RESERVED_OPTIONS = (
    *("array", "job-name", "nodes", "ntasks", "ntasks-per-node", "signal", "time"),
    *("parsable", "quiet", "test-only", "wait", "wrap"),
)
"""A sweep depends on these options of sbatch to start its jobs, find them and resume them."""

_DEFAULTS = {"time": 240, "cpus_per_task": 1, "signal_delay_s": 60, "stderr_to_stdout": True, "wckey": None}
_MAX_TIMEOUTS = 50  # A job that reaches its time limit goes back into the queue at most this often.
_MAX_ARRAY_SIZE = 1000  # SLURM's default MaxArraySize is 1001.
_FIRST_POLL_SECONDS = 2.0
_SLOWEST_POLL_SECONDS = 30.0
_MAX_FAILED_POLLS = 60  # squeue may fail this many times in a row.

_FINAL_STATES = {
    "CANCELLED": "was cancelled",
    "DEADLINE": "missed its deadline",
    "OUT_OF_MEMORY": "ran out of memory. Raise mem under [slurm]",
}
"""A job that ends in one of these states is not submitted again."""
_ENDED_STATES = {*_FINAL_STATES, "BOOT_FAIL", "COMPLETED", "FAILED", "NODE_FAIL", "PREEMPTED", "TIMEOUT"}

_ALWAYS_SET = ("job-name", "array", "signal", "output", "error", "open-mode", "wait", "requeue", "cpus-per-task")
_MEMORY_VARIABLES = ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU")
_GPU_VARIABLES = ("GPUS", "GPUS_PER_NODE", "GPUS_PER_SOCKET", "GPUS_PER_TASK")
_VARIABLES_OF_OPTION = {
    "array": ("ARRAY_INX",),
    "cpus-per-task": ("CPUS_PER_GPU",),
    "switches": ("REQ_SWITCH", "WAIT4SWITCH"),
    "time": ("TIMELIMIT",),
    "verbose": ("DEBUG",),
    "oversubscribe": ("OVERSUBSCRIBE", "EXCLUSIVE"),
    "requeue": ("REQUEUE", "NO_REQUEUE"),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), _MEMORY_VARIABLES),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"), _GPU_VARIABLES),
}
"""These SBATCH_ variables set or exclude an option. Any other option has one variable, which is named after it."""


class _QueueEntry(NamedTuple):
    """One job as squeue lists it."""

    id: str
    state: str

    @property
    def is_live(self) -> bool:
        return self.state not in _ENDED_STATES


def check_cluster(folder: Path) -> None:
    """Refuse a machine that cannot submit jobs, or a folder whose name SLURM would misread."""
    if not find_spec("submitit"):
        raise RunError('SLURM needs submitit. In divnorm\'s checkout, run: pip install ".[slurm]"')
    for command in "sbatch", "srun", "squeue":
        if not shutil.which(command):
            raise RunError(
                f"{command} is not on the PATH. Run this on a cluster's login node, or leave out `slurm=True`."
            )
    if "%" in str(folder) or not str(folder).isprintable():
        raise ArgumentError(
            f"SLURM would misread the name of {str(folder)!r}. Give `out` a path without % or line breaks."
        )


def run_on_slurm(
    jobs: Sequence[CellJob], folder: Path, settings: Mapping[str, Any], *, wait: bool
) -> Generator[Outcome, None, None]:
    """Submit the jobs that are not in the queue yet, and with `wait`, yield each job's outcome as it ends.

    `folder` holds the submissions and SLURM's logs, and `settings` is the table [slurm].
    """
    attempts: Counter[CellFolder] = Counter()
    just_submitted: set[CellFolder] = set()
    pause = _FIRST_POLL_SECONDS
    while jobs:
        # Once jobs are under way, a controller that is down for a while must not end the sweep.
        queue = _poll_queue(folder, _clusters(settings), retries=_MAX_FAILED_POLLS if attempts else 0)
        live = []
        to_submit = []
        for job in jobs:
            entry = queue.get(job.folder.path.name)
            if entry and entry.is_live:
                attempts[job.folder] = attempts[job.folder] or 1
                live.append(job)
            elif job.result():
                yield job, None
            elif job.folder in just_submitted and not (entry or job.folder.failure()):
                raise RunError(
                    "SLURM accepted the jobs, but squeue does not list them, so they are not submitted again. "
                    f"See whether the site renames them or sends them to another cluster. SLURM's logs are in {folder}."
                )
            elif cause := _final_failure(job.folder, entry, attempts[job.folder], folder):
                yield job, cause
            else:
                to_submit.append(job)
        for first in range(0, len(to_submit), _MAX_ARRAY_SIZE):
            _submit(to_submit[first : first + _MAX_ARRAY_SIZE], folder, settings)
        just_submitted = {job.folder for job in to_submit}
        attempts.update(just_submitted)
        jobs = [*live, *to_submit] if wait else []
        if jobs:
            sleep(pause)
            pause = min(1.2 * pause, _SLOWEST_POLL_SECONDS)


def live_states(folder: Path) -> dict[str, str]:
    """Return the SLURM state, such as "pending", of each of a sweep's unfinished jobs, by its cell's folder name."""
    if not (folder.is_dir() and shutil.which("squeue")):
        return {}
    try:
        return {cell: entry.state.lower() for cell, entry in _read_queue(folder, None).items() if entry.is_live}
    except RunError as error:  # The finished cells can still be reported.
        logging.getLogger("divnorm").warning("%s", error)
        return {}


def _final_failure(cell: CellFolder, entry: _QueueEntry | None, attempts: int, folder: Path) -> str | None:
    """Return why a cell whose job ended without a result has failed, or None if it deserves another attempt."""
    if not attempts:  # Whatever failed did so in an earlier sweep.
        return None
    if cause := cell.failure():
        return cause
    if entry and entry.state in _FINAL_STATES:
        return cell.record_failure(f"SLURM's job {entry.id} {_FINAL_STATES[entry.state]}.")
    if attempts < ATTEMPTS:
        return None
    last = f", last {entry.id} as {entry.state}" if entry else ""
    return cell.record_failure(f"Its job ended {attempts} times without a result{last}. SLURM's logs are in {folder}.")


def _poll_queue(folder: Path, clusters: str | None, retries: int) -> dict[str, _QueueEntry]:
    """Read the queue, and if that fails, try again so many times with a pause in between."""
    for _ in range(retries):
        try:
            return _read_queue(folder, clusters)
        except RunError:
            sleep(_SLOWEST_POLL_SECONDS)
    return _read_queue(folder, clusters)


def _read_queue(folder: Path, next_clusters: str | None) -> dict[str, _QueueEntry]:
    """Return the newest SLURM job of each of a sweep's cells, under the name of the cell's folder.

    Only jobs that were submitted from `folder` count, and each is looked for on the clusters that it went to. The
    clusters for the next submission, `next_clusters`, must answer too, so that a misspelt name is found early.
    """
    listings = {file.parent: _read_listing(file) for file in sorted(folder.glob("*/cells.json"))}
    all_clusters = dict.fromkeys([next_clusters, *(listing["clusters"] for listing in listings.values())])
    rows = {clusters: _squeue(clusters) for clusters in all_clusters}
    entries = {}
    for submission, listing in listings.items():
        for job_id, state, index, name in rows[listing["clusters"]]:
            # A lone job is not an array, and has no index. A federation revokes the copies that do not run.
            if name == _job_name(submission) and state != "REVOKED":
                entries[listing["cells"][int(index) if index.isdigit() else 0]] = _QueueEntry(job_id, state)
    return entries


def _squeue(clusters: str | None) -> list[list[str]]:
    """Return the id, state, array index and name of each of the user's SLURM jobs on the named clusters.

    If `clusters` is None, the jobs are those on this machine's own cluster.
    """
    command = ["squeue", "--me", "--all", "--noheader", "--array", "--states=all", "--format=%i|%T|%K|%j"]
    if clusters:
        command.append(f"--clusters={clusters}")
    environment = {name: x for name, x in os.environ.items() if not name.startswith(("SQUEUE_", "SLURM_CLUSTERS"))}
    answer = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if answer.returncode:
        raise RunError(f"squeue failed: {answer.stderr.strip()}. Jobs go on, and the same command finds them again.")
    rows = [line.split("|", 3) for line in answer.stdout.splitlines()]
    return [row for row in rows if len(row) == 4]


def _read_listing(file: Path) -> dict[str, Any]:
    """Read the `cells.json` that a sweep wrote when it submitted a SLURM job array.

    Return its `cells`, the names of the jobs' folders in the array's order, and the `clusters` that the array went to.
    """
    try:
        listing = json.loads(file.read_bytes())
        return {"cells": list(listing["cells"]), "clusters": listing.get("clusters")}
    except (ValueError, LookupError, TypeError) as error:
        advice = f"Cancel its jobs with scancel --name {_job_name(file.parent)}, and delete it."
        raise RunError(f"divnorm's list of jobs {file} is damaged. {advice}") from error


def _submit(jobs: Sequence[CellJob], folder: Path, settings: Mapping[str, Any]) -> None:
    """Submit a sweep's jobs to SLURM as one array, with the options in `settings`.

    The submission gets a new subfolder of `folder`, whose `cells.json` says which job has which index.
    """
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    for job in jobs:
        job.write_request()
    # The folder is new and private, so the pickle that a job loads is the one that is written here.
    submission = folder / f"{time_ns()}-{uuid.uuid4().hex[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    submission.mkdir(mode=0o700)
    clusters = _clusters(settings)
    listing = {"format": FORMAT, "cells": [job.folder.path.name for job in jobs], "clusters": clusters}
    write_atomically(submission / "cells.json", json.dumps(listing))

    parameters = {**_DEFAULTS, **settings, "additional_parameters": _extra_options(settings)}
    threads = parameters["cpus_per_task"]
    executor = submitit.SlurmExecutor(submission, max_num_timeout=_MAX_TIMEOUTS)
    # Some releases of srun do not inherit the job's number of CPUs.
    executor.update_parameters(job_name=_job_name(submission), srun_args=[f"--cpus-per-task={threads}"], **parameters)
    site_defaults = _site_defaults(settings)
    try:
        with submitit.helpers.clean_env(VARIABLES):  # This also hides every SLURM_ and SBATCH_ variable.
            os.environ.update(site_defaults)
            executor.map_array(_ResumableCall(threads), jobs)
    except (FailedJobError, FailedSubmissionError) as error:
        raise RunError(f"SLURM refused the jobs: {str(error).strip()}. Check the settings under [slurm].") from error
    scancel = f"scancel --clusters {clusters}" if clusters else "scancel"
    message = "Submitted %d cells. To cancel them: %s --name %s"
    logging.getLogger("divnorm").warning(message, len(jobs), scancel, _job_name(submission))


def _job_name(submission: Path) -> str:
    return f"divnorm-{submission.name.rpartition('-')[2]}"


class _ResumableCall:
    """The function that submitit calls on a compute node. Its `checkpoint` requeues the job at its time limit."""

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def __call__(self, job: CellJob) -> None:
        if cause := job.run(self.threads):
            raise RunError(cause)

    def checkpoint(self, job: CellJob) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job)


def _additional_parameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the further options of sbatch in the table [slurm], spelt with dashes."""
    return {name.replace("_", "-"): value for name, value in settings.get("additional_parameters", {}).items()}


def _clusters(settings: Mapping[str, Any]) -> str | None:
    """Return the clusters that the jobs go to, or None for this machine's."""
    options = _additional_parameters(settings)
    choices = options.get("clusters"), options.get("cluster"), os.getenv("SBATCH_CLUSTERS"), os.getenv("SLURM_CLUSTERS")
    return next(map(str, filter(None, choices)), None)


def _extra_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of sbatch that submitit has no name for."""
    options = _additional_parameters(settings)
    options.pop("cluster", None)
    if clusters := _clusters(settings):
        options["clusters"] = clusters
    # A site may requeue only the jobs that ask for it.
    return options if "no-requeue" in options else {"requeue": True, **options}


def _site_defaults(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the environment variables that give sbatch its defaults, without those for options that the sweep sets.

    sbatch lets its environment override a script, whereas a sweep's file must override both.
    """
    options = {name.replace("_", "-"): value for name, value in settings.items()} | _additional_parameters(settings)
    hidden: set[str] = set()
    for option in (*_ALWAYS_SET, "clusters", *options):
        hidden.update(_VARIABLES_OF_OPTION.get(option, [option.upper().replace("-", "_")]))
    # GPUs can also be requested as generic resources.
    if "gpu" in str(options.get("gres")):
        hidden.update(_GPU_VARIABLES)
    if hidden.issuperset(_GPU_VARIABLES) and "gpu" in os.getenv("SBATCH_GRES", ""):
        hidden.add("GRES")
    return {
        name: value
        for name, value in os.environ.items()
        if name == "SLURM_CONF" or (name.startswith("SBATCH_") and name.removeprefix("SBATCH_") not in hidden)
    }
