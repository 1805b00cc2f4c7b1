"""Runs a torch function of each of many samples as one kernel, with no tensors in between."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divnorm._kernels.simd import checks
from divnorm._kernels.simd.builder import Builder, Pointer
from divnorm._kernels.simd.compile import sources
from divnorm._kernels.simd.launch import count_workers, launch
from divnorm._kernels.simd.machine import empty, lanes_of
from divnorm._kernels.simd.unrolling import Unroller
from divnorm._kernels.simd.value import Value

Function = Callable[..., Tensor]
"""`function(settings, *shared, *inputs)`. Its inputs and its result are [features, *samples], and broadcast."""


class _Variant(NamedTuple):
    function: Function
    settings: Hashable
    shared: tuple[tuple[int, ...], ...]
    inputs: tuple[tuple[int, bool], ...]  # the features of each, and whether it varies along the last axis
    ragged: bool

    def __repr__(self) -> str:
        return repr((self.function.__module__, self.function.__qualname__, sources(self.function), *self[1:]))


def samplewise(
    function: Function, settings: Hashable, shared: Sequence[Tensor], inputs: Sequence[Tensor], *, compiled: bool
) -> Tensor:
    """Compute `function(settings, *shared, *inputs)` in float32, for inputs [features, a, b, c].

    If it is `compiled`, it runs as a kernel and has no gradients. The function must then depend on nothing but its
    arguments, and its code grows with the arithmetic for one sample.
    """
    shared = [x.float() for x in shared]
    inputs = [x.float() for x in inputs]
    if compiled:
        variant = _Variant(
            function,
            settings,
            tuple(tuple(x.shape) for x in shared),
            tuple((len(x), x.shape[3] > 1) for x in inputs),
            max(x.shape[3] for x in inputs) % lanes_of(torch.float32) > 0,
        )
        if checks.passes(function, variant, partial(_trial, variant, shared, inputs)):
            return _launch(variant, shared, inputs)
    return _plain(function, settings, shared, inputs)


def _plain(function: Function, settings: Hashable, shared: Sequence[Tensor], inputs: Any) -> Tensor:
    samples = torch.broadcast_shapes(*(x.shape[1:] for x in inputs))
    return function(settings, *shared, *(x.expand(-1, *samples) for x in inputs))


def _trial(variant: _Variant, shared: Sequence[Tensor], inputs: Sequence[Tensor]) -> checks.Trial:
    """Only the caller knows what inputs are valid, so the trial takes the first of the real ones."""
    lanes = lanes_of(torch.float32)
    few = [x.detach()[:, :2, :2, : 16 * lanes + x.shape[3] % lanes] for x in inputs]
    return checks.Trial(
        lambda generator: few,
        lambda given: [_launch(variant, shared, given)],
        lambda given: [_plain(variant.function, variant.settings, shared, given)],
    )


def _launch(variant: _Variant, shared: Sequence[Tensor], inputs: Any) -> Tensor:
    samples = [max(x.shape[axis] for x in inputs) for axis in (1, 2, 3)]
    inputs = [x.detach().contiguous() for x in inputs]
    result = empty((_features(variant), *samples), torch.float32)
    arguments: dict[str, Tensor | int] = {f"shared{i}": x.detach().contiguous() for i, x in enumerate(shared)}
    for i, x in enumerate(inputs):
        strides = x.expand(-1, *samples).stride()
        arguments |= {f"input{i}": x, **{f"stride{i}_{axis}": strides[axis] for axis in range(3)}}
    lines, shares = samples[0] * samples[1], count_workers(samples[0] * samples[1], 16 * result[0].numel())
    launch(_kernel, variant, torch.float32, shares, result=result, lines=lines, b=samples[1], c=samples[2], **arguments)
    return result


@cache
def _features(variant: _Variant) -> int:
    shapes = *variant.shared, *((features, 1) for features, _ in variant.inputs)
    return len(variant.function(variant.settings, *(torch.ones(shape, dtype=torch.float32) for shape in shapes)))


def _in_every_lane(start: Pointer, offset: int) -> Value:
    return start.k.broadcast(start[offset])


def _kernel(k: Builder, variant: _Variant, a: Any) -> None:
    for line in k.worker_range(a.lines):
        for column in k.range(0, a.c, k.lanes):
            unroller, mask = Unroller(k), k.first_lanes(a.c - column) if variant.ragged else None
            arguments = [
                unroller.tensor(shape, partial(_in_every_lane, getattr(a, f"shared{i}")))
                for i, shape in enumerate(variant.shared)
            ]
            for i, (features, varies) in enumerate(variant.inputs):
                step, down, across = (getattr(a, f"stride{i}_{axis}") for axis in range(3))
                start = getattr(a, f"input{i}") + (line // a.b * down + line % a.b * across)
                places = [start + j * step for j in range(features)]
                loaded = [(place + column).load(mask) if varies else _in_every_lane(place, 0) for place in places]
                arguments.append(unroller.tensor((features, 1), loaded.__getitem__))
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), unroller:
                result = variant.function(variant.settings, *arguments)
            for j, value in enumerate(unroller.values(result)):
                (a.result + ((j * a.lines + line) * a.c + column)).store(value, mask)
