"""The CPU kernels that run an elementwise step over time, forward and backward, and max-pool its response.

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
    """The constants for which a CPU kernel of an elementwise scan is specialized."""

    traced: TracedStep
    convolution: ThinConvolution | None
    window: PoolWindow
    scalar_parameters: bool
    needs_mask: bool
    """Some slots use fewer lanes than a vector has."""
    channel_sums: ChannelSums


def forward(k: Builder, variant: ElementwiseVariant, args: KernelArgs) -> None:
    """Write the kernel that computes the pooled response, and the final state and channel sums if requested."""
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
    """Write the kernel that computes a tile's states again, which beats reading them, and then goes back in time.

    Page t holds the state before frame t. The two pages after those hold the gradients of the state and parameters.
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
    """One vector of a state variable, with its address in scratch memory and its offset in a tensor of states."""

    variable: int
    scratch: Pointer
    offset: Value
    mask: Value | None


def load_state(vectors: Iterator[StateVector], tensor: Pointer | None, defaults: Sequence[float]) -> None:
    """Copy a state from a tensor into scratch memory. If there is no tensor, give each variable its default."""
    for variable, scratch, offset, mask in vectors:
        scratch.store(scratch.k.zero.like(defaults[variable]) if tensor is None else (tensor + offset).load(mask))


def store_state(vectors: Iterator[StateVector], tensor: Pointer | None) -> None:
    """Copy a state from scratch memory into a tensor, if there is one."""
    if tensor is not None:
        for _, scratch, offset, mask in vectors:
            (tensor + offset).store(scratch.load(), mask)


class _CpuTile:
    """A run of slots in one sample, which a worker takes through all frames."""

    def __init__(self, k: Builder, variant: ElementwiseVariant, args: KernelArgs, sample: Value, number: Value) -> None:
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
        """Write a loop over the slots of this tile."""
        for number in self.k.range(0, self.args.tile_size.at_most(self.args.slot_count - self.first_slot)):
            yield _Slot(self, number)

    def row(self, t: Value | int) -> Value:
        """Return the row of the source that holds frame t, or the nearest frame that exists."""
        time = self.args.time
        return self.args.rows[self.sample * time + self.k.index(t).at_least(0).at_most(time - 1)]

    def state_vectors(self, page: Value | int) -> Iterator[StateVector]:
        """Write a loop over every vector of this tile's state on one page of scratch memory."""
        for slot in self.slots():
            for w, unit in enumerate(slot.units):
                for i, cell in enumerate(slot.state(page, w)):
                    offset = (self.sample * self.traced.states + i) * self.args.units + unit
                    yield StateVector(i, cell, offset, slot.mask)


class _Slot:
    """One vector of outputs and the units in its pooling window. In the methods, w indexes those units."""

    def __init__(self, tile: _CpuTile, number: Value) -> None:
        self.tile = tile
        self.number = number
        self.args = args = tile.args
        entry = args.slots + 4 * (tile.first_slot + number)
        first_unit, self.first_output, lanes_in_use, self.first_channel = (entry[i] for i in range(4))
        self.units = [first_unit + offset for offset in tile.variant.window.offsets(args.width, args.channels)]
        self.mask = tile.k.first_lanes(lanes_in_use) if tile.variant.needs_mask else None

    def state(self, page: Value | int, w: int) -> list[Pointer]:
        """Return the address of each of a unit's state variables on one page of scratch memory."""
        states = self.tile.traced.states
        return self._scratch_vectors(page, len(self.units) * states)[w * states : (w + 1) * states]

    def parameter_grads(self) -> list[Pointer]:
        """Return the addresses in scratch memory at which this slot sums each parameter's gradient over time."""
        return self._scratch_vectors(self.args.time + 1, self.tile.traced.parameters)

    def input(self, tensor: Pointer, row: Value, w: int) -> Pointer:
        """Return the address of a unit in one row of the tile's drive, or of the drive's gradient."""
        return tensor + (row * self.tile.row_size - self.tile.origin) + self.units[w]

    def prefetch(self, tensor: Pointer, row: Value, w: int) -> None:
        """Start to fetch a unit of the drive or its gradient, unless it is in a strip and so in the cache already."""
        if self.tile.variant.convolution is None:
            self.input(tensor, row, w).prefetch()

    def output(self, tensor: Pointer, t: Value) -> Pointer:
        """Return the address of this slot in frame t of the response, or of the response's gradient."""
        frame = self.tile.sample * (self.args.time - self.args.skipped) + t - self.args.skipped
        return tensor + frame * self.args.outputs + self.first_output

    def step_arguments(self, w: int, row: Value, page: Value | int) -> list[Value]:
        """Load a unit's drive, state and parameters, which are the inputs of the traced step."""
        parameters = self.tile.scalar_parameters
        if not self.tile.variant.scalar_parameters:
            first = self.args.parameters + self.first_output
            parameters = [(first + i * self.args.outputs).load(self.mask) for i in range(len(parameters))]
        drive = self.input(self.tile.drive, row, w).load(self.mask)
        return [drive, *(cell.load() for cell in self.state(page, w)), *parameters]

    def _scratch_vectors(self, page: Value | int, count: int) -> list[Pointer]:
        """Return the addresses of this slot's vectors on a page that holds `count` of them for each slot."""
        k = self.tile.k
        page_size = self.args.tile_size * len(self.units) * self.tile.traced.states
        start = k.worker * self.args.scratch_size + (page_size * page + self.number * count) * k.lanes
        return [self.args.scratch + start + i * k.lanes for i in range(count)]


def _worker_tiles(k: Builder, variant: ElementwiseVariant, args: KernelArgs) -> Iterator[_CpuTile]:
    """Write a loop over this worker's tiles, and compute each tile's drive if it comes from a convolution."""
    tiles_per_sample = (args.slot_count + args.tile_size - 1) // args.tile_size
    for item in k.worker_range(args.batch * tiles_per_sample):
        tile = _CpuTile(k, variant, args, item // tiles_per_sample, item % tiles_per_sample)
        if variant.convolution is not None:
            variant.convolution.forward(k, args, tile.strip, tile.drive)
        yield tile


def _advance(
    tile: _CpuTile, t: Value, from_page: Value | int, to_page: Value | int
) -> Iterator[tuple[_Slot, list[Value]]]:
    """Write a loop that takes each slot through frame t, and yield the slot with the responses in its window."""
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
    """Propagate a slot's gradients back through frame t. If the next frame shares its row, their gradients add."""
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
