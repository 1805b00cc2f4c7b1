"""The elementwise operations that can be compiled, by their ATen names, as vector code for the CPU or a GPU.

Truth values are the numbers 0 and 1. Each entry treats NaN and ties as torch does.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from divnorm._kernels.simd import elementary
from divnorm._kernels.simd.value import Value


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
    return 1 / (1 + elementary.exp(-x))


def _softplus(x: Value, beta: Value | float = 1, threshold: Value | float = 20) -> Value:
    return x.where(x * beta > threshold, elementary.log1p(elementary.exp(x * beta)) / beta)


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
    "pow": elementary.power,
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    # Nonlinearities, with the derivatives that torch gives operations of their own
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
    "leaky_relu": lambda x, slope=0.01: x.where(x > 0, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: grad.where(x > 0, grad * slope),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh": elementary.tanh,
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


def apply(zero: Value, name: str, operands: Sequence[Any], options: Mapping[str, Any], is_boolean: bool) -> Value:
    """One operation on values, Python numbers and Nones. `zero` is a vector of the working type."""

    def lifted(operand: Any) -> Any:
        return None if operand is None else zero.like(operand)

    if name == "pow" and not isinstance(operands[1], Value):
        return elementary.constant_power(lifted(operands[0]), operands[1])
    value = OPERATIONS[name](*map(lifted, operands), **{key: lifted(x) for key, x in options.items()})
    return zero.replace(value.differs(0), 1) if is_boolean else value
