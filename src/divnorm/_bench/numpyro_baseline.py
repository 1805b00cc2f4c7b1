"""Third-order densities under NumPyro's compiled NUTS, written in JAX as a skilled user would.

The posterior has the Schur complement and the coordinates of divnorm's own NUTS. All chains run in one compiled loop.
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


def posterior_of(density: Density) -> Callable[[Any, Any], tuple[Any, Any]]:
    """A function of (forms, position) that gives the potential, up to a constant, and log v."""
    centres, diagonals, outer_products = (jnp.asarray(table.numpy(), float) for table in density.terms[2:5])
    coupling, (location, spread, gap, threshold) = (
        jnp.asarray(density.prior.coupling.numpy(), float),
        density.prior.gate.tolist(),
    )
    gates, sizes, width = density.gates, jnp.asarray(density.sizes, float), density.sizes[0]

    def evaluate(forms: Any, position: Any) -> tuple[Any, Any]:
        standard, z = position[: gates + 1], position[gates + 1 :]
        w = jnp.exp(location + spread * z - gap * jax.nn.sigmoid(4 * (threshold - z)))
        share, stiffness = w / (1 + w.sum()), coupling * w
        own, centre, surround, cross = forms[1:].reshape(4, gates)
        energy = jnp.append((1 - share.sum()) * forms[0] + share @ centre, own + share * (surround - own))

        alone, tightness = 0.5 * jnp.log(energy / sizes), 2 * sizes
        tie = 2 * stiffness * jnp.exp(alone[0] + alone[1:])
        slope = tie / (tie + tightness[1:])
        precision = jnp.append(tightness[0] + slope @ tightness[1:], tie + tightness[1:])
        offset = standard / jnp.sqrt(precision)
        first = (tightness[0] * alone[0] + (slope * tightness[1:]) @ alone[1:]) / precision[0] + offset[0]
        log_v = jnp.append(first, alone[1:] + slope * (first - alone[1:]) + offset[1:])

        v, diagonal = jnp.exp(log_v), 1 + share[:, None] * diagonals[..., 0]
        complement = centres @ share - outer_products @ (share[:, None] ** 2 / diagonal).ravel()
        root = jnp.linalg.cholesky(jnp.eye(width) + complement.reshape(width, width))
        potential = (
            (0.5 * energy / v**2 + (sizes - 1) * log_v + v**2 + 0.5 * jnp.log(precision)).sum()
            + (share * cross / (v[0] * v[1:]) + stiffness * (v[0] - v[1:]) ** 2 + 0.5 * z**2).sum()
            - 0.5 * jnp.log(diagonal).sum()
            - jnp.log(jnp.diag(root)).sum()
        )
        return potential, log_v

    return evaluate


def sampler(density: Density, warmup: int, draws: int, accept: float = 0.8) -> Callable[[Any, Any, int], Any]:
    """A function of (forms, starts, seed), with stimuli last, that gives draws of 1/v_c as [stimuli, draws]."""
    evaluate = posterior_of(density)

    @jax.jit  # type: ignore[untyped-decorator]
    def run(forms: Any, starts: Any, keys: Any) -> Any:
        def chain(inputs: Any) -> Any:
            own, position, key = inputs
            start, step = hmc(lambda position: evaluate(own, position)[0], algo="NUTS")
            state = start(position, warmup, target_accept_prob=accept, rng_key=key)
            _, positions = jax.lax.scan(lambda now, _: ((then := step(now)), then.z), state, length=warmup + draws)
            return jax.vmap(lambda position: jnp.exp(-evaluate(own, position)[1][0]))(positions[warmup:])

        return jax.lax.map(chain, (forms.T, starts.T, keys))

    def sample(forms: Any, starts: Any, seed: int) -> Any:
        keys = jax.random.split(jax.random.PRNGKey(seed), forms.shape[1])
        return np.asarray(run(jnp.asarray(forms.numpy(), float), jnp.asarray(starts.numpy(), float), keys))

    return sample


def graph_sampler(graph: Graph, chains: int, warmup: int, draws: int) -> Callable[[], Tensor]:
    """It gives [chains, draws, variables], for a graph whose base measure is exp(-Σ x⁴)."""
    index, weights = graph.index.numpy(), jnp.asarray(graph.beta * graph.weights.detach().numpy(), float)

    def potential(x: Any) -> Any:
        return (x**4).sum() + weights @ jnp.append(x, 1)[index].prod(0)

    def chain(key: Any) -> Any:
        start, step = hmc(potential, algo="NUTS")
        state = start(jax.random.uniform(key, len(graph.variables), minval=-1), warmup, rng_key=key)
        return jax.lax.scan(lambda now, _: ((then := step(now)), then.z), state, length=warmup + draws)[1][warmup:]

    run = jax.jit(lambda keys: jax.lax.map(chain, keys))
    return lambda: torch.tensor(np.asarray(run(jax.random.split(jax.random.PRNGKey(0), chains))))
