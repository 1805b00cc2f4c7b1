"""A graph's sampler finds modes that lie far apart, and gives each its true weight."""

import pytest
import torch

import divnorm as dn
from divnorm.spatial.graph import modes

QUARTIC = dn.BaseMeasure(4)
FAR_WELL = {(0, 0): 16.0, (0, 0, 0): -9.0}


def by_quadrature(graph, reach):
    """Return points on a grid, and the probability of each."""
    low = max(graph.base.low, -reach)
    high = min(graph.base.high, reach)
    size = len(graph.variables)
    edges = torch.linspace(low, high, {1: 4001, 2: 301, 3: 121}[size], dtype=torch.float64)
    points = torch.cartesian_prod(*[(edges[1:] + edges[:-1]) / 2] * size).view(-1, size)
    return points, graph.log_density(points).detach().softmax(0)


CASES = {
    "all the mass is far from zero": (1, FAR_WELL, QUARTIC, 10),
    "the far mode has a quarter of it": (1, {(0, 0): 25.0, (0, 0, 0): -10.0, 0: 0.2}, QUARTIC, 10),
    "two equal wells": (1, {(0, 0): -20.0}, QUARTIC, 6),
    "two unequal wells": (1, {(0, 0): -20.0, 0: 0.2}, QUARTIC, 6),
    "a mode at each bound": (1, {0: 10.0, (0, 0): -1.0}, dn.BaseMeasure(low=0, high=10), 10),
    "a mode in a corner": (3, {0: 10.0, 1: 10.0, 2: 10.0, (0, 1, 2): -33.0}, dn.BaseMeasure(low=0, high=1), 1),
    "four modes on diagonals": (3, {(0, 0): 20, (1, 1): 20, (2, 2): 20, (0, 1, 2): -30, 0: -0.1}, QUARTIC, 6.5),
    "one bound": (2, {(0, 0): 1, (1, 1): 1, (0, 1): 10, 0: -10, 1: -10.1}, dn.BaseMeasure(low=0), 9),
}


@pytest.mark.parametrize(("size", "terms", "base", "reach"), CASES.values(), ids=CASES)
def test_the_moments_are_those_of_quadrature(size, terms, base, reach):
    graph = dn.Graph(size, terms, base)
    points, probabilities = by_quadrature(graph, reach)
    samples = graph.sample()
    assert samples.r_hat.max() < 1.05
    for power in 1, 2:
        mean = probabilities @ points**power
        by_chain = (samples.values**power).mean(1)
        deviation = (probabilities @ (points**power - mean).square()).sqrt()
        assert ((by_chain.mean(0) - mean).abs() < 0.2 * deviation).all()


def test_one_chain_finds_the_dominant_mode_too():
    graph = dn.Graph(1, FAR_WELL, QUARTIC)
    points, probabilities = by_quadrature(graph, 10)
    values = graph.sample(chains=1).values
    assert values.shape == (1, 250, 1)
    assert values.mean().item() == pytest.approx((probabilities @ points).item(), abs=0.03)


def test_each_given_value_has_its_own_modes():
    graph = dn.Graph("xz", {("x", "x"): -20.0, ("x", "z"): 1.0}, QUARTIC)
    z = torch.tensor([-3.0, 0.1, 300.0], dtype=torch.float64)
    x = torch.linspace(-8, 8, 4001, dtype=torch.float64)
    expected = (20 * x**2 - x**4 - z[:, None] * x).softmax(1) @ x
    means = graph.sample(given={"z": z}).values[..., 0].mean((1, 2))
    assert ((means - expected).abs() < torch.tensor([0.02, 0.5, 0.02])).all()


def test_every_one_of_many_variables_finds_its_dominant_mode():
    graph = dn.Graph(12, {(i,) * len(term): weight for i in range(12) for term, weight in FAR_WELL.items()}, QUARTIC)
    points, probabilities = by_quadrature(dn.Graph(1, FAR_WELL, QUARTIC), 10)
    torch.testing.assert_close(
        graph.sample().values.mean((0, 1)), (probabilities @ points).expand(12), atol=0.02, rtol=0
    )


def test_modes_that_tempering_cannot_join_are_an_error(monkeypatch):
    monkeypatch.setattr(modes, "_tempering_powers", lambda depth, free: torch.tensor([[1, 0.9]], dtype=torch.float64))
    graph = dn.Graph(1, {(0, 0): -20.0}, QUARTIC)
    with pytest.raises(dn.errors.ConvergenceError, match="stay in different modes"):
        graph.sample()
    with pytest.warns(UserWarning, match="mixed poorly"):
        assert graph.sample(50).r_hat > 2


def test_a_mode_too_far_to_search_for_is_refused():
    with pytest.raises(ValueError, match="too far out"):
        dn.Graph(1, {(0, 0): 9.0, (0, 0, 0): -2.0}, dn.BaseMeasure(3.01)).sample()
