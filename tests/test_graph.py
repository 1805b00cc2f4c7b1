"""Third-order graphs, against quadrature, closed forms and known couplings."""

import json
import math
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import divnorm as dn
from divnorm.cli import main
from divnorm.spatial.graph.terms import TermProducts

TERMS = {"x": 0.5, ("y", "x"): -0.7, ("z", "z"): 0.4, ("x", "y", "z"): -1.5, ("y", "y", "z"): 0.6, ("x", "x", "x"): 0.3}
BASES = [
    dn.BaseMeasure(4),
    dn.BaseMeasure(4, 1.2, isotropic=True),
    dn.BaseMeasure(low=-1, high=1.5),
    dn.BaseMeasure(5, low=0),
]


def grid(base, axes):
    edges = torch.linspace(max(base.low, -3), min(base.high, 3), 61, dtype=torch.float64)
    return torch.cartesian_prod(*[(edges[1:] + edges[:-1]) / 2] * axes)


def log_density(points, base, beta):
    x, y, z = points.unbind(-1)
    energy = 0.5 * x - 0.7 * x * y + 0.4 * z**2 - 1.5 * x * y * z + 0.6 * y**2 * z + 0.3 * x**3
    sizes = (points.norm(dim=-1, keepdim=True) if base.isotropic else points.abs()) / base.scale
    return -beta * energy - (sizes.pow(base.power).sum(-1) if base.power else 0)


def moments(points):
    return torch.cat([points, points * points.roll(1, -1), points**2], -1)


@pytest.mark.parametrize("base", BASES, ids=str)
def test_samples_match_quadrature_with_and_without_conditioning(base):
    graph = dn.Graph("xyz", TERMS, base, beta=0.8)
    gates = torch.tensor([[0.1], [0.9]]).double()
    free = graph.sample(chains=64)
    conditional = graph.sample(chains=64, given={"z": gates})
    assert conditional.values.shape == (2, 1, 64, 250, 3)
    assert conditional.r_hat[..., 2].isnan().all()
    slices = [torch.cat([grid(base, 2), z.expand(3600, 1)], 1) for z in gates]
    for values, points in zip([free.values, *conditional.values[:, 0]], [grid(base, 3), *slices], strict=True):
        torch.testing.assert_close(graph.log_density(points), log_density(points, base, 0.8))
        by_chain = moments(values).mean(1)
        error = by_chain.mean(0) - log_density(points, base, 0.8).softmax(0) @ moments(points)
        assert (error.abs() < 4 * by_chain.std(0) / 8 + 1e-3).all()
    assert free.effective_draws.min() > 2000


def test_a_gaussian_with_scales_far_apart():
    graph = dn.Graph(2, {(0, 0): 5000, (1, 1): 0.02, (0, 1): -10, 0: -3})
    covariance = torch.tensor([[1e4, -10], [-10, 0.04]]).double().inverse()
    values = graph.sample(chains=64).values.flatten(0, 1)
    torch.testing.assert_close(values.T.cov(), covariance, rtol=0.08, atol=0)
    assert ((values.mean(0) - 3 * covariance[0]).abs() < 0.05 * values.std(0)).all()


def test_an_exponential_distribution():
    values = dn.Graph(np.int64(1), {np.int64(0): 2.0}, dn.BaseMeasure(low=0)).sample(chains=64).values
    assert [values.mean(), values.std()] == pytest.approx([0.5, 0.5], rel=0.05)


@given(st.integers(0, 1000))
def test_a_quadratic_graph_is_accepted_just_when_it_is_positive_definite(seed):
    matrix = np.random.default_rng(seed).normal(size=(5, 5))
    matrix = matrix + matrix.T + 5 * np.eye(5)
    terms = {(i, j): matrix[i, j] * (1 + (i != j)) for i in range(5) for j in range(i + 1)}
    with nullcontext() if np.linalg.eigvalsh(matrix)[0] > 0 else pytest.raises(ValueError, match="not positive"):
        dn.Graph(5, terms)


def test_a_long_gaussian_chain_and_a_data_frame():
    terms = {**{(i, i): 1.0 for i in range(30_000)}, **{(i, i + 1): -1.0 for i in range(29_999)}}
    assert dn.Graph(30_000, terms).energy(torch.ones(30_000)) == 1
    assert dn.Graph("xy", {"x": 1.0}, dn.BaseMeasure(4)).energy(pd.DataFrame({"y": [1.0], "x": [2.0]})) == 2


@pytest.mark.parametrize("base", BASES, ids=str)
def test_score_matching_recovers_the_couplings(base):
    points = grid(base, 3)
    data = points[log_density(points, base, 2).softmax(0).multinomial(100_000, replacement=True)]
    fitted = dn.Graph("xyz", list(TERMS), base, beta=2).fit(data)
    assert fitted.weights.tolist() == pytest.approx(list(TERMS.values()), abs=0.08)


