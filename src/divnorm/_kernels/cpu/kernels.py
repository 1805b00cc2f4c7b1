"""The CPU kernels that run a mechanism's elementwise step over time, forward and backward, and max-pool its response.

A *slot* is one vector of outputs, together with the units in its pooling window. A worker takes a *tile* of slots
through all the frames of one sample, so the state stays in its scratch memory and in the cache. The scratch memory is
divided into *pages*, each of which holds the state of a whole tile. The kernels' main arguments are these:

    source        [rows, units]               the drive, or the input of the convolution
    rows          [batch, time]               the row of each frame
    response      [batch, time - skipped, outputs]
    initial       [batch, states, units]      like final; None to start at rest
    parameters    [parameters] or [parameters, outputs]
    slots         [slots, 4]                  first unit, first output, lanes in use, first channel
    channel_sums  [workers, batch, time, channels]
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from divnorm._kernels.cpu.thin_convolution import Strip, ThinConvolution
from divnorm._kernels.planner import ChannelSums, PoolWindow
from divnorm._kernels.simd import Builder, KernelArgs, Pointer, Value, max_and_argmax
from divnorm._kernels.tracer import Replay, TracedStep


class ElementwiseVariant(NamedTuple):
    """The settings that are compiled into a CPU kernel for a mechanism whose units do not interact."""

    traced: TracedStep
    convolution: ThinConvolution | None
    window: PoolWindow
    scalar_parameters: bool
    needs_mask: bool
    """Some slots use fewer lanes than a vector has."""
    channel_sums: ChannelSums


def forward(k: Builder, variant: ElementwiseVariant, args: KernelArgs) -> None:
    """Write the CPU kernel that runs a mechanism over all frames, and max-pools its response.

    On request it also stores the final state, and the sum of each channel's responses in each frame.
    """
    for tile in _worker_tiles(k, variant, args):
        load_state(tile.state_vectors(page=0), args.initial, variant.traced.rest)
        for t in k.range(0, args.time):
            for slot, responses in _advance(tile, t, from_page=0, to_page=0):
                with k.when(t >= args.skipped):
                    slot.output(args.response, t).store(max_and_argmax(responses)[0], slot.mask)
                if variant.channel_sums:
                    first, *others = (abs(x) if variant.channel_sums == "absolute" else x for x in responses)
                    frame = (k.worker * args.batch + tile.sample) * args.time + t
                    (args.channel_sums + frame * args.channels + slot.first_channel).add(sum(others, first), slot.mask)
        store_state(tile.state_vectors(page=0), args.final)


def backward(k: Builder, variant: ElementwiseVariant, args: KernelArgs) -> None:
    """Write the CPU kernel that backpropagates through a mechanism and its max-pool, for a group of units at a time.

    It computes the group's states again, which is faster than reading saved ones, and then goes back in time. Block t
    of scratch memory holds the state before frame t, and the two after the last hold the gradients of the state and the
    parameters.
    """
    traced = variant.traced
    for tile in _worker_tiles(k, variant, args):
        load_state(tile.state_vectors(page=0), args.initial, traced.rest)
        for t in k.range(0, args.time - 1):
            for _ in _advance(tile, t, from_page=t, to_page=t + 1):
                pass

        load_state(tile.state_vectors(page=args.time), args.final_grad, [0.0] * traced.states)
        for slot in tile.slots():
            for cell in slot.parameter_grads():
                cell.store(k.zero)
        for frames_done in k.range(0, args.time):
            t = args.time - 1 - frames_done
            row = tile.row(t)
            previous_row = tile.row(t - 1)
            is_repeated = (frames_done > 0) & row.equals(tile.row(t + 1))
            for slot in tile.slots():
                _step_back(slot, t, row, previous_row, is_repeated)

        store_state(tile.state_vectors(page=args.time), args.initial_grad)
        for slot in tile.slots():
            for i, cell in enumerate(slot.parameter_grads()):
                line = k.worker * traced.parameters + i
                start = line * k.lanes if variant.scalar_parameters else line * args.outputs + slot.first_output
                (args.parameter_grad + start).add(cell.load(), slot.mask)
        if variant.convolution is not None and args.filters_grad is not None:
            variant.convolution.backward(k, args, tile.strip, tile.drive_grad)


class StateVector(NamedTuple):
    """The two places of one SIMD vector of a mechanism's state: in a kernel's scratch memory, and in a tensor.

    `variable` is the index of the state variable, and `mask` marks the elements that are in use.
    """

    variable: int
    scratch: Pointer
    offset: Value
    mask: Value | None


def load_state(vectors: Iterator[StateVector], tensor: Pointer | None, defaults: Sequence[float]) -> None:
    """Write the code that copies a mechanism's state from a tensor into a kernel's scratch memory.

    If `tensor` is None, each state variable gets its value in `defaults`.
    """
    for variable, scratch, offset, mask in vectors:
        scratch.store(scratch.k.zero.like(defaults[variable]) if tensor is None else (tensor + offset).load(mask))


def store_state(vectors: Iterator[StateVector], tensor: Pointer | None) -> None:
    """Write the code that copies a mechanism's state from a kernel's scratch memory into `tensor`, if there is one."""
    if tensor is not None:
        for _, scratch, offset, mask in vectors:
            (tensor + offset).store(scratch.load(), mask)


class _CpuTile:
    """A group of neighbouring units in one sample, which one thread takes through all frames.

    The group is small enough for its state to stay in the cache. It consists of `_Slot`s, each of which computes one
    SIMD vector of outputs.
    """

    def __init__(self, k: Builder, variant: ElementwiseVariant, args: KernelArgs, sample: Value, number: Value) -> None:
        """Find the addresses of the drive and of its gradient for group `number` of a sample's units."""
        self.k = k
        self.variant = variant
        self.traced = variant.traced
        self.args = args
        self.sample = sample
        self.first_slot = number * args.tile_size
        self.scalar_parameters = [k.broadcast(args.parameters[i]) for i in range(self.traced.parameters)]

        # Unit u of row r is at drive + r * row_size + u - origin. A convolution writes the drive into a strip.
        self.drive: Pointer = args.source
        self.drive_grad: Any = getattr(args, "source_grad", None)
        self.row_size = args.units
        self.origin = k.index(0)
        if variant.convolution is not None:
            window = variant.window
            _, width, channels = variant.convolution.output
            first_row = self.row(0)
            self.strip = Strip(
                images=args.source + first_row * math.prod(variant.convolution.image),
                rows=self.row(args.time) - first_row + 1,
                top=number * window.height,
                lines=window.height,
                columns=width // window.width * window.width,
            )
            self.row_size = window.height * width * channels
            self.origin = (first_row + number) * self.row_size
            self.drive = args.strips + 2 * k.worker * args.time * self.row_size
            self.drive_grad = self.drive + args.time * self.row_size

    def slots(self) -> Iterator["_Slot"]:
        """Write a loop over this group of units, and yield a `_Slot` for each SIMD vector of its outputs."""
        for number in self.k.range(0, self.args.tile_size.at_most(self.args.slot_count - self.first_slot)):
            yield _Slot(self, number)

    def row(self, t: Value | int) -> Value:
        """Return the index on the input's first axis at which this sample's frame t is stored.

        Repeated frames may share an index. A t outside the sequence counts as the first or the last frame.
        """
        time = self.args.time
        return self.args.rows[self.sample * time + self.k.index(t).at_least(0).at_most(time - 1)]

    def state_vectors(self, page: Value | int) -> Iterator[StateVector]:
        """Write a loop over these units' state in block `page` of scratch memory, and yield each SIMD vector."""
        for slot in self.slots():
            for w, unit in enumerate(slot.units):
                for i, cell in enumerate(slot.state(page, w)):
                    offset = (self.sample * self.traced.states + i) * self.args.units + unit
                    yield StateVector(i, cell, offset, slot.mask)


