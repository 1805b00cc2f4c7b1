"""A step is traced only if it is elementwise and does the same every time. Otherwise it gets the loop's answer."""

import itertools
import random
import threading
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import assert_layer_matches_loop, assert_same
from test_own_mechanism import Custom
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import divnorm as dn


def zeroed(values, index):
    values = values.clone()
    values[index] = 0
    return values


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return zeroed(gradient, slice(3))


NOT_ELEMENTWISE = {
    "a slice of the features": lambda x, g, a: a * x - zeroed(g, (..., slice(3))),
    "a slice of the batch": lambda x, g, a: a * x - zeroed(g, slice(3)),
    "a transpose": lambda x, g, a: a * x - g.transpose(0, -1),
    "t": lambda x, g, a: a * x - g.t(),
    "movedim": lambda x, g, a: a * x - g.movedim(0, -1),
    "a slice in the backward pass": lambda x, g, a: a * ClippedGradient.apply(x - g),
    "requires_grad": lambda x, g, a: a * x - (g if g.requires_grad else 1),
    "a hook on a tensor": lambda x, g, a: (y := a * x, y.register_hook(torch.neg))[0],
    "another precision": lambda x, g, a: a * (x.double() + 1e12 - 1e12).float(),
    "an array": lambda x, g, a: a * x * torch.as_tensor(np.arange(5.0)).float(),
}


@pytest.mark.parametrize("name", NOT_ELEMENTWISE)
def test_what_only_looks_elementwise_on_a_tiny_tensor_takes_the_loop(name, launches):
    layer = Custom(NOT_ELEMENTWISE[name])
    assert layer.why_not_fused()
    assert_layer_matches_loop(layer, torch.rand(5, 4, 5, requires_grad=True))
    assert not launches


@pytest.mark.parametrize(
    "function",
    [
        lambda x, g, a: torch.div(x, a + g, rounding_mode=None),
        lambda x, g, a: torch.max(x, g).square() * (x > g).float() * a,
        lambda x, g, a: F.dropout(x, training=False).clip(0, 1) * torch.tensor(2.0, dtype=x.dtype, device=x.device) * a,
    ],
)
def test_synonyms_and_defaults_keep_the_kernels(function, launches):
    assert_layer_matches_loop(Custom(function).double(), torch.rand(2, 4, 5).double().requires_grad_())
    assert launches


@pytest.mark.parametrize("is_tensor", [torch.is_tensor, lambda x: type(x) is torch.Tensor])
def test_an_attribute_behind_a_check_of_type_is_followed(is_tensor, launches):
    leaks = [0.25]
    layer = Custom(lambda x, g, a: F.leaky_relu(-x, leaks[0]) if is_tensor(x) else x)
    for leaks[0] in 0.25, 0.5:
        assert layer(torch.ones(1, 2)).tolist() == [[-leaks[0]] * 2]
    assert len(launches) == 2


def test_the_grad_mode_the_context_and_the_thread_are_the_callers():
    gain, local, drive = ContextVar("gain", default=1.0), threading.local(), torch.ones(1, 2)
    by_mode = Custom(lambda x, g, a: x * (2 if torch.is_grad_enabled() else 3 + torch.is_inference_mode_enabled()))
    for mode, expected in (torch.enable_grad, 2), (torch.no_grad, 3), (torch.inference_mode, 4):
        with mode():
            assert by_mode(drive).tolist() == [[expected] * 2]
    by_context = Custom(lambda x, g, a: x * gain.get())
    by_thread = Custom(lambda x, g, a: x * getattr(local, "gain", 1.0))
    for local.gain in 1.0, 5.0:
        gain.set(local.gain)
        assert by_context(drive).tolist() == by_thread(drive).tolist() == [[local.gain] * 2]
    assert by_context.why_not_fused() is None


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: random.random(),
        lambda x: float(np.random.normal()),
        lambda x: float(np.random.rand() < 0.001),
        torch.randn_like,
        lambda x: F.dropout(x + 1),
    ],
)
def test_noise_is_drawn_for_each_frame_as_in_the_loop(draw):
    layer = Custom(lambda x, g, a: x + draw(x))

    def seeded_response():
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(0)
        return layer(torch.zeros(1, 30, 2)).tolist(), random.random(), np.random.rand()

    response = seeded_response()
    with dn.reference_loop():
        assert response == seeded_response()
    assert layer.why_not_fused()


def test_a_layers_own_generator_is_not_drawn_from_by_a_probe():
    class Noisy(dn.Additive):
        def step(self, drive, state, p):
            return drive + self.rng.normal(), state

    layer = Noisy().double()
    layer.rng = np.random.default_rng(0)
    assert layer(torch.zeros(1, 9).double())[0].tolist() == np.random.default_rng(0).normal(size=9).tolist()
    assert "generator" in layer.why_not_fused()


def test_a_step_that_changes_now_and_then_takes_the_loop():
    count = itertools.count()
    layer = Custom(lambda x, g, a: x + (next(count) % 50 == 0))
    assert layer(torch.zeros(1, 200)).sum() == 4


