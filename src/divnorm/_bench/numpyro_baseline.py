"""The third-order model's posterior and `Graph` densities in JAX, for timing NumPyro's NUTS sampler against divnorm.

They are written as a skilled user would write them. The posterior uses the Schur complement and the coordinates of
divnorm's own NUTS. All chains run in one compiled loop.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpyro.infer.hmc import hmc
from torch import Tensor

from divnorm.spatial import Graph
from divnorm.spatial.third_order.density import Density


def _as_jax(tensor: Tensor) -> Any:
    return jnp.asarray(tensor.detach().numpy(), float)


def _run_chain(potential: Callable[[Any], Any], start: Any, key: Any, warmup: int, draws: int, accept: float) -> Any:
    """Run one chain of NumPyro's NUTS, and return its positions after the warm-up."""
    initialize, move = hmc(potential, algo="NUTS")

    def advance(state: Any, _: None) -> tuple[Any, Any]:
        state = move(state)
        return state, state.z

    state = initialize(start, warmup, target_accept_prob=accept, rng_key=key)
    return jax.lax.scan(advance, state, length=warmup + draws)[1][warmup:]


def _posterior(density: Density) -> Callable[[Any, Any], tuple[Any, Any]]:
    """Return the third-order model's negative log posterior as a JAX function `evaluate(forms, position)`, for NUTS.

    `forms` is one stimulus's part of `density.forms`, and `position` holds the sampler's coordinates for the mixers and
    the gates. The function also returns the logarithms of the mixers.
    """
    centres, diagonals, outer_products = map(_as_jax, density.terms[2:5])
    coupling = _as_jax(density.prior.coupling)
    location, spread, gap, threshold = density.prior.gate.tolist()
    gates = density.gates
    sizes = jnp.asarray(density.sizes, float)
    centre_size = density.sizes[0]

    def evaluate(forms: Any, position: Any) -> tuple[Any, Any]:
        """Return one stimulus's negative log posterior at `position`, up to a constant, and the log mixers there."""
        standardized, z = position[: gates + 1], position[gates + 1 :]
        w = jnp.exp(location + spread * z - gap * jax.nn.sigmoid(4 * (threshold - z)))
        fraction = w / (1 + w.sum())
        stiffness = coupling * w
        surround_alone, centre, surround, cross = forms[1:].reshape(4, gates)
        centre_energy = (1 - fraction.sum()) * forms[0] + fraction @ centre
        energy = jnp.append(centre_energy, surround_alone + fraction * (surround - surround_alone))

        # The mixers are measured from a Gaussian approximation to their posterior, which removes the gates' funnel.
        mode_alone = 0.5 * jnp.log(energy / sizes)
        curvature = 2 * sizes
        tie = 2 * stiffness * jnp.exp(mode_alone[0] + mode_alone[1:])
        pull = tie / (tie + curvature[1:])
        precision = jnp.append(curvature[0] + pull @ curvature[1:], tie + curvature[1:])
        offset = standardized / jnp.sqrt(precision)
        first = (curvature[0] * mode_alone[0] + (pull * curvature[1:]) @ mode_alone[1:]) / precision[0] + offset[0]
        log_v = jnp.append(first, mode_alone[1:] + pull * (first - mode_alone[1:]) + offset[1:])

        v = jnp.exp(log_v)
        diagonal = 1 + fraction[:, None] * diagonals[..., 0]
        complement = centres @ fraction - outer_products @ (fraction[:, None] ** 2 / diagonal).ravel()
        root = jnp.linalg.cholesky(jnp.eye(centre_size) + complement.reshape(centre_size, centre_size))
        potential = (
            (0.5 * energy / v**2 + (sizes - 1) * log_v + v**2 + 0.5 * jnp.log(precision)).sum()
            + (fraction * cross / (v[0] * v[1:]) + stiffness * (v[0] - v[1:]) ** 2 + 0.5 * z**2).sum()
            - 0.5 * jnp.log(diagonal).sum()
            - jnp.log(jnp.diag(root)).sum()
        )
        return potential, log_v

    return evaluate


def sampler(density: Density, warmup: int, draws: int, accept: float = 0.8) -> Callable[[Tensor, Tensor, int], Any]:
    """Return a function that samples the third-order model's posteriors with NumPyro's NUTS.

    It takes the stimuli's `density.forms` and the chains' starting points, both with the stimuli on their last axis,
    and a seed. It returns draws of the inverse of the centre's mixer, 1/v_c, as `[stimulus, draw]`.
    """
    evaluate = _posterior(density)

    def chain(inputs: Any) -> Any:
        forms, start, key = inputs
        positions = _run_chain(lambda position: evaluate(forms, position)[0], start, key, warmup, draws, accept)
        return jax.vmap(lambda position: jnp.exp(-evaluate(forms, position)[1][0]))(positions)

    run = jax.jit(lambda forms, starts, keys: jax.lax.map(chain, (forms.T, starts.T, keys)))

    def sample(forms: Tensor, starts: Tensor, seed: int) -> Any:
        keys = jax.random.split(jax.random.PRNGKey(seed), forms.shape[1])
        return np.asarray(run(_as_jax(forms), _as_jax(starts), keys))

    return sample


def graph_sampler(graph: Graph, chains: int, warmup: int, draws: int) -> Callable[[], Tensor]:
    """Return a function that draws `[chain, draw, variable]` from a graph whose base measure is exp(-Σ x⁴)."""
    index = graph.index.numpy()
    weights = _as_jax(graph.beta * graph.weights)

    def potential(x: Any) -> Any:
        return (x**4).sum() + weights @ jnp.append(x, 1)[index].prod(0)

    def chain(key: Any) -> Any:
        start = jax.random.uniform(key, len(graph.variables), minval=-1)
        return _run_chain(potential, start, key, warmup, draws, accept=0.8)

    run = jax.jit(lambda keys: jax.lax.map(chain, keys))
    return lambda: torch.tensor(np.asarray(run(jax.random.split(jax.random.PRNGKey(0), chains))))
