"""Where the kernels of a scan find things in memory.

A *slot* is one vector of outputs, together with the units in its pooling window. A thread takes a *tile* of
slots through all the frames of one sample, so the state stays in its scratch memory and in the cache. The
scratch is divided into *pages*, each of which holds the state of a whole tile.

    source      [rows, units]               the drive, or the input of the convolution
    rows        [batch, time]               the row of each frame
    response    [batch, time - skipped, outputs]
    initial     [batch, states, units]      like final; None for rest
    parameters  [parameters] or [parameters, outputs]
    slots       [slots, 4]                  first unit, first output, lanes in use, first channel
    totals      [shares, batch, time, channels]
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from divnorm._kernels.cpu.thin_convolution import Strip, ThinConvolution
from divnorm._kernels.pool import PoolWindow
from divnorm._kernels.simd import Builder, Pointer, Value
from divnorm._kernels.trace import TracedStep


class Variant(NamedTuple):
    """What a kernel is specialized for."""

    program: TracedStep
    convolution: ThinConvolution | None
    window: PoolWindow
    uniform: bool  # each parameter is one number
    ragged: bool  # some slots are not full
    absolute: bool  # the totals are of magnitudes


def tiles(k: Builder, variant: Variant, a: Any) -> Iterator["Tile"]:
    """A loop over this thread's tiles, each with its drive ready."""
    count = (a.slot_count + a.tile_size - 1) // a.tile_size
    for item in k.worker_range(a.batch * count):
        tile = Tile(k, variant, a, item // count, item % count)
        if variant.convolution is not None:
            variant.convolution.forward(k, a, tile.strip, tile.drive)
        yield tile


class Tile:
    def __init__(self, k: Builder, variant: Variant, a: Any, sample: Value, number: Value) -> None:
        self.k, self.variant, self.program, self.a = k, variant, variant.program, a
        self.sample, self.first = sample, number * a.tile_size
        self.parameter_count = len(self.program.forward.inputs) - 1 - len(self.program.rest)
        self.scalars = [k.broadcast(a.parameters[i]) for i in range(self.parameter_count)]

        # Unit u of row r is at drive + r * row_size + u - origin.
        self.drive: Pointer = a.source
        self.drive_grad: Any = getattr(a, "source_grad", None)
        self.row_size, self.origin = a.units, k.index(0)
        if (convolution := variant.convolution) is not None:
            (lines, across), (_, width, channels), first_row = variant.window, convolution.output, self.row(0)
            images, rows = (
                a.source + first_row * math.prod(convolution.image),
                self.row(a.time) - first_row + 1,
            )
            self.strip = Strip(images, rows, number * lines, lines, width // across * across)
            self.row_size = lines * width * channels
            self.origin = (first_row + number) * self.row_size
            self.drive = a.strips + 2 * k.worker * a.time * self.row_size
            self.drive_grad = self.drive + a.time * self.row_size

    def slots(self) -> Iterator["Slot"]:
        for number in self.k.range(0, self.a.tile_size.at_most(self.a.slot_count - self.first)):
            yield Slot(self, number)

    def row(self, t: Value | int) -> Value:
        """The row of frame t, or of the nearest frame that exists."""
        return self.a.rows[self.sample * self.a.time + self.k.index(t).at_least(0).at_most(self.a.time - 1)]

    def copy_in(self, state: Pointer | None, page: Value | int, default: Sequence[float]) -> None:
        for slot, i, cell, offset in self._state_cells(page):
            cell.store(self.k.zero.like(default[i]) if state is None else (state + offset).load(slot.mask))

    def copy_out(self, page: Value | int, state: Pointer | None) -> None:
        if state is not None:
            for slot, _, cell, offset in self._state_cells(page):
                (state + offset).store(cell.load(), slot.mask)

    def _state_cells(self, page: Value | int) -> Iterator[tuple["Slot", int, Pointer, Value]]:
        for slot in self.slots():
            for w, unit in enumerate(slot.units):
                for i, cell in enumerate(slot.state(page, w)):
                    yield slot, i, cell, (self.sample * len(self.program.rest) + i) * self.a.units + unit


class Slot:
    """In its methods, w is the position of a unit in the window."""

    def __init__(self, tile: Tile, number: Value) -> None:
        self.tile, self.number, self.k, self.a = tile, number, tile.k, tile.a
        entry = self.a.slots + 4 * (tile.first + number)
        self.units = [entry[0] + offset for offset in tile.variant.window.offsets(self.a.width, self.a.channels)]
        self.first_output, self.first_channel = entry[1], entry[3]
        self.mask = self.k.first_lanes(entry[2]) if tile.variant.ragged else None

    def cells(self, page: Value | int, count: int) -> list[Pointer]:
        """This slot's `count` vectors on a page."""
        page_size = self.a.tile_size * len(self.units) * len(self.tile.program.rest)
        start = self.k.worker * self.a.scratch_size + (page_size * page + self.number * count) * self.k.lanes
        return [self.a.scratch + start + i * self.k.lanes for i in range(count)]

    def state(self, page: Value | int, w: int) -> list[Pointer]:
        states = len(self.tile.program.rest)
        return self.cells(page, len(self.units) * states)[w * states : (w + 1) * states]

    def input(self, tensor: Pointer, row: Value, w: int) -> Pointer:
        """A unit in the tile's drive or in its gradient."""
        return tensor + (row * self.tile.row_size - self.tile.origin) + self.units[w]

    def prefetch(self, tensor: Pointer, row: Value, w: int) -> None:
        if self.tile.variant.convolution is None:  # a strip is in the cache already
            self.input(tensor, row, w).prefetch()

    def output(self, tensor: Pointer, t: Value) -> Pointer:
        frame = self.tile.sample * (self.a.time - self.a.skipped) + t - self.a.skipped
        return tensor + frame * self.a.outputs + self.first_output

    def arguments(self, w: int, row: Value, page: Value | int) -> list[Value]:
        """Those of the step: drive, state and parameters."""
        parameters = self.tile.scalars
        if not self.tile.variant.uniform:
            first = self.a.parameters + self.first_output
            parameters = [(first + i * self.a.outputs).load(self.mask) for i in range(len(parameters))]
        drive = self.input(self.tile.drive, row, w).load(self.mask)
        return [drive, *(cell.load() for cell in self.state(page, w)), *parameters]
