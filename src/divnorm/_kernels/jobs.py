"""Kernels as one operation for autograd. Plain torch stands in for any that fails the check before its first use."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from divnorm._kernels import compat
from divnorm._kernels.dispatch import without_autocast
from divnorm._kernels.simd import checks
from divnorm._kernels.simd.checks import Tensors

TRIAL_FRAMES = 4
"""The length of the sequence on which a scan's kernel is checked: enough for a response to act on a later one."""


class Sweep(Protocol):
    """The launches for one set of inputs."""

    @property
    def identity(self) -> Hashable:
        """With the set of tensors that are given, this identifies the compiled code."""

    def forward(self) -> tuple[Tensors, Tensor | None]:
        """Return the outputs, and a tensor that `backward` needs."""

    def backward(self, gradients: Tensors, needed: Sequence[bool], kept: Any) -> Tensors:
        """Return the gradients of the inputs."""


class Job(Protocol):
    """A function of tensors that has kernels."""

    @property
    def family(self) -> Hashable:
        """The kernels that are given up together if one of them fails."""

    def sweep(self, *inputs: Any) -> Sweep:
        """Lay out the work for the kernels."""

    def plain(self, *inputs: Any) -> Tensors:
        """Compute the same outputs in operations that autograd can differentiate any number of times."""

    def shortened(self) -> "Job":
        """Return a job with as little work as possible that takes the same kernels."""

    def random_inputs(self, like: Tensors, generator: torch.Generator) -> Tensors:
        """Draw inputs for a shortened job, given those of the whole one."""


def run(job: Job, *inputs: Tensor | None) -> Any:
    """Return the job's outputs, with gradients."""
    return _Kernels.apply(job, *inputs)


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *inputs: Any) -> tuple[Tensor | None, ...]:
        ctx.job = job
        ctx.set_materialize_grads(False)
        sweep = job.sweep(*inputs)
        ctx.kernel = sweep.identity, inputs[0].device, inputs[0].dtype, _given(inputs)
        if checks.passes(job.family, ctx.kernel, partial(_forward_trial, job, inputs)):
            outputs, kept = sweep.forward()
        else:
            outputs, kept = _plain(job, inputs), None
        ctx.save_for_backward(*inputs, kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        *inputs, kept = ctx.saved_tensors
        job, needed = ctx.job, ctx.needs_input_grad[1:]
        if not any(_given(gradients)):
            return (None,) * (1 + len(inputs))
        # A backward pass that must itself be differentiable, or is vectorized over many gradients, is torch's.
        is_ordinary = not torch.is_grad_enabled() and all(x is None or compat.has_memory(x) for x in gradients)
        trial = partial(_backward_trial, job, inputs, _given(gradients), needed)
        if is_ordinary and checks.passes(job.family, (ctx.kernel, _given(gradients), needed), trial):
            return None, *job.sweep(*inputs).backward(gradients, needed, kept)
        return None, *_plain_gradients(job, inputs, gradients, needed)


def _given(tensors: Tensors) -> tuple[bool, ...]:
    return tuple(x is not None for x in tensors)


def _plain(job: Job, inputs: Any) -> Tensors:
    with without_autocast(inputs[0]):
        return job.plain(*inputs)


def _plain_gradients(job: Job, inputs: Any, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
    with torch.enable_grad():
        # Aliases keep each gradient partial, even if one input was computed from another.
        inputs = [x.view_as(x) if is_needed else x for x, is_needed in zip(inputs, needed, strict=True)]
        pairs = zip(_plain(job, inputs), gradients, strict=True)
    live = [(y, gradient) for y, gradient in pairs if y is not None and y.requires_grad and gradient is not None]
    if not live:
        return [None] * len(inputs)
    outputs, seeds = zip(*live, strict=True)
    wanted = [x for x, is_needed in zip(inputs, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(outputs, wanted, seeds, create_graph=torch.is_grad_enabled(), allow_unused=True))
    return [next(found) if is_needed else None for is_needed in needed]


def _forward_trial(job: Job, like: Tensors) -> checks.Trial:
    short = job.shortened()

    def fast(inputs: Tensors) -> Tensors:
        copies = [None if x is None else x.clone() for x in inputs]  # a kernel may work in place
        return short.sweep(*copies).forward()[0]

    return checks.Trial(partial(short.random_inputs, like), fast, partial(_plain, short))


def _backward_trial(job: Job, like: Tensors, has_gradient: Sequence[bool], needed: Sequence[bool]) -> checks.Trial:
    short = job.shortened()

    def seeds(outputs: Any) -> Tensors:
        generator = torch.Generator().manual_seed(1)
        return [
            checks.random_like(y, generator) if given else None for y, given in zip(outputs, has_gradient, strict=True)
        ]

    def fast(inputs: Tensors) -> Tensors:
        sweep = short.sweep(*inputs)
        outputs, kept = sweep.forward()
        return sweep.backward(seeds(outputs), needed, kept)

    def plain(inputs: Any) -> Tensors:
        leaves = [x.detach().requires_grad_() if is_needed else x for x, is_needed in zip(inputs, needed, strict=True)]
        return _plain_gradients(short, leaves, seeds(_plain(short, inputs)), needed)

    return checks.Trial(partial(short.random_inputs, like), fast, plain)


def random_scan_inputs(like: Any, source_shape: Sequence[int], generator: torch.Generator) -> Tensors:
    """Draw a scan's source, weights, parameters and initial state, for one sample.

    The parameters stay near the real ones and in their ranges, but leave values such as 0, which would hide faults.
    """
    source, weights, parameters, initial = like
    if weights is not None:
        weights = checks.random_like(weights, generator) / len(weights) ** 0.5
    if initial is not None:
        initial = 0.1 * checks.random_like(initial[:1], generator).abs()
    parameters = 0.8 * parameters.detach().nan_to_num() + 0.1 + 0.05 * checks.random_like(parameters, generator)
    return checks.random_like(source, generator, source_shape), weights, parameters, initial
