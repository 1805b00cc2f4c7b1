"""A scan on the kernels, as one operation for autograd."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from divnorm import simd
from divnorm.scan.dispatch import plain_gradients
from divnorm.scan.frames import Frames, is_channels_last
from divnorm.scan.loop import Step, loop
from divnorm.scan.pool import NO_POOL, Window
from divnorm.scan.sweep import Sweep
from divnorm.scan.trace import Program

_CHUNK_BYTES = 8 << 20  # of drive at a time: it stays in the last-level cache, and malloc reuses it
_KEPT_BYTES = 24 << 20  # a drive up to this size is cheaper to keep than to compute again

Source = tuple[Callable[..., Tensor], Sequence[Tensor]]
"""A cheap function `(rows, *weights) -> drive` that treats each row alone, and its weights."""


def fused(
    step: Step,
    program: Program,
    frames: Frames,
    state: Sequence[Tensor] | None,
    parameters: Sequence[Tensor],
    *,
    window: Window = NO_POOL,
    source: Source | None = None,
    last: bool = False,
    keep_state: bool = False,
) -> tuple[Frames, Sequence[Tensor] | None]:
    """What `loop` gives, max-pooled by `window`, for all frames or only the `last`.

    With a `source`, the frames are its input. A large drive is then never held whole: it is computed
    for a few samples at a time, and again in the backward pass.
    """
    rows, (make, weights) = frames.rows, source or (None, ())
    example = rows[:0] if make is None else make(rows[:0], *weights)
    row_bytes = example.shape[1:].numel() * example.itemsize
    if make is not None and len(rows) * row_bytes <= _KEPT_BYTES:
        rows, make, weights = make(rows, *weights), None, ()

    # The kernels see each frame in the order of its memory, and pool only with the channels last.
    moved = window != NO_POOL or make is not None or is_channels_last(rows)

    def inward(x: Tensor, axis: int = 1) -> Tensor:
        return x.movedim(axis, -1) if moved else x

    def outward(x: Tensor, axis: int = 1) -> Tensor:
        return x.movedim(-1, axis) if moved else x

    stacked = torch.stack(torch.broadcast_tensors(*parameters)) if parameters else example.new_zeros(0)
    stacked = stacked.view(len(stacked), *[1] * (example.dim() - stacked.dim()), *stacked.shape[1:])
    runs = frames.runs if frames.runs is not None else torch.arange(len(rows), device="cpu")
    job = _Job(
        step=step,
        program=program,
        window=window,
        frame=tuple(inward(example).shape[1:]),
        rows=runs.view(frames.batch, frames.time),
        make=None if make is None else lambda *inputs: inward(make(*inputs)),
        chunk=frames.batch
        if make is None
        else max(1, _CHUNK_BYTES * frames.batch // (len(rows) * row_bytes)),
        skipped=frames.time - 1 if last else 0,
        keep_state=keep_state,
    )
    initial = None if state is None else torch.stack([inward(x) for x in state], 1).contiguous()
    response, final = _Scan.apply(job, inward(stacked), initial, rows if make else inward(rows), *weights)
    result = Frames(outward(response), frames.batch, frames.time - job.skipped)
    return result, outward(final, 2).unbind(1) if keep_state else None


@dataclass
class _Job:
    step: Step
    program: Program
    window: Window
    frame: tuple[int, ...]
    rows: Tensor
    make: Callable[..., Tensor] | None
    chunk: int
    skipped: int
    keep_state: bool

    def chunks(self) -> Iterator[tuple[slice, slice]]:
        """Some samples at a time, and the rows that they show."""
        if self.chunk >= len(self.rows):
            yield slice(None), slice(None)
            return
        for first in range(0, len(self.rows), self.chunk):
            samples = slice(first, first + self.chunk)
            yield samples, slice(int(self.rows[first, 0]), int(self.rows[samples][-1, -1]) + 1)

    def drive(self, rows: Tensor, *weights: Tensor) -> Tensor:
        if self.make is None:
            return rows
        with torch.autocast("cpu", enabled=False):  # backward() may be called under autocast
            return self.make(rows, *weights)

    def plain(self, parameters: Tensor, initial: Tensor | None, *source: Tensor) -> tuple[Tensor, Tensor]:
        """The same function as `_Scan`, in operations that autograd can differentiate any number of times."""
        drive = self.drive(*source)[self.rows]
        rest = [torch.full_like(drive[:, 0], value) for value in self.program.rest]
        response, final = loop(
            self.step, drive, rest if initial is None else initial.unbind(1), [*parameters]
        )
        response = response[:, self.skipped :].flatten(0, 1)
        if self.window != NO_POOL:
            response = functional.max_pool2d(response.movedim(-1, 1), self.window).movedim(1, -1)
        return response, torch.stack(list(final), 1)


def _part(tensor: Tensor | None, samples: slice) -> Tensor | None:
    return None if tensor is None else tensor[samples]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: _Job, parameters: Tensor, initial: Tensor | None, rows: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        ctx.job, ctx.sweep = job, Sweep(job.program, job.window, job.frame, parameters.detach(), job.skipped)
        ctx.save_for_backward(parameters, initial, rows, *weights)
        ctx.set_materialize_grads(False)
        (batch, time), sweep = job.rows.shape, ctx.sweep
        response = simd.empty((batch * (time - job.skipped), *sweep.output), sweep.dtype)
        final = simd.empty((batch, sweep.states, *job.frame), sweep.dtype) if job.keep_state else None
        for samples, shown in job.chunks():
            sweep.forward(
                job.rows[samples],
                drive=simd.dense(job.drive(rows[shown], *weights)),
                initial=_part(initial, samples),
                response=response.view(batch, -1)[samples],
                final=_part(final, samples),
            )
        return response, final

    @staticmethod
    def backward(ctx: Any, response_grad: Tensor | None, final_grad: Tensor | None) -> tuple[Any, ...]:
        job, sweep, saved = ctx.job, ctx.sweep, ctx.saved_tensors
        if response_grad is None and final_grad is None:
            return (None,) * (1 + len(saved))
        if torch.is_grad_enabled():
            return None, *plain_gradients(job.plain, saved, (response_grad, final_grad))

        parameters, initial, rows, *weights = saved
        (batch, time), (initial_needed, *needed) = job.rows.shape, ctx.needs_input_grad[2:]
        if response_grad is None:
            response_grad = parameters.new_zeros(batch, time - job.skipped, *sweep.output)
        response_grad = simd.dense(response_grad).view(batch, -1)
        final_grad = None if final_grad is None else simd.dense(final_grad)
        initial_grad = simd.empty(initial.shape, sweep.dtype) if initial_needed else None
        parameter_grads = []

        def sweep_back(drive: Tensor, samples: slice) -> Tensor | None:
            drive_grad = simd.empty(drive.shape, sweep.dtype) if any(needed) else None
            if drive_grad is not None and not sweep.covers_frame:
                drive_grad.zero_()
            parameter_grad = sweep.backward(
                job.rows[samples],
                drive=simd.dense(drive),
                initial=_part(initial if initial is None else initial.contiguous(), samples),
                response_grad=response_grad[samples],
                final_grad=_part(final_grad, samples),
                drive_grad=drive_grad,
                initial_grad=_part(initial_grad, samples),
            )
            parameter_grads.append(parameter_grad)
            return drive_grad

        if job.make is None:
            source_grads = [sweep_back(rows, slice(None))]
        else:
            source_grads = _through_source(job, sweep_back, rows, weights, needed)
        return None, torch.stack(parameter_grads).sum(0).to(sweep.dtype), initial_grad, *source_grads


def _through_source(
    job: _Job,
    sweep_back: Callable[[Tensor, slice], Tensor | None],
    rows: Tensor,
    weights: Sequence[Tensor],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Compute each chunk of the drive again, and carry its gradient on to the source's input and weights."""
    weights = [x.detach().requires_grad_(need) for x, need in zip(weights, needed[1:], strict=True)]
    rows_grad = torch.empty_like(rows) if needed[0] else None
    for samples, shown in job.chunks():
        part = rows[shown].detach().requires_grad_(needed[0])
        with torch.enable_grad():
            drive = job.drive(part, *weights)
        drive_grad = sweep_back(drive.detach(), samples)
        if drive_grad is not None:
            drive.backward(drive_grad)
        if rows_grad is not None:
            rows_grad[shown] = part.grad
    return [rows_grad, *(weight.grad for weight in weights)]
