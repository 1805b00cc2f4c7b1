"""Importance sampling of the mixers given the gates, from a Student's t at each peak of their posterior.

Strong gates tie the mixers into a narrow funnel. Following that funnel for each draw of the gates leaves the samplers
with a smooth problem in the gates alone. Where tied groups differ greatly in contrast, there can be two peaks: the
mixers stay apart and strain the tie, or the faint group's mixer rises to meet the other's.

On the CPU, the work for each draw is compiled from this same torch code, together with the density.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from divnorm.spatial.sampling import map_draws
from divnorm.spatial.third_order.density import Density, DensityTerms, MixerDensity, Prior

_NEWTON_STEPS = 3
_THOROUGH_NEWTON_STEPS = 20
_DEGREES_OF_FREEDOM = 10  # The proposal is a Student's t because a mixer's posterior has an exponential tail in log v.
_TAIL_FRACTION = 0.2  # If a posterior can have a long tail, this fraction of the draws goes there.
_TAIL_HAS_MASS = 1  # In a group of up to this many coefficients, the mixer's tail can hold much of the probability.
_TAIL_HAS_GAIN = 7  # In a group of up to this many, it can hold much of E[1/v].
_MAX_COMPILED = 10_000  # A Schur complement with more products than this compiles slowly, and gains little by it.


class WeightedDraws(NamedTuple):
    """Draws of the gates and the mixers, with the logarithm of each draw's importance weight."""

    z: Tensor
    log_v: Tensor
    log_weight: Tensor