class _Slot:
    """The addresses that a kernel needs for one SIMD vector of max-pooled outputs, and for the units that feed them.

    In the methods, w is a position in the pooling window. Without a pool it is always 0.
    """

    def __init__(self, tile: _CpuTile, number: Value) -> None:
        self.tile = tile
        self.number = number
        self.args = args = tile.args
        entry = args.slots + 4 * (tile.first_slot + number)
        first_unit, self.first_output, lanes_in_use, self.first_channel = (entry[i] for i in range(4))
        self.units = [first_unit + offset for offset in tile.variant.window.offsets(args.width, args.channels)]
        self.mask = tile.k.first_lanes(lanes_in_use) if tile.variant.needs_mask else None

    def state(self, page: Value | int, w: int) -> list[Pointer]:
        """Return the address of each state variable of the units at position w of the pooling window.

        `page` says which of the copies of the state in scratch memory is meant.
        """
        states = self.tile.traced.states
        return self._scratch_vectors(page, len(self.units) * states)[w * states : (w + 1) * states]

    def parameter_grads(self) -> list[Pointer]:
        """Return the addresses in scratch memory at which these units sum each parameter's gradient over time."""
        return self._scratch_vectors(self.args.time + 1, self.tile.traced.parameters)

    def input(self, tensor: Pointer, row: Value, w: int) -> Pointer:
        """Return the address in `tensor`, the drive or its gradient, of the units at position w of the pooling window.

        `row` is the index at which their frame is stored.
        """
        return tensor + (row * self.tile.row_size - self.tile.origin) + self.units[w]

    def prefetch(self, tensor: Pointer, row: Value, w: int) -> None:
        """Ask the CPU to load the drive, or its gradient, for position w of the pooling window.

        A fused convolution's output is in the cache already, so it is skipped.
        """
        if self.tile.variant.convolution is None:
            self.input(tensor, row, w).prefetch()

    def output(self, tensor: Pointer, t: Value) -> Pointer:
        """Return the address of this vector of outputs in frame t of `tensor`, the response or its gradient."""
        frame = self.tile.sample * (self.args.time - self.args.skipped) + t - self.args.skipped
        return tensor + frame * self.args.outputs + self.first_output

    def step_arguments(self, w: int, row: Value, page: Value | int) -> list[Value]:
        """Load the drive, the state and the parameters that the step takes, for position w of the pooling window.

        `row` is the index at which the frame is stored, and `page` picks a copy of the state in scratch memory.
        """
        parameters = self.tile.scalar_parameters
        if not self.tile.variant.scalar_parameters:
            first = self.args.parameters + self.first_output
            parameters = [(first + i * self.args.outputs).load(self.mask) for i in range(len(parameters))]
        drive = self.input(self.tile.drive, row, w).load(self.mask)
        return [drive, *(cell.load() for cell in self.state(page, w)), *parameters]

    def _scratch_vectors(self, page: Value | int, count: int) -> list[Pointer]:
        """Return the addresses of the `count` SIMD vectors that these units own in block `page` of scratch memory."""
        k = self.tile.k
        page_size = self.args.tile_size * len(self.units) * self.tile.traced.states
        start = k.worker * self.args.scratch_size + (page_size * page + self.number * count) * k.lanes
        return [self.args.scratch + start + i * k.lanes for i in range(count)]


