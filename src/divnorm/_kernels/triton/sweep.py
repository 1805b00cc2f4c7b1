"""Lays out the work and the memory for a scan on a GPU, and launches it. The host never waits for the device."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

from divnorm._kernels.jobs import TRIAL_FRAMES
from divnorm._kernels.plan import Plan
from divnorm._kernels.pool import NO_POOL
from divnorm._kernels.simd.checks import Tensors
from divnorm._kernels.triton import kernels
from divnorm._kernels.triton.budget import Budget, budget_for, tile_for
from divnorm._kernels.triton.launch import launch
from divnorm._kernels.triton.tiles import Tile, Variant


class Sweep:
    """One pass of a scan with no convolution and no repeated rows, like the CPU's.

    `source` may be in half precision. `parameters` is [count, ...], in the working type, to broadcast against a frame.
    """

    def __init__(self, plan: Plan, source: Tensor, filters: None, parameters: Tensor, initial: Tensor | None) -> None:
        self.plan, self.source, self.parameters, self.dtype = plan, source.contiguous(), parameters, parameters.dtype
        self.initial = None if initial is None else initial.contiguous()
        self.varies, split = _layout(tuple(parameters.shape[1:]), plan.window != NO_POOL)
        self.lines, self.columns = math.prod(plan.output[:split]), math.prod(plan.output[split:])
        # The axes of the output over which the parameters are written out for the kernel.
        self.spread = tuple(
            size if self.varies == ("line" if axis < split else "column") else 1
            for axis, size in enumerate(plan.output)
        )
        self.budget = budget_for(plan.program, math.prod(plan.window), self.dtype.itemsize, plan.time)
        self.segments = math.ceil(plan.time / self.budget.segment)
        self.identity = (
            self._variant(self.budget.forward),
            self.segments > 1,
            plan.keep_state,
            plan.totals is None,
            plan.has_gradients,
        )

    @staticmethod
    def trial_frames(plan: Plan) -> int:
        """Return the shortest length that gives the same kernels, in either precision."""

        def segments(time: int) -> list[tuple[Budget, bool, bool]]:
            budgets = (budget_for(plan.program, math.prod(plan.window), itemsize, time) for itemsize in (4, 8))
            return [(x, time % x.segment > 0, time > x.segment) for x in budgets]

        lengths = range(min(TRIAL_FRAMES, plan.time), plan.time + 1)
        return next(time for time in lengths if segments(time) == segments(plan.time))

    def forward(self) -> tuple[Tensors, Tensor | None]:
        """The tensor that is kept for `backward` holds the checkpoints."""
        plan, kept = self.plan, self.segments - (self.initial is None)
        response = self.source if plan.in_place else self.source.new_empty(plan.response_shape)
        final = self.parameters.new_empty(plan.state_shape) if plan.keep_state else None
        checkpoints = self.parameters.new_empty(kept, *plan.state_shape) if kept and plan.has_gradients else None
        variant = self._variant(self.budget.forward)
        totals = plan.totals and self.parameters.new_empty(plan.batch * plan.time, variant.tiles[0], self.columns)
        self._launch(kernels.forward, variant, response=response, final=final, checkpoints=checkpoints, totals=totals)
        return (response, final, None if totals is None else totals.sum(1)), checkpoints

    def backward(self, gradients: Tensors, needed: Sequence[bool], kept: Tensor | None) -> Tensors:
        """The gradients of source, filters, parameters and initial state."""
        plan, count = self.plan, len(self.parameters)
        response_grad, final_grad = (None if x is None else x.resolve_neg().contiguous() for x in gradients[:2])
        source_grad = torch.empty_like(self.source) if needed[0] else None
        if source_grad is not None and plan.window != NO_POOL and not plan.window.covers(*plan.frame[:2]):
            source_grad[:, plan.output[0] * plan.window.height :].zero_()
            source_grad[:, :, plan.output[1] * plan.window.width :].zero_()
        initial_grad = self.parameters.new_empty(plan.state_shape) if needed[3] else None
        variant = self._variant(self.budget.backward)
        if self.source.itemsize < self.dtype.itemsize:  # the compiler spends more than it needs on widening
            variant = variant._replace(registers=self.budget.registers)
        down, across = variant.tiles
        shares = plan.batch * {None: down * across, "line": across, "column": down}[self.varies]
        sums = self.source.new_empty(shares, count, *self.spread, dtype=torch.float64) if needed[2] else None
        self._launch(
            kernels.backward,
            variant,
            checkpoints=kept,
            response_grad=self.source.new_zeros(plan.response_shape) if response_grad is None else response_grad,
            final_grad=final_grad,
            source_grad=source_grad,
            parameter_grad=sums,
            initial_grad=initial_grad,
        )
        parameter_grad = None if sums is None else sums.sum_to_size(self.parameters.shape).to(self.dtype)
        return [source_grad, None, parameter_grad, initial_grad]

    def _variant(self, per_thread: int) -> Variant:
        plan, segment = self.plan, self.budget.segment
        tile, warps = tile_for(self.lines, self.columns, per_thread, summed_down=self.varies == "column")
        return Variant(
            program=plan.program,
            window=plan.window,
            element=f"tl.float{8 * self.dtype.itemsize}",
            lines=self.lines,
            columns=self.columns,
            units=math.prod(plan.frame),
            width=0 if plan.window == NO_POOL else plan.frame[1],
            tile=tile,
            warps=warps,
            varies=self.varies,
            segment=segment,
            ragged=plan.time % segment > 0,
            last=plan.skipped > 0,
            absolute=plan.totals is not None and plan.totals.absolute,
        )

    def _launch(self, kernel: Callable[[Tile], None], variant: Variant, **tensors: Tensor | None) -> None:
        plan = self.plan
        parameters = self.parameters.expand(-1, *self.spread).contiguous() if len(self.parameters) else None
        inputs = {"source": self.source, "parameters": parameters, "initial": self.initial}
        launch(kernel, variant, plan.batch * math.prod(variant.tiles), inputs | tensors, (plan.time, plan.skipped))


@lru_cache(maxsize=256)
def _layout(shape: tuple[int, ...], is_pooled: bool) -> tuple[Literal["line", "column"] | None, int]:
    """With what parameters of this shape vary, and the first axis of a frame that belongs to the columns."""
    varying = [axis for axis, size in enumerate(shape) if size > 1]
    if not varying:
        return None, 2 if is_pooled else 0
    return ("column", varying[0]) if varying[-1] == len(shape) - 1 else ("line", varying[-1] + 1)
