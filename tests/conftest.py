import os
import sys

import numpy as np
import pytest
import torch
from hypothesis import settings

from divnorm._kernels import checks, dispatch, simd
from divnorm._kernels.triton import launch as triton_launch

settings.register_profile("divnorm", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("divnorm")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # The workers fill the cores, so each one and its subprocesses use one thread.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def pytest_addoption(parser):
    parser.addoption("--posing", action="store_true", help="run the tests of devices on one that poses as a GPU")


def pytest_runtest_setup(item):
    poses = item.config.getoption("posing") and "device" in item.fixturenames
    if item.get_closest_marker("gpu") and not (poses or torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _kernels_for_any_size(monkeypatch):
    """Use the kernels even for one small frame, or a test would compare the loop with itself."""
    monkeypatch.setattr("divnorm.temporal.dispatch.MAX_LOOP_UNITS", 0)


@pytest.fixture(autouse=True)
def _no_kernel_fails_its_check():
    """Fail a test in which a kernel fell back to the loop, which would pass every comparison with the loop."""
    yield
    failures = list(checks._failures.values())
    checks._failures.clear()
    assert not failures


@pytest.fixture
def unchecked(monkeypatch):
    """Use kernels without first comparing them with plain torch."""
    monkeypatch.setattr(checks, "passes", lambda *arguments: True)


@pytest.fixture
def outside_trials(monkeypatch):
    """Return a function that makes a list, from which whatever a new kernel's trial appends is removed."""

    def new_list():
        entries = []
        disagreement = checks._disagreement

        def forgetful(trial):
            count = len(entries)
            try:
                return disagreement(trial)
            finally:
                del entries[count:]

        monkeypatch.setattr(checks, "_disagreement", forgetful)
        return entries

    return new_list


@pytest.fixture
def launches(monkeypatch, outside_trials):
    """Return a list that collects the name and the arguments of each CPU kernel that is launched."""
    calls = outside_trials()
    launch = simd.launch

    def spy(kernel, *constants, **arguments):
        calls.append((f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}", arguments))
        launch(kernel, *constants, **arguments)

    monkeypatch.setattr(simd, "launch", spy)
    monkeypatch.setattr(sys.modules["divnorm._kernels.simd.samplewise"], "launch", spy)
    return calls


@pytest.fixture
def triton_launches(monkeypatch, outside_trials):
    """Return a list that collects the name of each Triton kernel that is launched."""
    names = outside_trials()
    run = triton_launch._run

    def spy(function, *arguments, **options):
        names.append(function.__name__)
        return run(function, *arguments, **options)

    monkeypatch.setattr(triton_launch, "_run", spy)
    return names


@pytest.fixture
def interpreter(monkeypatch):
    """Give every device the GPU's kernels, and run them in Triton's interpreter."""
    tl = pytest.importorskip("triton.language")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # Triton's own sum chose the compiler when it was imported, which other tests need.
    monkeypatch.setattr(tl, "sum", lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine))
    monkeypatch.setattr(dispatch, "kernels_on", lambda device: "gpu")
    triton_launch._jit_kernel.cache_clear()
    with np.errstate(all="ignore"):
        yield
    triton_launch._jit_kernel.cache_clear()


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """Return a device that runs the GPU's kernels: the CPU with Triton's interpreter, or a real GPU."""
    if request.param == "interpreter":
        request.getfixturevalue("interpreter")
        return torch.device("cpu")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    device = torch.device("cuda", torch.cuda.current_device())
    assert dispatch.kernels_on(device) == "gpu"
    return device
