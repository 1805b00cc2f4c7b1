"""Compares divnorm's samplers with the No-U-Turn sampler (NUTS), on the third-order model's posteriors and on graphs.

On a posterior, each method estimates E[1/v_c | k] several times with independent seeds, where v_c is the centre's mixer
(its contrast) and k are the filter coefficients. Its effective sample size is the posterior variance over the variance
of those estimates, so no method is judged by its own diagnostics.
"""

import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from divnorm._bench.timing import DIVNORM, BenchmarkRow, Comparisons, check_agreement, compare_times
from divnorm.lab.protocols.gratings import CENTRE, size_displays, surround_displays
from divnorm.spatial import BaseMeasure, Graph
from divnorm.spatial.mcmc import chain_diagnostics
from divnorm.spatial.third_order import nuts
from divnorm.stimuli import random_patches, sample_photographs
from divnorm.store.models import load

_Estimator = Callable[[Tensor, int], ArrayLike]
"""An estimator takes coefficients and a seed, and returns an estimate of E[1/v_c | k] for each stimulus."""

_WARM_UP_FRACTION = 1 / 6  # This much of each run of NUTS is warm-up.
_PHOTOGRAPHS = ("astronaut.png", "camera.png", "coffee.png", "chelsea.png")


def natural_patches(count: int) -> Tensor:
    """Return the same random patches of four sample photographs at every call."""
    files = {file.name: file for file in sample_photographs()}
    return random_patches([files[name] for name in _PHOTOGRAPHS], count)


def stimuli(model: Any) -> Tensor:
    """Return a model's noisy filter coefficients for 48 natural patches and 16 gratings."""
    discs = size_displays(CENTRE, (3, 7, 11, 21), (0.01, 0.1, 1))
    rings = surround_displays(CENTRE, (0, 30, 60, 90))
    gratings = [torch.from_numpy(displays.sel(phase=0).values).reshape(-1, 21, 21) for displays in (discs, rings)]
    return model.filters.observe(torch.cat([natural_patches(48), *gratings]))


def posteriors(rounds: int, include_slow: bool) -> Comparisons:
    """Compare the speed and the error of the third-order model's default inference with those of NumPyro's NUTS.

    With `include_slow`, compare it with divnorm's own NUTS too.
    """
    model = load("third-order-bsds500")
    density = model.density()
    coefficients = stimuli(model)
    draws = 1 / model.posterior(coefficients, draws=5000).v.values[0, ..., 0]

    def by_default(k: Tensor, seed: int) -> ArrayLike:
        return (model.posterior_mean(k, seed=seed)[:, 0] / k[:, 0]).numpy()

    def by_divnorms_nuts(k: Tensor, seed: int) -> ArrayLike:
        runs = [nuts.run_chains(density, forms[:, None], 250, 1, 50, seed) for forms in density.forms(model.split(k)).T]
        return [float((-run.log_v[0]).exp().mean()) for run in runs]

    by_default(coefficients, 0)  # The first call compiles, and is not timed.
    if find_spec("numpyro") is None:
        print("\nLeaving out NumPyro, which comes with the extra `bench`.")
    else:
        from divnorm._bench.numpyro_baseline import sampler

        sample = sampler(density, warmup=200, draws=1000)
        starts = nuts.starting_points(density, density.forms(model.split(coefficients)), 2 * rounds + 1, 0)

        def by_numpyro(k: Tensor, seed: int) -> ArrayLike:
            return sample(density.forms(model.split(k)), starts[seed], seed).mean(1)

        by_numpyro(coefficients, 0)
        estimators: dict[str, _Estimator] = {DIVNORM: by_default, "NumPyro NUTS": by_numpyro}
        yield from _compare_estimators("64 posteriors", coefficients, draws, estimators, 2 * rounds)
    if include_slow:
        few = [0, 1, len(coefficients) - 1]  # All of them would take an hour.
        estimators = {DIVNORM: by_default, "divnorm NUTS": by_divnorms_nuts}
        yield from _compare_estimators("3 posteriors", coefficients[few], draws[:, few], estimators, 6)


def _compare_estimators(
    case: str, coefficients: Tensor, draws: NDArray[np.floating], estimators: dict[str, _Estimator], repeats: int
) -> Comparisons:
    """Yield each posterior estimator's effective samples a second, its worst error, and its time to an error of 1%.

    Each estimates the mean of 1/v_c, the inverse of the centre's mixer, from `coefficients` with `repeats` seeds.
    `draws` holds many draws of 1/v_c as `[draw, stimulus]`, which give each posterior's mean and variance.
    """
    estimates: dict[str, list[Any]] = {name: [] for name in estimators}
    durations: dict[str, list[float]] = {name: [] for name in estimators}
    for seed in range(1, repeats + 1):
        for name, estimator in estimators.items():
            start = time.perf_counter()
            estimates[name].append(estimator(coefficients, seed))
            durations[name].append(time.perf_counter() - start)

    means = {name: torch.tensor(np.mean(values, 0)) for name, values in estimates.items()}
    rates, errors, times = [], [], []
    for name in estimators:
        check_agreement(name, means[name], means[DIVNORM], tolerance=0.03)
        variance = np.var(estimates[name], 0, ddof=1)
        seconds = float(np.median(durations[name]))
        percent_error = 100 * np.sqrt(variance) / draws.mean(0)
        # The harmonic mean over stimuli lets a few poor ones count, and is not biased upwards by few repeats.
        effective_samples = len(coefficients) / (variance / draws.var(0)).mean()
        # Error falls as the root of the work. divnorm chooses its own, and NUTS is granted the ideal for each stimulus.
        if name == DIVNORM:
            work = max(1, percent_error.max()) ** 2
        else:
            work = _WARM_UP_FRACTION + (1 - _WARM_UP_FRACTION) * np.mean(percent_error**2)
        rates.append(BenchmarkRow(f"Effective samples: {case}", name, effective_samples / seconds, "/s"))
        errors.append(BenchmarkRow(f"Worst standard error: {case}", name, percent_error.max(), "%"))
        times.append(BenchmarkRow(f"Time to 1% error on all: {case}", name, 1e3 * seconds * work, "ms"))
    yield from (rates, errors, times)


def graphs(rounds: int, include_slow: bool) -> Comparisons:
    """Compare the sampler of `Graph` with NumPyro's NUTS, on rings in which each three neighbours share a term.

    The score is the number of effective draws a second, for the variable that has the fewest.
    """
    if find_spec("numpyro") is None:
        print("\nLeaving out the graphs, whose baseline comes with the extra `bench`.")
        return
    from divnorm._bench.numpyro_baseline import graph_sampler

    for size in 3, 30, 300:
        terms = {tuple(sorted((i + j) % size for j in range(3))): -1.0 for i in range(size)}
        graph = Graph(size, terms, BaseMeasure(power=4))
        samplers = {
            DIVNORM: partial(_effective_draws, graph),
            "NumPyro NUTS": partial(_baseline_effective_draws, graph_sampler(graph, chains=4, warmup=200, draws=1000)),
        }
        worst = {name: float(sample().min()) for name, sample in samplers.items()}
        times = compare_times(f"Effective draws: a graph of {size} variables", samplers, 3)
        yield [row._replace(value=1e3 * worst[row.contender] / row.value, unit="/s") for row in times]


def _effective_draws(graph: Graph) -> Tensor:
    return graph.sample().effective_draws


def _baseline_effective_draws(sample: Callable[[], Tensor]) -> Tensor:
    return chain_diagnostics(sample())[1]