def standard_draws(groups: int, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw the random numbers from which mixers are proposed, as `[groups + 1, *shape]`.

    The first rows are a standard multivariate t. The last is uniform, and chooses a component of the proposal's
    mixture.
    """
    uniform = 1 - torch.rand(1 + _DEGREES_OF_FREEDOM // 2, *shape, generator=generator, dtype=torch.float32)
    scale = (-2 / _DEGREES_OF_FREEDOM * uniform[1:].prod(0).log()).clamp_min(1e-6).rsqrt()
    return torch.cat([torch.randn(groups, *shape, generator=generator, dtype=torch.float32) * scale, uniform[:1]])


def draw_mixers(
    density: Density, forms: Tensor, z: Tensor, standard: Tensor, *, thorough: bool = False, all_tails: bool = False
) -> WeightedDraws:
    """Draw the mixers given the gates' latent variables `z`, and give each draw an importance weight.

    `standard` is from `standard_draws`, and `forms` from `Density.forms`. A weight is the model's joint density over
    the mixers' proposal density. Inference needs `all_tails`, which also covers the tails of small v that hold little
    probability but much of E[1/v]. A `thorough` proposal is slower, and copes with a mode that is about to split in
    two.
    """
    result = _map_with_density(_draw_mixers, density, forms, z, standard, thorough=thorough, all_tails=all_tails)
    # A draw far out in the tails can overflow, and then gets no weight.
    return WeightedDraws(z, result[1:].nan_to_num_(0).clamp_(-60, 60), result[0].nan_to_num_(-1e30, -1e30, -1e30))


def weigh_mixers(density: Density, forms: Tensor, z: Tensor, log_v: Tensor) -> Tensor:
    """Return the log importance weight that `draw_mixers` would give to these mixers, had it drawn them."""
    return _map_with_density(_weigh_mixers, density, forms, z, log_v)[0].nan_to_num_(-1e30, -1e30, -1e30)


class Peak(NamedTuple):
    """A Student's t that approximates one peak of the posterior of the log mixers, log v.

    Each surround mixer is tied only to the centre's, so the surround mixers are uncorrelated given that one.
    """

    mode: Tensor
    root_precision: Tensor
    """The inverse width of the centre's log v, and that of each surround log v given the centre's."""
    slope: Tensor
    """The regression slope of each surround log v on the centre's."""
    log_scale: Tensor
    """The sum of the logarithms of `root_precision`."""

    @staticmethod
    def from_precision(mode: Tensor, precision: Tensor, slope: Tensor) -> "Peak":
        """Return the Student's t with this `mode` and `precision` (inverse variance) for each log mixer.

        A surround mixer's precision is given the centre's value, on which it has the regression `slope`.
        """
        return Peak(mode, precision.sqrt(), slope, precision.log().sum(0) / 2)

    @staticmethod
    def climb(target: MixerDensity, start: Tensor, steps: int) -> "Peak":
        """Climb the density `target` by Newton's method from the mixers `start`, and fit a Student's t at the top."""
        log_v = start.log()
        for _ in range(steps):
            step, precision, slope = _newton_step(target, log_v)
            log_v = log_v.addcdiv(step, step.abs().amax(0).clamp_min(1))
        return Peak.from_precision(log_v, precision, slope)

    def widened(self) -> "Peak":
        """Return a Student's t with the same mode and twice the width."""
        return Peak.from_precision(self.mode, self.root_precision.square() / 4, self.slope)

    def stretched(self, to: Tensor) -> "Peak":
        """Return a wider Student's t that covers the whole way from this one's mode to the log mixers `to`.

        It serves as a proposal for a long tail. The further a mixer has to go, the less it is correlated with the
        others.
        """
        reach = (to - self.mode) / 2
        slope = self.slope * (-reach[:1].abs() - reach[1:].abs()).exp()
        return Peak.from_precision(self.mode + reach, 1 / (2 / self.root_precision.square() + reach.square()), slope)

    def log_mass(self, target: MixerDensity) -> Tensor:
        """Return Laplace's approximation to the log probability of `target` around this mode, up to a constant."""
        return target.log_joint(self.mode) - self.log_scale

    def transform(self, standard: Tensor) -> Tensor:
        """Shift, scale and correlate draws of a standard multivariate t, so that they are log mixers from this one."""
        offset = standard / self.root_precision
        return self.mode + torch.cat([offset[:1], offset[1:].addcmul(self.slope, offset[0])])

    def standardize(self, log_v: Tensor) -> Tensor:
        """Undo `transform`: map log mixers to the coordinates in which this Student's t is a standard one."""
        offset = log_v - self.mode
        offset[1:] -= self.slope * offset[0]
        return offset * self.root_precision

    def log_prob(self, log_v: Tensor) -> Tensor:
        """Return the log density of this Student's t at the log mixers `log_v`, which are `[groups, ...]`."""
        size = len(log_v)
        distance = self.standardize(log_v).square().sum(0)
        freedom = _DEGREES_OF_FREEDOM
        exponent = (freedom + size) / 2
        constant = math.lgamma(exponent) - math.lgamma(freedom / 2) - size / 2 * math.log(freedom * math.pi)
        return self.log_scale + (constant - exponent * (distance / freedom).log1p())


class _MixerProposal:
    """The importance proposal for the log mixers: a mixture of Student's t's at two peaks of their posterior.

    Each is weighted by its mass, and usually they coincide. Where a peak is about to split, there is a plateau that
    Newton's method crosses slowly, and that is wider than its curvature says. A `thorough` proposal takes more steps,
    and widens the second peak.

    A few faint coefficients hardly hold their mixer down, so its posterior has a long tail down to their own size. A
    proposal `with_tail` takes some of its draws from a third component, which spans that tail.
    """

    def __init__(self, target: MixerDensity, thorough: bool, with_tail: bool) -> None:
        steps = _THOROUGH_NEWTON_STEPS if thorough else _NEWTON_STEPS
        least_weight = 0.3 if thorough else 1e-6
        apart, *starts = _newton_starts(target)
        self.first, self.second = (Peak.climb(target, start, steps) for start in starts)
        log_odds = self.second.log_mass(target) - self.first.log_mass(target)
        self.second_weight = log_odds.where(~log_odds.isnan(), 0).sigmoid().clamp(least_weight, 1 - least_weight)
        self.tail = self.second.stretched(apart.minimum(target.energy.sqrt()).log()) if with_tail else None
        if thorough:
            self.second = self.second.widened()

    def transform(self, standard: Tensor) -> Tensor:
        """Turn random numbers from `standard_draws` into log mixers from this mixture of Student's t's."""
        offsets = standard[:-1]
        choice = standard[-1] if self.tail is None else standard[-1] / (1 - _TAIL_FRACTION)
        log_v = self.second.transform(offsets).where(choice < self.second_weight, self.first.transform(offsets))
        return log_v if self.tail is None else log_v.where(choice < 1, self.tail.transform(offsets))

    def log_prob(self, log_v: Tensor) -> Tensor:
        """Return the log density of this mixture of Student's t's at the log mixers `log_v`, `[groups, ...]`."""
        peaks = _log_mixture(self.first.log_prob(log_v), self.second.log_prob(log_v), self.second_weight)
        return peaks if self.tail is None else _log_mixture(peaks, self.tail.log_prob(log_v), _TAIL_FRACTION)


def _log_mixture(first: Tensor, second: Tensor, weight: Tensor | float) -> Tensor:
    """Return the log density of a mixture, given those of its two components and the `weight` of the second."""
    top = first.maximum(second)
    return top + ((1 - weight) * (first - top).exp() + weight * (second - top).exp()).log()


def _newton_starts(target: MixerDensity) -> tuple[Tensor, Tensor, Tensor]:
    """Return three guesses at the mode of the mixers v, from which Newton's method can start.

    In the first, the mixers stay apart. In the second, a faint group's mixer rises to meet its neighbour's where that
    surely raises the density. In the third, it does so wherever that might.
    """
    power, stiffness = target.power, target.stiffness
    total_stiffness = stiffness.sum(0, keepdim=True)

    def mode(confinement: Tensor | float) -> Tensor:
        return (2 * target.energy / (power + (power.square() + 8 * confinement * target.energy).sqrt())).sqrt()

    def lift(v: Tensor, neighbour: Tensor, tie: Tensor, power: Tensor, optimism: float) -> Tensor:
        """Raise a mixer `v` to its neighbour's value if that seems to raise the posterior density.

        It does so if the prior's penalty on their difference, of strength `tie` times `optimism`, falls by more than
        the log likelihood does.
        """
        gap = (neighbour - v).clamp_min(0)
        benefit = optimism * tie * gap.square() - power.clamp_min(1) * (gap / v).log1p()
        return v.addcmul(gap, benefit.sign().clamp_min(0))

    def lift_all(v: Tensor, optimism: float) -> Tensor:
        centre = lift(v[:1], (stiffness * v[1:]).sum(0) / total_stiffness, total_stiffness, power[:1], optimism)
        return torch.cat([centre, lift(v[1:], centre, stiffness, power[1:], optimism)])

    alone = mode(1)
    ratio = alone[1:] / alone[0]
    centre_drag = (stiffness * (1 - ratio).clamp_min(0).square()).sum(0, keepdim=True)
    surround_drag = stiffness * (1 - 1 / ratio).clamp_min(0).square()
    apart = mode(1 + torch.cat([centre_drag, surround_drag]))
    return apart, lift_all(apart, 1), lift_all(alone, 1.5)


def _newton_step(target: MixerDensity, log_v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a Newton step from the log mixers `log_v` towards a mode of `target`, and the curvature there.

    The curvature is given as the precisions and slopes that `Peak.from_precision` takes. It leaves out the terms that
    could make it indefinite.
    """
    v = log_v.exp()
    squared = v.square()
    product = v[0] * v[1:]
    spring = 2 * target.stiffness
    data_term = target.energy / squared
    prior_term = 2 * target.confinement * squared
    cross = target.cross / product
    pull = spring * (v[0] - v[1:])
    on_centre = pull * v[0]
    on_surround = pull * v[1:]
    cross_curvature = cross.clamp_min(0)

    gradient = data_term - prior_term - target.power
    gradient[0] += (cross - on_centre).sum(0)
    gradient[1:] += cross + on_surround
    precision = 2 * (data_term + prior_term.clamp_min(0))
    precision[0] += (cross_curvature.addcmul(spring, squared[0]) + on_centre.clamp_min(0)).sum(0)
    precision[1:] += cross_curvature.addcmul(spring, squared[1:]) - on_surround.clamp_max(0)
    # A group of one coefficient leaves log v flat from log |k| to 0, so its width must count and not its curvature.
    least_precision = (1 / (1 + 0.4 * log_v.square())).where(target.power == 0, 1)
    precision = precision.maximum(least_precision)

    # Eliminating the surround mixers leaves one equation for the centre's.
    tie = spring * product - cross
    slope = tie / precision[1:]
    precision[0] = (precision[0] - (slope * tie).sum(0)).maximum(least_precision[0])
    gradient[0] += (slope * gradient[1:]).sum(0)
    step = gradient / precision
    step[1:] += slope * step[0]
    return step, precision, slope


class _MixerSettings(NamedTuple):
    """The constants that are built into a compiled kernel for drawing or weighing mixers.

    They are the groups' sizes, the form of the prior, and the options of the importance proposal.
    """

    sizes: tuple[int, ...]
    preserve_variance: bool
    thorough: bool
    with_tail: bool

    def build(self, coupling: Tensor, gate: Tensor, *tensors: Tensor) -> tuple[MixerDensity, _MixerProposal]:
        """Rebuild the mixers' density and their importance proposal from the plain tensors that a kernel is given.

        After the prior's `coupling` and `gate` come the tables of `DensityTerms`, the coefficients' quadratic forms,
        and the gates' latent variables.
        """
        *tables, forms, z = tensors
        target = DensityTerms(self.sizes, Prior(coupling, gate, self.preserve_variance), *tables).given_gates(forms, z)
        return target, _MixerProposal(target, self.thorough, self.with_tail)


def _map_with_density(
    function: Callable[..., Tensor], density: Density, *inputs: Tensor, thorough: bool = False, all_tails: bool = False
) -> Tensor:
    """Run `function(settings, *tensors)` on every draw through `map_draws`, which can compile it.

    A kernel takes only constants and tensors, so the density is taken apart into those, and `inputs` follow them. The
    function puts it together again with `settings.build`.
    """
    sizes, prior, *tables = density.terms
    with_tail = min(density.sizes) <= (_TAIL_HAS_GAIN if all_tails else _TAIL_HAS_MASS)
    settings = _MixerSettings(sizes, prior.preserve_variance, thorough, with_tail)
    # Thorough work is too rare to repay its compilation.
    compiled = density.terms.outer_products.numel() <= _MAX_COMPILED and not thorough
    return map_draws(
        function, *inputs, settings=settings, shared=(prior.coupling, prior.gate, *tables), compiled=compiled
    )


def _draw_mixers(settings: _MixerSettings, *tensors: Tensor) -> Tensor:
    """Draw log mixers from their proposal, and return a row of log importance weights followed by their own rows.

    This is the part of `draw_mixers` that is compiled. The last tensor holds the random numbers from `standard_draws`,
    and the others are for `settings.build`.
    """
    target, proposal = settings.build(*tensors[:-1])
    log_v = proposal.transform(tensors[-1])
    return torch.cat([(target.log_joint(log_v) - proposal.log_prob(log_v))[None], log_v])


def _weigh_mixers(settings: _MixerSettings, *tensors: Tensor) -> Tensor:
    """Return the log importance weight, model over proposal, of the log mixers that the last tensor holds.

    This is the part of `weigh_mixers` that is compiled. The other tensors are for `settings.build`.
    """
    target, proposal = settings.build(*tensors[:-1])
    return (target.log_joint(tensors[-1]) - proposal.log_prob(tensors[-1]))[None]
