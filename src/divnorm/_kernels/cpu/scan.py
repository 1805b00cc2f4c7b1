"""Running a mechanism over time on the CPU's kernels: dividing the work among threads, and allocating the memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from divnorm._kernels import simd
from divnorm._kernels.checks import OptionalTensors
from divnorm._kernels.cpu import coupled, kernels
from divnorm._kernels.cpu.thin_convolution import ThinConvolution
from divnorm._kernels.planner import NO_POOL, TRIAL_FRAMES, PoolWindow, ScanInputs, ScanPlan

_MAX_TILE_VECTORS = 128  # The state of this many vectors fits the first-level cache.
_MIN_TILE_VECTORS = 16  # Shorter runs of memory defeat the prefetcher.
_TAPE_BYTES = 384 << 10  # The states of a tile at every frame should fit the second-level cache.


class CpuLaunch(ABC):
    """The base class that holds the buffers and arguments for running a mechanism over time on the CPU's kernels."""

    variant: Hashable

    def __init__(self, plan: ScanPlan, inputs: ScanInputs, tasks: int) -> None:
        """Choose the number of threads for work that divides into `tasks` parts, and collect the kernels' arguments."""
        source, _, parameters, initial = inputs
        self.plan = plan
        self.inputs = inputs
        self.dtype = source.dtype
        self.units = math.prod(plan.frame)
        self.workers = simd.count_workers(tasks, plan.batch * plan.time * self.units)
        self.scalar_parameters = math.prod(parameters.shape[1:]) == 1
        self.arguments: dict[str, Any] = {
            "source": simd.contiguous(source),
            "parameters": (parameters if self.scalar_parameters else parameters.expand(-1, *plan.output)).contiguous(),
            "initial": None if initial is None else simd.contiguous(initial),
            "batch": plan.batch,
            "time": plan.time,
            "units": self.units,
        }

    @property
    def identity(self) -> Hashable:
        return self.variant, self.plan.keep_state

    @staticmethod
    def trial_frames(plan: ScanPlan) -> int:
        """Return the number of frames on which to check a kernel against plain torch. A step with no state needs 1."""
        return TRIAL_FRAMES if plan.traced.states else 1

    def _run_forward(self, kernel: simd.Kernel, **extra: Tensor | None) -> OptionalTensors:
        """Launch a forward kernel, and return the response and the final state that it wrote."""
        response = self.arguments["source"] if self.plan.in_place else self._empty(self.plan.response_shape)
        final = self._empty(self.plan.state_shape, self.plan.keep_state)
        self._launch(kernel, pages=1, response=response, final=final, **extra)
        return response, final

    def _run_backward(
        self, kernel: simd.Kernel, gradients: OptionalTensors, needed: Sequence[bool], **extra: Tensor | None
    ) -> OptionalTensors:
        """Launch a backward kernel, and return the gradients of the source, the parameters and the initial state."""
        plan = self.plan
        source, _, parameters, _ = self.inputs
        response_grad, final_grad, _ = (None if x is None else simd.contiguous(x) for x in gradients)
        needs_source, _, _, needs_initial = needed
        source_grad = self._empty(source.shape, needs_source)
        if needs_source and plan.leaves_units_unpooled:
            source_grad.zero_()
        initial_grad = self._empty(plan.state_shape, needs_initial)
        # Each worker sums in float64, with one sum for each output, or for each lane if the parameters are scalars.
        per_parameter = (simd.lanes_of(self.dtype),) if self.scalar_parameters else plan.output
        sums = parameters.new_zeros(self.workers, len(parameters), *per_parameter, dtype=torch.float64)
        self._launch(
            kernel,
            pages=plan.time + 1,
            response_grad=source.new_zeros(plan.response_shape) if response_grad is None else response_grad,
            final_grad=final_grad,
            source_grad=source_grad,
            parameter_grad=sums,
            initial_grad=initial_grad,
            **extra,
        )
        shape = parameters.shape
        parameter_grad = sums.sum((0, 2)).view(shape) if self.scalar_parameters else sums.sum_to_size(shape)
        return source_grad, parameter_grad.to(self.dtype), initial_grad

    def _launch(self, kernel: simd.Kernel, pages: int, **arguments: Tensor | None) -> None:
        """Run a kernel, and give each thread scratch memory for `pages` copies of the state that it works on."""
        layout = self._scratch_layout(pages)
        layout["scratch"] = self._empty((self.workers, layout["scratch_size"]))
        simd.launch(kernel, self.variant, self.dtype, self.workers, **self.arguments, **arguments, **layout)

    @abstractmethod
    def _scratch_layout(self, pages: int) -> dict[str, Any]:
        """Return the kernel's arguments that describe a worker's scratch memory, including its `scratch_size`."""

    def _empty(self, shape: Sequence[int], is_needed: bool = True) -> Any:
        return simd.empty(shape, self.dtype) if is_needed else None


