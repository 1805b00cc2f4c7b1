"""Parameters stay in range, and are read and set by their natural values."""

import pytest
import torch

import divnorm as dn


def test_values_are_read_and_set_as_they_are():
    layer = dn.Divisive(k=5, sigma=0.25, alpha=1, channels=2)
    assert (layer.k.tolist(), layer.sigma.tolist(), layer.alpha.tolist()) == ([5, 5], [0.25, 0.25], [1, 1])
    parameters = list(layer.parameters())
    layer.alpha, layer.k = [0, 0.5], torch.tensor(2.0)
    assert (layer.alpha.tolist(), layer.k.tolist()) == ([0, 0.5], [2, 2])
    assert all(a is b for a, b in zip(parameters, layer.parameters(), strict=True))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop])
@pytest.mark.parametrize("direction", [-1, 1])
@pytest.mark.parametrize("rate", [0.05, 7.3])
def test_no_optimizer_leaves_the_ranges(optimizer, direction, rate):
    layer = dn.Divisive()
    steps = optimizer(layer.parameters(), lr=rate)
    for _ in range(40):
        steps.zero_grad()
        (direction * (layer.k + layer.sigma + layer.alpha)).backward()
        steps.step()
        assert 0 <= layer.alpha <= 1
        assert min(layer.k, layer.sigma) > 0


@pytest.mark.parametrize("start", [0.0, 0.3, 1.0])
def test_learning_is_as_fast_as_without_a_constraint_even_from_an_end(start):
    layer = dn.Additive(alpha=start)
    (layer.alpha - 0.5).square().backward()
    torch.optim.SGD([layer.raw_alpha], lr=0.5).step()
    assert layer.alpha.item() == pytest.approx(0.5)


@pytest.mark.parametrize(("learn", "learned"), [(True, 2), (False, 0), (["beta"], 1), ("alpha", 1)])
def test_fixed_parameters_are_saved_but_not_given_to_an_optimizer(learn, learned):
    layer = dn.Additive(learn=learn).requires_grad_(True)
    assert len(list(layer.parameters())) == learned
    assert set(layer.state_dict()) == {"raw_alpha", "raw_beta"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dn.Additive(alpha=1.1), "alpha must be between 0 and 1"),
        (lambda: dn.Additive(beta=float("nan")), "beta must be finite"),
        (lambda: dn.Divisive(sigma=0), "sigma must be positive"),
        (lambda: dn.Divisive(delay=3), "delay must be 1 or 2"),
        (lambda: dn.Divisive(exponent=0), "exponent must be positive"),
        (lambda: dn.Additive(alpha=[0.1, 0.2], channels=3), "one for each channel"),
        (lambda: dn.Additive(channels=0), "channels must be"),
        (lambda: dn.Additive(learn=["gamma"]), "Cannot learn"),
        (lambda: setattr(dn.Divisive(), "k", -1), "k must be positive"),
    ],
)
def test_bad_values_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("exponent", [0.5, 0.3, 2, torch.tensor(0.3, requires_grad=True)])
def test_a_safe_power_is_a_power_with_a_gradient_of_zero_at_zero(exponent):
    base = torch.tensor([0.0, 0.25, 3.0], requires_grad=True)
    raised = dn.safe_power(base, exponent)
    torch.testing.assert_close(raised, base**exponent)
    gradient = torch.autograd.grad(raised.sum(), base)[0]
    assert gradient[0] == 0
    torch.testing.assert_close(gradient[1:], exponent * base[1:] ** (exponent - 1))
