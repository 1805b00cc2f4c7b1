"""The copy that `dn.adapt` makes is whole and apart from the original, and the user's things stay as they were."""

import copy
import inspect
import random
import threading
import warnings
import weakref
from contextlib import nullcontext
from functools import partial, wraps
from types import MethodType

import numpy as np
import pytest
import torch
from helpers import assert_same
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import divnorm as dn
from divnorm import lab

GLOBAL = {}


def adapting(drive, alpha=0.6, beta=0.9):
    """Additive adaptation, written out."""
    feedback, responses = 0, [0]
    for frame in drive.unbind(1):
        feedback = alpha * feedback + (1 - alpha) * responses[-1]
        responses.append((frame.relu() - beta * feedback).relu())
    return torch.stack(responses[1:], 1)


def adapted(model, frames, **options):
    return dn.adapt(model, dn.Additive(0.6, 0.9), example=frames, **options)


class Two(nn.Module):
    """Two stages, of which the first is reached through `route`."""

    def __init__(self):
        super().__init__()
        self.a, self.first, self.b, self.second = nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 4), nn.ReLU()

    def route(self, x):
        return self.first(self.a(x))

    def forward(self, x):
        return self.second(self.b(self.route(x)))

    def expected(self, frames):
        return adapting(self.b(adapting(self.a(frames))))


@pytest.fixture
def frames():
    return torch.randn(2, 5, 3)


def by_lambda(model):
    model.route = lambda x: model.first(model.a(x))


def by_default_argument(model):
    model.route = lambda x, a=model.a, *, first=model.first: first(a(x))


def by_partial(model):
    model.route = partial(lambda a, x: model.first(a(x)), model.a)


def by_list(model):
    layers = [model.a, model.first]
    model.route = lambda x: layers[1](layers[0](x))


def by_wrapped_forward(model):
    inner = model.forward
    model.forward = wraps(inner)(lambda x: inner(x))


def by_method(model):
    a = model.a
    model.route = MethodType(lambda self, x: self.first(a(x)), model)


def by_weak_reference(model):
    reference = weakref.ref(model)
    model.route = lambda x: reference().first(reference().a(x))


def by_global(model):
    GLOBAL["model"] = model
    model.route = lambda x: GLOBAL["model"].first(GLOBAL["model"].a(x))


def by_hook(model):
    model.route = lambda x: x
    model.b.register_forward_pre_hook(lambda _, inputs: model.first(model.a(inputs[0])))


def by_direct_call(model):
    model.route = lambda x: model.first.forward(model.a.forward(x))


def by_patched_activation(model):
    plain = model.first.forward
    model.first.forward = lambda x: plain(x)


ROUTES = [value for name, value in list(globals().items()) if name.startswith("by_")]


@pytest.mark.parametrize("reroute", ROUTES)
def test_functions_in_the_copy_lead_to_the_copy(reroute, frames):
    model = Two()
    expected = model.expected(frames)
    reroute(model)
    attributes = [dict(vars(part)) for part in model.modules()]
    first = adapted(model, frames)
    for net in copy.deepcopy(first), first:
        assert first.model.a.weight.grad is None
        output = net(frames)
        output.sum().backward()
        assert_same([output], [expected], 1e-6)
        assert net.model.a.weight.grad.any()
    assert all(x.grad is None for x in model.parameters())
    assert [dict(vars(part)) for part in model.modules()] == attributes
    assert not any(part._forward_hooks for part in model.modules())


def test_compiled_parts_are_copied_and_adapted(frames):
    model = Two()
    net = adapted(nn.Sequential(torch.compile(model, backend="eager")), frames)
    with torch.compiler.set_stance("force_eager"):
        assert_same([net(frames)], [model.expected(frames)], 1e-6)


def test_a_hook_still_reports_to_its_list_and_a_hidden_layer_is_copied(frames):
    model, hidden, seen = Two(), nn.Linear(3, 3), []
    model.route = lambda x: model.first(model.a(hidden(x)))
    model.b.register_forward_hook(lambda *_: seen.append(model.training))
    net = adapted(model, frames).eval()
    seen.clear()
    net(frames).sum().backward()
    assert seen == [False]
    assert hidden.weight.grad is None


