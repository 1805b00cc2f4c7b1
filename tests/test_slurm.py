"""Sweeps through the real submitit, with stand-ins for SLURM's commands. Its jobs run here, between two polls."""

import os
import sys

import pytest
import torch
from submitit.core.utils import DelayedSubmission

from divnorm.errors import RunError
from divnorm.runs.sweeps import slurm
from divnorm.runs.sweeps.cells import CellFolder, Job

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]

SBATCH = """#!/bin/sh
cd "$(dirname "$0")"
grep -q partition=closed "$1" && echo "invalid partition" >&2 && exit 1
id=$(($(ls | grep -c script) + 1))
cp "$1" $id.script
name=$(sed -n 's/.*--job-name=//p' "$1") last=$(sed -n 's/.*--array=0-\\([0-9]*\\).*/\\1/p' "$1")
[ -z "$last" ] && echo "$id|PENDING|N/A|$name" >> queue
for index in $(seq 0 ${last:--1}); do echo "${id}_$index|PENDING|$index|$name" >> queue; done
echo Submitted batch job $id
"""


def work(folder, request):
    return {"value": 1 / request["identity"]["number"]}


class Cluster:
    def __init__(self, home):
        self.home, self.folder, self.queue = home, home / "out" / "slurm", home / "bin" / "queue"
        self.queue.parent.mkdir()
        self.queue.write_text("9|RUNNING|N/A|another|job\n")
        for name, text in {"sbatch": SBATCH, "srun": "", "squeue": '#!/bin/sh\ncat "$(dirname "$0")/queue"'}.items():
            (home / "bin" / name).write_text(text)
            (home / "bin" / name).chmod(0o755)
        self.fates = {}
        """By a cell's name, the states in which its next jobs end without running."""

    def sweep(self, numbers, wait=True, **settings):
        jobs = [Job(CellFolder(self.home / "out" / str(x)), {"number": x}, {}) for x in numbers]
        outcomes = slurm.run_on_slurm(work, jobs, self.folder, settings, wait=wait)
        return {job.identity["number"]: cause or job.result()["value"] for job, cause in outcomes}

    def run_pending(self, _):
        rows = [line.split("|") for line in self.queue.read_text().splitlines()]
        for row in (row for row in rows if row[1] == "PENDING"):
            submitted = DelayedSubmission.load(next(self.folder.glob(f"*/{row[0]}_submitted.pkl")))
            fates = self.fates.get(submitted.args[0].path.name)
            try:  # as after a time limit, from what the job leaves for its successor
                row[1] = fates.pop(0) if fates else submitted._checkpoint_function().result() or "COMPLETED"
            except RunError:
                row[1] = "FAILED"
        self.queue.write_text("".join("|".join(row) + "\n" for row in rows))

    @property
    def scripts(self):
        return [file.read_text() for file in sorted(self.home.glob("bin/*.script"))]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    found = Cluster(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "sleep", found.run_pending)
    monkeypatch.setattr(CellFolder, "_capture_output", lambda _: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    return found


def test_cells_are_one_array_and_a_failed_one_is_not_submitted_again(cluster):
    found = cluster.sweep([1, 0, 2], partition="a b", gpus_per_node=1, cpus_per_task=4)
    assert found == {1: 1.0, 0: "ZeroDivisionError: division by zero", 2: 0.5}
    (script,) = cluster.scripts
    for line in "--array=0-2", "--partition='a b'", "--gpus-per-node=1", "--cpus-per-task=4", "--time=240":
        assert f"#SBATCH {line}" in script


def test_a_sweep_finds_its_jobs_again_and_submits_only_new_cells(cluster):
    assert cluster.sweep([1, 2], wait=False) == {}
    assert cluster.sweep([4, 2, 1]) == {4: 0.25, 2: 0.5, 1: 1.0}
    assert ["--array" in script for script in cluster.scripts] == [True, False]


def test_a_lost_job_is_submitted_again_unless_that_is_hopeless(cluster):
    cluster.fates = {"1": ["PREEMPTED", "NODE_FAIL"], "2": ["CANCELLED"], "3": ["OUT_OF_MEMORY"], "4": ["FAILED"] * 3}
    found = cluster.sweep([1, 2, 3, 4])
    assert (found[1], len(cluster.scripts)) == (1.0, 3)
    assert "was cancelled" in found[2]
    assert "Raise mem" in found[3]
    assert "ended 3 times" in found[4]


def test_a_refusal_is_passed_on_and_an_unknown_queue_gets_no_jobs(cluster):
    with pytest.raises(RunError, match="invalid partition"):
        cluster.sweep([1], partition="closed")
    cluster.queue.unlink()
    with pytest.raises(RunError, match="squeue failed"):
        cluster.sweep([1])
    assert cluster.scripts == []


def test_a_machine_without_slurm_or_a_path_that_it_misreads_is_refused(cluster, monkeypatch):
    with pytest.raises(RunError, match="without %"):
        slurm.check_cluster(cluster.home / "50%j")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RunError, match="leave out --slurm"):
        slurm.check_cluster(cluster.home)
