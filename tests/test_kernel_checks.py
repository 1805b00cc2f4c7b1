"""A kernel that is wrong, or that cannot be compiled, gives way to plain torch."""

import sys

import pytest
import torch
from helpers import assert_layer_matches_loop, assert_network_matches_loop, assert_same
from torch import nn

import divnorm as dn
from divnorm._kernels import checks, compat, simd
from divnorm._kernels.triton import launch as gpu_launch


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    """Treat every kernel as unchecked, and forget the failures that a test causes."""
    with monkeypatch.context() as patch:
        patch.setattr(checks, "_passed", set())
        patch.setattr(checks, "_failures", {})
        yield


@pytest.fixture
def sabotage(monkeypatch):
    """Make every CPU kernel write one of its results 1% too large, or fail to compile."""
    launch = simd.launch

    def install(result):
        def faulty(*constants, **arguments):
            if result is None:
                raise RuntimeError("LLVM has no such instruction")
            launch(*constants, **arguments)
            if arguments.get(result) is not None:
                arguments[result].mul_(1.01)

        monkeypatch.setattr(simd, "launch", faulty)
        monkeypatch.setattr(sys.modules["divnorm._kernels.simd.samplewise"], "launch", faulty)

    return install


@pytest.mark.parametrize("result", [None, "response", "source_grad", "parameter_grad"])
@pytest.mark.parametrize("make", [dn.Additive, lambda: dn.PooledDivisive(20, 5)], ids=["elementwise", "coupled"])
def test_a_mechanism_takes_the_loop_and_says_why(make, result, sabotage, caplog):
    sabotage(result)
    layer = make().double()
    assert_layer_matches_loop(layer, torch.randn(3, 4, 2, 5, 5, dtype=torch.float64, requires_grad=True))
    reason = "differs from plain torch" if result else "no such instruction"
    assert reason in layer.why_not_fused()
    assert reason in make().why_not_fused()
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize("result", [None, "filters_grad", "pooled", "weight_grad", "input_grad"])
def test_a_network_takes_plain_torch(result, sabotage):
    sabotage(result)
    layers = nn.Conv2d(2, 8, 3), dn.Additive(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 2), nn.ReLU(), nn.MaxPool2d(2)
    frames = torch.rand(3, 2, 2, 12, 12).double().repeat_interleave(2, 1)
    assert_network_matches_loop(dn.Sequential(*layers).double(), frames)
    assert checks._failures


@pytest.mark.parametrize("result", ["final", "channel_sums"])
def test_states_and_recorded_means_are_checked_too(result, sabotage):
    sabotage(result)
    network, frames = dn.Sequential(dn.Additive(), nn.MaxPool2d(2)), torch.rand(2, 3, 2, 4, 4)

    def measure():
        means = dn.record(network, frames, "0", reduce="channels")["0"]
        return [torch.tensor(means.to_numpy()), *network.stream(frames)[1].layers[0]]

    ours = measure()
    with dn.reference_loop():
        assert_same(ours, measure(), 1e-5)
    assert checks._failures


@pytest.mark.parametrize("result", [None, "result"])
def test_an_unrolled_function_takes_plain_torch(result, sabotage):
    sabotage(result)
    values = torch.rand(2, 3, 4, 5)
    assert torch.equal(simd.samplewise(doubled, None, [], [values], compiled=True), 2 * values)


def doubled(settings, values):
    return 2 * values


@pytest.mark.parametrize("fault", ["compile", "scan_forward", "scan_backward"])
def test_a_gpu_takes_the_loop(fault, gpu, monkeypatch):
    run = gpu_launch._run

    def faulty(function, programs, warps, source, *others, **options):
        if fault == "compile":
            raise ValueError("ptxas failed")
        return run(function, programs, warps, source * (-1 if function.__name__ == fault else 1), *others, **options)

    monkeypatch.setattr(gpu_launch, "_run", faulty)
    layer = dn.Additive().double().to(gpu)
    assert_layer_matches_loop(layer, torch.randn(2, 5, 3, dtype=torch.float64, device=gpu, requires_grad=True))
    assert ("ptxas" if fault == "compile" else "differs") in layer.why_not_fused()


def test_a_kernel_is_checked_once_and_draws_from_no_global_generator(monkeypatch):
    trials, disagreement = [], checks._disagreement
    monkeypatch.setattr(checks, "_disagreement", lambda trial: trials.append(trial) or disagreement(trial))
    state = torch.get_rng_state()
    for shape in (2, 3, 5), (4, 9, 7):
        dn.Additive()(torch.ones(shape)).sum().backward()
    assert len(trials) == 2
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("sigma", [1e-3, 0.3])
def test_an_unstable_step_is_not_mistaken_for_a_faulty_kernel(sigma):
    layer = dn.Divisive(sigma=sigma, alpha=0.9)
    layer(torch.rand(1, 5, 20_000, requires_grad=True)).sum().backward()
    assert layer.why_not_fused() is None


@pytest.mark.parametrize("name", ["_are_functorch_transforms_active", "_len_torch_dispatch_stack", "_has_storage"])
def test_a_torch_without_a_private_name_gives_the_same_answer(name, monkeypatch):
    class Without:
        """A stand-in for a torch module that lacks one private name."""

        def __init__(self, module):
            self.module = module

        def __getattr__(self, attribute):
            if attribute == name:
                raise AttributeError(attribute)
            return Without(torch._C) if attribute == "_C" else getattr(self.module, attribute)

    monkeypatch.setattr(compat, "torch", Without(torch))
    assert_layer_matches_loop(dn.Additive().double(), torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True))
