"""The elementwise operations that can be compiled, as vector code for the CPU or a GPU.

`OPERATIONS` lists them by their ATen names. Booleans are the numbers 0 and 1, and NaN and ties are treated as torch
treats them. Exponentials and logarithms are written out here, because LLVM's own call the C library once for each
element of a vector.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from divnorm._kernels.simd.builder import Value


class _FloatFormat(NamedTuple):
    """The bit layout of float32 or float64, and how many terms of a series exp and log need to reach its precision."""

    mantissa_bits: int
    exponent_bias: int
    series_terms: int


_FORMATS = {32: _FloatFormat(23, 127, 7), 64: _FloatFormat(52, 1023, 13)}

# These add up to ln 2. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The first coefficient is the constant term."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fmuladd", x, x.like(coefficient))
    return total


def _power_of_two(n: Value) -> Value:
    """Return 2^n for a whole number n, by writing n into the exponent bits of a float."""
    mantissa_bits, bias, _ = _FORMATS[n.bits]
    biased = n.convert("fptosi", ir.IntType(32)).convert("sext", ir.IntType(n.bits)) + bias
    return (biased << mantissa_bits).convert("bitcast", n.element)


def _ldexp(x: Value, n: Value) -> Value:
    """Return x × 2^n, in two steps because 2^n alone may be out of range."""
    half = (n * 0.5).intrinsic("floor")
    return x * _power_of_two(half) * _power_of_two(n - half)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """Return a whole number n and a small p such that exp(x) = 2^n (1 + p)."""
    mantissa_bits, bias, terms = _FORMATS[x.bits]
    beyond_range = bias + mantissa_bits
    x = x.at_least(-beyond_range).at_most(beyond_range)
    n = (x * (1 / math.log(2)) + 0.5).intrinsic("floor").replace(x.is_nan(), 0)
    remainder = x - n * _LN2_HIGH - n * _LN2_LOW
    return n, remainder * _polynomial(remainder, [1 / math.factorial(i + 1) for i in range(terms)])


def _exp(x: Value) -> Value:
    if x.has_fast_exp_and_log:
        return x.intrinsic("exp")
    n, p = _split_exp(x)
    return _ldexp(1 + p, n)


def _expm1(x: Value) -> Value:
    n, p = _split_exp(x)
    return p.where(n.equals(0), _exp(x) - 1)


def _tanh(x: Value) -> Value:
    growth = _expm1(2 * x.at_most(20))
    return growth / (growth + 2)


def _log(x: Value) -> Value:
    """Return the natural logarithm. If x = m 2^n with m near 1, that is n ln 2 + 2 artanh((m - 1) / (m + 1))."""
    if x.has_fast_exp_and_log:
        return x.intrinsic("log")
    mantissa_bits, bias, terms = _FORMATS[x.bits]
    bits = (x * math.sqrt(0.5)).convert("bitcast", ir.IntType(x.bits))
    n = ((bits >> mantissa_bits) - (bias - 1)).convert("trunc", ir.IntType(32)).convert("sitofp", x.element)
    m = _ldexp(x, -n)
    s = (m - 1) / (m + 1)
    series = 2 * s * _polynomial(s * s, [1 / (2 * i + 1) for i in range(terms - 2)])
    result = n * _LN2_HIGH + (series + n * _LN2_LOW)
    return result.replace(x.equals(math.inf), x).replace(x.equals(0), -math.inf).replace(x < 0, math.nan)


def _log1p(x: Value) -> Value:
    """Return log(1 + x), corrected for the error of rounding 1 + x."""
    rounded = 1 + x
    return x.where(rounded.equals(1) | x.equals(math.inf), _log(rounded) * (x / (rounded - 1)))


def _power(x: Value, y: Value) -> Value:
    """Return x^y. For a negative x, the result is NaN unless y is a whole number."""
    magnitude = _exp(y * _log(abs(x))).replace(y.equals(0) | abs(x).equals(1), 1)
    is_whole, is_even = (z.intrinsic("floor").equals(z) for z in (y, y * 0.5))
    return magnitude.replace(x < 0, magnitude.where(is_even, -magnitude).where(is_whole, math.nan))


def constant_power(x: Value, y: float) -> Value:
    """Return x^y for a constant y, using only products and a square root if y is a small multiple of one half."""
    if abs(y) > 8 or y % 0.5:
        return _power(x, x.like(y))
    result = x.intrinsic("sqrt") if y % 1 else x.like(1)
    for _ in range(int(abs(y))):
        result = result * x
    return 1 / result if y < 0 else result


def max_and_argmax(values: Sequence[Value]) -> tuple[Value, Value]:
    """Return the largest of several values and its index. As in a max-pool, ties go to the first, and NaN wins."""
    largest = values[0]
    argmax = largest.like(0)
    for index, value in enumerate(values[1:], start=1):
        is_larger = (value > largest) | value.is_nan()
        largest = largest.replace(is_larger, value)
        argmax = argmax.replace(is_larger, index)
    return largest, argmax


def _maximum(x: Value, y: Value) -> Value:
    return x.at_least(y).replace(y.is_nan(), y)


def _minimum(x: Value, y: Value) -> Value:
    return x.at_most(y).replace(y.is_nan(), y)


def _clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _sign(x: Value) -> Value:
    return x.like(0).replace(x > 0, 1).replace(x < 0, -1)


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + _exp(-x))


def _softplus(x: Value, beta: Value | float = 1, threshold: Value | float = 20) -> Value:
    return x.where(x * beta > threshold, _log1p(_exp(x * beta)) / beta)


OPERATIONS: dict[str, Callable[..., Value]] = {
    "clone": lambda x: x,
    **dict.fromkeys(("copy", "fill"), lambda _, x: x),
    # Arithmetic
    "add": lambda x, y, alpha=1: x + alpha * y,
    "sub": lambda x, y, alpha=1: x - alpha * y,
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "addcmul": lambda x, y, z, value=1: x + value * y * z,
    "addcdiv": lambda x, y, z, value=1: x + value * y / z,
    # Powers and logarithms
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "pow": _power,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    # Nonlinearities, and the derivatives that torch has separate operations for
    "abs": abs,
    "sgn": _sign,
    "sign": _sign,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "relu": lambda x: x.at_least(0),
    "threshold_backward": lambda grad, x, threshold: grad.replace(x <= threshold, 0),
    "leaky_relu": lambda x, leak=0.01: x.where(x > 0, x * leak),
    "leaky_relu_backward": lambda grad, x, leak, _: grad.where(x > 0, grad * leak),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh": _tanh,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "softplus": _softplus,
    "softplus_backward": lambda grad, x, beta, limit: grad.where(x * beta > limit, grad * _sigmoid(x * beta)),
    # Conditions
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "eq": lambda x, y: x.equals(y),
    "ne": lambda x, y: x.differs(y),
    "isnan": lambda x: x.is_nan(),
    "where": lambda condition, x, y: x.where(condition.differs(0), y),
    "masked_fill": lambda x, condition, y: x.replace(condition.differs(0), y),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda x, y: x.differs(0) & y.differs(0)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda x, y: x.differs(0) | y.differs(0)),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: x.equals(0)),
}


def apply_operation(
    zero: Value, name: str, operands: Sequence[Any], options: Mapping[str, Any], is_boolean: bool
) -> Value:
    """Write the kernel code for the elementwise ATen operation `name`, and return its symbolic result.

    Python numbers among the operands become vectors of the same type as `zero`. A boolean result becomes 0 or 1.
    """

    def as_value(operand: Any) -> Any:
        return None if operand is None else zero.like(operand)

    if name == "pow" and not isinstance(operands[1], Value):
        return constant_power(as_value(operands[0]), operands[1])
    value = OPERATIONS[name](*map(as_value, operands), **{key: as_value(x) for key, x in options.items()})
    return zero.replace(value.differs(0), 1) if is_boolean else value
