"""The work for each draw of the gates. On the CPU it is compiled from this same code, density included."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divnorm._kernels import kernels_apply, simd
from divnorm.spatial.third_order.density import Density, Terms
from divnorm.spatial.third_order.mixers import MixerProposal
from divnorm.spatial.third_order.prior import Prior

_MOST_COMPILED = 10_000  # products in the Schur complement; larger ones gain little, and compile slowly
_TAIL_HAS_MASS, _TAIL_HAS_GAIN = 1, 7  # the largest groups whose mixers have such a tail


class Draws(NamedTuple):
    z: Tensor
    log_v: Tensor
    log_weight: Tensor


def draw_mixers(
    density: Density, forms: Tensor, z: Tensor, standard: Tensor, thorough: bool = False, all_tails: bool = False
) -> Draws:
    """Mixers for these gates, and log p(k, log v, z) less the log density of proposing them.

    Inference takes `all_tails`, including those that have little mass but much of E[1/v]. Fits do without them.
    """
    result = _run(_draw_mixers, density, forms, z, standard, thorough=thorough, all_tails=all_tails)
    # A draw far out in the tails can overflow, and has no weight.
    return Draws(z, result[1:].nan_to_num_(0).clamp_(-60, 60), result[0].nan_to_num_(-1e30, -1e30, -1e30))


def weigh_mixers(density: Density, forms: Tensor, z: Tensor, log_v: Tensor) -> Tensor:
    """The log weight that `draw_mixers` would give, had it drawn these."""
    return _run(_weigh_mixers, density, forms, z, log_v)[0].nan_to_num_(-1e30, -1e30, -1e30)


def _run(
    function: Callable[..., Tensor], density: Density, *inputs: Tensor, thorough: bool = False, all_tails: bool = False
) -> Tensor:
    terms = density.terms
    bridged = min(terms.sizes) <= (_TAIL_HAS_GAIN if all_tails else _TAIL_HAS_MASS)
    settings, shared = (terms.sizes, terms.prior.preserve_variance, thorough, bridged), (*terms.prior[:2], *terms[2:])
    # Thorough work is too rare to repay its compilation.
    compiled = terms.outer_products.numel() <= _MOST_COMPILED and not thorough
    return run(function, settings, shared, inputs, compiled=compiled)


def run(
    function: Callable[..., Tensor],
    settings: Hashable,
    shared: Sequence[Tensor],
    inputs: Sequence[Tensor],
    *,
    compiled: bool = True,
) -> Tensor:
    """`simd.samplewise` where it applies, and otherwise plain torch."""
    return simd.samplewise(function, settings, shared, inputs, compiled=compiled and kernels_apply(*inputs))


def _terms(
    settings: tuple[tuple[int, ...], bool, bool, bool], coupling: Tensor, gate: Tensor, *tables: Tensor
) -> Terms:
    return Terms(settings[0], Prior(coupling, gate, settings[1]), *tables)


def _draw_mixers(settings: Any, *tensors: Tensor) -> Tensor:
    *shared, forms, z, standard = tensors
    target = _terms(settings, *shared).given_gates(forms, z)
    proposal = MixerProposal(target, *settings[2:])
    log_v = proposal.place(standard)
    return torch.cat([(target.log_joint(log_v) - proposal.log_prob(log_v))[None], log_v])


def _weigh_mixers(settings: Any, *tensors: Tensor) -> Tensor:
    *shared, forms, z, log_v = tensors
    target = _terms(settings, *shared).given_gates(forms, z)
    return (target.log_joint(log_v) - MixerProposal(target, *settings[2:]).log_prob(log_v))[None]
