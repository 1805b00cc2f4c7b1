"""One move of Hamiltonian Monte Carlo as a kernel, with a chain in each lane."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divnorm._kernels import simd
from divnorm._kernels.simd import Builder, Value
from divnorm._kernels.simd.elementary import constant_power
from divnorm.spatial.graph.base import BaseMeasure


class Paths(NamedTuple):
    end: Tensor
    change: Tensor
    """In the log probability of position and momentum together."""
    first: Tensor
    """The log density at the start."""
    last: Tensor
    """The log density at the end."""


class Target(NamedTuple):
    """A graph whose free variables come first. Its tensors are on the CPU, and its numbers in float64."""

    base: BaseMeasure
    terms: Tensor
    """[terms, 3]. A missing factor has the number after the last variable's."""
    weights: Tensor
    """Times β."""
    given: Tensor
    """[given variables, targets, chains]"""

    def follow(self, start: Tensor, momentum: Tensor, step: Tensor, leaps: int) -> Paths:
        """Follow a path from each point of [free variables, targets, chains]."""
        start, momentum, step = (x.contiguous() for x in (start, momentum, step))
        end, lanes = torch.empty_like(start), simd.lanes_of(start.dtype)
        change, first, last = (torch.empty_like(start[0]) for _ in range(3))
        free, variables, points = len(start), len(start) + len(self.given), change.numel()
        groups = math.ceil(points / lanes)
        shares = simd.shares_for(groups, points * leaps * (variables + len(self.terms)))
        tensors = {"terms": self.terms, "weights": self.weights, "given": self.given.contiguous()}
        tensors |= {"end": end, "change": change, "first": first, "last": last}
        tensors |= {"start": start, "momentum": momentum, "step": step}
        tensors["scratch"] = start.new_empty(shares, variables + 1, 4, lanes)
        sizes = {"free": free, "variables": variables, "points": points, "groups": groups, "count": len(self.terms)}
        simd.launch(_kernel, self.base, start.dtype, shares, **tensors, **sizes, leaps=leaps)
        return Paths(end, change, first, last)


class _Chains:
    """A thread's scratch memory: each variable's position, force, momentum and step."""

    def __init__(self, k: Builder, base: BaseMeasure, a: Any) -> None:
        self.k, self.base, self.a = k, base, a

    def cells(self, variable: Value) -> list[simd.Pointer]:
        first = self.a.scratch + 4 * self.k.lanes * (self.k.share * (self.a.variables + 1) + variable)
        return [first + i * self.k.lanes for i in range(4)]

    def log_density(self) -> Value:
        """It also leaves the forces, which are its slopes."""
        k, a, base = self.k, self.a, self.base
        total, squares = k.variable(k.zero), k.variable(k.zero)
        if base.isotropic:
            for i in k.range(0, a.variables):
                squares.add_product(x := self.cells(i)[0].load(), x)
        for i in k.range(0, a.variables):
            position, force, *_ = self.cells(i)
            x, pull = position.load(), k.zero
            if base.power is not None:
                size = (squares.value if base.isotropic else x * x) * base.scale**-2
                pull = constant_power(size, base.power / 2 - 1) * x * -(base.scale**-2)
                total.add_product(pull, x)
            force.store(pull * (base.power or 0))
        for term in k.range(0, a.count):
            weight, cells = k.broadcast(a.weights[term]), [self.cells(a.terms[3 * term + i]) for i in range(3)]
            x, y, z = (position.load() for position, *_ in cells)
            for (_, force, *_), slope in zip(cells, (weight * y * z, weight * x * z, weight * x * y), strict=True):
                force.store(force.load() - slope)
            total.value -= weight * x * y * z
        return total.value

    def kick(self, drift: bool) -> Value:
        """Half a step of the momenta, and if need be a whole one of the positions. This gives the kinetic energy."""
        kinetic = self.k.variable(self.k.zero)
        for i in self.k.range(0, self.a.free):
            position, force, momentum, step = self.cells(i)
            p = momentum.load() + 0.5 * step.load() * force.load()
            if drift:
                x, p = _bounce(position.load() + step.load() * p, p, self.base.low, self.base.high)
                position.store(x)
            momentum.store(p)
            kinetic.add_product(p, 0.5 * p)
        return kinetic.value


def _kernel(k: Builder, base: BaseMeasure, a: Any) -> None:
    chains = _Chains(k, base, a)
    chains.cells(a.variables)[0].store(k.zero.like(1))
    for group in k.my_part(a.groups):
        column = group * k.lanes
        mask, kinetic = k.first_lanes(a.points - column), k.variable(k.zero)
        for i in k.range(0, a.free):
            position, _, momentum, step = chains.cells(i)
            for cell, source in (position, a.start), (momentum, a.momentum), (step, a.step):
                cell.store((source + i * a.points + column).load(mask))
            kinetic.add_product(momentum.load(), 0.5 * momentum.load())
        for i in k.range(a.free, a.variables):
            chains.cells(i)[0].store((a.given + (i - a.free) * a.points + column).load(mask))
        first = chains.log_density()
        before = first - kinetic.value
        last = k.variable(first)
        for _ in k.range(0, a.leaps):
            chains.kick(drift=True)
            last.value = chains.log_density()
            kinetic.value = chains.kick(drift=False)
        (a.change + column).store(last.value - kinetic.value - before, mask)
        (a.first + column).store(first, mask)
        (a.last + column).store(last.value, mask)
        for i in k.range(0, a.free):
            (a.end + i * a.points + column).store(chains.cells(i)[0].load(), mask)


def _bounce(x: Value, momentum: Value, low: float, high: float) -> tuple[Value, Value]:
    if math.isfinite(width := high - low):
        lap = x - low - 2 * width * ((x - low) / (2 * width)).intrinsic("floor")
        return (high - abs(lap - width)).at_least(low).at_most(high), momentum.where(lap <= width, -momentum)
    if math.isfinite(low) or math.isfinite(high):
        inside = x.at_least(low).at_most(high)
        return 2 * inside - x, momentum.where(inside.equals(x), -momentum)
    return x, momentum
