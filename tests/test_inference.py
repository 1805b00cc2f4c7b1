"""Responses of the shipped models: their errors are honest, and they agree with NUTS."""

import numpy as np
import pytest
import torch
from references import reference

import divnorm as dn
from divnorm._bench import inference
from divnorm.spatial.third_order import mixers, nuts
from divnorm.stimuli import Grating, display

NAMES = ["gsm-bsds500", "mgsm-bsds500", "third-order-bsds500"]
GRATINGS = torch.stack([display(Grating(diameter=d, contrast=c)) for d in (3, 8, 21) for c in (0.003, 0.1, 1)])


@pytest.fixture(scope="module")
def model():
    return dn.load("third-order-bsds500")


@pytest.mark.parametrize("name", NAMES)
def test_column_0_is_vertical_and_the_others_follow(name):
    rates = dn.load(name).respond(torch.stack([display(Grating(orientation=x)) for x in (0, 45, 90, 135)]))
    assert (rates.argmax(1).tolist(), rates.dtype) == ([0, 1, 2, 3], torch.float32)
    assert dn.load(name).notes["command"].startswith("divnorm fit images")


@pytest.mark.parametrize("name", NAMES)
def test_a_blank_gives_zero_and_faint_input_grows_from_it_in_proportion(name):
    model = dn.load(name)
    assert not model.respond(torch.tensor([0, 0.37, 1]).view(3, 1, 1).expand(3, 21, 21)).any()
    faint = torch.stack([0.5 + c * Grating().modulation() for c in (1e-6, 1e-5)])
    low, high = model.respond(faint)[:, 0].tolist()
    assert 0 < high < 0.05 * model.response_scale
    assert high / low == pytest.approx(10, rel=0.1)


def test_a_response_is_the_amplitude_of_the_noise_averaged_posterior_mean():
    model = dn.load("mgsm-bsds500")
    for patch, rates in zip(GRATINGS[:4], model.respond(GRATINGS[:4], tolerance=0.003), strict=True):
        means = model.posterior_mean(model.filters.observe(patch.expand(20_000, 21, 21)))
        expected = means[:, :8].mean(0).view(4, 2).norm(dim=1).float()
        torch.testing.assert_close(rates, expected, rtol=0.01, atol=0.03 * model.response_scale)


def test_the_stated_error_is_met_and_is_the_scatter_between_seeds(model):
    runs = [model.estimate(GRATINGS, seed=seed) for seed in range(12)]
    values, errors = (torch.stack([x[i] for x in runs]) for i in (0, 1))
    allowed = (0.01 * values).clamp_min(0.005 * model.response_scale)
    assert (errors <= allowed).all()
    assert (values.std(0) < 1.3 * allowed[0]).all()
    assert 0.7 < (values.std(0) / errors.mean(0))[:, 0].median() < 1.3


def test_an_answer_is_seeded_and_does_not_depend_on_its_batch(model):
    together = model.respond(GRATINGS)
    assert torch.equal(together, model.respond(GRATINGS))
    torch.testing.assert_close(torch.cat([model.respond(x[None]) for x in GRATINGS]), together, rtol=1e-3, atol=1e-5)
    assert model.respond(GRATINGS[:0]).shape == (0, 4)


def test_the_callers_autocast_and_inference_mode_change_nothing(model):
    fresh = dn.load("third-order-bsds500")
    k = model.sample(200)
    with torch.inference_mode(), torch.autocast("cpu"):
        rates = fresh.respond(GRATINGS[-2:])
        with dn.reference_loop():  # two steps do not repay compiling
            fitted = dn.ThirdOrder(filters=model.filters).fit(k.clone(), steps=2)
    assert torch.equal(rates, model.respond(GRATINGS[-2:]))
    assert fitted.is_fitted
    assert not fresh.density().terms.log_scale.is_inference()


def test_the_likelihood_of_an_edge_has_its_stated_error(model):
    k = model.filters.observe((torch.arange(21) > 14).float().expand(1, 21, 21))
    errors = torch.cat([model.log_prob(k, seed=seed) for seed in range(30)]) - model.log_prob(k, tolerance=0.005)
    assert errors.square().mean().sqrt() < 0.06


def test_stiff_constant_gates_are_resolved_where_peaks_merge():
    model = dn.load("third-order-bsds500")
    model.gate_prior = torch.tensor([2.5, 0, 0, 0])
    model.coupling = torch.tensor([3.0, 10, 3, 10])
    responses = model.estimate(torch.stack([display(Grating(diameter=d / 2)) for d in range(8, 13)]))
    assert (responses.error[:, 0] < 0.01 * responses.value[:, 0]).all()


def test_the_shipped_model_treats_turned_and_mirrored_patches_alike(model):
    patches = 0.5 + 0.2 * torch.rand(3, 21, 21) * Grating(orientation=20).modulation()
    rates = model.respond(patches)
    torch.testing.assert_close(model.respond(patches.rot90(1, (1, 2))), rates[:, [2, 3, 0, 1]], rtol=0.04, atol=0.003)
    torch.testing.assert_close(model.respond(patches.flip(2)), rates[:, [0, 3, 2, 1]], rtol=0.04, atol=0.003)
    with pytest.raises(ValueError, match="symmetric=False"):
        dn.ThirdOrder([8, 20, 44], filters=model.filters).fit(model.sample(200))


