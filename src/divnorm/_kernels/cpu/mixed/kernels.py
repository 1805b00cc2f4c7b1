"""A thread takes a whole sample through its frames: what each unit sends, the mixing, and then the rest of the step.

In the program, the last states stand for the mixings: what a unit hears goes in, and what it sends comes out.
A *page* of scratch memory has a row for each true state, then for each thing heard, and then for each thing sent.
Two spare rows come before the pages.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from divnorm._kernels.cpu.mixed.mixers import Products, Sums
from divnorm._kernels.replay import Replay
from divnorm._kernels.simd import Builder, Pointer, Value
from divnorm._kernels.trace import TracedStep


class Variant(NamedTuple):
    program: TracedStep
    mixings: int
    mixer: Sums | Products
    uniform: bool  # each parameter is one number


def forward(k: Builder, variant: Variant, a: Any) -> None:
    for number in k.worker_range(a.batch):
        sample = _Sample(k, variant, a, number)
        sample.copy_in(a.initial, 0, variant.program.rest)
        for t in k.range(0, a.time):
            sample.mix(t, 0)
            sample.advance(t, 0, 0, a.response)
        sample.copy_out(0, a.final)


def backward(k: Builder, variant: Variant, a: Any) -> None:
    """Page t is computed again for each frame t, and the page after them holds the gradient of each of its rows."""
    for number in k.worker_range(a.batch):
        sample = _Sample(k, variant, a, number)
        sample.copy_in(a.initial, 0, variant.program.rest)
        for t in k.range(0, a.time):
            sample.mix(t, t)
            with k.when(t < a.time - 1):
                sample.advance(t, t, t + 1, None)
        sample.copy_in(a.final_grad, a.time, [0.0] * sample.states)
        for remaining in k.range(0, a.time):
            sample.mix_back(a.time - 1 - remaining)
            sample.step_back(a.time - 1 - remaining)
        sample.copy_out(a.time, a.initial_grad)


class _Page(NamedTuple):
    state: list[Pointer]
    heard: list[Pointer]
    sent: list[Pointer]


class _Sample:
    def __init__(self, k: Builder, variant: Variant, a: Any, number: Value) -> None:
        self.k, self.variant, self.program, self.a, self.number = k, variant, variant.program, a, number
        self.states = len(self.program.rest) - variant.mixings
        self.parameter_count = len(self.program.forward.inputs) - 1 - len(self.program.rest)
        self.spare = a.scratch + k.worker * a.scratch_size

    def mix(self, t: Value, page: Value | int) -> None:
        rows = self._page(page)
        for unit, mask in self._vectors():
            outputs = Replay(self.k.zero).run(self.program.forward, self._arguments(t, rows, unit, mask))
            _store(rows.sent, unit, outputs[1 + self.states :])
        for sent, heard in zip(rows.sent, rows.heard, strict=True):
            self.variant.mixer.apply(self.k, self.a, sent, heard, self.spare, transposed=False)

    def advance(self, t: Value, from_page: Value | int, to_page: Value | int, responses: Pointer | None) -> None:
        for unit, mask in self._vectors():
            _, (response, *state) = self._step(t, from_page, unit, mask)
            _store(self._page(to_page).state, unit, state[: self.states])
            if responses is not None:
                self._frame(responses, t, unit).store(response, mask)

    def mix_back(self, t: Value) -> None:
        """The gradient of what is heard does not depend on that of what is sent."""
        a, gradients = self.a, self._page(self.a.time)
        for unit, mask in self._vectors():
            heard = self._gradients(t, unit, mask)[1 + self.states : 1 + len(self.program.rest)]
            _store(gradients.heard, unit, heard)
            if a.sent is not None:  # for the gradient of a weight
                for i, (sent, gradient) in enumerate(zip(self._page(t).sent, heard, strict=True)):
                    place = unit + i * a.batch * a.time * a.units
                    self._frame(a.sent, t, place).store((sent + unit).load(), mask)
                    self._frame(a.heard_grad, t, place).store(gradient, mask)
        for heard_row, sent_row in zip(gradients.heard, gradients.sent, strict=True):
            self.variant.mixer.apply(self.k, a, heard_row, sent_row, self.spare, transposed=True)

    def step_back(self, t: Value) -> None:
        k, a = self.k, self.a
        sums = [k.variable(k.zero) for _ in range(self.parameter_count)]
        for unit, mask in self._vectors():
            drive, *others = self._gradients(t, unit, mask)
            _store(self._page(a.time).state, unit, others[: self.states])
            if a.source_grad is not None:
                self._frame(a.source_grad, t, unit).store(drive, mask)
            for i, gradient in enumerate(others[len(self.program.rest) :]):
                if self.variant.uniform:
                    sums[i].value += gradient.where(mask, 0)
                else:
                    (a.parameter_grad + (k.worker * len(sums) + i) * a.units + unit).add(gradient, mask)
        for i, total in enumerate(sums if self.variant.uniform else ()):
            (a.parameter_grad + (k.worker * len(sums) + i) * k.lanes).add(total.value)

    def copy_in(self, state: Pointer | None, page: Value | int, default: Sequence[float]) -> None:
        for i, cell, place, mask in self._state_cells(page):
            cell.store(self.k.zero.like(default[i]) if state is None else (state + place).load(mask))

    def copy_out(self, page: Value | int, state: Pointer | None) -> None:
        if state is not None:
            for _, cell, place, mask in self._state_cells(page):
                (state + place).store(cell.load(), mask)

    def _state_cells(self, page: Value | int) -> Iterator[tuple[int, Pointer, Value, Value]]:
        for unit, mask in self._vectors():
            for i, row in enumerate(self._page(page).state):
                yield i, row + unit, (self.number * self.states + i) * self.a.units + unit, mask

    def _step(self, t: Value, page: Value | int, unit: Value, mask: Value) -> tuple[Replay, list[Value]]:
        """What was sent is read, and not computed again."""
        values, rows = Replay(self.k.zero), self._page(page)
        for name, row in zip(self.program.forward.outputs[1 + self.states :], rows.sent, strict=True):
            values[str(name)] = (row + unit).load()
        return values, values.run(self.program.forward, self._arguments(t, rows, unit, mask))

    def _gradients(self, t: Value, unit: Value, mask: Value) -> list[Value]:
        carried = self._page(self.a.time)
        seeds = [(row + unit).load() for row in (*carried.state, *carried.sent)]
        response = self._frame(self.a.response_grad, t, unit).load(mask)
        return self._step(t, t, unit, mask)[0].run(self.program.backward, [response, *seeds])

    def _arguments(self, t: Value, rows: _Page, unit: Value, mask: Value) -> list[Value]:
        a, count = self.a, range(self.parameter_count)
        if self.variant.uniform:
            parameters = [self.k.broadcast(a.parameters[i]) for i in count]
        else:
            parameters = [(a.parameters + i * a.units + unit).load(mask) for i in count]
        held = [(row + unit).load() for row in (*rows.state, *rows.heard)]
        return [self._frame(a.source, t, unit).load(mask), *held, *parameters]

    def _vectors(self) -> Iterator[tuple[Value, Value]]:
        for unit in self.k.range(0, self.a.units, self.k.lanes):
            yield unit, self.k.first_lanes(self.a.units - unit)

    def _page(self, page: Value | int) -> _Page:
        height, heard = self.states + 2 * self.variant.mixings, self.states + self.variant.mixings
        rows = [self.spare + self.a.row * (page * height + 2 + i) for i in range(height)]
        return _Page(rows[: self.states], rows[self.states : heard], rows[heard:])

    def _frame(self, tensor: Pointer, t: Value, unit: Value) -> Pointer:
        return tensor + (self.number * self.a.time + t) * self.a.units + unit


def _store(rows: Sequence[Pointer], unit: Value, values: Sequence[Value]) -> None:
    for row, value in zip(rows, values, strict=True):
        (row + unit).store(value)
