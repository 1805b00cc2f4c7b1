"""Whole images, and third-order graphs."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from divnorm._bench.timing import OURS, Result, peaks, race
from divnorm.maps.responses import DEFAULT_MODEL, respond
from divnorm.maps.tiling import patches_at
from divnorm.spatial import BaseMeasure, Graph
from divnorm.spatial.sampling import chain_diagnostics
from divnorm.stimuli import read_image, sample_photographs
from divnorm.store.models import load

_PATCHES = 1000


def _photograph(width: int, height: int) -> Tensor:
    """A sample photograph, repeated or cut to this size."""
    image = read_image(next(file for file in sample_photographs() if file.stem == "coffee"))
    return image[torch.arange(height)[:, None] % image.shape[0], torch.arange(width) % image.shape[1]]


def _preview(width: int, height: int) -> None:
    respond(_photograph(width, height), preview=True, progress=None)


def whole_images(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    """The preview's time includes its check against exact inference."""
    model, image, generator = load(DEFAULT_MODEL), _photograph(481, 321), torch.Generator().manual_seed(0)
    patches = patches_at(image, *(torch.randint(side, (_PATCHES,), generator=generator) for side in image.shape))
    jobs = {
        OURS: partial(respond, image, model, preview=True, progress=None),
        "patch by patch": partial(model, patches),
    }
    times = race("A location of a 481x321 image", jobs, 3)
    yield [
        x._replace(value=1e3 * x.value / n, unit="µs") for x, n in zip(times, (image.numel(), _PATCHES), strict=True)
    ]

    sizes = [(481, 321), (2000, 1500), *([(6000, 4000)] if slow_rivals else [])]
    for name, own in {"Preview": model, "Lattice": load("lattice-bsds500")}.items():
        results = []
        for width, height in sizes[: 3 if own is model else 2]:
            job = partial(respond, _photograph(width, height), own, preview=own is model, progress=None)
            [result] = race(f"{name}: a pixel", {f"{width}x{height}": job}, 1)
            results.append(result._replace(value=1e3 * result.value / width / height, unit="µs"))
        yield results
    yield from peaks("Memory: preview", {f"{w}x{h}": partial(_preview, w, h) for w, h in sizes})


def _effective_draws(graph: Graph) -> Tensor:
    return graph.sample().effective_draws


def _diagnosed(sampler: Callable[[], Tensor]) -> Tensor:
    return chain_diagnostics(sampler())[1]


def graphs(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    """Effective draws a second of the worst variable, in a ring of transistors. Both times include R-hat."""
    if find_spec("numpyro") is None:
        print("\nLeaving out the graphs, whose rival comes with the extra `bench`.")
        return
    from divnorm._bench.numpyro_baseline import graph_sampler

    for size in 3, 30, 300:
        terms = {tuple(sorted((i + j) % size for j in range(3))): -1.0 for i in range(size)}
        graph, found = Graph(size, terms, BaseMeasure(power=4)), {}
        samplers = {
            OURS: partial(_effective_draws, graph),
            "NumPyro NUTS": partial(_diagnosed, graph_sampler(graph, 4, 200, 1000)),
        }
        for name, sampler in samplers.items():
            found[name] = float(sampler().min())
        times = race(f"Effective draws: a graph of {size} variables", samplers, 3)
        yield [x._replace(value=1e3 * found[x.contender] / x.value, unit="/s") for x in times]
