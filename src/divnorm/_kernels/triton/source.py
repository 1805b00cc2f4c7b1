"""Writes the source of a Triton kernel. Its numbers stand in for `simd`'s, so both have one table of operations."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from divnorm._kernels.simd import Value

_SYMBOLS = {"fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/", "and_": "&", "or_": "|"}
_FUNCTIONS = {"fabs": "abs", "fmuladd": "fma"}


class Source:
    """The body of a kernel, in which every real number is a tile of one shape and type."""

    def __init__(self, shape: tuple[int, int], element: str) -> None:
        self.shape, self.element = shape, element
        self.lines: list[str] = []
        self._depth, self._known = 1, dict[str, Symbol]()
        self.zero = self.constant(0)

    def write(self, *lines: str) -> None:
        self.lines += ["    " * self._depth + line for line in lines]

    def value(self, expression: str, *, is_real: bool = True) -> Symbol:
        """Computed here, unless it has been before."""
        if expression not in self._known:
            self._known[expression] = self.variable(expression, is_real=is_real)
        return self._known[expression]

    def variable(self, start: object, *, is_real: bool = True) -> Symbol:
        """A name of its own, which `assign` can change."""
        name = f"v{len(self.lines)}"
        self.write(f"{name} = {start}")
        return Symbol(self, name, is_real)

    def assign(self, variables: list[Symbol], values: list[Value]) -> None:
        """All at once, since one's new value may be another's old one."""
        copies = [self.variable(value) for value in values]
        self.write(*(f"{variable} = {copy}" for variable, copy in zip(variables, copies, strict=True)))

    def constant(self, number: float, element: str | None = None) -> Symbol:
        text = repr(float(number)) if math.isfinite(number) else f'float("{number}")'
        return self.value(f"tl.full({self.shape}, {text}, {element or self.element})")

    def load(self, pointers: str, mask: str, other: float = 0) -> Symbol:
        return self.variable(f"tl.load({pointers}, {mask}, {self.constant(other)}).to({self.element})")

    def store(self, pointers: str, value: object, mask: str) -> None:
        self.write(f"tl.store({pointers}, {value}, {mask})")

    @contextmanager
    def loop(self, condition: str) -> Iterator[None]:
        """What is computed in it cannot be used after it, and what was computed before may be out of date."""
        self.write(f"while {condition}:")
        self._depth, self._known = self._depth + 1, {}
        yield
        self._depth, self._known = self._depth - 1, {}


class Symbol(Value):
    """A tile of real numbers or of truth values: using one writes the line that computes it."""

    has_elementary = True

    def __init__(self, source: Source, name: str, is_real: bool) -> None:
        self.source, self.name, self.is_real, self.element = source, name, is_real, source.element

    def __str__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return 64 if self.element == "tl.float64" else 32

    def operate(self, instruction: str, other: Value) -> Value:
        return self.source.value(f"{self} {_SYMBOLS[instruction]} {other}", is_real=self.is_real)

    def compare(self, symbol: str, other: Value) -> Value:
        return self.source.value(f"{self} {symbol} {other}", is_real=False)

    def like(self, other: Value | float) -> Value:
        if isinstance(other, Value):
            return other
        return self.source.constant(other) if self.is_real else Symbol(self.source, str(bool(other)), is_real=False)

    def where(self, condition: Value, other: Value | float) -> Value:
        return self.source.value(f"tl.where({condition}, {self}, {self.like(other)})")

    def intrinsic(self, name: str, *others: Value) -> Value:
        return self.source.value(f"tl.{_FUNCTIONS.get(name, name)}({', '.join(map(str, (self, *others)))})")
