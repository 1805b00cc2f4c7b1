"""The GPU kernels that run an elementwise step over time, forward and backward, and max-pool its response.

The kernels are limited by memory bandwidth, so each pass reads or writes each tensor once. They use no atomic
operations, so results repeat exactly. Every offset has 64 bits.

A frame of the response is a table of *lines* and *columns*. With a pool, those are its pixels and its channels. One
Triton program takes a *tile* of that table through all the frames of one sample, with the state in registers, a
*segment* of frames at a time. The backward pass gets only a *checkpoint* of the state before each segment.

    source        [batch, time, units]
    response      [batch, time - skipped, lines, columns]
    initial       [batch, states, units]            like final; absent to start at rest
    checkpoints   [batch, segments, states, units]  without the first segment's if that starts at rest
    parameters    [parameters], [parameters, lines] or [parameters, columns]
    channel_sums  [batch, time, tiles down, columns]
"""

import math
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from divnorm._kernels.planner import NO_POOL, ChannelSums, PoolWindow
from divnorm._kernels.simd import Value, max_and_argmax
from divnorm._kernels.tracer import Replay, TracedStep
from divnorm._kernels.triton.source import TritonSource, TritonValue

ParameterAxis = Literal["line", "column"] | None
"""The axis of a frame's table along which the parameters vary, or None if they are scalars."""


class GpuVariant(NamedTuple):
    """The settings that are compiled into a mechanism's GPU kernel.

    They include the size of a frame, since knowing that halves the kernel's need for registers.
    """

    traced: TracedStep
    window: PoolWindow
    element: str
    lines: int
    columns: int
    units: int
    unpooled_width: int
    tile: tuple[int, int]
    warps: int
    parameter_axis: ParameterAxis
    segment_frames: int
    has_short_segment: bool
    skips_frames: bool
    channel_sums: ChannelSums
    max_registers: int | None = None

    @property
    def grid(self) -> tuple[int, int]:
        """Return how many blocks of outputs cover a frame, down and across. Each Triton program computes one block."""
        return math.ceil(self.lines / self.tile[0]), math.ceil(self.columns / self.tile[1])


def forward(variant: GpuVariant, tensors: Collection[str]) -> list[str]:
    """Return the lines of Triton source that run a mechanism over all frames, and max-pool its response.

    `tensors` names the kernel's tensor arguments. The final state, the states for the backward pass and the sums of
    each channel are stored only if they are among those.
    """
    tile = _GpuTile(variant, tensors)
    carried = tile.load_state("initial", variant.traced.rest)
    tile.write("segment = segments * 0")
    with tile.loop("segment < segments"):
        drives = tile.load_drives()
        state = list[Value](carried)
        if "checkpoints" in tensors:
            cells, mask = tile.checkpoint()
            for cell, value in zip(cells, state, strict=True):
                tile.store(cell, value, mask)
        for i, drive in enumerate(drives):
            _, responses, next_state = _advance(tile, drive, state)
            state = tile.update_if_frame_exists(i, next_state, state)
            tile.store(tile.output("response", i), max_and_argmax(responses)[0], tile.response_mask(i))
            if variant.channel_sums:
                _store_channel_sums(tile, i, responses)
        tile.assign(carried, state)
        tile.write("segment += 1")
    tile.store_state("final", carried)
    return tile.lines


