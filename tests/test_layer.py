"""A bare mechanism on the kernels is the loop, and behaves like any torch module."""

import copy
import pickle

import pytest
import torch
from helpers import assert_layer_matches_loop, assert_same, with_gradients
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import divnorm as dn


@pytest.fixture(params=[dn.Additive, dn.Divisive], scope="module")
def make_layer(request):
    return request.param


def drive_of(*shape, dtype=torch.float64):
    return (0.3 * torch.randn(shape, dtype=dtype)).requires_grad_()


@given(shape=st.lists(st.integers(1, 7), min_size=2, max_size=6), data=st.data())
def test_any_shape_and_layout_matches_the_loop(make_layer, shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    axis = data.draw(st.sampled_from([None, *range(2, len(shape))]))
    drive = drive_of(*(shape[i] for i in order)).permute(*(order.index(i) for i in range(len(shape))))
    layer = make_layer(channels=axis and shape[axis], channel_dim=axis or 2).double()
    layer.alpha = torch.rand_like(layer.alpha)
    assert_layer_matches_loop(layer, drive)


@pytest.mark.parametrize("shape", [(3, 9, 32, 13, 11), (1, 700, 2100), (5, 3, 4096), (3000, 6, 3)])
def test_work_split_over_tiles_and_threads_matches_the_loop(shape, launches, two_threads):
    assert_layer_matches_loop(dn.Additive(channels=shape[2]).double(), drive_of(*shape))
    assert [name for name, _ in launches] == ["kernels.forward", "kernels.backward"]


def test_each_channel_has_its_own_parameters():
    tokens, betas = drive_of(2, 5, 4, 3), [0.0, 1.0, 2.0]
    response = dn.Additive(beta=betas, channels=3, channel_dim=-1)(tokens)
    assert_same(response.unbind(-1), [dn.Additive(beta=b)(tokens[..., c]) for c, b in enumerate(betas)])


def test_float32_parameter_gradients_are_accurate_over_millions_of_units():
    layer, unit = dn.Additive(0.75, 0.5), torch.tensor([[[0.7], [0.9], [0.8]]])
    one, many = (
        torch.autograd.grad(layer(x).sum(), [*layer.parameters()]) for x in (unit, unit.expand(2, 3, 3_000_000))
    )
    assert_same(many, [6e6 * gradient for gradient in one], 1e-6)


@given(cuts=st.lists(st.integers(0, 9), max_size=3))
def test_chunks_match_the_whole_in_value_and_gradient(make_layer, cuts):
    layer, drive = make_layer().double(), drive_of(2, 9, 5)
    state, parts = None, []
    for chunk in drive.tensor_split(sorted(cuts), 1):
        response, state = layer.stream(chunk, state)
        parts.append(response)
    assert state._fields == ("feedback", "response")
    whole = with_gradients(layer(drive), drive, *layer.parameters())
    assert_same(with_gradients(torch.cat(parts, 1), drive, *layer.parameters()), whole)


def test_the_state_has_the_gradient_of_the_loop_until_it_is_detached(make_layer):
    layer, drive = make_layer().double(), drive_of(2, 4, 5)
    state = layer.stream(drive)[1]
    with dn.reference_loop():
        assert_same(with_gradients(state.feedback, drive), with_gradients(layer.stream(drive)[1].feedback, drive))
    assert type(dn.detach(state)) is make_layer.State
    assert not any(x.requires_grad for x in dn.detach(state))


def test_nan_reaches_only_its_own_unit_and_its_future(make_layer):
    drive = torch.rand(2, 6, 40)
    drive[0, 2, 7] = torch.nan
    response = make_layer()(drive)
    assert response[0, [2, 4, 5], 7].isnan().all()
    response[0, 2:, 7] = 0
    assert response.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_its_type_and_a_float32_state(make_layer, dtype):
    layer, drive = make_layer(), drive_of(2, 30, 20, dtype=dtype)
    with torch.autocast("cpu", dtype):
        response, state = layer.stream(drive)
    assert state.feedback.dtype == torch.float32
    assert torch.equal(response, layer(drive.float()).to(dtype))


def test_whole_numbers_and_empty_input(make_layer):
    assert torch.equal(make_layer()(torch.ones(1, 4, dtype=torch.int64)), make_layer()(torch.ones(1, 4)))
    for shape in (0, 3, 2), (2, 0, 2), (2, 3, 0):
        assert make_layer()(torch.ones(shape)).shape == shape


def test_copies_are_equal_and_independent(make_layer):
    layer, drive = make_layer(alpha=[0.2, 0.9], channels=2), torch.rand(3, 5, 2)
    expected, restored = layer(drive), make_layer(channels=2)
    restored.load_state_dict(layer.state_dict())
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), restored]
    layer.alpha = 0
    assert all(torch.equal(twin(drive), expected) for twin in copies)


