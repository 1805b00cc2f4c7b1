"""GPU kernels that run a traced step over time, forward and backward, with a max-pool on its response.

They are bound by memory, so each tensor is read or written once, and nothing lies between the two passes but a
state for each segment. There are no atomic operations, so results repeat exactly.
"""

from collections.abc import Sequence

from divnorm._kernels.pool import maximum
from divnorm._kernels.replay import Replay
from divnorm._kernels.simd import Value
from divnorm._kernels.triton.source import Symbol
from divnorm._kernels.triton.tiles import Tile


def forward(tile: Tile) -> None:
    carried = tile.load_state("initial", tile.program.rest)
    tile.write("segment = segments * 0")
    with tile.loop("segment < segments"):
        drives, state = tile.drives(), list[Value](carried)
        if "checkpoints" in tile.given:
            cells, mask = tile.checkpoint()
            for cell, value in zip(cells, state, strict=True):
                tile.store(cell, value, mask)
        for i, drive in enumerate(drives):
            _, responses, after = _advance(tile, drive, state)
            state = _if_exists(tile, i, after, state)
            tile.store(tile.output("response", i), maximum(responses)[0], tile.mask(i, shown=True))
            if "totals" in tile.given:
                _store_totals(tile, i, responses)
        tile.assign(carried, state)
        tile.write("segment += 1")
    tile.store_state("final", carried)


def backward(tile: Tile) -> None:
    """Computes a segment's states again from its checkpoint, holds them in registers, and then goes back.

    A parameter's gradient is summed in the working type over one unit's segment, and in float64 from there on.
    """
    states = len(tile.program.rest)
    carried = tile.load_state("final_grad", [0.0] * states)
    totals = [tile.variable(tile.constant(0, "tl.float64")) for _ in tile.parameters]
    tile.write("segment = segments - 1")
    with tile.loop("segment >= 0"):
        state, drives = _state_before_segment(tile), tile.drives()
        seeds = [tile.load(tile.output("response_grad", i), tile.mask(i, shown=True)) for i in range(len(drives))]
        tape = []
        for drive in drives:
            replays, responses, state = _advance(tile, drive, state)
            tape.append((replays, maximum(responses)[1]))

        state_grad, sums = list[Value](carried), list[Value]([tile.zero] * len(totals))
        for i, (replays, winner) in reversed([*enumerate(tape)]):
            for w, replay in enumerate(replays):
                seed = seeds[i].where(winner.equals(w), 0) if len(replays) > 1 else seeds[i]
                drive_grad, *others = replay.run(tile.program.backward, [seed, *state_grad[tile.own(w)]])
                state_grad[tile.own(w)] = _if_exists(tile, i, others[:states], state_grad[tile.own(w)])
                sums = _if_exists(tile, i, [x + y for x, y in zip(sums, others[states:], strict=True)], sums)
                if "source_grad" in tile.given:
                    tile.store(tile.input("source_grad", i, w), drive_grad, tile.mask(i))
        tile.assign(carried, state_grad)
        tile.write(*(f"{total} += {x}.to(tl.float64)" for total, x in zip(totals, sums, strict=True)), "segment -= 1")
    tile.store_state("initial_grad", carried)
    if "parameter_grad" in tile.given:
        _store_parameter_sums(tile, totals)


def _advance(tile: Tile, drive: Sequence[Value], state: list[Value]) -> tuple[list[Replay], list[Value], list[Value]]:
    """One frame of each unit in the window: all its values, its response, and the next state."""
    replays, responses, after = [Replay(tile.zero) for _ in drive], [], []
    for w, replay in enumerate(replays):
        response, *own = replay.run(tile.program.forward, [drive[w], *state[tile.own(w)], *tile.parameters])
        responses.append(response)
        after += own
    return replays, responses, after


def _if_exists(tile: Tile, i: int, new: list[Value], old: list[Value]) -> list[Value]:
    exists = tile.exists(i)
    return new if exists is None else [x.where(exists, y) for x, y in zip(new, old, strict=True)]


def _state_before_segment(tile: Tile) -> list[Value]:
    rest = [value for _ in tile.window for value in tile.program.rest]
    if "checkpoints" not in tile.given:
        return [tile.constant(value) for value in rest]
    cells, mask = tile.checkpoint()
    return [tile.load(cell, mask, value) for cell, value in zip(cells, rest, strict=True)]


def _store_totals(tile: Tile, i: int, responses: list[Value]) -> None:
    first, *others = (abs(x) if tile.variant.absolute else x for x in responses)
    cells = f"totals + ((sample * time + {tile.frame(i)}) * tiles_down + tile_down) * columns + own_columns"
    mask = f"(own_columns < columns) & (tl.broadcast_to({tile.frame(i)}, own_columns.shape) < time)"
    tile.store(cells, f"tl.sum(tl.where(inside, {sum(others, first)}, 0), 0)", mask)


def _store_parameter_sums(tile: Tile, totals: list[Symbol]) -> None:
    """This tile's share, as [shares, parameters] followed by the lines or columns with which they vary."""
    axis = tile.variant.varies
    for n, total in enumerate(totals):
        own = f"tl.where(inside, {total}, 0)"
        if axis is None:
            tile.write(f"tl.store(parameter_grad + program * {len(totals)} + {n}, tl.sum(tl.sum({own}, 1), 0))")
        else:
            share, summed = ("band", 0) if axis == "column" else ("(sample * tiles_across + tile_across)", 1)
            cells = f"parameter_grad + ({share} * {len(totals)} + {n}) * {axis}s + own_{axis}s"
            tile.store(cells, f"tl.sum({own}, {summed})", f"own_{axis}s < {axis}s")