def backward(variant: GpuVariant, tensors: Collection[str]) -> list[str]:
    """Return the lines of Triton source that backpropagate through a mechanism and its max-pool.

    The kernel takes a few frames at a time, from the end: it recomputes them from a saved state, and then goes back
    through them. A parameter's gradient is summed in the kernel's precision over those frames, and then in float64.
    """
    tile = _GpuTile(variant, tensors)
    states = variant.traced.states
    carried = tile.load_state("final_grad", [0.0] * states)
    totals = [tile.variable(tile.constant(0, "tl.float64")) for _ in tile.parameters]
    tile.write("segment = segments - 1")
    with tile.loop("segment >= 0"):
        state = tile.load_checkpoint()
        drives = tile.load_drives()
        pooled_grads = [tile.load(tile.output("response_grad", i), tile.response_mask(i)) for i in range(len(drives))]
        tape = []
        for drive in drives:
            replays, responses, state = _advance(tile, drive, state)
            tape.append((replays, max_and_argmax(responses)[1]))

        state_grad = list[Value](carried)
        sums = list[Value]([tile.zero] * len(totals))
        for i, (replays, argmax) in reversed([*enumerate(tape)]):
            for w, replay in enumerate(replays):
                unit = tile.state_of_unit(w)
                response_grad = pooled_grads[i].where(argmax.equals(w), 0) if len(replays) > 1 else pooled_grads[i]
                drive_grad, *grads = replay.run(variant.traced.backward, [response_grad, *state_grad[unit]])
                state_grad[unit] = tile.update_if_frame_exists(i, grads[:states], state_grad[unit])
                sums = tile.update_if_frame_exists(i, [x + y for x, y in zip(sums, grads[states:], strict=True)], sums)
                if "source_grad" in tensors:
                    tile.store(tile.input("source_grad", i, w), drive_grad, tile.frame_mask(i))
        tile.assign(carried, state_grad)
        tile.write(*(f"{total} += {x}.to(tl.float64)" for total, x in zip(totals, sums, strict=True)), "segment -= 1")
    tile.store_state("initial_grad", carried)
    if "parameter_grad" in tensors:
        _store_parameter_sums(tile, totals)
    return tile.lines


