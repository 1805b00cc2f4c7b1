"""Plays a traced step on symbolic values, which writes its code for the CPU or for a GPU."""

from collections.abc import Sequence
from typing import Any

from divnorm._kernels.simd import Value
from divnorm._kernels.simd.operations import apply
from divnorm._kernels.trace import Operand, Pass


class Replay(dict[str, Value]):
    """The named values of one unit's step. `zero` has the working type. What is already known is not computed."""

    def __init__(self, zero: Value) -> None:
        self.zero = zero

    def run(self, code: Pass, inputs: Sequence[Value]) -> list[Value]:
        self.update(zip(code.inputs, inputs, strict=True))
        for result, name, operands, options, is_boolean in code.operations:
            if result in self:
                continue
            given = {key: self._read(x) for key, x in options}
            self[result] = apply(self.zero, name, [*map(self._read, operands)], given, is_boolean)
        return [self.zero.like(self._read(output)) for output in code.outputs]

    def _read(self, operand: Operand) -> Any:
        return self[operand] if isinstance(operand, str) else operand
