"""Sweeps through the real submitit, with stand-ins for SLURM's commands. Its jobs run here, between two polls."""

import os
import re
import sys

import pytest
import torch
from submitit.core.utils import DelayedSubmission
from test_sweeps import MECHANISM, TINY

import divnorm as dn
from divnorm.errors import RunError
from divnorm.sweeps import slurm
from divnorm.sweeps.jobs import CellFolder, CellJob

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]

# Like the real commands, these let their environment override the script, and keep a queue for each cluster.
SBATCH = """#!/bin/sh
cd "$(dirname "$0")"
grep -q partition=closed "$1" && echo "invalid partition" >&2 && exit 1
id=$(($(ls | grep -c script) + 1))
cp "$1" $id.script
env | grep -E '^(SBATCH|SLURM)_' > $id.variables
name=$(sed -n 's/.*--job-name=//p' "$1") last=$(sed -n 's/.*--array=0-\\([0-9]*\\).*/\\1/p' "$1")
name=$(cat renamed 2>/dev/null || echo "${SBATCH_JOB_NAME:-$name}")
queue=queue${SBATCH_CLUSTERS:-${SLURM_CLUSTERS:-$(sed -n 's/.*--clusters*=//p' "$1")}}
[ -z "$last" ] && echo "$id|PENDING|N/A|$name" >> $queue
for index in $(seq 0 ${last:--1}); do echo "${id}_$index|PENDING|$index|$name" >> $queue; done
echo Submitted batch job $id
"""
SQUEUE = """#!/bin/sh
cluster=$(echo "$@" | sed -n 's/.*--clusters=//p')
cat "$(dirname "$0")/queue${cluster:-$SLURM_CLUSTERS}"
"""


def work(folder, request):
    return {"value": 1 / request["identity"]["number"]}


