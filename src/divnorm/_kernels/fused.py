"""An elementwise scan on the kernels, with the convolution before it and the max-pool after it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from divnorm._kernels import dispatch, jobs
from divnorm._kernels.cpu.launch import Sweep
from divnorm._kernels.cpu.thin_convolution import ThinConvolution
from divnorm._kernels.frames import Frames, is_channels_last
from divnorm._kernels.plan import Plan
from divnorm._kernels.pool import NO_POOL, PoolWindow, Totals
from divnorm._kernels.reference import StepFunction, loop
from divnorm._kernels.simd.checks import Tensors
from divnorm._kernels.trace import TracedStep
from divnorm._kernels.triton.sweep import Sweep as GpuSweep


def working_dtype(drive: Tensor) -> torch.dtype:
    """A state in half precision would stop decaying, so it is kept in float32 at least."""
    return torch.promote_types(drive.dtype, torch.float32)


def stacked_parameters(parameters: Sequence[Tensor], rows: Tensor) -> Tensor:
    """[parameters, ...], to broadcast against one of the rows."""
    stacked = torch.stack(list(parameters)) if parameters else rows.new_zeros(0, dtype=working_dtype(rows))
    return stacked.view(len(stacked), *[1] * (rows.dim() - stacked.dim()), *stacked.shape[1:])


def fused(
    step: StepFunction,
    program: TracedStep,
    frames: Frames,
    state: Sequence[Tensor] | None,
    parameters: Sequence[Tensor],
    *,
    before: nn.Conv2d | None = None,
    window: PoolWindow = NO_POOL,
    last: bool = False,
    keep_state: bool = False,
    in_place: bool = False,
    totals: Totals | None = None,
) -> tuple[Frames, Sequence[Tensor] | None]:
    """What `loop` gives, max-pooled by `window`, for all frames or only the `last`.

    With a convolution `before`, the frames are its input: already padded, and in no need of gradients.
    `in_place` may overwrite the frames. It goes with neither gradients nor any option that changes their shape.
    The state and the parameters have the `working_dtype`. A GPU takes neither a convolution nor repeated rows.
    """
    dtype, on_gpu = frames.rows.dtype, dispatch.kernels_on(frames.rows.device) == "gpu"
    if not on_gpu:  # a GPU widens each number as it loads it
        frames = frames._replace(rows=frames.rows.to(working_dtype(frames.rows)))
    # The kernels see each frame in the order of its memory, and convolve or pool with the channels last.
    moved = before is not None or window != NO_POOL or is_channels_last(frames.rows)

    def inward(x: Tensor) -> Tensor:
        return x.movedim(1, -1) if moved else x

    def outward(x: Tensor) -> Tensor:
        return x.movedim(-1, 1) if moved else x

    if before is None:
        source, convolution, filters = inward(frames.rows), None, None
    else:
        source = frames.rows
        convolution = ThinConvolution(tuple(source.shape[1:]), tuple(before.weight.shape), before.stride)
        filters = convolution.filters(before.weight, before.bias)
    initial = None if state is None else torch.stack([inward(x) for x in state], 1)
    inputs = source, filters, inward(stacked_parameters(parameters, source)), initial
    plan = Plan(
        program=program,
        convolution=convolution,
        frame=tuple(source.shape[1:]) if convolution is None else convolution.output,
        window=window,
        batch=frames.batch,
        time=frames.time,
        runs=frames.runs,
        skipped=frames.time - 1 if last else 0,
        keep_state=keep_state,
        in_place=in_place,
        totals=totals,
        has_gradients=torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs),
    )
    response, final, sums = jobs.run(_Job(step, plan, GpuSweep if on_gpu else Sweep), *inputs)
    if totals is not None:
        totals.sums.copy_(sums.detach())
    result = Frames(outward(response).to(dtype), frames.batch, frames.time - plan.skipped)
    return result, [outward(final[:, i]) for i in range(len(program.rest))] if keep_state else None


@dataclass
class _Job:
    """Its outputs are the response, the final state, and the sums for `Totals`."""

    step: StepFunction
    plan: Plan
    kind: Any

    @property
    def family(self) -> TracedStep:
        return self.plan.program

    def sweep(self, *inputs: Tensor | None) -> Any:
        return self.kind(self.plan, *inputs)

    def plain(self, source: Tensor, filters: Tensor, parameters: Tensor, initial: Tensor | None) -> Tensors:
        plan = self.plan
        rows = source.to(parameters.dtype) if plan.convolution is None else plan.convolution.plain(source, filters)
        drive = rows.unflatten(0, (plan.batch, plan.time)) if plan.runs is None else rows[plan.runs]
        rest = [torch.full_like(drive[:, 0], value) for value in plan.program.rest]
        response, final = loop(self.step, drive, rest if initial is None else initial.unbind(1), [*parameters])
        sums = plan.totals and (response.abs() if plan.totals.absolute else response).flatten(0, 1).sum((1, 2))
        response = response[:, plan.skipped :].flatten(0, 1)
        if plan.window != NO_POOL:
            response = functional.max_pool2d(response.movedim(-1, 1), plan.window).movedim(1, -1)
        return response.to(source.dtype), torch.stack(list(final), 1) if plan.keep_state else None, sums

    def shortened(self) -> "_Job":
        plan = self.plan
        time = self.kind.trial_frames(plan)
        runs = None if plan.runs is None else (torch.arange(time, device="cpu")[None] + 1) // 2
        short = plan._replace(batch=1, time=time, runs=runs, skipped=time - 1 if plan.skipped else 0)
        return _Job(self.step, short, self.kind)

    def random_inputs(self, like: Any, generator: torch.Generator) -> Tensors:
        rows = self.plan.time if self.plan.runs is None else int(self.plan.runs.max()) + 1
        return jobs.random_scan_inputs(like, (rows, *like[0].shape[1:]), generator)
