"""How much of a scan one GPU thread takes on, so that it fits the registers and keeps the memory busy."""

import math
from functools import lru_cache
from typing import NamedTuple

from divnorm._kernels.trace import TracedStep

_WARP, _WARPS = 32, 4
# What a thread may hold of a segment. With more, too few threads fit a multiprocessor to hide each other's waits.
_FORWARD_BYTES, _TAPE_BYTES = 4 * 90, 4 * 160
_FIVE_PROGRAMS = 96  # registers for each thread, with which that many fit a multiprocessor
_SMALL_TAPE_BYTES = 4 * 80
_LONGEST_SEGMENT = 10
_MOST_STEPS = 28  # written out in a segment: compiling takes time in proportion to their square
_WIDEST_LOAD = 16  # bytes


class Budget(NamedTuple):
    segment: int
    """Frames between two checkpoints."""
    forward: int
    backward: int
    """How many neighbouring outputs a thread takes in each pass."""
    registers: int | None
    """A limit that the backward pass can keep to without spilling, if its tape is small."""


@lru_cache(maxsize=1024)
def budget_for(program: TracedStep, window: int, itemsize: int, time: int) -> Budget:
    """Checkpoints cost bandwidth, so the registers go to long segments first, and to wide loads after that."""
    frames = _TAPE_BYTES // (itemsize * (window * _held(program) + 1))
    segment = math.ceil(time / math.ceil(time / max(min(frames, _LONGEST_SEGMENT, _MOST_STEPS // window), 1)))
    forward = _FORWARD_BYTES // (itemsize * window * (segment + 2 * len(program.rest)))
    backward = 2 if frames >= 2 * max(segment, 3) else 1
    tape_bytes = backward * segment * itemsize * (window * _held(program) + 1)
    registers = _FIVE_PROGRAMS if backward == 2 and tape_bytes <= _SMALL_TAPE_BYTES else None
    return Budget(segment, _power_below(min(forward, _WIDEST_LOAD // itemsize)), backward, registers)


@lru_cache(maxsize=1024)
def tile_for(lines: int, columns: int, per_thread: int, *, summed_down: bool) -> tuple[tuple[int, int], int]:
    """A tile's shape, and its warps. It is as wide as it can be without many idle threads in the last one.

    A tile that is `summed_down` writes a share for each column, so it is as narrow as a full transaction allows.
    """
    size = _WARP * _WARPS * per_thread
    across = min(_WARP if summed_down and lines > 1 else size, _power_above(columns))
    while across > _WARP and lines > 1 and -columns % across > columns / 16:
        across //= 2
    down = min(size // across, _power_above(lines))
    return (down, across), max(down * across // (_WARP * per_thread), 1)


def _held(program: TracedStep) -> int:
    """How many of a frame's values the backward pass uses, apart from those that depend only on parameters."""
    forward, states = program.forward, len(program.rest)
    varying = set(forward.inputs[: 1 + states])
    for operation in forward.operations:
        if varying.intersection(operation.operands):
            varying.add(operation.result)
    # A state is counted once, as the output of the frame before.
    names: dict[object, object] = dict(zip(forward.inputs[1:], forward.outputs[1:], strict=False))
    used = {x for operation in program.backward.operations for x in operation.operands if x in varying}
    return max(len({names.get(x, x) for x in used}), 1)


def _power_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def _power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()
