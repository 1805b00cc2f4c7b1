"""Additive and divisive adaptation follow the printed equations and their closed forms."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import divnorm as dn

drives = st.lists(st.floats(-1, 2), min_size=1, max_size=12)


def respond(layer, drive):
    return layer.double()(torch.tensor([drive], dtype=torch.float64))[0].tolist()


@given(drives, st.floats(0, 1, width=32), st.floats(-0.5, 5, width=32))
def test_additive_is_eqs_2_2_and_2_3(drive, alpha, beta):
    g, r = {-1: 0}, {-1: 0}
    for t, x in enumerate(drive):
        g[t] = alpha * g[t - 1] + (1 - alpha) * r[t - 1]
        r[t] = max(max(x, 0) - beta * g[t], 0)
    assert respond(dn.Additive(alpha, beta), drive) == pytest.approx([r[t] for t in range(len(drive))], abs=1e-9)


@pytest.mark.parametrize("exponent", [1, 2, 0.5, 1.3])
@pytest.mark.parametrize(("delay", "root"), [(2, True), (1, True), (1, False)])
@given(drive=drives)
def test_divisive_is_eqs_1_2_and_1_3(drive, exponent, delay, root):
    k, sigma, alpha = 0.75, 0.5, 0.25
    g, r = {-1: 0}, {-1: 0}
    for t, x in enumerate(drive):
        room = max(k - g[t - 1], 0)
        r[t] = (max(x, 0) * (math.sqrt(room) if root else room) / sigma) ** exponent
        g[t] = (1 - alpha) * g[t - 1] + alpha * r[t - delay + 1]
    layer = dn.Divisive(k, sigma, alpha, exponent=exponent, delay=delay, root=root)
    assert respond(layer, drive) == pytest.approx([r[t] for t in range(len(drive))], abs=1e-7)


@pytest.mark.parametrize("beta", [-0.5, 0, 1, 2.5])
def test_additive_settles_at_drive_over_one_plus_beta(beta):
    assert respond(dn.Additive(0.5, beta), [3.0] * 300)[-1] == pytest.approx(3 / (1 + beta))


def test_additive_oscillates_at_the_published_values():
    *_, before, last = respond(dn.Additive(0.43, 4.14), [1.0] * 300)
    assert abs(last - before) > 0.1


def test_an_adapter_is_subtracted_with_weight_alpha_times_one_minus_alpha_times_beta():
    assert respond(dn.Additive(0.43, 4.14), [1, 0, 5])[-1] == pytest.approx(5 - 0.43 * 0.57 * 4.14)


def test_divisive_with_exponent_2_settles_at_the_normalization_equation():
    layer = dn.Divisive(k=5, sigma=2, alpha=0.03, exponent=2)
    assert respond(layer, [3.0] * 2000)[-1] == pytest.approx(5 * 3**2 / (2**2 + 3**2))


@pytest.mark.parametrize("delay", [1, 2])
def test_a_divisive_response_first_acts_after_the_delay(delay):
    response = respond(dn.Divisive(delay=delay), [1.0] * 4)
    assert [x < response[0] for x in response].index(True) == delay


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("exponent", [1, 2, 0.5])
def test_a_unit_past_k_is_silent_alone_and_its_gradients_are_finite(dtype, exponent):
    layer = dn.Divisive(k=0.25, sigma=0.5, alpha=1.0, delay=1, exponent=exponent)
    drive = torch.tensor([[[5.0, 0.25, 0.01, 0.0]] * 4], dtype=dtype, requires_grad=True)  # one lands on K exactly
    for path in torch.enable_grad, dn.reference_loop:
        with path():
            response = layer(drive)
        assert response[0, 1, 0] == 0
        assert response[0, 1, 2] > 0
        assert all(g.isfinite().all() for g in torch.autograd.grad(response.sum(), [drive, *layer.parameters()]))


@pytest.mark.parametrize("make_layer", [dn.Additive, dn.Divisive])
def test_gradients_agree_with_finite_differences_to_second_order(make_layer):
    layer = make_layer(channels=3).double()
    names = [name for name, _ in layer.named_parameters()]

    def function(drive, *parameters):
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), drive)

    inputs = [0.3 * torch.rand(2, 5, 3, dtype=torch.float64).requires_grad_(), *layer.parameters()]
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)
