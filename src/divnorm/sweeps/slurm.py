"""Cells as SLURM job arrays, through submitit.

A sweep learns of its jobs from `squeue` and the cells' folders alone. So it needs no accounting database, finds its
jobs again after it was killed, and reads none of submitit's pickles.
"""

import json
import logging
import os
import shutil
import subprocess
import uuid
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from time import sleep, time_ns
from typing import Any, NamedTuple

from divnorm.errors import RunError
from divnorm.store.files import write_atomically
from divnorm.store.launcher import VARIABLES
from divnorm.sweeps import sbatch
from divnorm.sweeps.cell_folders import ATTEMPTS, CellFolder, Job, Outcome, Work

FORMAT = 1
DEFAULTS = {"time": 240, "cpus_per_task": 1, "signal_delay_s": 60, "stderr_to_stdout": True, "wckey": None}
MOST_TIMEOUTS = 50
"""How often a job that reaches its time limit goes back into the queue."""
FIRST_POLL, SLOWEST_POLL = 2.0, 30.0  # seconds
_MOST_IN_ARRAY = 1000  # SLURM's default MaxArraySize is 1001
_MOST_SILENCES = 60  # polls in a row that squeue may fail
_HOPELESS = {
    "CANCELLED": "was cancelled",
    "DEADLINE": "missed its deadline",
    "OUT_OF_MEMORY": "ran out of memory. Raise mem under [slurm]",
}
_ENDED = {*_HOPELESS, "BOOT_FAIL", "COMPLETED", "FAILED", "NODE_FAIL", "PREEMPTED", "TIMEOUT"}


class Queued(NamedTuple):
    id: str
    state: str

    @property
    def is_live(self) -> bool:
        return self.state not in _ENDED


def check_cluster(folder: Path) -> None:
    """Refuse before anything is written."""
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise RunError('SLURM needs submitit. In divnorm\'s checkout, run: pip install ".[slurm]"') from None
    for command in "sbatch", "srun", "squeue":
        if not shutil.which(command):
            raise RunError(f"{command} is not on the PATH. Run this on a cluster's login node, or leave out --slurm.")
    if "%" in str(folder) or not str(folder).isprintable():
        raise RunError(f"SLURM would misread the name of {str(folder)!r}. Give --out a path without % or line breaks.")


def run_on_slurm(
    work: Work, jobs: Sequence[Job], folder: Path, settings: Mapping[str, Any], *, wait: bool
) -> Generator[Outcome, None, None]:
    """Submit the jobs that are not in the queue, and with `wait` yield each as it ends. `work` must be importable."""
    attempts: Counter[CellFolder] = Counter()
    pause, silences = FIRST_POLL, 0
    unseen: set[CellFolder] = set()
    while jobs:
        try:
            known, silences = queue(folder, sbatch.clusters(settings)), 0
        except RunError:
            if not attempts or (silences := silences + 1) > _MOST_SILENCES:
                raise
            sleep(SLOWEST_POLL)
            continue
        live, wanted = [], []
        for job in jobs:
            entry = known.get(job.folder.path.name)
            if entry and entry.is_live:
                attempts[job.folder] = attempts[job.folder] or 1
                live.append(job)
            elif job.result():
                yield job, None
            elif job.folder in unseen and not (entry or job.folder.failure()):
                raise RunError(
                    "SLURM accepted the jobs, but squeue does not list them, so they are not submitted again. "
                    f"See whether the site renames them or sends them to another cluster. SLURM's logs are in {folder}."
                )
            elif attempts[job.folder] and (cause := _cause(job.folder, entry, attempts[job.folder], folder)):
                yield job, cause
            else:
                wanted.append(job)
        for first in range(0, len(wanted), _MOST_IN_ARRAY):
            _submit(work, wanted[first : first + _MOST_IN_ARRAY], folder, settings)
        unseen = {job.folder for job in wanted}
        attempts.update(unseen)
        jobs = [*live, *wanted] if wait else []
        if jobs:
            sleep(pause)
            pause = min(1.2 * pause, SLOWEST_POLL)


