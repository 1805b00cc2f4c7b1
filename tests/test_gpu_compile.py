"""The Triton kernels compile for sm_90, into code that can keep its memory busy. Nothing here needs a GPU."""

import contextlib
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import sm90
import torch
from test_gpu_kernels import AT_EDGES, signed
from test_own_mechanism import FUSED
from torch import nn

import divnorm as dn
from divnorm import _bench as bench
from divnorm._bench import gpu, networks
from divnorm._kernels import dispatch
from divnorm._kernels.triton import launch
from divnorm.cli import main

triton = pytest.importorskip("triton")
SHAPE = (1, 20, 32, 52, 52)


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return sm90.compile_instead_of_launching(monkeypatch.setattr)


@pytest.mark.parametrize(
    ("mechanism", "dtype", "widths"),
    [(dn.Additive, torch.float32, [4, 2]), (dn.Divisive, torch.bfloat16, [4, 1]), (dn.Additive, torch.float16, [4, 2])],
)
def test_the_layer_spills_nothing_and_loads_vectors(mechanism, dtype, widths, kernels):
    sm90.both_ways(mechanism(), SHAPE, dtype)
    assert [statistics.mode(sm90.loads(x)) // dtype.itemsize for x in kernels] == widths
    for kernel in kernels:
        registers, spilled = sm90.resources(kernel)
        assert registers <= 96  # so that five programs fit a multiprocessor
        assert not spilled
        assert "atom." not in kernel.asm["ptx"]
        assert ".ftz" not in kernel.asm["ptx"]


def test_a_pool_with_channels_a_state_and_a_last_frame_spills_nothing(kernels):
    network = dn.Sequential(dn.Divisive(channels=32), nn.MaxPool2d(2))
    with dn.reference_loop():
        _, state = network.stream(torch.zeros(1, 1, *SHAPE[2:]))
    sm90.both_ways(lambda x: network.stream(x, state)[0], (1, 7, *SHAPE[2:]))
    sm90.both_ways(lambda x: network(x, last=True), (1, 2, 32, 4, 4), torch.bfloat16)
    dn.record(network, torch.empty(1, 2, *SHAPE[2:]), reduce="magnitude")
    assert [sm90.resources(x)[1] for x in kernels] == [0] * 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_operation_compiles(dtype, kernels):
    def everything(x, g, a):
        edges = (y.to(x.dtype) for some in AT_EDGES.values() for y in some(x, g))
        return sum(edges, sum(function(x, g, a) for function in FUSED.values()))

    sm90.both_ways(signed(everything), (1, 1, 64), dtype)
    assert [".target sm_90" in x.asm["ptx"] for x in kernels] == [True, True]


def test_other_batches_and_lengths_need_no_new_kernel(kernels):
    for shape in (1, 20, 8), (16, 40, 8), (3, 1000, 8):
        dn.Additive(learn=False)(torch.empty(shape))
    assert len(kernels) == 3
    assert len({id(x) for x in kernels}) == 1


def test_two_cold_processes_share_a_cache(tmp_path):
    code = (
        "import sm90, torch, divnorm as dn; kernels = sm90.compile_instead_of_launching(setattr); "
        "dn.Additive()(torch.empty(1, 1, 8)); print(kernels[0].metadata_group['scan_forward.cubin'])"
    )
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    options = {"env": {**os.environ, "PYTHONPATH": path, "TRITON_CACHE_DIR": str(tmp_path)}, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", code], text=True, **options) for _ in range(2)]
    files = [Path(x.communicate(timeout=300)[0].strip()) for x in processes]
    assert files == 2 * [*tmp_path.glob("*/*.cubin")]


def test_a_cache_that_cannot_be_written_is_left_aside(kernels, monkeypatch, tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder in it
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    launch._use_writable_cache.cache_clear()
    with triton.knobs.cache.scope():
        dn.Additive()(torch.empty(1, 1, 8))
    assert "divnorm-triton-" in kernels[0].metadata_group["scan_forward.cubin"]


def test_the_first_use_probes_the_device_and_a_failure_leaves_the_loop(monkeypatch, tmp_path):
    empty, kernels_on = torch.empty, dispatch.kernels_on
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dispatch, "can_launch", launch.can_launch.__wrapped__)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch, "empty", lambda *shape, device: empty(*shape))
    kernels = sm90.compile_instead_of_launching(monkeypatch.setattr)
    assert [kernels_on(torch.device(x)) for x in ("cuda", "mps", "cpu")] == ["gpu", None, "cpu"]
    assert [x.name for x in kernels] == ["probe"]
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(UserWarning, match="slower Python loop.*Install the triton release"):
        assert kernels_on(torch.device("cuda")) is None


def test_the_benchmark_says_when_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "gpu"]) == 1
    assert "needs an NVIDIA GPU" in capsys.readouterr().err
    monkeypatch.setattr(bench, "CASES", {"gpu": gpu.on_gpu})
    assert main(["bench"]) == 0
    assert "Leaving out gpu" in capsys.readouterr().out


def test_the_benchmarks_own_code_runs_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "SHAPE", (2, 20, 8))
    monkeypatch.setattr(gpu, "MECHANISMS", {"additive": dn.Additive})
    monkeypatch.setattr(networks, "BATCH", 1)
    groups = [rows for case in (gpu.layers, gpu.training_steps) for rows in case(torch.device("cpu"), 1, False)]
    table = pd.DataFrame([row for rows in groups for row in rows])
    assert table.contender.tolist() == [
        *["divnorm", "loop", "divnorm", "copy"] * 2,
        "divnorm",
        "loop",
        "loop, channels-last",
    ]
    assert table.value[2] == pytest.approx(5 * 2 * 20 * 8 * 4 / (table.value[0] / 1e3) / 1e9)
    assert capsys.readouterr().out.count("Target") == 5