def _worker_tiles(k: Builder, variant: ElementwiseVariant, args: KernelArgs) -> Iterator[_CpuTile]:
    """Write a loop over the groups of units that one thread takes through time, and yield each group.

    If a convolution is fused with the mechanism, the loop first computes the group's drive with it.
    """
    tiles_per_sample = (args.slot_count + args.tile_size - 1) // args.tile_size
    for item in k.worker_range(args.batch * tiles_per_sample):
        tile = _CpuTile(k, variant, args, item // tiles_per_sample, item % tiles_per_sample)
        if variant.convolution is not None:
            variant.convolution.forward(k, args, tile.strip, tile.drive)
        yield tile


def _advance(
    tile: _CpuTile, t: Value, from_page: Value | int, to_page: Value | int
) -> Iterator[tuple[_Slot, list[Value]]]:
    """Write a loop that runs the mechanism's step on frame t for `tile`, a group of neighbouring units.

    It reads the state from block `from_page` of scratch memory, and stores the next in block `to_page`. For each SIMD
    vector of outputs, yield its `_Slot` and the responses at each position of the pooling window.
    """
    row = tile.row(t)
    next_row = tile.row(t + 1)
    for slot in tile.slots():
        responses = []
        for w in range(len(slot.units)):
            slot.prefetch(tile.drive, next_row, w)
            response, *state = Replay(tile.k.zero).run(tile.traced.forward, slot.step_arguments(w, row, from_page))
            for cell, value in zip(slot.state(to_page, w), state, strict=True):
                cell.store(value)
            responses.append(response)
        yield slot, responses


def _step_back(slot: _Slot, t: Value, row: Value, previous_row: Value, is_repeated: Value) -> None:
    """Write the code that backpropagates one SIMD vector of outputs through the max-pool and the step of frame t.

    `row` and `previous_row` are the indices at which frames t and t - 1 are stored. If `is_repeated`, frame t + 1 is
    stored at `row` too, so the gradients of the two drives are added.
    """
    tile = slot.tile
    k = tile.k
    args = tile.args
    traced = tile.traced
    replays = [Replay(k.zero) for _ in slot.units]
    responses = [replay.run(traced.forward, slot.step_arguments(w, row, t))[0] for w, replay in enumerate(replays)]
    _, argmax = max_and_argmax(responses)
    pooled_grad = k.variable(k.zero)
    with k.when(t >= args.skipped):
        slot.output(args.response_grad, t - 1).prefetch()
        pooled_grad.value = slot.output(args.response_grad, t).load(slot.mask)

    sum_cells = slot.parameter_grads()
    sums = [cell.load() for cell in sum_cells]
    for w, replay in enumerate(replays):
        state_cells = slot.state(args.time, w)
        response_grad = pooled_grad.value.where(argmax.equals(w), 0)
        drive_grad, *grads = replay.run(traced.backward, [response_grad, *(cell.load() for cell in state_cells)])
        for cell, grad in zip(state_cells, grads[: traced.states], strict=True):
            cell.store(grad)
        sums = [total + grad for total, grad in zip(sums, grads[traced.states :], strict=True)]
        if tile.drive_grad is not None:
            slot.prefetch(tile.drive_grad, previous_row, w)
            target = slot.input(tile.drive_grad, row, w)
            row_grad = k.variable(drive_grad)
            with k.when(is_repeated):
                row_grad.value += target.load(slot.mask)
            target.store(row_grad.value, slot.mask)
    for cell, total in zip(sum_cells, sums, strict=True):
        cell.store(total)