class _GpuTile(TritonSource):
    """A kernel's source, with the addresses and masks of the *tile*: the block of outputs of one Triton program.

    The kernel loops over *segments* of a few frames. In the methods, i is the index of a frame in the current segment,
    and w is a position in the pooling window.
    """

    def __init__(self, variant: GpuVariant, tensors: Collection[str]) -> None:
        """Write the kernel's first lines, which find this program's sample and outputs, and load the parameters."""
        super().__init__(variant.tile, variant.element)
        self.variant = variant
        self.tensors = tensors
        self.window = range(variant.window.size)
        down, across = variant.tile
        constants = {"lines": variant.lines, "columns": variant.columns, "units": variant.units}
        constants["tiles_down"], constants["tiles_across"] = variant.grid
        pixel = "line"
        if variant.window != NO_POOL:
            height, width = variant.window
            windows = variant.unpooled_width // width
            pixel = f"line // {windows} * {height * variant.unpooled_width} + line % {windows} * {width}"
        self.write(
            *(f"{name} = {name}.to(tl.int64)" for name in ("first_program", "time", "skipped")),
            *(f"{name} = tl.full((), {size}, tl.int64)" for name, size in constants.items()),
            "outputs = lines * columns",
            f"segments = (time + {variant.segment_frames - 1}) // {variant.segment_frames}",
            "program = first_program + tl.program_id(0)",
            "band = program // tiles_across",
            "tile_across = program % tiles_across",
            "sample = band // tiles_down",
            "tile_down = band % tiles_down",
            f"tile_lines = tile_down * {down} + tl.arange(0, {down})",
            f"tile_columns = tile_across * {across} + tl.arange(0, {across})",
            "line = tile_lines[:, None]",
            "column = tile_columns[None, :]",
            "inside = (line < lines) & (column < columns)",
            "output = line * columns + column",
            f"unit = ({pixel}) * columns + column",
        )
        self.parameters = [self._load_parameter(n) for n in range(variant.traced.parameters)]

    def frame(self, i: int) -> str:
        """Return source for a frame's index in the whole sequence, given its index i in the current group of frames."""
        return f"segment * {self.variant.segment_frames} + {i}"

    def input(self, tensor: str, i: int, w: int) -> str:
        """Return source for the addresses in `tensor`, the drive or its gradient, of this Triton program's units.

        They are the units at position w of each pooling window, in frame i of the current group of frames.
        """
        return self._unit(tensor, f"sample * time + segment * {self.variant.segment_frames}", i, w)

    def output(self, tensor: str, i: int) -> str:
        """Return source for the addresses in `tensor`, the response or its gradient, of this Triton program's outputs.

        They are those of frame i in the current group of frames.
        """
        first_frame = f"sample * (time - skipped) - skipped + segment * {self.variant.segment_frames}"
        start = self.value(f"{tensor} + ({first_frame}) * outputs + output")
        return f"{start} + {i} * outputs"

    def frame_mask(self, i: int) -> str:
        """Return source for a mask of the elements in this Triton program's block that lie inside the frame.

        It is false everywhere if frame i of the current group of frames is past the end of the sequence.
        """
        exists = self._frame_exists(i)
        return "inside" if exists is None else f"inside & {exists}"

    def response_mask(self, i: int) -> str:
        """Return source for a mask of this Triton program's outputs that are stored, for frame i of the current group.

        It is false everywhere if that frame is past the end of the sequence, or if its response is not wanted.
        """
        mask = self.frame_mask(i)
        return f"{mask} & ({self._broadcast(self.frame(i))} >= skipped)" if self.variant.skips_frames else mask

    def update_if_frame_exists(self, i: int, new: list[Value], old: list[Value]) -> list[Value]:
        """Return the `new` values, or the `old` ones if frame i is past the end of the sequence."""
        exists = self._frame_exists(i)
        return new if exists is None else [x.where(exists, y) for x, y in zip(new, old, strict=True)]

    def load_drives(self) -> list[list[TritonValue]]:
        """Load the mechanism's input for the current group of frames, as lists by frame and position in the pool.

        All loads come before any arithmetic, so that their waits for memory overlap.
        """
        frames = range(self.variant.segment_frames)
        return [[self.load(self.input("source", i, w), self.frame_mask(i)) for w in self.window] for i in frames]

    def load_state(self, tensor: str, defaults: Collection[float]) -> list[TritonValue]:
        """Write the code that loads a mechanism's state from the named tensor, and return the variables that hold it.

        They are listed by position in the pooling window. If the kernel has no such tensor, they get the `defaults`.
        """
        if tensor not in self.tensors:
            return [self.variable(self.constant(value)) for _ in self.window for value in defaults]
        return [self.load(cell, "inside") for cell in self._state(tensor, "sample")]

    def store_state(self, tensor: str, state: list[TritonValue]) -> None:
        """Write the code that stores a mechanism's state in the named tensor, if the kernel has that argument."""
        if tensor in self.tensors:
            for cell, value in zip(self._state(tensor, "sample"), state, strict=True):
                self.store(cell, value, "inside")

    def checkpoint(self) -> tuple[list[str], str]:
        """Return source for the addresses at which the state before the current group of frames is saved, and a mask.

        The backward pass restarts from that state. The mask is false for a resting first state, which is not saved.
        """
        omitted = 0 if "initial" in self.tensors else 1
        cells = self._state("checkpoints", f"sample * (segments - {omitted}) + segment - {omitted}")
        return cells, f"inside & ({self._broadcast('segment')} >= {omitted})"

    def load_checkpoint(self) -> list[Value]:
        """Load the state that the forward pass saved before the current group of frames, or else the resting state."""
        rest = [value for _ in self.window for value in self.variant.traced.rest]
        if "checkpoints" not in self.tensors:
            return [self.constant(value) for value in rest]
        cells, mask = self.checkpoint()
        return [self.load(cell, mask, value) for cell, value in zip(cells, rest, strict=True)]

    def state_of_unit(self, w: int) -> slice:
        """Return the slice of the kernel's list of state variables that belongs to position w of the pooling window."""
        states = self.variant.traced.states
        return slice(w * states, (w + 1) * states)

    def _frame_exists(self, i: int) -> TritonValue | None:
        """Return a test of whether frame i of the current group of frames is in the sequence, or None if it must be.

        The kernel takes frames in groups of one size, so the last group may run past the end.
        """
        if i == 0 or not self.variant.has_short_segment:
            return None
        return self.value(f"{self._broadcast(self.frame(i))} < time", is_float=False)

    def _broadcast(self, expression: str) -> str:
        """Return source that repeats an expression to fill the block of outputs of one Triton program.

        Scalars are compared only after this, because Triton's interpreter broadcasts a boolean to the wrong type.
        """
        return f"tl.broadcast_to({expression}, {self.shape})"

    def _state(self, tensor: str, row: str) -> list[str]:
        """Return source for the addresses of this Triton program's state in `tensor[row]`, which is `[states, units]`.

        There is one expression for each position in the pooling window and each state variable.
        """
        states = self.variant.traced.states
        return [self._unit(tensor, f"({row}) * {states}", n, w) for w in self.window for n in range(states)]

    def _unit(self, tensor: str, first_row: str, row: int, w: int) -> str:
        """Return source for the addresses of this Triton program's units at position w of each pooling window.

        They are those in `tensor[first_row + row]`, where the tensor is seen as `[rows, units]`.
        """
        y, x = divmod(w, self.variant.window.width)
        start = self.value(f"{tensor} + ({first_row}) * units + unit")
        return f"{start} + ({row} * units + {y * self.variant.unpooled_width + x} * columns)"

    def _load_parameter(self, n: int) -> TritonValue:
        axis = self.variant.parameter_axis
        if axis is None:
            return self.value(self._broadcast(f"tl.load(parameters + {n})"))
        return self.load(f"parameters + {n} * {axis}s + {self._broadcast(axis)}", "inside")