@pytest.mark.parametrize(("scales", "offset"), [((1e9, 1e9), 1), ((1e-9, 1), 1), ((1e-5, 1e5), 1), ((1, 1), 1e4)])
def test_a_gaussian_is_fitted_in_any_units(scales, offset):
    data = (torch.randn(500, 1) + torch.randn(500, 2) + offset).double() * torch.tensor(scales)
    precision = data.T.cov(correction=0).inverse()
    expected = torch.cat([-precision @ data.mean(0), precision.diagonal() / 2, precision[0, 1:]])
    fitted = dn.Graph(2, [0, 1, (0, 0), (1, 1), (0, 1)]).fit(data)
    torch.testing.assert_close(fitted.weights, expected, rtol=1e-4, atol=0)


def test_a_large_sparse_graph_is_sampled_and_fitted():
    truth = {(i, (i + 1) % 100, (i + 7) % 100): math.sin(i) for i in range(100)}
    data = dn.Graph(100, truth, dn.BaseMeasure(4)).sample(400, chains=32).values
    error = dn.Graph(100, list(truth), dn.BaseMeasure(4)).fit(data).weights - torch.tensor(list(truth.values()))
    assert error.square().mean().sqrt() < 0.1
    chain = dn.Graph(200_000, {(0, 1, 199_999): 2.0}, dn.BaseMeasure(4))
    assert chain.energy(torch.ones(200_000)) == 2


@given(st.lists(st.lists(st.integers(0, 4), min_size=3, max_size=3), min_size=1, max_size=6))
def test_the_derivatives_are_those_of_autograd(index):
    index = torch.tensor(index).T
    x, v = (torch.randn(4, 1).double() for _ in range(2))
    weights = torch.randn(index.shape[1]).double()
    products = TermProducts(index, x)

    def energy(point):
        return TermProducts(index, point[:, None]).energy(weights)[0]

    gradient = torch.func.grad(energy)(x[:, 0])
    second_derivatives = torch.func.jacrev(torch.func.grad(energy))(x[:, 0]).diagonal()
    torch.testing.assert_close(products.gradient(weights)[:, 0], gradient)
    torch.testing.assert_close(products.sum_derivatives(v) @ weights, gradient @ v[:, 0])
    torch.testing.assert_close(products.sum_second_derivatives(v) @ weights, second_derivatives @ v[:, 0])


def test_a_given_gate_sets_a_coupling_and_the_graph_saves(tmp_path):
    dn.save(dn.Graph("xyz", TERMS, BASES[3], 2), tmp_path / "graph")
    graph = dn.load(tmp_path / "graph")
    assert (graph.base, graph.beta) == (BASES[3], 2)
    assert graph.couplings({"z": 2}) == {("x",): 0.5, ("x", "y"): -3.7, ("y", "y"): 1.2, ("x", "x", "x"): 0.3}
    with pytest.raises(dn.errors.ModelFileError, match="does not fit"):
        dn.load(tmp_path / "graph", into=dn.Graph("xyz", TERMS, BASES[0], 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dn.Graph("xyz", TERMS), "could not be normalized"),
        (lambda: dn.Graph("xyz", TERMS, dn.BaseMeasure(3)), "decays faster"),
        (lambda: dn.Graph("xyz", TERMS, dn.BaseMeasure(low=0)), "bounds low and high"),
        (lambda: dn.Graph("xy", {("x", "y"): 2.1}, dn.BaseMeasure(2)), "not positive definite"),
        (lambda: dn.Graph("xy", {("x", "x"): 1, "y": 1}), "not positive definite"),
        (lambda: dn.Graph("xy", [("x", "y"), ("y", "x")]), "only once"),
        (lambda: dn.Graph("xy", ["x"]).energy(pd.DataFrame({"y": [1.0], "X": [2.0]})), r"no column for \['x'\]"),
        (lambda: dn.Graph("xy", ["xy"]), "no variable called 'xy'"),
        (lambda: dn.Graph("xyz", TERMS, BASES[2]).sample(given={"z": 2}), "from -1 to 1.5"),
        (lambda: dn.Graph("xyz", TERMS, BASES[0]).fit(torch.full((9, 3), math.nan)), "must be finite"),
        (lambda: dn.Graph(3, [(0, 1)], dn.BaseMeasure(low=0, high=1)).fit(torch.eye(3)), "binary"),
        (lambda: dn.Graph("xyz", TERMS, BASES[0]).sample(10**9), "the limit is"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_transistor(tmp_path):
    assert main(["run", "transistor", "--out", str(tmp_path)]) == 0
    assert all(claim["holds"] for claim in json.loads((tmp_path / "claims.json").read_bytes()))


@pytest.mark.parametrize("off", [0, -1])
def test_a_binary_variable_is_refused_whatever_the_base_measure(off):
    points = np.random.default_rng(0).normal(size=(200, 3))
    points[:, 2] = np.where(points[:, 2] > 0, 1, off)
    with pytest.raises(ValueError, match="'z' takes only two values"):
        dn.Graph("xyz", list(TERMS), BASES[0]).fit(points)


def test_a_row_of_a_table_is_read_by_name():
    graph = dn.Graph("xyz", TERMS, BASES[0])
    row = pd.DataFrame({"z": [1.0], "y": [2.0], "x": [3.0]}).iloc[0]
    assert graph.energy(row) == graph.energy([3.0, 2.0, 1.0])