class ElementwiseLaunch(CpuLaunch):
    """The launch of the CPU kernels for an elementwise step, with any convolution before it and max-pool after it."""

    def __init__(self, plan: ScanPlan, inputs: ScanInputs) -> None:
        """Divide a frame's outputs into SIMD vectors, and add the kernel arguments for any pool and convolution."""
        self.lanes = simd.lanes_of(inputs.source.dtype)
        is_image = plan.window != NO_POOL or plan.convolution is not None
        height, width, channels = plan.frame if is_image else (1, 1, math.prod(plan.frame))
        self.slots = _slot_table(height, width, channels, plan.window, self.lanes)
        super().__init__(plan, inputs, tasks=plan.batch * len(self.slots))
        needs_mask = channels % self.lanes > 0
        self.variant = kernels.ElementwiseVariant(
            plan.traced, plan.convolution, plan.window, self.scalar_parameters, needs_mask, plan.channel_sums
        )
        self.arguments |= {
            "rows": torch.arange(plan.batch * plan.time, device="cpu") if plan.runs is None else plan.runs,
            "skipped": plan.skipped,
            "slots": self.slots,
            "slot_count": len(self.slots),
            "outputs": math.prod(plan.output),
            "width": width,
            "channels": channels,
        }
        if plan.convolution is not None and inputs.weights is not None:
            self.arguments |= {
                "filters": simd.contiguous(inputs.weights),
                "taps": _tap_table(plan.convolution),
                "stride": plan.convolution.stride[1],
                "strips": self._empty((self.workers, 2, plan.time * plan.window.height * width * channels)),
            }

    def forward(self) -> tuple[OptionalTensors, None]:
        """Run the forward kernel, and return the response, the final state and each channel's summed responses.

        The last two are None unless they were requested. Nothing is saved for the backward pass.
        """
        plan = self.plan
        sums = None
        if plan.channel_sums:
            sums = self.inputs.source.new_zeros(self.workers, plan.batch * plan.time, plan.frame[-1])
        response, final = self._run_forward(kernels.forward, channel_sums=sums)
        return (response, final, None if sums is None else sums.sum(0)), None

    def backward(self, gradients: OptionalTensors, needed: Sequence[bool], saved: None) -> OptionalTensors:
        """Return the gradients of the input, any fused convolution's filters, the parameters and the initial state."""
        filters = self.inputs.weights
        _, needs_filters, _, _ = needed
        sums = None
        if filters is not None and needs_filters:
            sums = filters.new_zeros(self.workers, *filters.shape, dtype=torch.float64)
        source_grad, *others = self._run_backward(kernels.backward, gradients, needed, filters_grad=sums)
        return source_grad, None if sums is None else sums.sum(0).to(self.dtype), *others

    def _scratch_layout(self, pages: int) -> dict[str, Any]:
        traced = self.plan.traced
        tile_size = self._tile_size(pages)
        vectors_per_slot = pages * self.plan.window.size * traced.states + traced.parameters
        return {"scratch_size": tile_size * vectors_per_slot * self.lanes, "tile_size": tile_size}

    def _tile_size(self, pages: int) -> int:
        """Return how many SIMD vectors of outputs a thread takes through time together.

        The cache should hold `pages` copies of their state. With a fused convolution, they are one line of the output.
        """
        plan = self.plan
        slots = len(self.slots)
        if plan.convolution is not None:
            return slots // plan.output[0]
        vectors = _TAPE_BYTES // (pages * plan.traced.states * self.lanes * self.dtype.itemsize)
        max_slots = math.ceil(min(max(vectors, _MIN_TILE_VECTORS), _MAX_TILE_VECTORS) / plan.window.size)
        min_tiles = self.workers if plan.batch % self.workers else 1
        return math.ceil(slots / max(math.ceil(slots / max_slots), min_tiles))


