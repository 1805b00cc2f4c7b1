"""The No-U-Turn sampler and the diagnostics of chains, against closed forms."""

import math

import pytest
import torch
from references import reference
from scipy import signal, special

from divnorm.spatial.mcmc import chain_diagnostics, run_nuts


def run(log_density, variables, targets=1, draws=100):
    start = torch.randn(variables, targets, 100, dtype=torch.float64)
    points, diverging = run_nuts(log_density, start, draws, 60, torch.default_generator)
    return points.permute(2, 1, 0, 3).flatten(2), diverging


def test_a_correlated_gaussian_with_unequal_scales():
    covariance = torch.tensor([[4, 0.32], [0.32, 0.04]], dtype=torch.float64)
    precision = covariance.inverse()
    [points], diverging = run(lambda x: -0.5 * torch.einsum("itc,ij,jtc->tc", x - 1, precision, x - 1), 2)
    torch.testing.assert_close(points.cov(), covariance, rtol=0.08, atol=0)
    assert ((points.mean(1) - 1).abs() < 0.06 * points.std(1)).all()
    assert not diverging.any()


def test_each_target_has_its_own_skewed_density():
    """The logarithm of a gamma variable has the digamma function as its mean, and the trigamma as its variance."""
    shapes = torch.tensor([1.0, 3.0, 50.0], dtype=torch.float64)
    points, _ = run(lambda x: (shapes[:, None] * x - x.exp()).sum(0), 2, targets=3)
    variances = torch.from_numpy(special.polygamma(1, shapes.numpy()))
    assert ((points.mean((1, 2)) - shapes.digamma()).abs() < 0.04 * variances.sqrt()).all()
    torch.testing.assert_close(points.var((1, 2)), variances, rtol=0.08, atol=0)


def test_a_cliff_is_reported_and_never_crossed():
    [points], diverging = run(
        lambda x: (-0.5 * x[0] ** 2).where(x[0] < 4.5, math.nan) - 1e9 * (x[0] - 4).relu(), 1, draws=400
    )
    assert diverging.any()
    assert points.max() < 4


def autoregressive(correlation):
    """Return [chains, draws], after the transient."""
    return torch.from_numpy(signal.lfilter([1], [1, -correlation], torch.randn(8, 5100).numpy())[:, 100:])


@pytest.mark.parametrize("correlation", [-0.3, 0, 0.8])
def test_the_effective_draws_of_an_autoregression(correlation):
    r_hat, effective = chain_diagnostics(autoregressive(correlation))
    assert r_hat.item() == pytest.approx(1, abs=0.005)
    assert effective.item() == pytest.approx(40_000 * (1 - correlation) / (1 + correlation), rel=0.12)


def test_r_hat_sees_chains_that_differ_and_chains_that_drift():
    """Sixteen halves with means of 1 and -1 have a variance of 16/15 between them."""
    noise = autoregressive(0)
    signs = torch.tensor([1.0, -1.0])
    for offsets in signs.repeat(4)[:, None], signs.repeat_interleave(2500):
        r_hat, effective = chain_diagnostics(noise + offsets)
        assert r_hat.item() == pytest.approx(math.sqrt(1 + 16 / 15), rel=0.02)
        assert effective < 30


def test_the_diagnostics_are_those_of_arviz():
    arviz = reference("arviz")
    draws = autoregressive(0.9)[:, :400]
    r_hat, effective = chain_diagnostics(draws)
    assert r_hat.item() == pytest.approx(float(arviz.rhat(draws.numpy(), method="split")), rel=1e-9)
    assert effective.item() == pytest.approx(float(arviz.ess(draws.numpy(), method="mean")), rel=0.02)
