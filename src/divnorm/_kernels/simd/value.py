"""Symbolic numbers: using one writes the instruction that computes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir


def type_name(kind: Any) -> str:
    """A type as LLVM spells it in the name of an intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


def call(code: Any, name: str, returns: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic."""
    function = code.module.globals.get(name) or ir.Function(
        code.module, ir.FunctionType(returns, [argument.type for argument in arguments]), name
    )
    return code.call(function, arguments)


def _arithmetic(real: str, whole: str, *, reflected: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(self: Value, other: Value | float) -> Value:
        left, right = (self.like(other), self) if reflected else (self, self.like(other))
        return left.operate(real if self.is_real else whole, right)

    return method


def _comparison(symbol: str) -> Callable[[Value, Value | float], Value]:
    return lambda self, other: self.compare(symbol, self.like(other))


class Value:
    """An integer, a real number or a truth value, or a vector of them. Arithmetic is strict IEEE 754."""

    has_elementary = False
    """Whether `exp` and `log` are fast as intrinsics."""

    def __init__(self, code: Any, value: Any) -> None:
        self.code, self.ir = code, value
        self.element = getattr(value.type, "element", value.type)
        self.is_real = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _arithmetic("fsub", "sub", reflected=True)
    __truediv__ = _arithmetic("fdiv", "")
    __rtruediv__ = _arithmetic("fdiv", "", reflected=True)
    __floordiv__ = _arithmetic("", "sdiv")
    __mod__ = _arithmetic("", "srem")
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __neg__(self) -> Value:
        return self * -1

    def __invert__(self) -> Value:
        return Value(self.code, self.code.not_(self.ir))

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    def __bool__(self) -> bool:
        raise TypeError("This value is not known until the kernel runs: use `where` or `Builder.when`.")

    @property
    def bits(self) -> int:
        """The size of a real number."""
        return 32 if isinstance(self.element, ir.FloatType) else 64

    def operate(self, instruction: str, other: Value) -> Value:
        return Value(self.code, getattr(self.code, instruction)(self.ir, other.ir))

    def compare(self, symbol: str, other: Value) -> Value:
        real = self.code.fcmp_unordered if symbol == "!=" else self.code.fcmp_ordered
        return Value(self.code, (real if self.is_real else self.code.icmp_signed)(symbol, self.ir, other.ir))

    def is_nan(self) -> Value:
        return self.differs(self)

    def like(self, other: Value | float) -> Value:
        """`other`, as a constant of this value's type if it is a Python number."""
        if isinstance(other, Value):
            return other
        return Value(self.code, ir.Constant(self.ir.type, float(other) if self.is_real else int(other)))

    def where(self, condition: Value, other: Value | float) -> Value:
        """This value where the condition holds and `other` elsewhere, like `Tensor.where`."""
        return Value(self.code, self.code.select(condition.ir, self.ir, self.like(other).ir))

    def replace(self, condition: Value, other: Value | float) -> Value:
        """`other` where the condition holds and this value elsewhere."""
        return self.like(other).where(condition, self)

    def at_most(self, limit: Value | float) -> Value:
        return self.replace(self > limit, limit)

    def at_least(self, limit: Value | float) -> Value:
        return self.replace(self < limit, limit)

    def intrinsic(self, name: str, *others: Value) -> Value:
        """One of LLVM's elementwise functions, such as `sqrt` or `floor`."""
        name, operands = f"llvm.{name}.{type_name(self.ir.type)}", [value.ir for value in (self, *others)]
        return Value(self.code, call(self.code, name, self.ir.type, *operands))

    def convert(self, instruction: str, element: Any) -> Value:
        """Apply one of LLVM's casts, such as `fptosi`, to each lane."""
        kind = self.ir.type
        target = ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element
        return Value(self.code, getattr(self.code, instruction)(self.ir, target))

    def integer(self) -> Value:
        """A real number or a truth value as an index."""
        return self.convert("fptosi" if self.is_real else "zext", ir.IntType(64))
