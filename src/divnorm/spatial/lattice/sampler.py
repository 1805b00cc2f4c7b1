"""The lattice's sampler, which is Metropolis within Gibbs.

The mixers of one colour of a chequerboard are independent given those of the other, so they all move at once.
"""

import math
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from divnorm.spatial.lattice.density import ConditionalPrior, LatticeParameters, SiteLikelihood, WhitenedBasis
from divnorm.spatial.lattice.sites import halves, merge_halves
from divnorm.spatial.sampling import map_draws

_PROPOSAL_WIDTHS = (1.2, 0.5)  # Each visit proposes one step of u that suits a faint site, and one for a clear site.
_LONGEST_SHIFT = 0.4  # A square of mixers is shifted in u by between a tenth of this and all of it.
_PLANE_SHIFT = 100  # No gate holds a whole plane. On a blank, its prior is about as wide as this over its sites.
_BLANK_VARIANCE = 0.05  # The mixers of a blank settle at about this fraction of the noise's variance.


class ChainMeans(NamedTuple):
    """The log mixers, gains, gates and attention of the lattice, averaged over the steps of each Markov chain.

    Each is `[images, chains, features, orientations, rows, columns]`.
    """

    u: Tensor
    gains: Tensor
    gates: Tensor
    """The openness of the gate to the right of each site, and of the gate below it."""
    attention: Tensor


