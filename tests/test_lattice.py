"""The lattice and the model of Reynolds and Heeger, against NUTS, closed forms and known parameters."""

import numpy as np
import pytest
import torch
from scipy import linalg, ndimage, stats
from torch.nn import functional

import divnorm as dn
from divnorm.spatial.lattice import convergence, sites
from divnorm.spatial.lattice.density import ConditionalPrior, LatticeParameters, WhitenedBasis, attention_cost
from divnorm.spatial.lattice.fitting import fit_parameters
from divnorm.spatial.lattice.sampler import GibbsSampler
from divnorm.stimuli.displays import gabor


@pytest.fixture(scope="module")
def lattice():
    return dn.load("lattice-bsds500")


@pytest.fixture(scope="module")
def photograph():
    return dn.stimuli.read_image(dn.stimuli.sample_photographs()[5])


def test_a_site_holds_the_centre_filters_at_four_positions(lattice, photograph):
    image = photograph[100:160, 200:248]
    k = sites.coefficients(lattice.filters, image[None])[0]
    noise = torch.randn(4000, 24, 24)
    for place, (y, x) in enumerate([(25, 19), (25, 22), (28, 19), (28, 22)]):
        expected = lattice.filters(image[None, y - 10 : y + 11, x - 10 : x + 11])[0, :8].float()
        torch.testing.assert_close(k[place::4, :, 4, 3].T.flatten(), expected)
        torch.testing.assert_close(sites.amplitudes(k)[:, y // 3, x // 3], expected.view(4, 2).norm(dim=1))
    drawn = sites.coefficients(lattice.filters, noise)[:, :, 1, 1, 2]
    expected = sites.noise_covariance(lattice.filters)[1] / lattice.filters.noise**2
    torch.testing.assert_close(drawn.T.cov(), expected.float(), atol=0.08, rtol=0)


def by_nuts(lattice, image, cue, cost):
    """Return posterior means by NumPyro's NUTS on the model as documented, with every gate as a variable."""
    import jax
    import jax.numpy as jnp
    from numpyro.infer.hmc import hmc

    k = sites.coefficients(lattice.filters, image[None])[0].permute(1, 2, 3, 0).numpy()
    covariance = lattice.covariance.numpy()
    noise = sites.noise_covariance(lattice.filters).numpy()
    # In these coordinates the noise is white and the covariance is diagonal.
    variances, bases = map(np.stack, zip(*map(linalg.eigh, covariance, noise), strict=True))
    variances = variances[:, None, None]
    y = np.einsum("oji,orcj->orci", bases, k)
    power, confinement = lattice.mixer_prior.numpy()[:, [0, 1, 0, 1], None, None]

    def model(free):
        """Return the potential of unbounded variables, with their Jacobians, and what they stand for."""
        u = free["u"]
        inferred = jax.nn.sigmoid(free["a"])
        variables = {"u": u, "attention": (a := cue + inferred)}
        total = jnp.exp(2 * u)[..., None] * variances + 1
        log_density = (power * u - confinement * jnp.exp(2 * u) - cost * inferred).sum()
        log_density += (jax.nn.log_sigmoid(free["a"]) + jax.nn.log_sigmoid(-free["a"])).sum()
        log_density -= ((y**2 + 1) / total + jnp.log(total)).sum() / 2
        for name, axis, gate_types in ("gate_right", 2, [1, 2, 0, 2]), ("gate_below", 1, [0, 2, 1, 2]):
            shape, rate, floor = lattice.gate_prior.numpy()[:, gate_types, None, None]
            w = jnp.exp(free[name])
            log_density += (shape * free[name] - rate * w).sum()
            w = w + shape / rate * (floor + jnp.delete(a, 0, axis) - jnp.diff(a, axis=axis) / 2)
            log_density -= (w * jnp.diff(u, axis=axis) ** 2).sum() / 2
            variables[name] = w * rate / shape
        return -log_density, variables

    @jax.jit
    def run(free):
        start, step = hmc(lambda free: model(free)[0], algo="NUTS")
        state = start(free, 300, max_tree_depth=6, rng_key=jax.random.PRNGKey(0))
        return jax.lax.scan(lambda now, _: ((then := step(now)), model(then.z)[1]), state, length=1800)[1]

    zeros = np.zeros(k.shape[:3], np.float32)
    start = {"u": zeros - 3, "a": zeros, "gate_right": zeros[..., 1:], "gate_below": zeros[:, 1:]}
    draws = {name: np.array(x)[300:] for name, x in run(start).items()}
    v = np.exp(draws["u"])[..., None, None]
    covariance, noise = covariance[:, None, None], noise[:, None, None]
    draws["g"] = (v * covariance @ np.linalg.solve(v**2 * covariance + noise, k[..., None]))[..., 0].astype(np.float32)
    return {name: x.mean(0) for name, x in draws.items()}


def test_inference_agrees_with_nuts_on_a_small_lattice(lattice, photograph):
    image = photograph[400:412, 283:301]
    rows = sites.centres(12)
    columns = sites.centres(18)
    cue = dn.Cue(x=3, width=5, strength=0.3)
    relevance = dn.Cue(orientation=0)
    cued, relevant = (x.field((0, 45, 90, 135), rows, columns) for x in (cue, relevance))
    cost = attention_cost(sites.coefficients(lattice.filters, image[None]), lattice.filters.noise, relevant)[0]
    exact = by_nuts(lattice, image, cued.numpy(), cost.numpy())
    ours = lattice.infer(image, cue=cue, relevance=relevance, sweeps=400, chains=32)

    np.testing.assert_allclose(ours.response, sites.amplitudes(torch.tensor(exact["g"]).permute(3, 0, 1, 2)), rtol=0.04)
    np.testing.assert_allclose(np.log(ours.mixer), exact["u"], atol=0.05)
    np.testing.assert_allclose(ours.attention, exact["attention"], atol=0.03)
    np.testing.assert_allclose(ours.gate_right[..., :-1], exact["gate_right"], atol=0.1)
    np.testing.assert_allclose(ours.gate_below[:, :-1], exact["gate_below"], atol=0.1)
    assert ours.gate_right[..., -1].isnull().all()
    assert ours.attention.min() < 0.05 < 0.8 < ours.attention.max()


def test_the_reported_error_is_the_scatter_between_seeds(lattice, photograph):
    runs = [lattice.infer(photograph[150:210, 230:290], seed=seed) for seed in range(6)]
    scatter = np.std([run.response for run in runs], 0, ddof=1)
    ratio = np.sqrt(np.mean([run.error**2 for run in runs]) / np.mean(scatter**2))
    assert 0.8 < ratio < 1.25
    assert np.median(scatter / runs[0].response) < 0.02


def test_a_faint_stimulus_on_a_blank_has_converged(lattice):
    images = 0.5 + torch.tensor([0.0015, 0.005])[:, None, None] * gabor(42, 20.5, 20.5, 3.0)
    for cue in None, dn.Cue(20.5, 20.5, 30):
        runs = lattice.infer(images, cue=cue), lattice.infer(images, cue=cue, sweeps=600, chains=16, seed=1)
        short, long = (run.sel(orientation=0, y=19, x=19) for run in runs)
        assert (short.error < 0.05 * short.response).all()
        assert (abs(short.response - long.response) < 0.03 * long.response + 3 * short.error).all()
        np.testing.assert_allclose(short.response, long.response, rtol=0.2)


def test_a_cued_stimulus_near_threshold_gets_what_a_long_run_of_single_moves_gets(lattice, monkeypatch):
    image = 0.5 + 0.005 * gabor(78, 38.5, 38.5, 3.0)
    cue = dn.Cue(38.5, 38.5, 30)
    default = lattice.respond(image, cue=cue)
    monkeypatch.setattr(convergence, "_NEGLIGIBLE_ENERGY", float("inf"))
    assert default[0].item() == pytest.approx(lattice.respond(image, cue=cue, sweeps=3000)[0].item(), rel=0.02)


def test_only_a_region_about_a_faint_stimulus_gets_the_longer_sampling(lattice, monkeypatch):
    image = 0.5 + 0.004 * gabor(300, 182.5, 14.5, 3.0)[:30]
    cue = dn.Cue(182.5, 14.5, 30)
    shapes = []
    average = GibbsSampler.average
    monkeypatch.setattr(
        GibbsSampler, "average", lambda self, sweeps: shapes.append(self.shape) or average(self, sweeps)
    )
    default = lattice.infer(image, cue=cue)
    assert shapes[0] == (5, 50)
    assert 21 <= shapes[1][1] < 30
    whole = lattice.infer(image, cue=cue, sweeps=800, seed=1)
    assert (abs(default.response - whole.response) < 0.02 + 3 * (default.error + whole.error)).all()
    assert default.response.max() == pytest.approx(whole.response.max().item(), rel=0.02)
    assert default.gate_right.isnull().equals(whole.gate_right.isnull())
    np.testing.assert_allclose(default.attention, whole.attention, atol=1e-4)


def test_shifts_of_blocks_leave_the_posterior_as_it_is(lattice):
    """With so few sites, single moves reach the posterior too."""
    parameters = LatticeParameters(lattice.covariance, lattice.gate_prior, lattice.mixer_prior)
    basis = WhitenedBasis.from_covariances(lattice.covariance, sites.noise_covariance(lattice.filters))
    squares = 1 + 3 * torch.rand(1, 8, 4, 3, 3)
    start = torch.full((1, 200, 4, 3, 3), -6.7)
    moments = []
    for shift_blocks in False, True:
        chains = GibbsSampler(parameters, basis, squares, start, torch.default_generator, shift_blocks=shift_blocks)
        chains.average(150)
        u = torch.stack([chains.average(1).u for _ in range(150)])
        moments.append(torch.stack([u.mean(), u.mean((-1, -2)).std(), u.diff().std()]))
    torch.testing.assert_close(*moments, atol=0.01, rtol=0)


def test_an_image_that_does_not_settle_is_named(lattice, photograph, monkeypatch):
    monkeypatch.setattr(convergence, "_LEVELS", 2)
    monkeypatch.setattr(convergence, "_TOLERANCE_NEAR_THRESHOLD", 1e-4)
    images = torch.stack([photograph[200:230, 200:230], 0.5 + 0.001 * gabor(30, 14.5, 14.5, 3.0)])
    with pytest.raises(dn.errors.ConvergenceError, match=r"images \[1\] did not settle"):
        lattice.infer(images)


@pytest.mark.parametrize("angle", [0, 15, 22.5, 100])
def test_relevance_finds_any_orientation(lattice, angle):
    image = 0.5 + 0.3 * gabor(60, torch.tensor([14.5, 44.5]), 26.5, 4.0, orientation=angle + torch.tensor([0, 90])).sum(
        0
    )
    attention = (
        lattice.infer(image, relevance=dn.Cue(orientation=angle), sweeps=200).attention.max("orientation").sel(row=26.5)
    )
    assert attention.sel(column=14.5) > 0.7 > 0.1 > attention.sel(column=44.5)


def test_the_kernel_is_the_plain_code_and_images_do_not_affect_each_other(lattice, photograph):
    images = photograph[200:230].unfold(1, 41, 100).movedim(1, 0)
    together = lattice.infer(images, sweeps=4)
    with dn.reference_loop():
        alone = lattice.infer(images[2], sweeps=4)
    assert together.response.shape == (5, 4, 10, 12)
    assert np.isclose(together.response[2], alone.response, rtol=1e-3).mean() > 0.98


def test_a_blank_gives_zero_and_a_surround_suppresses(lattice):
    assert (lattice.infer(torch.full((12, 12), 0.3), sweeps=4).response == 0).all()
    sizes = dn.lab.size_tuning(lattice, diameters=(6, 21), contrasts=(1.0,))
    assert sizes[0, 1] < 0.9 * sizes[0, 0]


def test_a_cue_acts_only_at_its_place_and_orientation(lattice):
    image = 0.5 + 0.3 * gabor(96, torch.tensor([20.5, 74.5]), 44.5, 4.0).sum(0)

    def response(cue):
        return lattice.infer(image, cue=cue, sweeps=200).response.sel(orientation=0, y=43, x=[19, 73]).values

    neutral = response(None)

    def rise(cue):
        return response(cue) / neutral

    assert rise(dn.Cue(20, 44, 8)).tolist() == [pytest.approx(2, abs=0.7), pytest.approx(1, abs=0.04)]
    assert (rise(dn.Cue(orientation=180)) > 1.3).all()
    assert rise([dn.Cue(20, 44, 8, orientation=90)]) == pytest.approx(1, abs=0.04)


def test_inferred_attention_is_a_truncated_exponential():
    prior = ConditionalPrior(
        torch.ones(4, 1), torch.zeros(()), torch.tensor([1.0] * 4 + [2.0] * 4 + [0.0] * 6)[:, None]
    )
    uniform = torch.linspace(0.01, 0.99, 9)
    for cost, rate in (3.0, 5), (-9.0, -7):
        drawn = prior.draw_attention(torch.tensor(cost), torch.zeros(1, 1), uniform)
        expected = stats.truncexpon.ppf(uniform, abs(rate), scale=1 / abs(rate))
        np.testing.assert_allclose(drawn, expected if rate > 0 else 1 - expected, atol=1e-5)


def test_fitting_recovers_known_parameters(lattice):
    generator = torch.Generator().manual_seed(0)
    noise = sites.noise_covariance(lattice.filters)
    gates = torch.tensor([[1.5, 0.6, 1.0], [0.2, 0.2, 0.2], [1e-3] * 3], dtype=torch.float64)
    true = LatticeParameters(lattice.covariance, gates, torch.tensor([[1.0, 1.0], [40.0, 40.0]], dtype=torch.float64))
    # With no variance in the likelihood, the chains sample the prior.
    silent = WhitenedBasis(torch.eye(8).expand(4, 8, 8), torch.zeros(4, 8))
    chains = GibbsSampler(true, silent, torch.zeros(1, 8, 4, 10, 10), torch.full((1, 200, 4, 10, 10), -2.5), generator)
    for _ in range(300):
        chains.sweep()
    v = sites.merge_halves(chains.u, 10, 10)[0].exp()
    g, observation_noise = (
        torch.einsum("oij,njorc->niorc", torch.linalg.cholesky(x).float(), torch.randn(200, 8, 4, 10, 10))
        for x in (true.covariance, noise)
    )
    start = LatticeParameters(torch.eye(8).double().repeat(4, 1, 1), torch.full_like(gates, 0.3), true.mixers / 3)
    fitted = fit_parameters(v[:, None] * g + observation_noise, noise, start, 600, generator, None)

    torch.testing.assert_close(fitted.covariance, true.covariance, atol=0.08, rtol=0)
    steps = torch.tensor([0.3, 0.6, 1.0])[:, None]
    ties = [
        shape * ((steps**2 / 2 / rate).log1p() + floor * steps**2 / 2 / rate)
        for shape, rate, floor in (fitted.gates, gates)
    ]
    torch.testing.assert_close(*ties, rtol=0.2, atol=0)
    torch.testing.assert_close(fitted.mixers, true.mixers, rtol=0.3, atol=0)


def test_a_fit_to_photographs_is_saved_whole(tmp_path, photograph):
    fitted = dn.Lattice().fit(dn.stimuli.random_patches(dn.stimuli.sample_photographs(), 16, 30), steps=5)
    dn.save(fitted, tmp_path / "lattice.safetensors")
    loaded = dn.load(tmp_path / "lattice.safetensors")
    image = photograph[200:218, 200:218]
    assert loaded.notes == fitted.notes
    assert loaded.infer(image, sweeps=4).equals(fitted.infer(image, sweeps=4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lattice: lattice.infer(torch.rand(5, 30)), "from 6 px"),
        (lambda lattice: lattice.infer(255 * torch.rand(30, 30)), "from 0 to 1"),
        (lambda lattice: lattice.infer(torch.zeros(1, 1).expand(3000, 3000)), "works in tiles"),
        (lambda lattice: lattice.infer(torch.rand(30, 30), cue=(3, 4)), "dn.Cue"),
        (lambda lattice: dn.Lattice().infer(torch.rand(30, 30)), "not fitted"),
        (lambda lattice: dn.Lattice().fit(torch.rand(3, 30, 30)), "at least 8 square"),
        (lambda lattice: dn.load("mgsm-bsds500").half().respond(torch.rand(1, 21, 21)), "half precision"),
        (lambda lattice: lattice.infer(torch.rand(6, 6), relevance=dn.Cue(orientation=20, tuning=2)), "too narrow"),
        (lambda lattice: lattice.infer(torch.rand(30, 30), cue=dn.Cue(11.5, 11.5, width=1)), "falls between"),
        (lambda lattice: dn.respond(torch.rand(600, 600), lattice, size=60, cue=dn.Cue(119, 119)), "falls between"),
        (lambda lattice: dn.Cue(width=0), "positive width"),
    ],
)
def test_bad_input_is_named(lattice, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(lattice)


def test_a_narrow_cue_on_the_centre_of_a_site_attends_to_that_site(lattice):
    attention = lattice.infer(torch.rand(18, 18), cue=dn.Cue(x=14.5, y=2.5, width=1), sweeps=2).attention
    np.testing.assert_allclose(attention[0], [[0, 0, 1], [0, 0, 0], [0, 0, 0]], atol=1e-6)


def test_gabor_patches_take_a_width_each():
    separate = torch.stack([dn.stimuli.gabor(3, 1, 1, width) for width in (1, 2, 3)])
    torch.testing.assert_close(dn.stimuli.gabor(3, 1, 1, np.array([1, 2, 3])), separate)


def test_reynolds_and_heegers_model_is_its_equation():
    stimulus = functional.pad(torch.rand(2, 12, 5, 7, dtype=torch.float64), (3, 3, 2, 2))
    cue = dn.Cue(x=4, y=3, width=2, orientation=165)
    model = dn.ReynoldsHeeger(1.5, 4, suppressive_tuning=25, excitatory_tuning=10, sigma=0.1)
    turn, y, x = np.ogrid[:12, :9, :13]
    away = np.minimum(abs(15 * turn - 165), 180 - abs(15 * turn - 165))
    field = 1 + np.exp(-((x - 4) ** 2 + (y - 3) ** 2) / 8 - away**2 / 800)

    def blurred(values, width, tuning):
        modes = ["constant", "wrap", "constant", "constant"]
        return ndimage.gaussian_filter(values, (0, tuning / 15, width, width), mode=modes, truncate=8)

    drive = field * blurred(stimulus.numpy(), 1.5, 10)
    np.testing.assert_allclose(model(stimulus, cue), drive / (blurred(drive, 4, 25) + 0.1), rtol=1e-3, atol=1e-9)


def test_the_documented_factor_gives_the_scale_of_the_authors_kernels():
    """Their kernels are normal densities on a circle of 360 steps, of widths 60 and 360, and are not normalized."""
    stimulus = 1e-5 * np.random.default_rng(0).random(360) ** 9
    steps = np.arange(-180, 180)
    drive = ndimage.convolve1d(stimulus, stats.norm.pdf(steps, 0, 60), mode="wrap")
    theirs = drive / (ndimage.convolve1d(drive, stats.norm.pdf(steps, 0, 360), mode="wrap") + 1e-6)
    ours = dn.ReynoldsHeeger(sigma=1e-6 / 0.383)(stimulus[:, None, None])[:, 0, 0]
    np.testing.assert_allclose(ours / 0.383, theirs, rtol=0.005)
