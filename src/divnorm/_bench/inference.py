"""The default inference beside NumPyro's NUTS and divnorm's own, on the same posteriors.

Each method estimates E[1/v_c | k] several times with independent seeds. Its effective sample size on a stimulus
is the posterior variance over the variance of those estimates, so no method is judged by its own diagnostics.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from divnorm._bench.timing import OURS, Result, check_agreement, peaks, race
from divnorm.data.photographs import random_patches, sample_photographs
from divnorm.lab.protocols.gratings import CENTRE, size_displays, surround_displays
from divnorm.spatial.third_order import nuts
from divnorm.store.models import load

Method = Callable[[Tensor, int], Any]
"""(coefficients, seed) -> an estimate for each row."""

_WARM_UP = 1 / 6  # of each NUTS run
_PHOTOGRAPHS = ("astronaut.png", "camera.png", "coffee.png", "chelsea.png")


def _natural(count: int) -> Tensor:
    files = {file.name: file for file in sample_photographs()}
    return random_patches([files[name] for name in _PHOTOGRAPHS], count)


def stimuli(model: Any) -> Tensor:
    """The noisy coefficients of 48 natural patches and 16 gratings."""
    discs, rings = size_displays(CENTRE, (3, 7, 11, 21), (0.01, 0.1, 1)), surround_displays(CENTRE, (0, 30, 60, 90))
    gratings = [torch.from_numpy(x.sel(phase=0).values).reshape(-1, 21, 21) for x in (discs, rings)]
    return model.filters.observe(torch.cat([_natural(48), *gratings]))


def posteriors(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    model = load("third-order-bsds500")
    density, k = model.density(), stimuli(model)
    inverse = 1 / model.posterior(k, draws=5000).v.values[0, ..., 0]

    def ours(k: Tensor, seed: int) -> Any:
        return (model.posterior_mean(k, seed=seed)[:, 0] / k[:, 0]).numpy()

    def own_nuts(k: Tensor, seed: int) -> Any:
        runs = [nuts.run_chains(density, own[:, None], 250, 1, 50, seed) for own in density.forms(model.split(k)).T]
        return [float((-run.log_v[0]).exp().mean()) for run in runs]

    ours(k, 0)
    if find_spec("numpyro") is None:
        print("\nLeaving out NumPyro, which comes with the extra `bench`.")
    else:
        from divnorm._bench.numpyro_baseline import sampler

        chains = sampler(density, warmup=200, draws=1000)
        starts = nuts.starting_points(density, density.forms(model.split(k)), 2 * rounds + 1, 0)  # not timed

        def numpyro(k: Tensor, seed: int) -> Any:
            return chains(density.forms(model.split(k)), starts[seed], seed).mean(1)

        numpyro(k, 0)
        yield from _compare("64 posteriors", k, inverse, {OURS: ours, "NumPyro NUTS": numpyro}, 2 * rounds)
    if slow_rivals:
        few = [0, 1, len(k) - 1]  # all would take an hour
        yield from _compare("3 posteriors", k[few], inverse[:, few], {OURS: ours, "divnorm NUTS": own_nuts}, 6)


def responses(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    """`respond` itself, which also averages over the observation noise."""
    model = load("third-order-bsds500")
    for count in 1, 1000:
        yield race(f"Respond: {count:,} natural patches", {OURS: partial(model.respond, _natural(count))}, 3)
    if slow_rivals:
        jobs = {f"{count:,} stimuli": partial(_respond_to_noise, count) for count in (1000, 100_000)}
        yield from peaks("Memory: respond, to one patch of white noise repeated", jobs)


def _respond_to_noise(count: int) -> None:
    patch = torch.rand(21, 21, generator=torch.Generator().manual_seed(0))
    load("third-order-bsds500").respond(patch.expand(count, -1, -1))


def _compare(case: str, k: Tensor, inverse: Any, methods: dict[str, Method], repeats: int) -> Iterator[list[Result]]:
    """`inverse` holds draws of 1/v_c, for each posterior's mean and variance."""
    estimates: dict[str, list[Any]] = {name: [] for name in methods}
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    for seed in range(1, repeats + 1):
        for name, method in methods.items():
            start = time.perf_counter()
            estimates[name].append(method(k, seed))
            seconds[name].append(time.perf_counter() - start)

    rates, times, errors = [], [], []
    for name in methods:
        theirs, ours = (torch.tensor(np.mean(estimates[x], 0)) for x in (name, OURS))
        check_agreement(name, theirs, ours, tolerance=0.03)
        variance, elapsed = np.var(estimates[name], 0, ddof=1), float(np.median(seconds[name]))
        percent = 100 * np.sqrt(variance) / inverse.mean(0)
        # The harmonic mean over stimuli lets a few poor ones count, and is not biased upwards by few repeats.
        effective = len(k) / (variance / inverse.var(0)).mean()
        rates.append(Result(f"Effective samples: {case}", name, effective / elapsed, "/s"))
        errors.append(Result(f"Worst standard error: {case}", name, percent.max(), "%"))
        # Error falls as the root of the work. Ours chooses its own, and NUTS is granted the ideal for each stimulus.
        needed = max(1, percent.max()) ** 2 if name == OURS else _WARM_UP + (1 - _WARM_UP) * np.mean(percent**2)
        times.append(Result(f"Time to 1% error on all: {case}", name, 1e3 * elapsed * needed, "ms"))
    yield from (rates, errors, times)