def _advance(
    tile: _GpuTile, drive: Sequence[Value], state: list[Value]
) -> tuple[list[Replay], list[Value], list[Value]]:
    """Write the GPU code of the mechanism's step for one frame, once for each position in the pooling window.

    Return each position's intermediate values, which the backward pass uses, its response, and the next state.
    """
    replays = [Replay(tile.zero) for _ in drive]
    responses = []
    next_state = []
    for w, replay in enumerate(replays):
        arguments = [drive[w], *state[tile.state_of_unit(w)], *tile.parameters]
        response, *unit_state = replay.run(tile.variant.traced.forward, arguments)
        responses.append(response)
        next_state += unit_state
    return replays, responses, next_state


def _store_channel_sums(tile: _GpuTile, i: int, responses: list[Value]) -> None:
    """Write the code that stores each channel's sum of one Triton program's responses, before they are max-pooled.

    The `responses` are those of frame i in the current group of frames. Recordings get their means from these sums.
    """
    first, *others = (abs(x) if tile.variant.channel_sums == "absolute" else x for x in responses)
    cells = f"channel_sums + ((sample * time + {tile.frame(i)}) * tiles_down + tile_down) * columns + tile_columns"
    mask = f"(tile_columns < columns) & (tl.broadcast_to({tile.frame(i)}, tile_columns.shape) < time)"
    tile.store(cells, f"tl.sum(tl.where(inside, {sum(others, first)}, 0), 0)", mask)


def _store_parameter_sums(tile: _GpuTile, totals: list[TritonValue]) -> None:
    """Write the code that stores one Triton program's part of each parameter's gradient, for the caller to add up.

    `totals` has a gradient for each output. It is summed along the axes on which the parameter does not vary.
    """
    axis = tile.variant.parameter_axis
    for n, total in enumerate(totals):
        masked = f"tl.where(inside, {total}, 0)"
        if axis is None:
            tile.write(f"tl.store(parameter_grad + program * {len(totals)} + {n}, tl.sum(tl.sum({masked}, 1), 0))")
        else:
            part, summed_axis = ("band", 0) if axis == "column" else ("(sample * tiles_across + tile_across)", 1)
            cells = f"parameter_grad + ({part} * {len(totals)} + {n}) * {axis}s + tile_{axis}s"
            tile.store(cells, f"tl.sum({masked}, {summed_axis})", f"tile_{axis}s < {axis}s")
