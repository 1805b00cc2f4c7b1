"""CPU kernels that run a traced step over time, forward and backward, with a max-pool on its response."""

from collections.abc import Iterator
from typing import Any

from divnorm._kernels.cpu.tiles import Slot, Tile, Variant, tiles
from divnorm._kernels.pool import maximum
from divnorm._kernels.replay import Replay
from divnorm._kernels.simd import Builder, Value


def forward(k: Builder, variant: Variant, a: Any) -> None:
    for tile in tiles(k, variant, a):
        tile.copy_in(a.initial, 0, variant.program.rest)
        for t in k.range(0, a.time):
            for slot, responses in _advance(tile, t, from_page=0, to_page=0):
                with k.when(t >= a.skipped):
                    slot.output(a.response, t).store(maximum(responses)[0], slot.mask)
                if a.totals is not None:
                    first, *others = (abs(x) if variant.absolute else x for x in responses)
                    frame = (k.worker * a.batch + tile.sample) * a.time + t
                    (a.totals + frame * a.channels + slot.first_channel).add(sum(others, first), slot.mask)
        tile.copy_out(0, a.final)


def backward(k: Builder, variant: Variant, a: Any) -> None:
    """Computes a tile's states again, which is quicker than reading them from memory, and then goes back.

    Page t holds the state before frame t. The next two hold the gradients of the state and the parameters.
    """
    program, carried, sums = variant.program, a.time, a.time + 1
    for tile in tiles(k, variant, a):
        tile.copy_in(a.initial, 0, program.rest)
        for t in k.range(0, a.time - 1):
            for _ in _advance(tile, t, from_page=t, to_page=t + 1):
                pass

        tile.copy_in(a.final_grad, carried, [0.0] * len(program.rest))
        for slot in tile.slots():
            for cell in slot.cells(sums, tile.parameter_count):
                cell.store(k.zero)
        for remaining in k.range(0, a.time):
            t = a.time - 1 - remaining
            row, previous_row = tile.row(t), tile.row(t - 1)
            repeated = (remaining > 0) & row.equals(tile.row(t + 1))
            for slot in tile.slots():
                _step_back(slot, t, row, previous_row, repeated)

        tile.copy_out(carried, a.initial_grad)
        for slot in tile.slots():
            for i, cell in enumerate(slot.cells(sums, tile.parameter_count)):
                line = k.worker * tile.parameter_count + i
                start = line * k.lanes if variant.uniform else line * a.outputs + slot.first_output
                (a.parameter_grad + start).add(cell.load(), slot.mask)
        if variant.convolution is not None and a.filters_grad is not None:
            variant.convolution.backward(k, a, tile.strip, tile.drive_grad)


def _advance(tile: Tile, t: Value, from_page: Value | int, to_page: Value | int) -> Iterator[tuple[Slot, list[Value]]]:
    """A loop that takes each slot through frame t, and gives the responses in its window."""
    row, next_row = tile.row(t), tile.row(t + 1)
    for slot in tile.slots():
        responses = []
        for w in range(len(slot.units)):
            slot.prefetch(tile.drive, next_row, w)
            response, *state = Replay(tile.k.zero).run(tile.program.forward, slot.arguments(w, row, from_page))
            for cell, value in zip(slot.state(to_page, w), state, strict=True):
                cell.store(value)
            responses.append(response)
        yield slot, responses


def _step_back(slot: Slot, t: Value, row: Value, previous_row: Value, repeated: Value) -> None:
    """If the row is `repeated` by the next frame, it already holds a gradient to add to."""
    k, a, tile, program = slot.k, slot.a, slot.tile, slot.tile.program
    states, values = len(program.rest), [Replay(k.zero) for _ in slot.units]
    responses = [known.run(program.forward, slot.arguments(w, row, t))[0] for w, known in enumerate(values)]
    _, winner = maximum(responses)
    pooled_grad = k.variable(k.zero)
    with k.when(t >= a.skipped):
        slot.output(a.response_grad, t - 1).prefetch()
        pooled_grad.value = slot.output(a.response_grad, t).load(slot.mask)

    totals = slot.cells(a.time + 1, tile.parameter_count)
    sums = [total.load() for total in totals]
    for w, known in enumerate(values):
        carried = slot.state(a.time, w)
        response_grad = pooled_grad.value.where(winner.equals(w), 0)
        drive_grad, *others = known.run(program.backward, [response_grad, *(cell.load() for cell in carried)])
        for cell, gradient in zip(carried, others[:states], strict=True):
            cell.store(gradient)
        sums = [total + gradient for total, gradient in zip(sums, others[states:], strict=True)]
        if tile.drive_grad is not None:
            slot.prefetch(tile.drive_grad, previous_row, w)
            target, total = slot.input(tile.drive_grad, row, w), k.variable(drive_grad)
            with k.when(repeated):
                total.value += target.load(slot.mask)
            target.store(total.value, slot.mask)
    for cell, value in zip(totals, sums, strict=True):
        cell.store(value)
