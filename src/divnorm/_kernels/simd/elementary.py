"""Exponentials and logarithms of whole vectors. LLVM's own call the C library once for each lane."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from divnorm._kernels.simd.value import Value


class _Format(NamedTuple):
    bits: int
    mantissa: int
    bias: int
    terms: int  # of a series, to reach rounding error


def _format(x: Value) -> _Format:
    return _Format(32, 23, 127, 7) if x.bits == 32 else _Format(64, 52, 1023, 13)


# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 355 / 512, -2.1219444005469058277e-4


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fmuladd", x, x.like(coefficient))
    return total


def _power_of_two(n: Value) -> Value:
    form = _format(n)
    biased = n.convert("fptosi", ir.IntType(32)).convert("sext", ir.IntType(form.bits)) + form.bias
    return (biased << form.mantissa).convert("bitcast", n.element)


def _reduce(x: Value) -> tuple[Value, Value]:
    """n and p such that exp(x) = 2^n (1 + p)."""
    form = _format(x)
    beyond_range = form.bias + form.mantissa
    x = x.at_least(-beyond_range).at_most(beyond_range)
    n = (x * (1 / math.log(2)) + 0.5).intrinsic("floor").replace(x.is_nan(), 0)
    rest = x - n * _LN2_HIGH - n * _LN2_LOW
    return n, rest * _polynomial(rest, [1 / math.factorial(i + 1) for i in range(form.terms)])


def _scaled(x: Value, n: Value) -> Value:
    """x 2^n, in two steps since 2^n alone may be out of range."""
    half = (n * 0.5).intrinsic("floor")
    return x * _power_of_two(half) * _power_of_two(n - half)


def exp(x: Value) -> Value:
    if x.has_elementary:
        return x.intrinsic("exp")
    n, p = _reduce(x)
    return _scaled(1 + p, n)


def expm1(x: Value) -> Value:
    n, p = _reduce(x)
    return p.where(n.equals(0), exp(x) - 1)


def tanh(x: Value) -> Value:
    grown = expm1(2 * x.at_most(20))
    return grown / (grown + 2)


def log(x: Value) -> Value:
    """With x = m 2^n and m near 1, log x = n ln 2 + 2 artanh((m - 1) / (m + 1))."""
    if x.has_elementary:
        return x.intrinsic("log")
    form = _format(x)
    bits = (x * math.sqrt(0.5)).convert("bitcast", ir.IntType(form.bits))
    n = ((bits >> form.mantissa) - (form.bias - 1)).convert("trunc", ir.IntType(32)).convert("sitofp", x.element)
    m = _scaled(x, -n)
    s = (m - 1) / (m + 1)
    series = 2 * s * _polynomial(s * s, [1 / (2 * i + 1) for i in range(form.terms - 2)])
    result = n * _LN2_HIGH + (series + n * _LN2_LOW)
    return result.replace(x.equals(math.inf), x).replace(x.equals(0), -math.inf).replace(x < 0, math.nan)


def log1p(x: Value) -> Value:
    rounded = 1 + x
    return x.where(rounded.equals(1) | x.equals(math.inf), log(rounded) * (x / (rounded - 1)))


def power(x: Value, y: Value) -> Value:
    size = exp(y * log(abs(x))).replace(y.equals(0) | abs(x).equals(1), 1)
    whole, even = (z.intrinsic("floor").equals(z) for z in (y, y * 0.5))
    return size.replace(x < 0, size.where(even, -size).where(whole, math.nan))


def constant_power(x: Value, y: float) -> Value:
    """x^y, by products and a root where y is a small multiple of one half."""
    if abs(y) > 8 or y % 0.5:
        return power(x, x.like(y))
    result = x.intrinsic("sqrt") if y % 1 else x.like(1)
    for _ in range(int(abs(y))):
        result = result * x
    return 1 / result if y < 0 else result