def test_a_module_called_both_ways_has_two_sites_and_can_be_recorded(frames):
    class Both(Two):
        def forward(self, x):
            return self.first.forward(self.b.forward(self.first(self.a(x))))

    model = Both()
    net = adapted(model, frames, after="first")
    assert list(net.mechanisms) == ["first#1", "first#2"]
    assert list(inspect.signature(net.model.first.forward).parameters) == ["input"]
    assert_same([net(frames)], [model.expected(frames)], 1e-6)
    assert_same([torch.tensor(dn.record(net, frames, "b")["b"].values)], [model.b(adapting(model.a(frames)))], 1e-6)
    assert "forward" not in vars(net.model.b)
    with pytest.raises(RuntimeError, match="outside its network"):
        net.model.first.forward(frames)


def test_what_cannot_be_separated_is_refused_by_name(frames):
    class CallsGlobal(Two):
        def route(self, x):
            return GLOBAL["model"].first(self.a(x))

    class ReadsGlobal(Two):
        def route(self, x):
            return self.first(x @ GLOBAL["model"].a.weight.T)

    class Singleton(nn.Linear):
        def __deepcopy__(self, memo):
            return self

    class Forgetful(nn.Linear):
        def __deepcopy__(self, memo):
            return nn.Linear(3, 5)

    class Cached(Two):
        def route(self, x):
            return self.first(x @ self.turned)

    shared, forgetful, locked, cached = Two(), Two(), Two(), Cached()
    shared.a, forgetful.a, locked.lock = Singleton(3, 5), Forgetful(3, 5), threading.Lock()
    cached.turned = cached.a.weight.T
    for GLOBAL["model"], message in [
        (CallsGlobal(), "calls the original's first"),
        (ReadsGlobal(), r"uses the original's a\.weight"),
        (shared, "shares a with it"),
        (forgetful, "does not give the original's output"),
        (locked, "cannot be copied.*lock"),
        (cached, "computed earlier"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            adapted(GLOBAL["model"], frames)


def test_a_chosen_module_that_cannot_be_reached_is_refused_by_name(frames):
    model = Two()
    model.auxiliary = nn.ReLU()
    with pytest.raises(ValueError, match="auxiliary did not run"):
        adapted(model, frames)
    attention = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    with pytest.raises(ValueError, match=r"self_attn\.out_proj did not run"):
        adapted(attention, torch.rand(1, 2, 3, 4), after=nn.Linear, rectify=False)
    if hasattr(torch.jit, "script"):  # torch 2.16 has none
        with warnings.catch_warnings(action="ignore"):
            model.auxiliary = torch.jit.script(nn.ReLU())
        with pytest.raises(ValueError, match="auxiliary is TorchScript"):
            adapted(model, frames)
    assert_same([adapted(model, frames, after=["first", "second"])(frames)], [model.expected(frames)], 1e-6)


@pytest.mark.parametrize(
    "reparametrize",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        partial(prune.l1_unstructured, name="weight", amount=4),
    ],
)
def test_computed_weights_train_in_the_copy_alone(reparametrize, frames):
    model = Two().eval()
    with warnings.catch_warnings(action="ignore"):
        reparametrize(model.a)
    expected = model.expected(frames)
    net = adapted(model, frames)
    net(frames).square().sum().backward()
    assert all(x.grad is None for x in model.parameters())
    gradients = torch.autograd.grad(expected.square().sum(), [*model.parameters()])
    assert_same([x.grad for x in net.model.parameters()], gradients, 1e-5)
    if parametrize.is_parametrized(model.a):
        parametrize.remove_parametrizations(net.model.a, "weight")
    assert_same([model.expected(frames), copy.deepcopy(net)(frames)], [expected] * 2, 1e-6)


def generators():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )


