import os
import sys

import numpy as np
import pytest
import torch
from hypothesis import settings

from divnorm._kernels import checks

settings.register_profile("divnorm", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("divnorm")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # the workers fill the cores, so each keeps to one, with all that it starts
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
    """Or a test on one small frame would compare the loop with itself."""
    monkeypatch.setattr("divnorm.temporal.dispatch.MAX_LOOP_UNITS", 0)


@pytest.fixture(autouse=True)
def _no_kernel_fails_its_check():
    """Or a faulty kernel would give way to the loop, and pass every comparison with it."""
    yield
    failures = list(checks._failures.values())
    checks._failures.clear()
    assert not failures


@pytest.fixture
def unchecked(monkeypatch):
    """Kernels are used without a trial."""
    monkeypatch.setattr(checks, "passes", lambda *arguments: True)


@pytest.fixture
def outside_trials(monkeypatch):
    """Give a list that is left as it was by the trial of a new kernel."""

    def new_list():
        entries, disagreement = [], checks._disagreement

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
    """The name and the arguments of each kernel that is launched."""
    from divnorm._kernels import simd

    calls, launch = outside_trials(), simd.launch

    def spy(kernel, *constants, **arguments):
        calls.append((f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}", arguments))
        launch(kernel, *constants, **arguments)

    monkeypatch.setattr(simd, "launch", spy)
    monkeypatch.setattr(sys.modules["divnorm._kernels.simd.samplewise"], "launch", spy)
    return calls


@pytest.fixture
def triton_launches(monkeypatch, outside_trials):
    """The name of each Triton kernel that is launched."""
    from divnorm._kernels.triton import launch

    names, run = outside_trials(), launch._run

    def spy(function, *arguments, **options):
        names.append(function.__name__)
        return run(function, *arguments, **options)

    monkeypatch.setattr(launch, "_run", spy)
    return names


@pytest.fixture
def interpreter(monkeypatch):
    """Every device gets the GPU's kernels, and Triton's interpreter runs them."""
    tl = pytest.importorskip("triton.language")
    from divnorm._kernels import dispatch
    from divnorm._kernels.triton import launch

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # Triton's own sum chose the compiler when it was imported, which other tests need.
    monkeypatch.setattr(tl, "sum", lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine))
    monkeypatch.setattr(dispatch, "kernels_on", lambda device: "gpu")
    launch._jit_kernel.cache_clear()
    with np.errstate(all="ignore"):
        yield
    launch._jit_kernel.cache_clear()


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """A device that runs the GPU's kernels."""
    from divnorm._kernels import dispatch

    if request.param == "interpreter":
        request.getfixturevalue("interpreter")
        return torch.device("cpu")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    device = torch.device("cuda", torch.cuda.current_device())
    assert dispatch.kernels_on(device) == "gpu"
    return device