def test_autograd_features(make_layer):
    layer, drive = make_layer().double(), drive_of(2, 4, 3)
    expected = with_gradients(layer(drive), drive)
    assert_same(with_gradients(checkpoint(layer, drive, use_reentrant=False), drive), expected)
    assert_same(with_gradients(layer(drive).mul_(1), drive), expected)
    assert_same([torch.vmap(layer)(drive[None])[0]], expected[:1])
    assert_same([torch.func.grad(lambda x: layer(x).sum())(drive)], torch.autograd.grad(layer(drive).sum(), drive))
    with torch.inference_mode():
        assert_same([layer(drive)], expected[:1])


def test_changing_the_drive_before_backward_is_caught():
    drive = drive_of(2, 4, 3) * 1
    response = dn.Additive()(drive)
    drive += 1
    with pytest.raises(RuntimeError, match="inplace"):
        response.sum().backward()


def test_a_device_without_kernels_runs_the_loop():
    assert dn.Divisive().to("meta")(torch.empty(2, 3, 5, device="meta")).shape == (2, 3, 5)


def test_a_batch_of_images_is_refused():
    with pytest.raises(ValueError, match=r"dn\.Sequential"):
        nn.Sequential(nn.Conv2d(1, 2, 3), dn.Additive())(torch.rand(2, 1, 5, 5))
    with pytest.raises(ValueError, match=r"dn\.Sequential"):
        dn.Additive().stream(torch.rand(2, 1, 5, 5))


def test_other_mistakes_are_named():
    layer = dn.Additive(channels=3)
    with pytest.raises(ValueError, match="3 channels on axis 2"):
        layer(torch.rand(2, 5, 1))
    with pytest.raises(ValueError, match=r"x\[None\]"):
        layer(torch.rand(5))
    with pytest.raises(ValueError, match="state=None"):
        layer.stream(torch.rand(1, 5, 3), layer.stream(torch.rand(2, 5, 3))[1])
    with pytest.raises(TypeError, match=r"Additive\.State"):
        layer.stream(torch.rand(1, 5, 3), torch.zeros(1, 3))


def test_one_samples_state_can_be_reset(make_layer):
    layer, drive = make_layer(), torch.rand(2, 3, 4)
    state = layer.stream(drive)[1]
    for field in state:
        field[0] = 0
    assert torch.equal(layer.stream(drive, state)[0][0], layer(drive)[0])


def test_lone_small_frames_need_no_launch_and_match_the_whole(monkeypatch, launches):
    monkeypatch.setattr("divnorm.temporal.dispatch.MAX_LOOP_UNITS", 100)
    layer, drive, state, responses = dn.Divisive(), torch.rand(2, 6, 5), None, []
    for frame in drive.split(1, 1):
        response, state = layer.stream(frame, state)
        responses.append(response)
    assert not launches
    torch.testing.assert_close(torch.cat(responses, 1), layer(drive))