def test_past_the_limit_on_draws_the_stimuli_are_named(model):
    patches = torch.cat([torch.ones(1, 21, 21), GRATINGS[-2:]])
    with pytest.raises(dn.errors.ConvergenceError, match="Stimuli 1, 2 did not") as error:
        model.respond(patches, tolerance=1e-6, absolute_tolerance=0, max_draws=100_000)
    assert error.value.stimuli == (1, 2)


def test_the_work_in_hand_does_not_grow_with_the_number_of_stimuli(model, launches):
    model.respond(GRATINGS[-1].expand(300, 21, 21))
    assert max(arguments["result"][0].numel() for _, arguments in launches) <= 1 << 16


def test_the_default_agrees_with_long_nuts_runs_of_an_independent_density(model):
    from divnorm._bench.numpyro_baseline import sampler

    extremes = model.filters.observe(torch.cat([GRATINGS[[0, 2, 8]], torch.ones(1, 21, 21), GRATINGS[8:].round()]))
    k = torch.cat([inference.stimuli(model)[::9], extremes])
    density = model.density()
    chains = sampler(density, warmup=100, draws=600, accept=0.85)
    forms = density.forms(model.split(k))
    starts = nuts.starting_points(density, forms, 8, 0)
    means = np.stack([chains(forms, starts[seed], seed).mean(1) for seed in range(8)])
    ours = (model.posterior_mean(k, tolerance=0.002) / k)[:, 0].numpy()
    error = np.hypot(means.std(0, ddof=1) / 8**0.5, 0.002 * ours)
    assert (abs(ours - means.mean(0)) < 4 * error).all()
    assert np.median(error / ours) < 0.005


def test_competing_patterns_of_gates_are_weighed_as_on_a_grid_over_all_of_them(model):
    """NUTS cannot check this, since it stays in the pattern where it starts."""
    patches = [display(Grating(diameter=d, contrast=c)) for d, c in ((3, 1), (5.5, 1), (7, 0.1), (8.75, 0.1))]
    k = model.filters.observe(torch.stack(patches))
    density = model.density()
    z = torch.cartesian_prod(*[torch.linspace(-6, 3.5, 36)] * 4).T[:, None, None]
    standard = mixers.standard_draws(5, z.shape[1:], torch.default_generator)
    for forms, gain in zip(density.forms(model.split(k)).T, model.posterior_mean(k) / k, strict=True):
        draws = mixers.draw_mixers(density, forms.view(-1, 1, 1, 1), z, standard)
        expected = draws.log_weight.flatten().double().softmax(0) @ (-draws.log_v[0]).exp().flatten().double()
        assert gain[0].item() == pytest.approx(expected.item(), rel=0.04)


@pytest.fixture(scope="module")
def posteriors(model):
    k = model.filters.observe(GRATINGS[-1:])
    return k, model.posterior(k, draws=2000), model.posterior(k, method="nuts", draws=80, warmup=50, chains=20)


def test_nuts_agrees_with_importance_sampling(model, posteriors):
    k, fast, slow = posteriors
    assert dict(slow.w.sizes) == {"chain": 20, "draw": 80, "stimulus": 1, "gate": 4}
    np.testing.assert_allclose(fast.g.mean("draw")[0], model.posterior_mean(k), rtol=0.04)
    by_chain = slow.v.mean("draw")
    expected = fast.v.mean(("chain", "draw"))
    assert (abs(by_chain.mean("chain") - expected) < 4 * by_chain.std("chain") / 20**0.5 + 0.01 * expected).all()
    np.testing.assert_allclose(slow.v.std(("chain", "draw")), fast.v.std(("chain", "draw")), rtol=0.15)


def test_arviz_reads_both_posteriors(posteriors):
    arviz = reference("arviz")
    _, fast, slow = posteriors
    assert slow.r_hat.item() == pytest.approx(
        float(arviz.rhat(np.log(slow[["v", "w"]])).to_dataarray().max()), abs=0.05
    )
    assert float(arviz.ess(fast).v.min()) > 1000
    difference = abs(slow.v.mean(("chain", "draw")) - fast.v.mean(("chain", "draw")))
    assert (difference < 4 * arviz.mcse(slow).v + 0.01 * fast.v.mean(("chain", "draw"))).all()


def test_nuts_responds_and_warns_of_short_chains(model):
    with pytest.warns(UserWarning, match="mixed poorly for stimuli 0"):
        slow = model.estimate(GRATINGS[-1:], method="nuts", draws=15, warmup=20, noise_pairs=2, gates=True)
    fast = model.estimate(GRATINGS[-1:], gates=True)
    torch.testing.assert_close(slow.value, fast.value, rtol=0.15, atol=0.005)
    torch.testing.assert_close(slow.gates, fast.gates, rtol=0, atol=0.15)
