"""Steps that mix units: the kernels are the reference loop, in every layout."""

import pytest
import torch
from helpers import assert_layer_matches_loop, assert_same, with_gradients
from hypothesis import given
from hypothesis import strategies as st

import divnorm as dn

FRAMES = st.lists(st.sampled_from([1, 2, 5, 9]), min_size=1, max_size=3)


def lateral(channels, **options):
    layer = dn.Lateral(channels, **options).double()
    torch.nn.init.normal_(layer.weight, std=0.5 / channels**0.5)
    return layer


def sequence(frame, channels_last=False, time=4):
    drive = torch.randn(3, time, *frame, dtype=torch.float64)
    return (drive.movedim(2, -1).contiguous().movedim(-1, 2) if channels_last else drive).requires_grad_()


@given(FRAMES, st.booleans(), st.sampled_from([2, -1]))
def test_lateral(frame, channels_last, axis):
    drive = sequence(frame, channels_last)
    assert_layer_matches_loop(lateral(drive.shape[axis], channel_dim=axis), drive)


@given(FRAMES, st.booleans(), st.sampled_from([2, -1]), st.sampled_from([(3, 1), (1, "all"), ("all", 5)]))
def test_pooled_divisive(frame, channels_last, axis, reach):
    drive = sequence(frame, channels_last)
    sigma = 5 + torch.rand(drive.shape[axis])
    layer = dn.PooledDivisive(
        20, sigma, space=reach[0], features=reach[1], delay=1, channels=len(sigma), channel_dim=axis
    )
    assert_layer_matches_loop(layer.double(), drive)


@pytest.mark.parametrize(("shape", "axis"), [((9, 7, 9, 11), 1), ((300, 19), 1), ((20, 30, 7), -1)])
def test_normalization(shape, axis, launches):
    layer = dn.Normalization(shape[axis], 0.5 + torch.rand(shape[axis]), 0.3, channel_dim=axis).double()
    assert_layer_matches_loop(layer, torch.randn(shape, dtype=torch.float64, requires_grad=True))
    assert len(launches) == 2


@pytest.mark.parametrize("make", [lambda: lateral(40, rectify=False), lambda: dn.PooledDivisive(20, 5).double()])
def test_streams_and_second_derivatives(make, launches):
    layer, drive = make(), sequence((40, 3, 3))

    def results():
        early, state = layer.stream(drive[:, :2])
        whole = torch.cat([early, layer.stream(drive[:, 2:], state)[0]], 1)
        slopes = torch.autograd.grad(layer(drive).square().sum(), [drive, *layer.parameters()], create_graph=True)
        sources = drive, *layer.parameters()
        return [*with_gradients(whole, *sources), *with_gradients(torch.cat([x.flatten() for x in slopes]), *sources)]

    fast = results()
    assert launches
    with dn.reference_loop():
        assert_same(fast, results())


def test_a_subclass_that_pools_in_its_own_way_is_obeyed():
    class Twice(dn.PooledDivisive):
        def pool(self, response):
            return super().pool(super().pool(response))

    assert Twice().why_not_fused()
    assert_layer_matches_loop(Twice(100, 10).double(), sequence((2, 5, 5)))
