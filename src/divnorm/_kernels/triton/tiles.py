"""Where the GPU's kernels find things in memory.

A frame of the response is a table of *lines* and *columns*. With a pool, those are its pixels and its channels. One
program takes a *tile* of that table through all the frames of one sample, with the state in its registers, a
*segment* of frames at a time. Every offset has 64 bits.

    source       [batch, time, units]
    response     [batch, time - skipped, lines, columns]
    initial      [batch, states, units]            like final; absent for rest
    checkpoints  [batch, segments, states, units]  the state before each segment, but for a first that is at rest
    parameters   [parameters], [parameters, lines] or [parameters, columns]
    totals       [batch, time, tiles down, columns]
"""

from collections.abc import Collection
from typing import Literal, NamedTuple

from divnorm._kernels.pool import NO_POOL, PoolWindow
from divnorm._kernels.trace import TracedStep
from divnorm._kernels.triton.source import Source, Symbol

SIZES = ("first", "time", "skipped")
"""The whole numbers that each kernel takes: the number of its first program, and two counts of frames."""


class Variant(NamedTuple):
    """What a kernel is specialized for. Knowing the frame's size halves the registers that it needs."""

    program: TracedStep
    window: PoolWindow
    element: str  # the working type
    lines: int
    columns: int
    units: int
    width: int  # in pixels, before a pool
    tile: tuple[int, int]
    warps: int
    varies: Literal["line", "column"] | None  # with what the parameters do
    segment: int  # frames
    ragged: bool  # the last segment is shorter
    last: bool  # some frames are skipped
    absolute: bool  # the totals are of magnitudes
    registers: int | None = None  # the most that a thread may use

    @property
    def tiles(self) -> tuple[int, int]:
        """How many there are down and across a frame."""
        return -(-self.lines // self.tile[0]), -(-self.columns // self.tile[1])


class Tile(Source):
    """In its methods, i is the position of a frame in the segment, and w that of a unit in the window."""

    def __init__(self, variant: Variant, given: Collection[str]) -> None:
        super().__init__(variant.tile, variant.element)
        self.variant, self.program, self.given = variant, variant.program, given
        (down, across), (high, wide), width = variant.tile, variant.window, variant.width
        self.window = range(high * wide)
        known = {name: getattr(variant, name) for name in ("lines", "columns", "units")}
        known |= zip(("tiles_down", "tiles_across"), variant.tiles, strict=True)
        pixel = (
            "line"
            if variant.window == NO_POOL
            else f"line // {width // wide} * {high * width} + line % {width // wide} * {wide}"
        )
        self.write(
            *(f"{name} = {name}.to(tl.int64)" for name in SIZES),
            *(f"{name} = tl.full((), {size}, tl.int64)" for name, size in known.items()),
            "outputs = lines * columns",
            f"segments = (time + {variant.segment - 1}) // {variant.segment}",
            "program = first + tl.program_id(0)",
            "band = program // tiles_across",
            "tile_across = program % tiles_across",
            "sample = band // tiles_down",
            "tile_down = band % tiles_down",
            f"own_lines = tile_down * {down} + tl.arange(0, {down})",
            f"own_columns = tile_across * {across} + tl.arange(0, {across})",
            "line = own_lines[:, None]",
            "column = own_columns[None, :]",
            "inside = (line < lines) & (column < columns)",
            "output = line * columns + column",
            f"unit = ({pixel}) * columns + column",
        )
        self.parameters = [
            self._parameter(n) for n in range(len(self.program.forward.inputs) - 1 - len(self.program.rest))
        ]

    def input(self, tensor: str, i: int, w: int) -> str:
        """A unit of the source or of its gradient."""
        return self._unit(tensor, f"sample * time + segment * {self.variant.segment}", i, w)

    def output(self, tensor: str, i: int) -> str:
        frame = f"sample * (time - skipped) - skipped + segment * {self.variant.segment}"
        return f"{self.value(f'{tensor} + ({frame}) * outputs + output')} + {i} * outputs"

    def exists(self, i: int) -> Symbol | None:
        """Whether the sequence has this frame, or None if it must."""
        return self.value(f"{self.spread(self.frame(i))} < time", is_real=False) if self.variant.ragged and i else None

    def frame(self, i: int) -> str:
        return f"segment * {self.variant.segment} + {i}"

    def spread(self, index: str) -> str:
        """Repeat a whole number over the tile, to compare it there.

        Triton's interpreter gives the wrong type to a single truth value that it has to repeat.
        """
        return f"tl.broadcast_to({index}, {self.shape})"

    def mask(self, i: int, *, shown: bool = False) -> str:
        """The units of a frame, if it exists and, where that is asked, has a response."""
        is_shown = f"({self.spread(self.frame(i))} >= skipped)"
        conditions = ["inside", self.exists(i), shown and self.variant.last and is_shown]
        return " & ".join(str(x) for x in conditions if x not in (None, False))

    def drives(self) -> list[list[Symbol]]:
        """The whole segment's, asked for together so that their waits for memory overlap."""
        frames = range(self.variant.segment)
        return [[self.load(self.input("source", i, w), self.mask(i)) for w in self.window] for i in frames]

    def load_state(self, tensor: str, default: Collection[float]) -> list[Symbol]:
        """Variables for each unit's state in turn."""
        if tensor not in self.given:
            return [self.variable(self.constant(value)) for _ in self.window for value in default]
        return [self.load(cell, "inside") for cell in self._state(tensor, "sample")]

    def store_state(self, tensor: str, state: list[Symbol]) -> None:
        if tensor in self.given:
            for cell, value in zip(self._state(tensor, "sample"), state, strict=True):
                self.store(cell, value, "inside")

    def checkpoint(self) -> tuple[list[str], str]:
        """Where the state before this segment is kept, and a mask that is false if it is not."""
        left_out = int("initial" not in self.given)
        cells = self._state("checkpoints", f"sample * (segments - {left_out}) + segment - {left_out}")
        return cells, f"inside & ({self.spread('segment')} >= {left_out})"

    def own(self, w: int) -> slice:
        """One unit's part of a state."""
        return slice(w * len(self.program.rest), (w + 1) * len(self.program.rest))

    def _state(self, tensor: str, row: str) -> list[str]:
        states = len(self.program.rest)
        return [self._unit(tensor, f"({row}) * {states}", n, w) for w in self.window for n in range(states)]

    def _unit(self, tensor: str, first_row: str, row: int, w: int) -> str:
        y, x = divmod(w, self.variant.window.width)
        start = self.value(f"{tensor} + ({first_row}) * units + unit")
        return f"{start} + ({row} * units + {y * self.variant.width + x} * columns)"

    def _parameter(self, n: int) -> Symbol:
        if (axis := self.variant.varies) is None:
            return self.value(f"tl.broadcast_to(tl.load(parameters + {n}), {self.shape})")
        return self.load(f"parameters + {n} * {axis}s + tl.broadcast_to({axis}, {self.shape})", "inside")
