"""CPU kernels that run a traced step over time, forward and backward, with a max-pool on its response.

A *slot* is one vector of outputs, together with the units in its pooling window. A thread takes a *tile*
of slots through all the frames of one sample, so the state never leaves the cache. The backward kernel
recomputes the states of a tile instead of reading them from memory.

Arguments, all contiguous:

    drive       [rows, units]               rows[sample, t] - rows[0, 0] is the row of frame t
    response    [batch, time - skipped, outputs]
    initial     [batch, states, units]      like final; None for rest
    parameters  [parameters] or [parameters, outputs]
    slots       [slots, 3]                  first unit, first output, lanes in use
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from divnorm.scan.operations import OPERATIONS
from divnorm.scan.pool import Window, maximum
from divnorm.scan.trace import Operand, Pass, Program
from divnorm.simd import Builder, Pointer, Value, elementary


class Variant(NamedTuple):
    """What a kernel is specialized for."""

    program: Program
    window: Window
    uniform: bool  # each parameter is one number
    ragged: bool  # some slots are not full


def forward(k: Builder, variant: Variant, a: Any) -> None:
    for tile in _tiles(k, variant, a):
        tile.copy_in(a.initial, 0, variant.program.rest)
        for t in k.range(0, a.time):
            for slot in tile.slots():
                responses = slot.advance(t, source=0, target=0)
                with k.when(t >= a.skipped):
                    slot.output(a.response, t).store(maximum(responses)[0], slot.mask)
        tile.copy_out(0, a.final)


def backward(k: Builder, variant: Variant, a: Any) -> None:
    """Scratch holds the state before each frame, then the state's gradient, then the parameters'."""
    program, states = variant.program, len(variant.program.rest)
    carried, sums = a.time, a.time + 1
    for tile in _tiles(k, variant, a):
        tile.copy_in(a.initial, 0, program.rest)
        for t in k.range(0, a.time - 1):
            for slot in tile.slots():
                slot.advance(t, source=t, target=t + 1)

        tile.copy_in(a.final_grad, carried, [0.0] * states)
        for slot in tile.slots():
            for cell in slot.cells(sums, tile.parameter_count):
                cell.store(k.zero)

        for remaining in k.range(0, a.time):
            t = a.time - 1 - remaining
            # A row that the next frame repeats already holds that frame's gradient.
            repeated = (remaining > 0) & tile.row(t).equals(tile.row(t + 1))
            for slot in tile.slots():
                _step_back(slot, t, repeated)

        tile.copy_out(carried, a.initial_grad)
        for slot in tile.slots():
            for i, cell in enumerate(slot.cells(sums, tile.parameter_count)):
                row = k.share * tile.parameter_count + i
                start = row * k.lanes if variant.uniform else row * a.outputs + slot.first_output
                (a.parameter_grad + start).add(cell.load(), slot.mask)


def _step_back(slot: "_Slot", t: Value, repeated: Value) -> None:
    k, a, program = slot.k, slot.a, slot.tile.program
    states, values = len(program.rest), [_Values(k) for _ in slot.units]
    responses = [known.run(program.forward, slot.inputs(w, t, t))[0] for w, known in enumerate(values)]
    _, winner = maximum(responses)
    pooled_grad = k.variable(k.zero)
    with k.when(t >= a.skipped):
        slot.output(a.response_grad, t - 1).prefetch()
        pooled_grad.value = slot.output(a.response_grad, t).load(slot.mask)

    totals = slot.cells(a.time + 1, slot.tile.parameter_count)
    sums = [total.load() for total in totals]
    for w, known in enumerate(values):
        carried = slot.state(a.time, w)
        response_grad = pooled_grad.value.where(winner.equals(w), 0)
        drive_grad, *others = known.run(program.backward, [response_grad, *(cell.load() for cell in carried)])
        for cell, gradient in zip(carried, others[:states], strict=True):
            cell.store(gradient)
        sums = [total + gradient for total, gradient in zip(sums, others[states:], strict=True)]
        if a.drive_grad is not None:
            target, total = slot.input(a.drive_grad, t, w), k.variable(drive_grad)
            slot.input(a.drive_grad, t - 1, w).prefetch()
            with k.when(repeated):
                total.value += target.load(slot.mask)
            target.store(total.value, slot.mask)
    for cell, value in zip(totals, sums, strict=True):
        cell.store(value)


class _Values(dict[str, Value]):
    """The named values of one unit's step."""

    def __init__(self, k: Builder) -> None:
        self.zero = k.zero

    def run(self, code: Pass, inputs: Sequence[Value]) -> list[Value]:
        self.update(zip(code.inputs, inputs, strict=True))
        for result, name, operands, options, is_boolean in code.operations:
            if name == "pow" and isinstance(operands[1], float):
                value = elementary.constant_power(self._read(operands[0]), operands[1])
            else:
                value = OPERATIONS[name](*map(self._read, operands), **{o: self._read(x) for o, x in options})
            if is_boolean:
                value = self.zero.replace(value.differs(0), 1)
            self[result] = value
        return list(map(self._read, code.outputs))

    def _read(self, operand: Operand) -> Any:
        if isinstance(operand, str):
            return self[operand]
        return None if operand is None else self.zero.like(operand)


