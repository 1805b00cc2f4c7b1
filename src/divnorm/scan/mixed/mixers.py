"""The mixings as vector code, from one row of scratch memory to another. A row holds a frame."""

import math
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divnorm.scan.mixed.mixing import Reach
from divnorm.simd import REGISTERS, Builder, Pointer, Value


class Sums(NamedTuple):
    """Over a neighbourhood, one axis at a time. They are their own transpose."""

    reaches: tuple[Reach, ...]

    @staticmethod
    def plan(frame: tuple[int, ...], reaches: list[Reach], dtype: torch.dtype) -> tuple["Sums", dict[str, Any]]:
        axes = tuple(axis for axis, reach in enumerate(reaches) if reach != 1 and frame[axis] > 1)
        spans = tuple("all" if reaches[i] == "all" or int(reaches[i]) >= 2 * frame[i] - 1 else reaches[i] for i in axes)
        return Sums(spans), _tables(frame, axes, dtype)

    def apply(self, k: Builder, a: Any, source: Pointer, target: Pointer, spare: Pointer, transposed: bool) -> None:
        for number, reach in enumerate(self.reaches or (1,)):
            result = spare if (len(self.reaches or (1,)) - number) % 2 == 0 else target
            length, inner = a.axes[2 * number], a.axes[2 * number + 1]
            if reach == "all":
                _sum_all(k, a.units, length, inner, source, result)
            else:
                for unit in k.range(0, a.units, k.lanes):
                    total, live = (source + unit).load(), k.first_lanes(a.units - unit)
                    behind, ahead = ((a.room + (2 * number + i) * a.units + unit) for i in range(2))
                    for shift in range(1, reach // 2 + 1):
                        for room, step in (behind, -shift), (ahead, shift):
                            total += (source + unit + inner * step).load(room.load(live) >= shift)
                    (result + unit).store(total)
            source = result


def _sum_all(k: Builder, units: Value, length: Value, inner: Value, source: Pointer, result: Pointer) -> None:
    for start in k.range(0, units, length * inner):
        for column in k.range(0, inner, k.lanes):
            total, mask = k.variable(k.zero), k.first_lanes(inner - column)
            for line in k.range(0, length):
                total.value += (source + start + line * inner + column).load(mask)
            for line in k.range(0, length):
                (result + start + line * inner + column).store(total.value, mask)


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
        rows, columns = (outer, channels) if inner == 1 else (channels, inner)
        rows = 4 if rows > 2 else 1
        vectors = min(1 << (math.ceil(columns / lanes) - 1).bit_length(), REGISTERS // 2 // max(rows, 2))
        matrices = {"weight": weight.contiguous(), "transpose": weight.T.contiguous()}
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