def test_a_step_that_counts_its_calls_counts_only_frames():
    class Counting(dn.Additive):
        frame = 0

        def step(self, drive, state, p):
            self.frame += 1
            return drive * self.frame, state

    assert Counting()(torch.ones(1, 4)).tolist() == [[1, 2, 3, 4]]


def test_a_step_that_stores_tensors_is_refused_or_given_the_loop():
    history = []
    layer = Custom(lambda x, g, a: history.append(x) or x * 1.5)
    with pytest.raises(TypeError, match="stores a tensor outside its State"):
        layer(torch.ones(1, 3))
    history.clear()
    layer.is_elementwise = False
    layer(torch.ones(1, 3))
    assert len(history) == 3


def test_a_hook_on_an_inner_module_sees_each_frame():
    seen, activation = [], nn.Softplus()
    layer = Custom(lambda x, g, a: activation(x - g))
    layer.activation = activation
    assert layer.why_not_fused() is None
    activation.register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    layer(torch.rand(2, 3, 5))
    assert seen == [(2, 5)] * 3


@pytest.mark.parametrize("time", [1, 3])
def test_a_parameter_read_from_self_in_a_helper_is_refused(time):
    class Misaligned(dn.Mechanism):
        class State(NamedTuple):
            past: torch.Tensor

        def __init__(self):
            super().__init__(gain=[1.0, 2.0], channels=2)

        def scaled(self, drive):
            return drive * self.gain

        def step(self, drive, state, p):
            return self.scaled(drive), state

    with pytest.raises(TypeError, match=r"Use p\.gain"):
        Misaligned()(torch.rand(1, time, 2, 2, 2))


def test_a_lateral_weight_is_checked_and_a_parametrization_is_read_at_each_frame(launches):
    layer = dn.Lateral(4)
    assert layer.why_not_fused() is None
    nn.init.constant_(layer.weight, 0.1)
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Dropout())
    assert layer(torch.ones(1, 40, 4))[0, 20:].std(0).min() > 0.1
    assert "anew" in layer.why_not_fused()
    assert not launches
    layer = dn.Lateral(4)
    layer.weight = nn.Parameter(torch.zeros(2, 2))
    with pytest.raises(ValueError, match="a row and a column for each"):
        layer(torch.ones(1, 3, 4))


def test_overrides_of_a_layers_methods_are_obeyed(monkeypatch):
    class Doubled(dn.Additive):
        def __call__(self, *arguments, **options):
            return 2 * super().__call__(*arguments, **options)

    network, frames = dn.Sequential(nn.Conv2d(1, 2, 3), dn.Additive()), torch.rand(2, 3, 1, 5, 5)
    assert_same([dn.Sequential(network[0], Doubled())(frames)], [2 * network(frames)], 1e-5)
    for owner in nn.Conv2d, network[0]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, "_conv_forward", lambda *arguments: torch.ones(6, 2, 3, 3))
            assert network(frames)[0, :, 0, 0, 0].tolist() == [1, 0.5, 0.5]


def test_a_negated_view_is_read_with_its_sign():
    drive, layer = torch.randn(2, 3, 1, dtype=torch.complex64).conj().imag[:1, :1], dn.Additive(rectify=False)
    assert drive.is_neg()
    assert torch.equal(layer(drive), drive)
    source = torch.ones(1, 1, 1, requires_grad=True)
    assert torch.autograd.grad(layer(source), source, drive)[0] == drive


def test_a_flop_counter_sees_the_convolution():
    with FlopCounterMode(display=False) as counter:
        dn.Sequential(nn.Conv2d(1, 2, 3), dn.Additive())(torch.rand(2, 3, 1, 3, 3))
    assert counter.get_total_flops() == 2 * 6 * 2 * 9


@pytest.mark.parametrize("on_class", [False, True])
def test_a_built_in_step_is_probed_again_once_a_part_of_it_is_replaced(monkeypatch, on_class):
    layer, drive, gain = dn.Divisive(), torch.rand(2, 5, 3), [2.0]
    layer(drive)
    monkeypatch.setattr(dn.Divisive if on_class else layer, "pool", lambda *arguments: gain[0] * arguments[-1])
    for gain[0] in 2.0, 0.0:
        with dn.reference_loop():
            expected = layer(drive)
        assert_same([layer(drive)], [expected], 1e-5)


def test_a_forward_that_drops_the_state_is_named():
    class Doubled(dn.Additive):
        def forward(self, drive):
            return super().forward(2 * drive)

    with pytest.raises(TypeError, match=r"Doubled cannot stream.*\*\*options"):
        dn.Sequential(Doubled())(torch.rand(2, 3, 4))


class Careless(dn.Mechanism):
    """A mechanism that updates one state variable in place, and keeps its input in the other."""

    class State(NamedTuple):
        total: torch.Tensor
        previous: torch.Tensor

    takes_signed_drive = True

    def step(self, drive, state, p):
        total = state.total.add_(drive)
        return 10 * total + state.previous, self.State(total, drive)


def test_a_state_can_be_used_twice_and_outlives_the_input():
    layer, buffer = Careless(), torch.ones(1, 1, 1)
    _, state = layer.stream(buffer)
    buffer.fill_(2)
    assert [layer.stream(buffer, state)[0].item() for _ in range(2)] == [31, 31]