def queue(folder: Path, clusters: str | None = None) -> dict[str, Queued]:
    """By the name of its cell, the newest job that SLURM still remembers of those submitted from this folder.

    Each submission is looked for on the clusters that it went to. Those of the next one, `clusters`, must answer too.
    """
    listings = {file.parent: _listing(file) for file in sorted(folder.glob("*/cells.json"))}
    places = dict.fromkeys([clusters, *(listing["clusters"] for listing in listings.values())])
    rows = {place: _squeue(place) for place in places}
    found: dict[str, Queued] = {}
    for submission, listing in listings.items():
        for id, state, index, name in rows[listing["clusters"]]:
            # A lone job is not an array, and has no index. A federation revokes the copies that do not run.
            if name == _job_name(submission) and state != "REVOKED":
                found[listing["cells"][int(index) if index.isdigit() else 0]] = Queued(id, state)
    return found


def _squeue(clusters: str | None) -> list[list[str]]:
    """Return the id, state, index and name of each of the user's jobs. None stands for this machine's cluster."""
    command = ["squeue", "--me", "--all", "--noheader", "--array", "--states=all", "--format=%i|%T|%K|%j"]
    command += [f"--clusters={clusters}"] if clusters else []
    environment = {name: x for name, x in os.environ.items() if not name.startswith(("SQUEUE_", "SLURM_CLUSTERS"))}
    answer = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if answer.returncode:
        raise RunError(f"squeue failed: {answer.stderr.strip()}. Jobs go on, and the same command finds them again.")
    return [row for line in answer.stdout.splitlines() if len(row := line.split("|", 3)) == 4]


def _listing(file: Path) -> dict[str, Any]:
    try:
        listing = json.loads(file.read_bytes())
        return {"cells": list(listing["cells"]), "clusters": listing.get("clusters")}
    except (ValueError, LookupError, TypeError) as error:
        advice = f"Cancel its jobs with scancel --name {_job_name(file.parent)}, and delete it."
        raise RunError(f"divnorm's list of jobs {file} is damaged. {advice}") from error


def _cause(cell: CellFolder, entry: Queued | None, attempts: int, folder: Path) -> str | None:
    """Why a job ended without a result, or None if it deserves another attempt."""
    if cause := cell.failure():
        return cause
    if entry and entry.state in _HOPELESS:
        return cell.fail(f"SLURM's job {entry.id} {_HOPELESS[entry.state]}.")
    if attempts < ATTEMPTS:
        return None
    last = f", last {entry.id} as {entry.state}" if entry else ""
    return cell.fail(f"Its job ended {attempts} times without a result{last}. SLURM's logs are in {folder}.")


def _submit(work: Work, jobs: Sequence[Job], folder: Path, settings: Mapping[str, Any]) -> None:
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    for job in jobs:
        job.request()
    # New and private, so the pickle that a job loads is the one written here.
    own = folder / f"{time_ns()}-{uuid.uuid4().hex[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    own.mkdir(mode=0o700)
    clusters, kept = sbatch.clusters(settings), sbatch.site_variables(settings)
    settings = {**DEFAULTS, **settings, "additional_parameters": sbatch.flags(settings)}
    listing = {"format": FORMAT, "cells": [job.folder.path.name for job in jobs], "clusters": clusters}
    write_atomically(own / "cells.json", json.dumps(listing))

    executor, threads = submitit.SlurmExecutor(own, max_num_timeout=MOST_TIMEOUTS), settings["cpus_per_task"]
    # Some releases of srun do not inherit the job's number of CPUs.
    executor.update_parameters(job_name=_job_name(own), srun_args=[f"--cpus-per-task={threads}"], **settings)
    try:
        with submitit.helpers.clean_env(VARIABLES):  # which hides every SLURM_ and SBATCH_ variable
            os.environ.update(kept)
            executor.map_array(_Resumable(work, threads), [job.folder for job in jobs])
    except (FailedJobError, FailedSubmissionError) as error:
        raise RunError(f"SLURM refused the jobs: {str(error).strip()}. Check the settings under [slurm].") from error
    cancel = f"scancel {f'--clusters {clusters} ' if clusters else ''}--name {_job_name(own)}"
    logging.getLogger("divnorm").warning("Submitted %d cells. To cancel them: %s", len(jobs), cancel)


def _job_name(submission: Path) -> str:
    return f"divnorm-{submission.name.rpartition('-')[2]}"


class _Resumable:
    """Submitit puts a job back into the queue at its time limit, if it has a `checkpoint`."""

    def __init__(self, work: Work, threads: int) -> None:
        self.work, self.threads = work, threads

    def __call__(self, cell: CellFolder) -> None:
        if cause := cell.perform(self.work, self.threads):
            raise RunError(cause)

    def checkpoint(self, cell: CellFolder) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, cell)
