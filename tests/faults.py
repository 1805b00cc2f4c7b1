"""Kills runs and sweeps at random moments. `python tests/faults.py` does so 50 times. test_faults.py uses its checks.

After each kill, every file must be whole and no progress lost. At the end, the files must be an undisturbed run's.
"""

import json
import math
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from divnorm.store.files import read_tensors

RUN = """
import sys
from dataclasses import replace
from divnorm.cli import main
from divnorm.training import loop
from divnorm.studies.noise_suppression import study
loop.SECONDS_PER_CHECKPOINT = 0
loop.STEPS_PER_ROW = 2
study.RECIPES["noise-suppression"] = replace(study.RECIPES["noise-suppression"], epoch_size=3200)
study.QUICK_TEST_IMAGES = 64
sys.exit(main(["run", "noise-suppression", "--quick", "--dataset", "digits", "--epochs", "2", "--out", sys.argv[1]]))
"""
SWEEP = """
import sys
import divnorm as dn
grid = {"study": "noise-suppression", "mechanism": ["none", "additive"], "seed": 0, "dataset": "digits"}
result = dn.sweep(grid | {"epochs": 1, "epoch_size": 25_600, "test_images": 64}, sys.argv[1], processes=1)
sys.exit(len(result.failures))
"""


def torchrun(*arguments):
    """Return the command for two ranks on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    environment = "env", "GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1", "CUDA_VISIBLE_DEVICES="
    return [*environment, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *arguments]


def status(pid):
    """Return the fields of /proc/PID/stat from the state on, or none if it is gone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return []


def children(pid):
    return [int(x.name) for x in Path("/proc").glob("[0-9]*") if status(x.name)[1:2] == [str(pid)]]


def is_alive(pid):
    return status(pid)[:1] not in ([], ["Z"])


def work_done(*pids):
    """Return the CPU seconds of some processes and their dead children, which a busy machine does not change."""
    return sum(int(ticks) for pid in pids for ticks in status(pid)[11:15]) / os.sysconf("SC_CLK_TCK")


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def contents(folder):
    files = (file for file in folder.rglob("[!.]*") if file.is_file() and file.name != "log.txt")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def check(folder, expected, before):
    """Return how far each checkpoint and cell has got."""
    progress = {}
    for name, content in contents(folder).items():
        owner = name.partition("/checkpoints/")[0].removesuffix("/model.safetensors")
        if "checkpoints/" in name:
            history = read_tensors(folder / name, "checkpoint")[1]["history"]
            progress[owner] = max(progress.get(owner, 0), history[-1]["step"] if history else 0)
        elif name.endswith("failure.json"):
            raise AssertionError(json.loads(content))
        else:
            assert content == expected[name], name
            progress[owner] = math.inf
    assert all(progress.get(name, -1) >= step for name, step in before.items()), (before, progress)
    return progress


def campaign(command, home, kills, victims, seed=0):
    """`command(folder)` gives the arguments. `victims` are some of "parent", "child" and "all", taken in turn."""
    rng, before = random.Random(seed), work_done(os.getpid())
    subprocess.run(command(home / "whole"), check=True, capture_output=True)
    whole, expected = work_done(os.getpid()) - before, contents(home / "whole")
    done = folders = 0
    while done < kills:
        folder, progress, code = home / str(folders := folders + 1), {}, None
        while code != 0:
            moment, family, victim = rng.uniform(0.1, 0.9) * whole if done < kills else math.inf, [], None
            with subprocess.Popen(command(folder), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                while process.poll() is None and work_done(process.pid, *(family := children(process.pid))) < moment:
                    time.sleep(0.1)
                if process.poll() is None:
                    victim, done = victims[done % len(victims)], done + 1
                    chosen = {"parent": [], "child": rng.sample(family, min(len(family), 1)), "all": family}[victim]
                    for pid in [*[process.pid] * (victim != "child" or not chosen), *chosen]:
                        with suppress(ProcessLookupError):
                            os.kill(pid, signal.SIGKILL)
                code = process.wait(900)
            assert victim or code == 0
            until(lambda family=family: not any(map(is_alive, family)))
            progress = check(folder, expected, progress)
            steps = [step for step in progress.values() if step < math.inf]
            print(f"kill {done}: {victim}, exit code {code}, {len(contents(folder))} files, steps {steps}", flush=True)
        assert contents(folder) == expected


if __name__ == "__main__":
    campaigns = {
        "run": (lambda out: [sys.executable, "-c", RUN, out], 20, ["parent"]),
        "sweep": (lambda out: [sys.executable, "-c", SWEEP, out], 20, ["parent", "all", "child"]),
        "torchrun": (lambda out: torchrun("--no-python", sys.executable, "-c", RUN, out), 10, ["child", "all"]),
    }
    for name in sys.argv[1:] or campaigns:
        with tempfile.TemporaryDirectory() as scratch:
            command, kills, victims = campaigns[name]
            campaign(command, Path(scratch), kills, victims)
        print(f"{name}: {kills} kills changed nothing", flush=True)
