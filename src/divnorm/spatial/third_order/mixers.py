"""A proposal for the mixers given the gates: a Student's t at each peak of their conditional posterior.

Strong gates tie the mixers into a narrow funnel. Following it for each draw of the gates leaves the samplers
with a smooth problem in the gates alone. Where tied groups differ greatly in contrast there can be two peaks:
the mixers stay apart and strain the tie, or the faint group's rises to meet the other's.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm.spatial.third_order.density import GivenGates

_NEWTON_STEPS, _THOROUGH_STEPS = 3, 20
_FREEDOM = 10  # the t's; a mixer's posterior has an exponential tail in log v
_BRIDGED = 0.2  # of the draws


def standard_draws(groups: int, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """[groups + 1, *shape]: a standard multivariate t, and last a uniform number that chooses the peak."""
    uniform = 1 - torch.rand(1 + _FREEDOM // 2, *shape, generator=generator, dtype=torch.float32)
    scale = (-2 / _FREEDOM * uniform[1:].prod(0).log()).clamp_min(1e-6).rsqrt()
    return torch.cat([torch.randn(groups, *shape, generator=generator, dtype=torch.float32) * scale, uniform[:1]])


class Peak(NamedTuple):
    """The curvature is that of a star, so each surround mixer is independent given the centre's."""

    mode: Tensor
    root_precision: Tensor
    """Of the centre's log v, and of each other's given it."""
    slope: Tensor
    """How far each other log v follows the centre's."""
    log_scale: Tensor
    """The sum of log `root_precision`."""

    @staticmethod
    def at(mode: Tensor, precision: Tensor, slope: Tensor) -> "Peak":
        return Peak(mode, precision.sqrt(), slope, precision.log().sum(0) / 2)

    @staticmethod
    def above(target: GivenGates, start: Tensor, steps: int) -> "Peak":
        log_v = start.log()
        for _ in range(steps):
            step, precision, slope = _newton(target, log_v)
            log_v = log_v.addcdiv(step, step.abs().amax(0).clamp_min(1))
        return Peak.at(log_v, precision, slope)

    def widened(self) -> "Peak":
        """Twice as wide."""
        return Peak.at(self.mode, self.root_precision.square() / 4, self.slope)

    def stretched(self, to: Tensor) -> "Peak":
        """Wide enough to span all the way to another point. Mixers that go far no longer follow each other."""
        reach = (to - self.mode) / 2
        slope = self.slope * (-reach[:1].abs() - reach[1:].abs()).exp()
        return Peak.at(self.mode + reach, 1 / (2 / self.root_precision.square() + reach.square()), slope)

    def log_mass(self, target: GivenGates) -> Tensor:
        return target.log_joint(self.mode) - self.log_scale

    def place(self, standard: Tensor) -> Tensor:
        offset = standard / self.root_precision
        return self.mode + torch.cat([offset[:1], offset[1:].addcmul(self.slope, offset[0])])

    def standardize(self, log_v: Tensor) -> Tensor:
        """The inverse of `place`."""
        offset = log_v - self.mode
        offset[1:] -= self.slope * offset[0]
        return offset * self.root_precision

    def log_prob(self, log_v: Tensor) -> Tensor:
        size, distance = len(log_v), self.standardize(log_v).square().sum(0)
        half = (_FREEDOM + size) / 2
        constant = math.lgamma(half) - math.lgamma(_FREEDOM / 2) - size / 2 * math.log(_FREEDOM * math.pi)
        return self.log_scale + (constant - half * (distance / _FREEDOM).log1p())


