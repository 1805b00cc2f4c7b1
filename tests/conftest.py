import sys

import pytest
import torch
from hypothesis import settings

settings.register_profile("divnorm", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("divnorm")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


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
