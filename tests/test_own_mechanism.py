"""A user's step gets the same kernels, or the loop with a reason."""

from typing import NamedTuple

import pytest
import torch
from helpers import assert_layer_matches_loop
from torch.nn import functional as F

import divnorm as dn


class Custom(dn.Mechanism):
    class State(NamedTuple):
        past: torch.Tensor

    def __init__(self, function, **options):
        super().__init__(a=dn.Positive(0.7), **options)
        self.function = function

    def step(self, drive, state, p):
        response = self.function(drive, state.past, p.a)
        return response, self.State(0.5 * state.past + 0.25 * drive)


FUSED = {
    "arithmetic": lambda x, g, a: torch.sub(-x, g, alpha=2) / (1 + a * g) + 2 / a - (3 - g),
    "ternary": lambda x, g, a: torch.lerp(x, g, a) + x.addcmul(g, a, value=2) + x.addcdiv(g, a),
    "powers": lambda x, g, a: x**2 + (g + 1) ** -1.5 + (x - g) ** 3 + (x + 0.1) ** 1.3 + (g + a).rsqrt(),
    "learned power": lambda x, g, a: x ** (a + 1) / (a + g ** (a + 1)) + 2**g,
    "exponentials": lambda x, g, a: (-g / a).exp() * x.log1p() + (x + a).log() + (g - x).expm1(),
    "squashing": lambda x, g, a: (x - g).tanh() + (a * g - x).sigmoid() + F.softplus(9 * (x - g), 2),
    "ties": lambda x, g, a: torch.maximum(x, g) + torch.minimum(x, a) + (x - g).abs() + F.leaky_relu(x - g),
    "clamps": lambda x, g, a: (x - g).clamp(0, 1) + x.clamp(max=a) + g.clamp_min(0.1) + x.clamp(g, a),
    "conditions": lambda x, g, a: torch.where((x > g) & ~(g >= a) | (x == 0), x * a, 0.5) + (x != g).to(x.dtype) * g,
    "in place": lambda x, g, a: (x - g).clone().mul_(3).add_(g.detach() * a).relu_(),
    "constants": lambda x, g, a: x * torch.tensor(0.5) + torch.ones_like(g) * a + torch.full_like(x, 2),
}
NOT_FUSED = {
    "mean": lambda x, g, a: x / (a + g.mean(-1, keepdim=True)),
    "shape": lambda x, g, a: a * x / x.shape[-1],
    "values": lambda x, g, a: a * x if x.tolist() == [1, 1] else a * g,
    "not among its arguments": lambda x, g, a, bias=torch.tensor(0.3): a * x + bias,  # noqa: B008
    "sin": lambda x, g, a: a * x.sin(),
}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_elementwise_steps_are_fused(name, dtype, tolerance, launches):
    layer = Custom(FUSED[name], channels=7).to(dtype)
    assert layer.why_not_fused() is None
    drive = torch.randn(3, 6, 7, dtype=dtype)
    assert_layer_matches_loop(layer, drive.requires_grad_(), tolerance)
    assert launches
    with torch.no_grad():
        drive[0, 1, 2] = torch.nan
        with dn.reference_loop():
            expected = layer(drive)
        assert torch.equal(layer(drive).isnan(), expected.isnan())


@pytest.mark.parametrize("reason", NOT_FUSED)
def test_other_steps_run_on_the_loop(reason, launches):
    layer = Custom(NOT_FUSED[reason])
    assert reason in layer.why_not_fused()
    assert_layer_matches_loop(layer, torch.randn(3, 6, 7, requires_grad=True))
    assert not launches


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sign", [1, -1])
def test_elementary_functions_are_accurate_over_their_whole_range(name, dtype, sign):
    info = torch.finfo(dtype)
    sizes = torch.cat([torch.logspace(-36, 37, 4000, dtype=dtype), torch.linspace(0, 760, 4000, dtype=dtype)])
    sizes = torch.cat([sizes, torch.tensor([1, torch.inf, torch.nan, info.max], dtype=dtype)])
    ours = Custom(lambda x, g, a: getattr(torch, name)(sign * x))(sizes[None, None])[0, 0]
    expected = getattr(torch, name)(sign * sizes.double()).to(dtype)
    torch.testing.assert_close(ours, expected, rtol=4 * info.eps, atol=4 * info.tiny, equal_nan=True)


def test_a_changed_attribute_takes_effect():
    layer, drive = dn.Divisive(), torch.rand(2, 5, 3)
    layer(drive)
    layer.delay = 1
    assert torch.equal(layer(drive), dn.Divisive(delay=1)(drive))


def test_a_default_is_the_state_at_rest_and_parameters_are_optional():
    class Halving(dn.Mechanism):
        class State(NamedTuple):
            gain: torch.Tensor = 1.0

        def step(self, drive, state, p):
            return drive * state.gain, self.State(state.gain / 2)

    drive = torch.ones(1, 3, requires_grad=True)
    assert Halving()(drive).tolist() == [[1, 0.5, 0.25]]
    assert_layer_matches_loop(Halving(), drive)