def _tiles(k: Builder, variant: Variant, a: Any) -> Iterator["_Tile"]:
    tiles = (a.slot_count + a.tile_size - 1) // a.tile_size
    for item in k.my_part(a.batch * tiles):
        yield _Tile(k, variant, a, item // tiles, item % tiles * a.tile_size)


class _Tile:
    def __init__(self, k: Builder, variant: Variant, a: Any, sample: Value, first: Value) -> None:
        self.k, self.variant, self.program, self.a = k, variant, variant.program, a
        self.sample, self.first = sample, first
        self.parameter_count = len(self.program.forward.inputs) - 1 - len(self.program.rest)
        self.scalars = [k.broadcast(a.parameters[i]) for i in range(self.parameter_count)]

    def slots(self) -> Iterator["_Slot"]:
        for number in self.k.range(0, self.a.tile_size.at_most(self.a.slot_count - self.first)):
            yield _Slot(self, number)

    def row(self, t: Value) -> Value:
        """The row of the drive for frame t, or for the nearest frame that exists."""
        a = self.a
        return a.rows[self.sample * a.time + t.at_least(0).at_most(a.time - 1)] - a.rows[0]

    def copy_in(self, state: Pointer | None, page: Value | int, default: Sequence[float]) -> None:
        for slot, i, cell, offset in self._state_cells(page):
            cell.store(self.k.zero.like(default[i]) if state is None else (state + offset).load(slot.mask))

    def copy_out(self, page: Value | int, state: Pointer | None) -> None:
        if state is not None:
            for slot, _, cell, offset in self._state_cells(page):
                (state + offset).store(cell.load(), slot.mask)

    def _state_cells(self, page: Value | int) -> Iterator[tuple["_Slot", int, Pointer, Value]]:
        for slot in self.slots():
            for w, unit in enumerate(slot.units):
                for i, cell in enumerate(slot.state(page, w)):
                    yield slot, i, cell, (self.sample * len(self.program.rest) + i) * self.a.units + unit


class _Slot:
    def __init__(self, tile: _Tile, number: Value) -> None:
        self.tile, self.number, self.k, self.a = tile, number, tile.k, tile.a
        k, a = self.k, self.a
        entry = a.slots + 3 * (tile.first + number)
        self.units = [entry[0] + offset for offset in tile.variant.window.offsets(a.width, a.channels)]
        self.first_output = entry[1]
        self.mask = k.first_lanes(entry[2]) if tile.variant.ragged else None

    def cells(self, page: Value | int, count: int) -> list[Pointer]:
        """This slot's `count` vectors on a page of the thread's scratch memory."""
        page_size = self.a.tile_size * len(self.units) * len(self.tile.program.rest)
        start = self.k.share * self.a.scratch_size + (page_size * page + self.number * count) * self.k.lanes
        return [self.a.scratch + start + i * self.k.lanes for i in range(count)]

    def state(self, page: Value | int, w: int) -> list[Pointer]:
        states = len(self.tile.program.rest)
        return self.cells(page, len(self.units) * states)[w * states : (w + 1) * states]

    def input(self, tensor: Pointer, t: Value, w: int) -> Pointer:
        return tensor + self.tile.row(t) * self.a.units + self.units[w]

    def output(self, tensor: Pointer, t: Value) -> Pointer:
        frame = self.tile.sample * (self.a.time - self.a.skipped) + t - self.a.skipped
        return tensor + frame * self.a.outputs + self.first_output

    def inputs(self, w: int, t: Value, page: Value | int) -> list[Value]:
        """The arguments of the step for unit w of the window."""
        parameters = self.tile.scalars
        if not self.tile.variant.uniform:
            first = self.a.parameters + self.first_output
            parameters = [(first + i * self.a.outputs).load(self.mask) for i in range(len(parameters))]
        drive = self.input(self.a.drive, t, w).load(self.mask)
        return [drive, *(cell.load() for cell in self.state(page, w)), *parameters]

    def advance(self, t: Value, source: Value | int, target: Value | int) -> list[Value]:
        """Take the step for frame t from the state on one page to another, and return the responses."""
        responses = []
        for w in range(len(self.units)):
            self.input(self.a.drive, t + 1, w).prefetch()
            response, *state = _Values(self.k).run(self.tile.program.forward, self.inputs(w, t, source))
            for cell, value in zip(self.state(target, w), state, strict=True):
                cell.store(value)
            responses.append(response)
        return responses
