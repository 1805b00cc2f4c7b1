import sys

import numpy as np
import pytest
import torch
from hypothesis import settings

settings.register_profile("divnorm", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("divnorm")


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
    monkeypatch.setattr("divnorm.temporal.mechanism._FEWEST_FUSED", 0)


@pytest.fixture
def launches(monkeypatch):
    """The name and the arguments of each kernel that is launched."""
    from divnorm import simd

    calls, launch = [], simd.launch

    def spy(kernel, *constants, **arguments):
        calls.append((f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}", arguments))
        launch(kernel, *constants, **arguments)

    monkeypatch.setattr(simd, "launch", spy)
    monkeypatch.setattr(sys.modules["divnorm.simd.samplewise"], "launch", spy)
    return calls


@pytest.fixture
def triton_launches(monkeypatch):
    """The name of each Triton kernel that is launched."""
    from divnorm.scan.gpu import launch

    names, run = [], launch._run

    def spy(function, *arguments):
        names.append(function.__name__)
        return run(function, *arguments)

    monkeypatch.setattr(launch, "_run", spy)
    return names


@pytest.fixture
def interpreter(monkeypatch):
    """Every device gets the GPU's kernels, and Triton's interpreter runs them."""
    tl = pytest.importorskip("triton.language")
    from divnorm.scan import dispatch
    from divnorm.scan.gpu import launch

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # Triton's own sum chose the compiler when it was imported, which other tests need.
    monkeypatch.setattr(tl, "sum", lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine))
    monkeypatch.setattr(dispatch, "kernels_on", lambda device: "gpu")
    launch._written.cache_clear()
    with np.errstate(all="ignore"):
        yield
    launch._written.cache_clear()


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """A device that runs the GPU's kernels."""
    from divnorm.scan import dispatch

    if request.param == "interpreter":
        request.getfixturevalue("interpreter")
        return torch.device("cpu")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    device = torch.device("cuda", torch.cuda.current_device())
    assert dispatch.kernels_on(device) == "gpu"
    return device