def test_mistakes_in_a_subclass_are_named():
    class Stateless(dn.Mechanism):
        pass

    class Forgetful(dn.Additive):
        def step(self, drive, state, p):
            return drive

    class Unwrapped(dn.Additive):
        derived = ("gain",)

        def derive(self, p):
            return p.beta.exp()

    with pytest.raises(TypeError, match="one tensor for each name"):
        Unwrapped()(torch.rand(2, 3))
    with pytest.raises(TypeError, match="NamedTuple called State"):
        Stateless()
    with pytest.raises(TypeError, match=r"must return \(response"):
        Forgetful()(torch.rand(2, 3))


def test_a_step_follows_whatever_it_reads_and_ignores_the_rest(launches):
    settings, drive = {"gain": 1.0, "detached": False}, torch.ones(1, 2)
    layer = Custom(lambda x, g, a: settings["gain"] * x * (a.detach() if settings["detached"] else a) + 0 * a)
    layer.unrelated = [layer.__dict__]
    for gain, detached in (1.0, False), (2.0, False), (2.0, True):
        settings.update(gain=gain, detached=detached)
        assert layer(drive)[0, 0].item() == pytest.approx(0.7 * gain)
        assert torch.autograd.grad(layer(drive)[0, 0], layer.raw_a)[0] == (0 if detached else gain)
    assert len(launches) == 9


def test_a_surrogate_gradient_is_fused_and_followed():
    class Spike(torch.autograd.Function):
        steepness = 1.0

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).to(x.dtype)

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (1 + Spike.steepness * ctx.saved_tensors[0].abs()) ** 2

    layer = Custom(lambda x, g, a: Spike.apply(x - g - a)).double()
    for Spike.steepness in 1.0, 5.0:
        assert layer.why_not_fused() is None
        assert_layer_matches_loop(layer, torch.randn(2, 4, 5, dtype=torch.float64))


def test_a_state_that_pools_over_units_streams():
    class Pooled(dn.Additive):
        def step(self, drive, state, p):
            return drive - p.beta * state.feedback, self.State(drive.mean(1, keepdim=True), drive)

    layer, drive = Pooled(), torch.rand(2, 4, 3)
    assert torch.equal(layer.stream(drive[:, 2:], layer.stream(drive[:, :2])[1])[0], layer(drive)[:, 2:])


def test_a_parameter_read_from_self_is_refused():
    class Misaligned(dn.Additive):
        def step(self, drive, state, p):
            return drive * self.beta, state

    with pytest.raises(TypeError, match=r"Use p\.beta"):
        Misaligned(channels=3)(torch.rand(2, 4, 3, 3, 3))


class Integrator(dn.Mechanism):
    """A leaky integrator that overwrites its drive, its state and its parameter."""

    class State(NamedTuple):
        voltage: torch.Tensor

    takes_signed_drive = True

    def __init__(self, **options):
        super().__init__(leak=dn.Fraction(0.5), gain=1.0, **options)

    def step(self, drive, state, p):
        voltage = state.voltage
        drive *= 2
        voltage *= p.leak
        voltage += drive.relu()
        return voltage, self.State(voltage)


@pytest.mark.parametrize("rectify", [True, False])
@pytest.mark.parametrize("learn", [True, False])
def test_a_step_that_works_in_place_overwrites_neither_earlier_responses_nor_the_input(rectify, learn):
    layer, drive = Integrator(rectify=rectify, learn=learn), torch.tensor([[1.0, 1.0, -1.0]])
    response = layer(drive)
    assert response.tolist() == [[2, 3, 1.5 if rectify else -0.5]]
    assert drive.tolist() == [[1, 1, -1]]
    if learn:
        assert torch.autograd.grad(response.sum(), layer.raw_leak)[0] == 6


def test_a_step_that_works_in_place_leaves_its_parameters_alone():
    layer = Integrator(learn=False)
    layer.__class__ = type("Doubling", (Integrator,), {"step": lambda self, x, state, p: (x * p.gain.mul_(2), state)})
    assert layer(torch.ones(1, 3)).tolist() == [[2, 2, 2]]
    assert layer.gain == 1


@pytest.mark.parametrize("remember", [lambda x: 0.5, lambda x: torch.stack([x, x]), lambda x: x.repeat(1, 2)])
def test_a_state_that_is_not_shaped_like_the_drive_is_explained(remember):
    wrong = type("Wrong", (Integrator,), {"step": lambda self, x, state, p: (x, self.State(remember(x)))})
    with pytest.raises(TypeError, match=r"shape of the drive, \[2, 4\]"):
        wrong()(torch.ones(2, 3, 4))


def test_a_derived_value_may_be_shared_by_the_channels_but_must_be_a_tensor():
    class Relative(Integrator):
        derived = ("mean",)

        def derive(self, p):
            return (p.gain.mean(),)

        def step(self, drive, state, p):
            return drive * p.gain / p.mean, state

    layer = Relative(channels=2)
    layer.gain = [1, 3]
    assert layer(torch.ones(1, 2, 2)).tolist() == [[[0.5, 1.5]] * 2]
    Relative.derive = lambda self, p: (p.gain.mean().item(),)
    with pytest.raises(TypeError, match="one tensor for each name"):
        layer(torch.ones(1, 2, 2))