class GibbsSampler:
    """Markov chains over the mixers and the attention of some images. The images share their random numbers.

    Parameters
    ----------
    squares : Tensor
        The squares of the whitened coefficients, as `[images, 8, orientations, rows, columns]`.
    u : Tensor
        The log mixers at which the chains start, as `[images, chains, orientations, rows, columns]`.
    cue : Tensor, optional
        The attention that is fixed, as `[orientations, rows, columns]`.
    cost : Tensor, optional
        The energy of full attention at each mixer. If it is given, further attention is inferred.
    shift_blocks : bool
        Whether each sweep also shifts whole squares of mixers, taking each size of square in turn.

    Attributes
    ----------
    u, attention : Tensor
        The current state of each half of the chequerboard, as `[images, chains, mixers]`.
    """

    def __init__(
        self,
        parameters: LatticeParameters,
        basis: WhitenedBasis,
        squares: Tensor,
        u: Tensor,
        generator: torch.Generator,
        cue: Tensor | None = None,
        cost: Tensor | None = None,
        shift_blocks: bool = False,
    ) -> None:
        self.shape = squares.shape[-2], squares.shape[-1]
        self.generator = generator
        self.halves = halves(*self.shape, u.device)
        self.u = [half.select(u) for half in self.halves]
        self._tables = [parameters.prior_table(half) for half in self.halves]
        self._likelihoods = [
            SiteLikelihood(
                half.select(squares).transpose(0, 1)[:, :, None].contiguous(),
                basis.variances.T[:, half.orientation].float()[:, None, None],
            )
            for half in self.halves
        ]
        self._cues = [half.select(u.new_zeros(u.shape[2:]) if cue is None else cue)[None, None] for half in self.halves]
        self._costs = None if cost is None else [half.select(cost)[:, None] for half in self.halves]
        self.attention = list(self._cues)
        self._gate_attention = [self._attention_at_gates(colour) for colour in range(2)]
        # The squares' sides are the powers of two, up to one that covers the whole plane.
        sides = [2 << level for level in range((max(2, *self.shape) - 1).bit_length())]
        self._block_sides = cycle(sides) if shift_blocks else None

    def neighbours(self, colour: int) -> Tensor:
        """Return the current log mixers of the four neighbours of each site of one `colour` of the chequerboard.

        The result is `[4, images, chains, mixers]`.
        """
        return self.halves[colour].gather_neighbours(self.u[1 - colour])

    def sweep(self) -> list[Tensor]:
        """Update every mixer once, and any inferred attention, for one colour of the chequerboard and then the other.

        Return a tensor for each colour, whose rows are the new log mixers, their 8 gains, and the openness of the gates
        to the right and below.
        """
        if self._block_sides is not None:
            self._shift_blocks(next(self._block_sides))
        for_moves = 2 * len(_PROPOSAL_WIDTHS)
        count = for_moves if self._costs is None else for_moves + 1
        results = []
        for colour, u in enumerate(self.u):
            uniform = torch.rand(count, 1, *u.shape[1:], generator=self.generator, dtype=torch.float32).to(u.device)
            neighbours = self.neighbours(colour)
            if self._costs is not None:
                prior = ConditionalPrior(neighbours, u.new_zeros(()), self._tables[colour])
                inferred = prior.draw_attention(self._costs[colour], u[None], uniform[-1])
                self.attention[colour] = self._cues[colour] + inferred
                self._gate_attention[colour] = self._attention_at_gates(colour)
            results.append(map_draws(_move, u[None], neighbours, *self._conditions(colour), uniform[:for_moves]))
            self.u[colour] = results[-1][0]
        return results

    def average(self, sweeps: int) -> ChainMeans:
        """Update all variables `sweeps` times, and return each chain's mean mixers, gains, gates and attention."""
        totals = [x.clone() for x in (*self.sweep(), *self.attention)]
        for _ in range(sweeps - 1):
            for total, x in zip(totals, (*self.sweep(), *self.attention), strict=True):
                total.add_(x)
        by_half = [torch.cat([x, a.expand_as(x[:1])]) for x, a in zip(totals[:2], totals[2:], strict=True)]
        return ChainMeans(*(merge_halves(by_half, *self.shape) / sweeps).movedim(0, 2).split([1, 8, 2, 1], 2))

    def _shift_blocks(self, side: int) -> None:
        """Move whole squares of mixers, of `side` sites, up or down together.

        On a blank, stiff gates let a mixer move only as far as its neighbours have, and single moves would take
        thousands of sweeps to move them all. Every second square of a chequerboard stays, so the rest are independent.
        """
        rows, columns = self.shape
        device = self.u[0].device
        if self._costs is not None:  # The second half's attention was drawn after the first half last looked at it.
            self._gate_attention[0] = self._attention_at_gates(0)
        grid = math.ceil(rows / side), math.ceil(columns / side)
        uniforms = torch.rand(3, self.u[0].shape[1], 4, *grid, generator=self.generator, dtype=torch.float32)
        direction, size, threshold = uniforms.to(device)
        colours = (torch.arange(grid[0])[:, None] + torch.arange(grid[1])).to(device) % 2
        is_moving = colours == int(torch.randint(min(2, colours.numel()), (), generator=self.generator))
        longest = _LONGEST_SHIFT + (0 if colours.numel() > 1 else min(_PLANE_SHIFT / (rows * columns), 10))
        steps = ((direction - 0.5).sign() * longest * 0.1**size).where(is_moving, 0)

        down, across = (torch.arange(length, device=device) // side for length in self.shape)
        block_of_site = down[:, None] * grid[1] + across

        def shifted(by_block: Tensor) -> list[Tensor]:
            by_site = by_block.flatten(-2)[..., block_of_site]
            return [u + half.select(by_site) for u, half in zip(self.u, self.halves, strict=True)]

        proposal = shifted(steps)
        changes = [self._log_density(proposal, colour) - self._log_density(self.u, colour) for colour in range(2)]
        by_site = merge_halves(changes, rows, columns).flatten(0, 1)
        totals = functional.avg_pool2d(
            by_site, (min(side, rows), min(side, columns)), ceil_mode=True, divisor_override=1
        )
        self.u = shifted(steps.where(threshold.log() < totals.view(-1, *steps.shape), 0))

    def _log_density(self, u: list[Tensor], colour: int) -> Tensor:
        """Return the log posterior density of each log mixer of one `colour` of the chequerboard, given its neighbours.

        `u` holds the log mixers of both colours.
        """
        neighbours = self.halves[colour].gather_neighbours(u[1 - colour])
        return map_draws(_log_posterior, u[colour][None], neighbours, *self._conditions(colour))[0]

    def _conditions(self, colour: int) -> tuple[Tensor, ...]:
        """Return the tensors that the posterior of one `colour` of the chequerboard needs, besides the mixers.

        They are the attention at the gates, the prior's parameters, and the two fields of the `SiteLikelihood`.
        """
        return self._gate_attention[colour], self._tables[colour], *self._likelihoods[colour]

    def _attention_at_gates(self, colour: int) -> Tensor:
        """Return the attention at the four gates of each site of one `colour`, as the mean of a gate's two ends."""
        return (self.attention[colour] + self.halves[colour].gather_neighbours(self.attention[1 - colour])) / 2


def starting_points(basis: WhitenedBasis, y: Tensor, chains: int, generator: torch.Generator) -> Tensor:
    """Draw the log mixers at which the chains start, as `[images, chains, orientations, rows, columns]`.

    They scatter about what each site would estimate alone from its whitened coefficients `y`. Whole chains start high
    or low, so that a slow drift of many mixers together shows in the scatter between chains.
    """
    variances = basis.variances.T[..., None, None].float()
    alone = 0.5 * ((_BLANK_VARIANCE + y.square()) / variances).mean(1, keepdim=True).log()
    scatter = torch.randn(chains, *y.shape[2:], generator=generator, dtype=y.dtype).to(y.device)
    return alone + 0.3 * scatter + 0.3 * ((-1) ** torch.arange(chains)).to(y).view(-1, 1, 1, 1)


def _log_posterior(_: None, u: Tensor, neighbours: Tensor, attention: Tensor, table: Tensor, *data: Tensor) -> Tensor:
    """Return the log posterior density of each log mixer `u` given its neighbours and its data, up to a constant."""
    return ConditionalPrior(neighbours, attention, table).log_density(u) + SiteLikelihood(*data).log_likelihood(u)


def _move(_: None, u: Tensor, neighbours: Tensor, attention: Tensor, table: Tensor, *data: Tensor) -> Tensor:
    """Update each log mixer `u` by a wide and then a narrow Metropolis step, with its neighbours held fixed.

    The result's rows are the new u, the gains of its 8 coefficients, and the openness of its gates to the right and
    below.
    """
    squares, variances, uniform = data
    prior = ConditionalPrior(neighbours, attention, table)
    likelihood = SiteLikelihood(squares, variances)
    current = prior.log_density(u) + likelihood.log_likelihood(u)
    for width, (step, threshold) in zip(_PROPOSAL_WIDTHS, uniform.split(2), strict=True):
        proposal = u + width * (2 * step - 1)
        proposed = prior.log_density(proposal) + likelihood.log_likelihood(proposal)
        accepted = threshold < (proposed - current).exp()
        u = proposal.where(accepted, u)
        current = proposed.where(accepted, current)
    return torch.cat([u, likelihood.gains(u), prior.openness(u)[:2]])
