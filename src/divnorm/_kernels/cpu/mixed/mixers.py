"""The mixings as vector code, from one row of scratch memory to another. A row holds a frame."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divnorm._kernels.cpu.mixed.mixing import Coupling, Reach
from divnorm._kernels.simd import REGISTERS, Builder, Pointer, Value, dense


class Sums(NamedTuple):
    """Over a neighbourhood, one axis at a time. They are their own transpose."""

    reaches: tuple[Reach, ...]
    hollow: bool

    @staticmethod
    def plan(frame: tuple[int, ...], mixing: Coupling, dtype: torch.dtype) -> tuple["Sums", dict[str, Any]]:
        reaches = {axis - 1: x for axis, x in mixing.reaches(len(frame) + 1).items() if x != 1 and frame[axis - 1] > 1}
        spans: tuple[Any, ...] = tuple(
            "all" if x == "all" or x >= 2 * frame[axis] - 1 else x for axis, x in reaches.items()
        )
        return Sums(spans or (1,), not mixing.include_self), _tables(frame, tuple(reaches), dtype)

    def apply(self, k: Builder, a: Any, source: Pointer, target: Pointer, spare: Pointer, transposed: bool) -> None:
        """`spare` is two rows."""
        for number, reach in enumerate(self.reaches):
            is_last = number == len(self.reaches) - 1
            result = target if is_last and not self.hollow else spare + number % 2 * a.row
            sums = _along_all(k, a, number, source, result) if reach == "all" else _along(k, a, number, reach, source)
            for unit, beside in sums:
                if not (is_last and self.hollow):
                    (result + unit).store((source + unit).load() + beside)
                if self.hollow:
                    (target + unit).store(beside + (target + unit).load() if number else beside)
            source = result


_Beside = Iterator[tuple[Value, Value]]
"""A loop over a row: each vector's place, and the sum of its neighbours along an axis."""


def _along(k: Builder, a: Any, axis: int, reach: int, source: Pointer) -> _Beside:
    for unit in k.range(0, a.units, k.lanes):
        beside, live = k.zero, k.first_lanes(a.units - unit)
        behind, ahead = ((a.room + (2 * axis + i) * a.units + unit) for i in range(2))
        for shift in range(1, reach // 2 + 1):
            for room, step in (behind, -shift), (ahead, shift):
                beside += (source + unit + a.axes[2 * axis + 1] * step).load(room.load(live) >= shift)
        yield unit, beside


def _along_all(k: Builder, a: Any, axis: int, source: Pointer, spare: Pointer) -> _Beside:
    length, inner = a.axes[2 * axis], a.axes[2 * axis + 1]

    def sums(first: Value, zero: Value, load: Callable[..., Value], store: Callable[..., None]) -> None:
        """Of all that comes before each unit of a line, and all that comes after."""
        earlier, later = k.variable(zero), k.variable(zero)
        for step in k.range(0, length):
            store(spare + (unit := first + step * inner), earlier.value)
            earlier.value += load(source + unit)
        for step in k.range(0, length):
            unit = first + (length - 1 - step) * inner
            store(spare + unit, load(spare + unit) + later.value)
            later.value += load(source + unit)

    for start in k.range(0, a.units, length * inner):
        with k.when(inner.equals(1)):  # vectors would overlap, and wait for each other's stores
            sums(start, source[0].like(0), lambda place: place[0], lambda place, x: place.__setitem__(0, x))
        for column in k.range(0, inner.where(inner > 1, 0), k.lanes):
            mask = k.first_lanes(inner - column)
            sums(start + column, k.zero, partial(Pointer.load, mask=mask), partial(Pointer.store, mask=mask))
    for unit in k.range(0, a.units, k.lanes):
        yield unit, (spare + unit).load()


@lru_cache(maxsize=16)
def _tables(frame: tuple[int, ...], axes: tuple[int, ...], dtype: torch.dtype) -> dict[str, Tensor]:
    """Each axis's length and stride, and how many units lie behind and ahead of each unit along it."""
    sizes = [size for axis in axes for size in (frame[axis], math.prod(frame[axis + 1 :]))]
    places = torch.meshgrid([torch.arange(size, dtype=dtype, device="cpu") for size in frame], indexing="ij")
    room = [x for axis in axes for x in (places[axis], frame[axis] - 1 - places[axis])]
    return {"axes": torch.tensor(sizes or [1, 1], device="cpu"), "room": torch.stack(room or [places[0]])}


class Products(NamedTuple):
    """With a matrix over the channels. So many rows and vectors of a result stay in registers."""

    channels_last: bool
    rows: int
    vectors: int

    @staticmethod
    def plan(frame: tuple[int, ...], axis: int, weight: Tensor, lanes: int) -> tuple["Products", dict[str, Any]]:
        outer, channels, inner = math.prod(frame[:axis]), frame[axis], math.prod(frame[axis + 1 :])
        if weight.shape != (channels, channels):  # the kernel would read past its end
            raise ValueError(f"A weight of shape {list(weight.shape)} cannot mix {channels} channels.")
        rows, columns = (outer, channels) if inner == 1 else (channels, inner)
        rows = 4 if rows > 2 else 1
        vectors = min(1 << (math.ceil(columns / lanes) - 1).bit_length(), REGISTERS // 2 // max(rows, 2))
        matrices = {"weight": dense(weight), "transpose": dense(weight.T)}
        return Products(inner == 1, rows, vectors), {**matrices, "outer": outer, "channels": channels, "inner": inner}

    def apply(self, k: Builder, a: Any, source: Pointer, target: Pointer, spare: Pointer, transposed: bool) -> None:
        matrix = a.transpose if transposed != self.channels_last else a.weight
        if self.channels_last:
            self._multiply(k, target, source, matrix, a.outer, a.channels, a.channels)
        else:
            for start in k.range(0, a.units, a.channels * a.inner):
                self._multiply(k, target + start, matrix, source + start, a.channels, a.channels, a.inner)

    def _multiply(
        self, k: Builder, result: Pointer, left: Pointer, right: Pointer, rows: Value, depth: Value, columns: Value
    ) -> None:
        for column in k.range(0, columns, self.vectors * k.lanes):
            starts = [column + j * k.lanes for j in range(self.vectors)]
            masks = [k.first_lanes(columns - start) for start in starts]
            for top in k.range(0, rows, self.rows):
                lines = [(top + i).at_most(rows - 1) for i in range(self.rows)]  # the last may be done twice
                sums = {cell: k.variable(k.zero) for cell in product(range(self.rows), range(self.vectors))}
                for step in k.range(0, depth):
                    factors = [k.broadcast(left[line * depth + step]) for line in lines]
                    loaded = [(right + step * columns + x).load(mask) for x, mask in zip(starts, masks, strict=True)]
                    for (i, j), total in sums.items():
                        total.add_product(factors[i], loaded[j])
                for (i, j), total in sums.items():
                    (result + lines[i] * columns + starts[j]).store(total.value, masks[j])
