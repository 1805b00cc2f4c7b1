"""The second layer, when it is inferred: one variable a from 0 to 1 for each site and orientation.

Besides shifting the gates, it has the energy β a (θ - r e). The relevance r is observed, and so is e, the match
between the site's contrast energy and the relevant orientations. The third-order term r a e rewards attention to
what is both relevant and there. All the energy is linear in a, so its conditional is a truncated exponential.
"""

import torch
from torch import Tensor
from torch.nn import functional

from divnorm.spatial.lattice.density import Prior

_KEENNESS = 200.0  # β: enough to outweigh the gates, which resist being held open across an edge
_THRESHOLD = 0.4  # θ: between the match of noise, about 0.3, and that of a relevant grating, about 0.8
_VISIBLE = 5.0  # standard deviations of the noise, below which a site has no orientation to speak of


def cost(k: Tensor, noise: float, relevance: Tensor) -> Tensor:
    """The energy of a = 1, for coefficients [images, 8, orientations, rows, columns]."""
    energy = k.square().mean(1)
    share = energy / (energy.sum(1, keepdim=True) + (_VISIBLE * noise) ** 2)
    match = (functional.normalize(relevance, dim=0) * share).sum(1, keepdim=True)
    return _KEENNESS * (_THRESHOLD - relevance * match)


def draw(cost: Tensor, prior: Prior, u: Tensor, uniform: Tensor) -> Tensor:
    """a, given the mixers."""
    rate = cost + 0.5 * (prior.shape * prior.strain(u)).sum(0)
    steepness = rate.abs().clamp_min(1e-4)
    distance = -(uniform * (-steepness).expm1()).log1p() / steepness
    return torch.where(rate > 0, distance, 1 - distance)