class Restless(nn.Module):
    """Draws noise from every global generator, and keeps count."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.calls, self.inputs = 0, []

    def forward(self, x):
        self.total += 1
        self.calls += 1
        self.inputs.append(len(x))
        return x + torch.rand_like(x) + np.random.rand() + random.random()


def test_models_modes_and_generators_stay_as_they_were(frames):
    model = nn.Sequential(nn.BatchNorm1d(3).eval().requires_grad_(False), Restless(), nn.Dropout(), nn.ReLU())
    before = generators()
    net = dn.adapt(model, lambda channels: dn.Additive(beta=torch.rand(channels), channels=channels), example=frames)
    for part in model, net.model:
        assert [x.training for x in part.modules()] == [True, False, True, True, True]
        assert (part[1].total, part[1].calls, part[1].inputs, part[0].weight.requires_grad) == (0, 0, [], False)
    one, two, again = (dn.record(net, frames, seed=seed)["3"].values for seed in (1, 2, 1))
    lab.receptive_fields(net, frames, {"all": np.s_[:]})
    assert generators() == before
    assert (one == again).all()
    assert (one != two).any()


def test_a_lazy_model_stays_lazy_and_inference_mode_does_no_harm(frames):
    model = nn.Sequential(nn.LazyLinear(4), nn.ReLU())
    with torch.inference_mode():
        net = adapted(model, frames)
    net(frames).sum().backward()
    assert model[0].has_uninitialized_params()
    assert net.model[0].weight.grad.any()


class Halving(nn.Module):
    def forward(self, x):
        return x.mul_(0.5)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("first", [nn.ReLU(inplace=True), Halving(), nn.Identity()])
def test_the_input_is_never_overwritten(first, gradients, frames):
    kept = frames.clone()
    layers = nn.Flatten(), first, nn.ReLU(inplace=True)
    with torch.set_grad_enabled(gradients):
        for net in adapted(nn.Sequential(*layers), frames), dn.Sequential(*layers, dn.Additive()):
            net(frames)
            dn.record(net, frames, reduce=lambda rows: rows.zero_())
    dn.record(lambda x: x.relu_(), frames)
    assert torch.equal(frames, kept)


@pytest.mark.parametrize("gradients", [False, True])
def test_only_a_module_that_wrote_to_its_input_has_the_response_put_there(gradients, frames):
    class Reusing(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.a, self.step = nn.Linear(3, 3), step

        def forward(self, x):
            drive = self.a(x).abs()
            return torch.stack([self.step(drive).clone(), drive], 1)

    passing = nn.ReLU()
    passing.forward = lambda x: x
    for step in nn.Identity(), nn.Dropout(inplace=True), passing, Halving():
        model = Reusing(step).eval()
        drive = model.a(frames).abs()
        expected = [adapting(drive / 2)] * 2 if isinstance(step, Halving) else [adapting(drive), drive]
        with torch.set_grad_enabled(gradients):
            assert_same(adapted(model, frames, after="step")(frames).unbind(2), expected, 1e-6)


def test_a_mechanism_or_a_module_can_be_replaced(frames):
    model = Two()
    net = adapted(model, frames)
    net.mechanisms["first"] = replacement = dn.Additive(0.3, 2.0, channels=5)
    net.model.second = nn.ReLU6()
    assert net.mechanisms["first"] is replacement
    assert any(x is replacement.raw_beta for x in net.parameters())
    assert_same([net(frames)], [adapting(model.b(adapting(model.a(frames), 0.3, 2.0)))], 1e-6)
    with pytest.raises(ValueError, match="has 7 channels, and first has 5"):
        net.mechanisms["first"] = dn.Lateral(7)
    with pytest.raises(TypeError, match="Expected a mechanism"):
        net.mechanisms["first"] = nn.ReLU()
    with pytest.raises(KeyError, match="The sites are first, second"):
        net.mechanisms["third"] = dn.Additive()
    with pytest.raises(TypeError, match="cannot be removed"):
        del net.mechanisms["first"]
    with pytest.raises(ValueError, match="rectify=False, and"):
        dn.adapt(model, dn.Additive(rectify=False), example=frames, rectify=True)


def test_two_sites_share_parameters_but_not_a_mechanism(frames):
    net = adapted(Two(), frames)
    first, second = net.mechanisms.values()
    with pytest.raises(ValueError, match="already follows"):
        net.mechanisms["second"] = first
    net.mechanisms["first"] = first
    second.raw_alpha = first.raw_alpha
    first.alpha = 0.25
    assert net.mechanisms["second"].alpha == 0.25


def test_each_network_has_notes_of_its_own(frames):
    for make in dn.Sequential, partial(adapted, Two(), frames):
        net = make()
        net.notes["x"] = 1
        assert (net.notes, copy.deepcopy(net).notes, make().notes) == ({"x": 1}, {"x": 1}, {})


def test_a_call_that_goes_missing_is_an_error(frames):
    class Skipping(Two):
        def forward(self, x, skip=False):
            return self.first(self.b(self.a(x) if skip else self.first(self.a(x))))

    with pytest.raises(RuntimeError, match="first runs less often"):
        adapted(Skipping(), frames, after="first")(frames, skip=True)


def test_a_lone_image_with_its_channels_last_gets_the_right_gradients():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4)).double().eval()
    video = torch.rand(1, 3, 2, 6, 6, dtype=torch.float64)
    net = adapted(model, video).double()
    expected = model[3](adapting(model[:2](video[0])[None])[0])
    net.model.to(memory_format=torch.channels_last)
    state, outputs = None, []
    for frame in video.split(1, 1):
        output, state = net.stream(frame, state)
        outputs.append(output[0])
    weights = torch.randn_like(expected)
    assert_same(
        torch.autograd.grad(torch.cat(outputs), [*net.model.parameters()], weights),
        torch.autograd.grad(expected, [*model.parameters()], weights),
        1e-6,
    )


@pytest.mark.parametrize("loop", [nullcontext, dn.reference_loop])
def test_a_model_that_writes_to_a_response_does_not_change_the_state(loop, frames):
    net = adapted(nn.Sequential(nn.ReLU(), Halving()), frames)
    state, outputs = None, []
    with torch.no_grad(), loop():
        for frame in frames.split(1, 1):
            output, state = net.stream(frame, state)
            outputs.append(output)
    assert_same([torch.cat(outputs, 1)], [adapting(frames) / 2], 1e-6)


def test_a_model_with_a_state_of_its_own_is_refused():
    class Leaky(nn.Module):
        voltage = 0

        def forward(self, x):
            self.voltage = 0.5 * self.voltage + x
            return self.voltage

    with pytest.raises(ValueError, match="keeps a state from one call to the next"):
        dn.adapt(nn.Sequential(Leaky(), nn.ReLU()), dn.Additive(), example=torch.rand(1, 4, 3))


def test_a_hooks_results_stay_shared_after_the_model_has_run_with_gradients():
    results = {}
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2))
    model[2].register_forward_hook(lambda module, inputs, output: results.update(last=output))
    frames = torch.rand(2, 4, 3)
    model(frames[0])
    output = dn.adapt(model, dn.Additive(), example=frames)(frames)
    assert torch.equal(results["last"], output.flatten(0, 1))

    weights = [model[0].weight.T]  # Used as a weight, such a tensor would train the original.
    model[0].forward = lambda x: x @ weights[0]
    with pytest.raises(ValueError, match="computed earlier"):
        dn.adapt(model, dn.Additive(), example=frames)


@pytest.mark.parametrize("source", [np.random.RandomState, np.random.default_rng, random.Random])
def test_a_model_may_draw_noise_from_a_generator_of_its_own(source):
    class Noisy(nn.ReLU):
        def forward(self, x):
            return super().forward(x + self.rng.random())

    model = Noisy()
    model.rng = source(0)
    frames = torch.zeros(1, 1, 3)
    first_draw = source(0).random()
    assert dn.adapt(model, dn.Additive(), example=frames)(frames).mean().item() == pytest.approx(first_draw)
    assert model.rng.random() == first_draw