class MixerProposal:
    """Both peaks, each in proportion to its mass. Usually they are the same.

    Where a peak is about to split, there is a plateau that Newton's method crosses slowly, and that is wider than
    its curvature says. A `thorough` proposal takes more steps, and widens the second peak.

    A few faint coefficients hardly hold their mixer down, so its posterior has a long tail to their own size. A
    `bridged` proposal takes some of its draws from a third part, which spans that tail.
    """

    def __init__(self, target: GivenGates, thorough: bool, bridged: bool) -> None:
        steps, least = (_THOROUGH_STEPS, 0.3) if thorough else (_NEWTON_STEPS, 1e-6)
        apart, *starts = _starts(target)
        self.first, self.second = (Peak.above(target, start, steps) for start in starts)
        odds = self.second.log_mass(target) - self.first.log_mass(target)
        self.chance = odds.where(~odds.isnan(), 0).sigmoid().clamp(least, 1 - least)  # of the second
        self.bridge = self.second.stretched(apart.minimum(target.energy.sqrt()).log()) if bridged else None
        if thorough:
            self.second = self.second.widened()

    def place(self, standard: Tensor) -> Tensor:
        """log v for some `standard_draws`."""
        offsets, choice = standard[:-1], standard[-1] if self.bridge is None else standard[-1] / (1 - _BRIDGED)
        log_v = self.second.place(offsets).where(choice < self.chance, self.first.place(offsets))
        return log_v if self.bridge is None else log_v.where(choice < 1, self.bridge.place(offsets))

    def log_prob(self, log_v: Tensor) -> Tensor:
        peaks = _mixed(self.first.log_prob(log_v), self.second.log_prob(log_v), self.chance)
        return peaks if self.bridge is None else _mixed(peaks, self.bridge.log_prob(log_v), _BRIDGED)


def _mixed(first: Tensor, second: Tensor, chance: Tensor | float) -> Tensor:
    """The log density of a mixture, given those of its parts and the `chance` of the second."""
    top = first.maximum(second)
    return top + ((1 - chance) * (first - top).exp() + chance * (second - top).exp()).log()


def _starts(target: GivenGates) -> tuple[Tensor, Tensor, Tensor]:
    """Mixers that stay apart, mixers that meet only where that surely pays, and mixers that meet where it might."""
    power, stiffness, total = target.power, target.stiffness, target.stiffness.sum(0, keepdim=True)

    def mode(confinement: Tensor | float) -> Tensor:
        return (2 * target.energy / (power + (power.square() + 8 * confinement * target.energy).sqrt())).sqrt()

    def lifted(own: Tensor, neighbour: Tensor, tie: Tensor, power: Tensor, keenness: float) -> Tensor:
        gap = (neighbour - own).clamp_min(0)
        return own.addcmul(
            gap, (keenness * tie * gap.square() - power.clamp_min(1) * (gap / own).log1p()).sign().clamp_min(0)
        )

    def met(v: Tensor, keenness: float) -> Tensor:
        centre = lifted(v[:1], (stiffness * v[1:]).sum(0) / total, total, power[:1], keenness)
        return torch.cat([centre, lifted(v[1:], centre, stiffness, power[1:], keenness)])

    alone = mode(1)
    ratio = alone[1:] / alone[0]
    drag = [
        (stiffness * (1 - ratio).clamp_min(0).square()).sum(0, keepdim=True),
        stiffness * (1 - 1 / ratio).clamp_min(0).square(),
    ]
    apart = mode(1 + torch.cat(drag))
    return apart, met(apart, 1), met(alone, 1.5)


def _newton(target: GivenGates, log_v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A step towards the mode, and the curvature, without the terms that could make it indefinite."""
    v = log_v.exp()
    squared, product, spring = v.square(), v[0] * v[1:], 2 * target.stiffness
    fit, confined, cross = target.energy / squared, 2 * target.confinement * squared, target.cross / product
    pull = spring * (v[0] - v[1:])
    on_centre, on_surround, bent = pull * v[0], pull * v[1:], cross.clamp_min(0)

    gradient = fit - confined - target.power
    gradient[0] += (cross - on_centre).sum(0)
    gradient[1:] += cross + on_surround
    precision = 2 * (fit + confined.clamp_min(0))
    precision[0] += (bent.addcmul(spring, squared[0]) + on_centre.clamp_min(0)).sum(0)
    precision[1:] += bent.addcmul(spring, squared[1:]) - on_surround.clamp_max(0)
    # A group of one coefficient leaves log v flat from log |k| to 0. Its width, not its curvature, must count.
    least = (1 / (1 + 0.4 * log_v.square())).where(target.power == 0, 1)
    precision = precision.maximum(least)

    tie = spring * product - cross
    slope = tie / precision[1:]
    precision[0] = (precision[0] - (slope * tie).sum(0)).maximum(least[0])
    gradient[0] += (slope * gradient[1:]).sum(0)
    step = gradient / precision
    step[1:] += slope * step[0]
    return step, precision, slope