class CoupledLaunch(CpuLaunch):
    """The launch of the CPU kernels for a mechanism whose units interact. Each thread takes whole samples."""

    def __init__(self, plan: ScanPlan, inputs: ScanInputs) -> None:
        super().__init__(plan, inputs, tasks=plan.batch)
        assert plan.coupling is not None
        coupler, arguments = coupled.make_coupler(plan.frame, plan.coupling, inputs.weights, self.dtype)
        self.variant = coupled.CoupledVariant(plan.traced, coupler, self.scalar_parameters)
        self.arguments |= arguments

    def forward(self) -> tuple[OptionalTensors, None]:
        return (*self._run_forward(coupled.forward), None), None

    def backward(self, gradients: OptionalTensors, needed: Sequence[bool], saved: None) -> OptionalTensors:
        """Return the gradients of the drive, any matrix on the channels, the parameters and the initial state."""
        _, needs_weight, _, _ = needed
        shape = self.plan.traced.couplings, *self.inputs.source.shape
        sent = self._empty(shape, needs_weight)
        received_grad = self._empty(shape, needs_weight)
        source_grad, *others = self._run_backward(
            coupled.backward, gradients, needed, sent=sent, received_grad=received_grad
        )
        return source_grad, self._weight_gradient(received_grad, sent) if needs_weight else None, *others

    def _weight_gradient(self, received_grad: Tensor, sent: Tensor) -> Tensor:
        """Return the gradient of the `[to, from]` matrix by which a mechanism such as `Lateral` mixes its channels.

        It is the outer product of `received_grad`, the gradient of the matrix's output, and `sent`, the matrix's input,
        summed over all axes but the channels.
        """
        channels = self.arguments["channels"]
        inner = self.arguments["inner"]
        received_grad, sent = (x.view(-1, channels, inner) for x in (received_grad, sent))
        with torch.autocast("cpu", enabled=False):
            if inner < channels:  # A matrix for each frame would be larger than the frame itself.
                return torch.tensordot(received_grad, sent, ([0, 2], [0, 2]))
            return (received_grad @ sent.mT).sum(0)

    def _scratch_layout(self, pages: int) -> dict[str, Any]:
        traced = self.plan.traced
        lanes = simd.lanes_of(self.dtype)
        row_size = math.ceil(self.units / lanes) * lanes
        rows = coupled.SPARE_ROWS + pages * (traced.states + 2 * traced.couplings)
        return {"scratch_size": rows * row_size, "row_size": row_size}


@lru_cache(maxsize=64)
def _tap_table(convolution: ThinConvolution) -> Tensor:
    return torch.tensor(convolution.taps, device="cpu")


@lru_cache(maxsize=64)
def _slot_table(height: int, width: int, channels: int, window: PoolWindow, lanes: int) -> Tensor:
    """Return a table that tells a kernel where to find each SIMD vector of a channels-last image's max-pooled output.

    Each vector has four entries: the flat indices of its first input unit and of its first output, the number of its
    `lanes` elements that are in use, and its first channel.
    """
    pooled_width = width // window.width
    y, x, channel = np.ogrid[: height // window.height, :pooled_width, :channels:lanes]
    unit = (y * window.height * width + x * window.width) * channels + channel
    output = (y * pooled_width + x) * channels + channel
    table = np.stack(np.broadcast_arrays(unit, output, np.minimum(channels - channel, lanes), channel), -1)
    return torch.from_numpy(table.reshape(-1, 4).astype(np.int64))
