"""The writer of a Triton kernel's source.

Its symbolic values act like those of the CPU's kernels, in `simd`. So one definition of each elementwise operation
serves both the CPU and the GPU.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from divnorm._kernels.simd import Value

_OPERATORS = {"fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/", "and_": "&", "or_": "|"}
_FUNCTIONS = {"fabs": "abs", "fmuladd": "fma"}


class TritonSource:
    """The lines of a Triton kernel's body, in which all floating-point values are 2-D blocks of one shape and type."""

    def __init__(self, shape: tuple[int, int], element: str) -> None:
        self.shape = shape
        self.element = element
        self.lines: list[str] = []
        self._indent = 1
        self._computed: dict[str, TritonValue] = {}
        self.zero = self.constant(0)

    def write(self, *lines: str) -> None:
        self.lines += ["    " * self._indent + line for line in lines]

    def value(self, expression: str, *, is_float: bool = True) -> TritonValue:
        """Return the value of an expression, and write the line that computes it unless an earlier line does."""
        if expression not in self._computed:
            self._computed[expression] = self.variable(expression, is_float=is_float)
        return self._computed[expression]

    def variable(self, initial: object, *, is_float: bool = True) -> TritonValue:
        """Write a line that gives an expression a new name, whose value `assign` can later change."""
        name = f"v{len(self.lines)}"
        self.write(f"{name} = {initial}")
        return TritonValue(self, name, is_float)

    def assign(self, variables: list[TritonValue], values: list[Value]) -> None:
        """Assign several variables at once, since the new value of one may be the old value of another."""
        copies = [self.variable(value) for value in values]
        self.write(*(f"{variable} = {copy}" for variable, copy in zip(variables, copies, strict=True)))

    def constant(self, number: float, element: str | None = None) -> TritonValue:
        """Return a Triton block that is filled with one number, by default in the kernel's floating-point type."""
        text = repr(float(number)) if math.isfinite(number) else f'float("{number}")'
        return self.value(f"tl.full({self.shape}, {text}, {element or self.element})")

    def load(self, pointers: str, mask: str, default: float = 0) -> TritonValue:
        """Write a `tl.load` from `pointers`, converted to the kernel's type. Elements outside `mask` get `default`."""
        return self.variable(f"tl.load({pointers}, {mask}, {self.constant(default)}).to({self.element})")

    def store(self, pointers: str, value: object, mask: str) -> None:
        self.write(f"tl.store({pointers}, {value}, {mask})")

    @contextmanager
    def loop(self, condition: str) -> Iterator[None]:
        """Write a `while` loop. No expression is reused across its start or end, where it might be out of date."""
        self.write(f"while {condition}:")
        self._indent += 1
        self._computed.clear()
        yield
        self._indent -= 1
        self._computed.clear()


class TritonValue(Value):
    """A named 2-D block of floats or booleans in a Triton kernel. Arithmetic on it appends lines to the source."""

    has_fast_exp_and_log = True

    def __init__(self, source: TritonSource, name: str, is_float: bool) -> None:
        self.source = source
        self.name = name
        self.is_float = is_float
        self.element = source.element

    def __str__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return 64 if self.element == "tl.float64" else 32

    def operate(self, instruction: str, other: Value) -> Value:
        return self.source.value(f"{self} {_OPERATORS[instruction]} {other}", is_float=self.is_float)

    def compare(self, symbol: str, other: Value) -> Value:
        return self.source.value(f"{self} {symbol} {other}", is_float=False)

    def like(self, other: Value | float) -> Value:
        if isinstance(other, Value):
            return other
        return self.source.constant(other) if self.is_float else TritonValue(self.source, str(bool(other)), False)

    def where(self, condition: Value, other: Value | float) -> Value:
        return self.source.value(f"tl.where({condition}, {self}, {self.like(other)})")

    def intrinsic(self, name: str, *others: Value) -> Value:
        return self.source.value(f"tl.{_FUNCTIONS.get(name, name)}({', '.join(map(str, (self, *others)))})")
