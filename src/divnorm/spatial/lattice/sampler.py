"""Metropolis within Gibbs. Mixers of one colour are independent given the others, so they all move at once."""

import math
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from divnorm.spatial.lattice import top_down
from divnorm.spatial.lattice.density import Basis, Evidence, Parameters, Prior
from divnorm.spatial.lattice.sites import halves, joined
from divnorm.spatial.third_order.log_weights import run

_REACHES = (1.2, 0.5)  # of the proposals for u at each visit: for a faint site, and for a clear one
_LONGEST_SHIFT = 0.4  # of u, for a square of mixers. The shortest that is proposed is a tenth of the longest.
_PLANE_SHIFT = 100  # times its sites, for a whole plane: no gate holds it, and on a blank its prior is about this wide
_FAINTEST = 0.05  # of the noise's variance: about where the mixers of a blank settle


class Means(NamedTuple):
    """Each is [images, chains, features, orientations, rows, columns]."""

    u: Tensor
    gains: Tensor
    gates: Tensor
    """The openness of those to the right and below."""
    attention: Tensor


class Chains:
    """For the squares of y, [images, 8, orientations, rows, columns]. Images share their random numbers.

    Attributes:
        u, a: For each half, [images, chains, mixers].
    """

    def __init__(
        self,
        parameters: Parameters,
        basis: Basis,
        squares: Tensor,
        u: Tensor,
        generator: torch.Generator,
        cue: Tensor | None = None,
        cost: Tensor | None = None,
        in_blocks: bool = False,
    ) -> None:
        """`u` is where they start. Attention is the `cue`, plus what is inferred if it has a `cost`.

        With `in_blocks`, each sweep also shifts squares of mixers, of each size in turn.
        """
        self.shape, self.generator = (squares.shape[-2], squares.shape[-1]), generator
        self.halves = halves(*self.shape, u.device)
        self.u = [half.of(u) for half in self.halves]
        self.tables = [parameters.prior(half)[:, None, None] for half in self.halves]
        self.evidence = [
            Evidence(half.of(squares).transpose(0, 1)[:, :, None].contiguous(), variances[:, None, None])
            for half in self.halves
            for variances in [basis.variances.T[:, half.orientation].float()]
        ]
        self.cues = [half.of(u.new_zeros(u.shape[2:]) if cue is None else cue)[None, None] for half in self.halves]
        self.costs = None if cost is None else [half.of(cost)[:, None] for half in self.halves]
        self.a = list(self.cues)
        sides = [2 << level for level in range((max(2, *self.shape) - 1).bit_length())]  # up to the whole plane
        self._sides = cycle(sides) if in_blocks else None
        self._attention = [self._between(colour) for colour in range(2)]

    def neighbours(self, colour: int) -> Tensor:
        return self.halves[colour].around(self.u[1 - colour])

    def sweep(self) -> list[Tensor]:
        """Move every variable. For each half, this returns what `_move` does."""
        if self._sides is not None:
            self.shift_blocks(next(self._sides))
        results = []
        for colour, own in enumerate(self.u):
            shape = 2 * len(_REACHES) + (self.costs is not None), 1, *own.shape[1:]
            uniform = torch.rand(shape, generator=self.generator, dtype=torch.float32).to(own.device)
            neighbours = self.neighbours(colour)
            if self.costs is not None:
                prior = Prior.of(neighbours, own.new_zeros(()), self.tables[colour])
                self.a[colour] = self.cues[colour] + top_down.draw(self.costs[colour], prior, own[None], uniform[-1])
                self._attention[colour] = self._between(colour)
            inputs = own[None], neighbours, self._attention[colour], self.tables[colour], *self.evidence[colour]
            results.append(run(_move, None, (), (*inputs, uniform[: 2 * len(_REACHES)])))
            self.u[colour] = results[-1][0]
        return results

    def shift_blocks(self, side: int) -> None:
        """Move whole squares of mixers, of `side` sites, up or down together.

        On a blank, stiff gates let a mixer move only as far as its neighbours have, and `sweep` alone would take
        thousands of calls to move them all. Every second square of a chequerboard stays, so the rest are independent.
        """
        rows, columns = self.shape
        if self.costs is not None:  # the second half's attention was drawn after the first half last looked
            self._attention[0] = self._between(0)
        grid = math.ceil(rows / side), math.ceil(columns / side)
        uniform = torch.rand(3, self.u[0].shape[1], 4, *grid, generator=self.generator, dtype=torch.float32)
        direction, size, chance = uniform.to(self.u[0].device)
        colours = (torch.arange(grid[0])[:, None] + torch.arange(grid[1])).to(size.device) % 2
        moving = colours == int(torch.randint(min(2, colours.numel()), (), generator=self.generator))
        longest = _LONGEST_SHIFT + (0 if colours.numel() > 1 else min(_PLANE_SHIFT / (rows * columns), 10))
        steps = moving * (direction - 0.5).sign() * longest * 0.1**size

        down, across = (torch.arange(length, device=size.device) // side for length in self.shape)
        squares = down[:, None] * grid[1] + across

        def shifted(by: Tensor) -> list[Tensor]:
            by_site = by.flatten(-2)[..., squares]
            return [u + half.of(by_site) for u, half in zip(self.u, self.halves, strict=True)]

        before, after = self._log_densities(self.u), self._log_densities(shifted(steps))
        changes = joined([new - old for new, old in zip(after, before, strict=True)], rows, columns)
        window = min(side, rows), min(side, columns)
        totals = functional.avg_pool2d(changes.flatten(0, 1), window, ceil_mode=True, divisor_override=1)
        self.u = shifted(steps * (chance.log() < totals.view(-1, *steps.shape)))

    def _log_densities(self, u: list[Tensor]) -> list[Tensor]:
        """Return the log density of each mixer given its neighbours, for each half."""
        found = []
        for colour, half in enumerate(self.halves):
            prior = half.around(u[1 - colour]), self._attention[colour], self.tables[colour]
            found.append(run(_log_density, None, (), (u[colour][None], *prior, *self.evidence[colour]))[0])
        return found

    def means(self, sweeps: int) -> Means:
        totals, attention = [x.clone() for x in self.sweep()], [a.clone() for a in self.a]
        for _ in range(sweeps - 1):
            for total, x in zip([*totals, *attention], [*self.sweep(), *self.a], strict=True):
                total.add_(x)
        parts = [torch.cat([x, a.expand_as(x[:1])]) for x, a in zip(totals, attention, strict=True)]
        return Means(*(joined(parts, *self.shape) / sweeps).movedim(0, 2).split([1, 8, 2, 1], 2))

    def _between(self, colour: int) -> Tensor:
        return (self.a[colour] + self.halves[colour].around(self.a[1 - colour])) / 2


def starting_points(basis: Basis, y: Tensor, chains: int, generator: torch.Generator) -> Tensor:
    """[images, chains, orientations, rows, columns], about each mixer's own estimate.

    Whole chains start high or low, so that a slow drift of many mixers together shows in their scatter.
    """
    alone = 0.5 * ((_FAINTEST + y.square()) / basis.variances.T[..., None, None].float()).mean(1, keepdim=True).log()
    scatter = torch.randn(chains, *y.shape[2:], generator=generator, dtype=y.dtype).to(y.device)
    return alone + 0.3 * scatter + 0.3 * ((-1) ** torch.arange(chains)).to(y).view(-1, 1, 1, 1)


def _log_density(_: None, u: Tensor, *inputs: Tensor) -> Tensor:
    return Prior.of(*inputs[:3]).log_density(u) + Evidence(*inputs[3:]).log_likelihood(u)


def _move(_: None, u: Tensor, *inputs: Tensor) -> Tensor:
    """The next u, its gains, and the openness of its first two gates."""
    prior, evidence, uniform = Prior.of(*inputs[:3]), Evidence(*inputs[3:5]), inputs[5]
    present = prior.log_density(u) + evidence.log_likelihood(u)
    for reach, (step, chance) in zip(_REACHES, uniform.split(2), strict=True):
        proposal = u + reach * (2 * step - 1)
        proposed = prior.log_density(proposal) + evidence.log_likelihood(proposal)
        accepted = chance < (proposed - present).exp()
        u, present = proposal.where(accepted, u), proposed.where(accepted, present)
    return torch.cat([u, evidence.gains(u), prior.openness(u)[:2]])
