"""Adaptive importance sampling of many posteriors at once.

Each stimulus has a mixture of Gaussians for its gates, fitted to its own weighted draws. The mixers follow from
the gates. Tensors are [..., stimuli, copies, draws]: the copies of a stimulus are its noisy versions, or plain
repeats, and share its proposal.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm.spatial.sampling import choose
from divnorm.spatial.third_order import mixers
from divnorm.spatial.third_order.density import Density
from divnorm.spatial.third_order.gates import GateProposal
from divnorm.spatial.third_order.log_weights import Draws, draw_mixers

_PILOTS = (512, 384)  # draws in each round of adaptation
_THOROUGH_EFFORT = 3
_POOL_BLOCK = 8192
_FEWEST_EFFECTIVE = 12  # draws in a copy, for its estimates to be trusted


class Randomness(NamedTuple):
    """Standard draws for the gates and the mixers. An axis of length 1 shares them between stimuli."""

    gates: Tensor
    mixers: Tensor

    @staticmethod
    def draw(density: Density, shape: tuple[int, int, int], generator: torch.Generator) -> "Randomness":
        parts = (
            torch.randn(density.gates, *shape, generator=generator, dtype=torch.float32),
            mixers.standard_draws(density.gates + 1, shape, generator),
        )
        return Randomness(*(part.to(density.own[0].device) for part in parts))


def weighted_draws(
    density: Density, forms: Tensor, proposal: GateProposal, randomness: Randomness, effort: int
) -> Draws:
    """`forms` is [forms, stimuli, copies]. The mean weight of a copy estimates its p(k)."""
    z, log_proposal = proposal.place(randomness.gates)
    draws = draw_mixers(density, forms[..., None], z, randomness.mixers, effort >= _THOROUGH_EFFORT, all_tails=True)
    draws.log_weight.sub_(log_proposal)
    return draws


def adapted_proposal(density: Density, forms: Tensor, effort: int, generator: torch.Generator) -> GateProposal:
    """A proposal for each stimulus. Each level of `effort` adds a round, and doubles the draws in all of them."""
    forms = forms[..., : 2 ** (1 + effort)]
    stimuli, copies = forms.shape[1:]
    proposal = GateProposal.wide(stimuli, density.gates, forms.device)
    for number, size in enumerate((*_PILOTS, *_PILOTS[-1:] * effort)):
        randomness = Randomness.draw(density, (1, copies, (size << effort) // copies), generator)
        draws = weighted_draws(density, forms, proposal, randomness, effort)
        proposal = proposal.refitted(draws, first=number == 0)
    return proposal


class Summary(NamedTuple):
    log_prob: Tensor
    """[stimuli, copies], where the copies are plain repeats."""
    gains: Tensor
    """[stimuli, copies, groups]: E[1/v | k]"""
    gates: Tensor
    """[stimuli, copies, gates]: E[w / (1 + w) | k]"""
    trusted: Tensor
    """[stimuli]"""


def draws_per_copy(effort: int) -> int:
    return 64 << effort


def summarize(
    density: Density,
    forms: Tensor,
    effort: int,
    generator: torch.Generator,
    mirrored: Tensor | None = None,
) -> Summary:
    """Estimates from each copy. For stimuli that are `mirrored`, both halves of the copies get the same draws."""
    proposal, copies = adapted_proposal(density, forms, effort, generator), forms.shape[2]
    randomness = Randomness.draw(density, (1, copies, draws_per_copy(effort)), generator)
    if mirrored is not None and mirrored.any():
        twins = (part[:, :, : copies // 2].repeat(1, 1, 2, 1) for part in randomness)
        randomness = Randomness(*map(torch.where, [mirrored[:, None, None]] * 2, twins, randomness))
    draws = weighted_draws(density, forms, proposal, randomness, effort)

    # A ratio of means is biased by order 1/draws, and that term is removed.
    weights, w = draws.log_weight.softmax(-1), density.prior.gates(draws.z)
    squares = weights.square()
    concentration = squares.sum(-1)
    weights = weights * (1 - concentration[..., None]) + squares
    gains, gates = ((weights * x).sum(-1).movedim(0, -1).double() for x in ((-draws.log_v).exp(), w / (1 + w)))
    # Each copy's logarithm would be biased. These scatter as much, about the logarithm of their mean.
    log_mean = draws.log_weight.double().logsumexp(-1) - math.log(weights.shape[-1])
    pooled = log_mean.logsumexp(1, keepdim=True) - math.log(copies)
    log_prob = pooled + (log_mean - pooled).expm1()
    return Summary(log_prob, gains, gates, concentration.mean(1) < 1 / _FEWEST_EFFECTIVE)


def resampled(
    density: Density, forms: Tensor, draws: int, max_draws: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, float] | None:
    """log v and z [latent variables, draws] for one stimulus, and the effective size of the pool they are from.

    The pool grows until it is worth twice the draws, so that few of them repeat. None if it reaches `max_draws`.
    """
    copies, last_effort = forms.view(-1, 1, 1).expand(-1, 1, 16), 1
    pool: list[Draws] = []
    for spent in range(0, max_draws, _POOL_BLOCK):
        # Blocks that were too poor to suffice are dropped at each rise in effort, with their outlying weights.
        effort = min(1 + spent // (4 * max(_POOL_BLOCK, draws)), _THOROUGH_EFFORT)
        if effort > last_effort:
            pool, last_effort = [], effort
        proposal = adapted_proposal(density, copies, effort, generator)
        randomness = Randomness.draw(density, (1, 1, _POOL_BLOCK), generator)
        pool.append(weighted_draws(density, copies[..., :1], proposal, randomness, effort))
        weights = torch.cat([part.log_weight.flatten() for part in pool]).double().softmax(0)
        if (effective := 1 / float(weights.square().sum())) >= 2 * draws:
            chosen = choose(weights, draws, generator)
            z, log_v, _ = (torch.cat(parts, -1).flatten(-3)[..., chosen].double() for parts in zip(*pool, strict=True))
            return log_v, z, effective
    return None