class Cluster:
    def __init__(self, home):
        self.home = home
        self.folder = home / "out" / "slurm"
        self.queue = home / "bin" / "queue"
        self.queue.parent.mkdir()
        self.queue.write_text("9|RUNNING|N/A|another|job\n")
        self.queue.with_name("queuefar").touch()
        for name, text in {"sbatch": SBATCH, "srun": "", "squeue": SQUEUE}.items():
            (home / "bin" / name).write_text(text)
            (home / "bin" / name).chmod(0o755)
        self.fates = {}
        """Under a cell's name, this has the states in which its next jobs end without running."""

    def sweep(self, numbers, wait=True, **settings):
        jobs = [CellJob(CellFolder(self.home / "out" / str(x)), work, {"number": x}, {}) for x in numbers]
        outcomes = slurm.run_on_slurm(jobs, self.folder, settings, wait=wait)
        return {job.identity["number"]: cause or job.result()["value"] for job, cause in outcomes}

    def run_pending(self, _):
        for queue in self.home.glob("bin/queue*"):
            self.run_queue(queue)

    def run_queue(self, queue):
        rows = [line.split("|") for line in queue.read_text().splitlines()]
        for row in (row for row in rows if row[1] == "PENDING"):
            submitted = DelayedSubmission.load(next(self.folder.glob(f"*/{row[0]}_submitted.pkl")))
            fates = self.fates.get(submitted.args[0].folder.path.name)
            try:  # as after a time limit, from what the job leaves for its successor
                row[1] = fates.pop(0) if fates else submitted._checkpoint_function().result() or "COMPLETED"
            except RunError:
                row[1] = "FAILED"
        queue.write_text("".join("|".join(row) + "\n" for row in rows))

    @property
    def scripts(self):
        return [file.read_text() for file in sorted(self.home.glob("bin/*.script"))]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    for name in [name for name in os.environ if name.startswith(("SBATCH_", "SLURM_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(slurm, "sleep", cluster.run_pending)
    monkeypatch.setattr("divnorm.sweeps.jobs._redirect_output", lambda _: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    return cluster


def test_cells_are_one_array_and_a_failed_one_is_not_submitted_again(cluster):
    outcomes = cluster.sweep([1, 0, 2], partition="a b", gpus_per_node=1, cpus_per_task=4)
    assert outcomes == {1: 1.0, 0: "ZeroDivisionError: division by zero", 2: 0.5}
    (script,) = cluster.scripts
    for line in "--array=0-2", "--partition='a b'", "--gpus-per-node=1", "--cpus-per-task=4", "--time=240":
        assert f"#SBATCH {line}" in script


def test_a_sweep_finds_its_jobs_again_and_submits_only_new_cells(cluster):
    assert cluster.sweep([1, 2], wait=False) == {}
    assert cluster.sweep([4, 2, 1]) == {4: 0.25, 2: 0.5, 1: 1.0}
    assert ["--array" in script for script in cluster.scripts] == [True, False]


def test_a_lost_job_is_submitted_again_unless_that_is_hopeless(cluster):
    cluster.fates = {"1": ["PREEMPTED", "NODE_FAIL"], "2": ["CANCELLED"], "3": ["OUT_OF_MEMORY"], "4": ["FAILED"] * 3}
    outcomes = cluster.sweep([1, 2, 3, 4])
    assert (outcomes[1], len(cluster.scripts)) == (1.0, 3)
    assert "was cancelled" in outcomes[2]
    assert "Raise mem" in outcomes[3]
    assert "ended 3 times" in outcomes[4]


def test_a_refusal_is_passed_on_and_an_unknown_queue_gets_no_jobs(cluster):
    with pytest.raises(RunError, match="invalid partition"):
        cluster.sweep([1], partition="closed")
    cluster.queue.unlink()
    with pytest.raises(RunError, match="squeue failed"):
        cluster.sweep([1])
    assert cluster.scripts == []


def test_a_machine_without_slurm_or_a_path_that_it_misreads_is_refused(cluster, monkeypatch):
    with pytest.raises(ValueError, match="without %"):
        slurm.check_cluster(cluster.home / "50%j")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RunError, match="leave out `slurm=True`"):
        slurm.check_cluster(cluster.home)


def test_a_users_mechanism_reaches_the_jobs_through_submitit(cluster, monkeypatch):
    exec(MECHANISM, notebook := {"__name__": "__main__"})
    monkeypatch.setattr("divnorm.sweeps.write_sweep_report", lambda *_: None)
    grid = {"study": "noise-suppression", "mechanism": notebook["Fatigue"], "seed": 0, **TINY, "test_images": 2}
    with dn.reference_loop():
        result = dn.sweep(grid | {"slurm": {"time": "00:10:00"}}, cluster.home / "out", slurm=True)
    assert result.results.query("condition == 'layer'").measure.tolist() == ["gain"]
    assert "#SBATCH --time=10" in cluster.scripts[0]


SITE = {
    "SBATCH_ACCOUNT": "lab",
    "SBATCH_GPUS": "2",
    "SBATCH_GRES": "gpu:2",
    "SBATCH_MEM_PER_CPU": "1G",
    "SBATCH_PARTITION": "debug",
    "SBATCH_RESERVATION": "course",
    "SBATCH_TIMELIMIT": "10",
}


@pytest.mark.parametrize(
    ("settings", "overridden"),
    [
        ({}, []),
        ({"partition": "long", "time": 600}, ["PARTITION", "TIMELIMIT"]),
        ({"mem": "8G", "gpus_per_node": 1}, ["MEM_PER_CPU", "GPUS", "GRES"]),
        ({"gres": "gpu:1", "additional_parameters": {"reservation": "mine"}}, ["GPUS", "GRES", "RESERVATION"]),
    ],
)
def test_a_sites_variables_apply_only_where_the_file_is_silent(settings, overridden, cluster, monkeypatch):
    harmful = {"JOB_NAME": "mine", "ARRAY_INX": "5", "NO_REQUEUE": "1", "SIGNAL": "TERM", "WAIT": "1", "OUTPUT": "x"}
    for name, value in (SITE | {f"SBATCH_{name}": value for name, value in harmful.items()}).items():
        monkeypatch.setenv(name, value)
    before = dict(os.environ)
    assert cluster.sweep([1, 2], **settings) == {1: 1.0, 2: 0.5}
    seen = dict(line.split("=") for line in (cluster.home / "bin" / "1.variables").read_text().splitlines())
    assert seen == {name: value for name, value in SITE.items() if name.removeprefix("SBATCH_") not in overridden}
    assert (len(cluster.scripts), dict(os.environ)) == (1, before)


@pytest.mark.parametrize("source", ["SLURM_CLUSTERS", "SBATCH_CLUSTERS", "clusters", "cluster"])
def test_jobs_on_another_cluster_are_found_there_and_submitted_once(source, cluster, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setenv(*((source, "far") if source.isupper() else ("SLURM_CLUSTERS", "overridden")))
        settings = {} if source.isupper() else {"additional_parameters": {source: "far"}}
        assert cluster.sweep([1, 2], wait=False, **settings) == {}
    assert cluster.queue.with_name("queuefar").read_text().count("PENDING") == 2
    assert "scancel --clusters far --name" in caplog.text
    assert cluster.sweep([1, 2]) == {1: 1.0, 2: 0.5}  # from a shell that names no cluster
    assert len(cluster.scripts) == 1


def test_a_misspelt_cluster_gets_no_jobs_and_does_not_block_the_folder(cluster):
    with pytest.raises(RunError, match="squeue failed"):
        cluster.sweep([1], additional_parameters={"clusters": "fra"})
    assert cluster.sweep([1]) == {1: 1.0}


def test_jobs_that_the_queue_does_not_show_are_not_submitted_again(cluster, monkeypatch):
    (cluster.home / "bin" / "renamed").write_text("by the site")
    monkeypatch.setattr(slurm, "sleep", lambda _: None)
    with pytest.raises(RunError, match="squeue does not list them"):
        cluster.sweep([1, 2])
    assert len(cluster.scripts) == 1


def test_jobs_ask_to_be_requeued_unless_the_file_forbids_it(cluster):
    cluster.sweep([1])
    cluster.sweep([2], additional_parameters={"no_requeue": True})
    assert [re.findall(r"#SBATCH (--[a-z-]*requeue)", script) for script in cluster.scripts] == [
        ["--requeue"],
        ["--no-requeue"],
    ]
