"""The modified Bessel function of the second kind, at whole and half orders, without overflow."""

import math
from typing import Any

import torch
from torch import Tensor


def scaled_log_k(order: float, x: Tensor) -> tuple[Tensor, Tensor]:
    """log(K(x) exp(x)) at an order of -1/2, 0, 1/2, 1 and so on, and K at the next order over K at this one.

    The ratio obeys a recurrence that is stable upwards, so K itself is never formed.
    """
    if order % 1:
        start, log_k, ratio = -0.5, 0.5 * (math.pi / 2 / x).log(), torch.ones_like(x)
    else:
        k0, k1 = _ScaledK0K1.apply(x)
        start, log_k, ratio = 0.0, k0.log(), k1 / k0
    inverse = 2 / x
    for step in range(1, round(order - start) + 1):
        log_k, ratio = log_k + ratio.log(), ratio.reciprocal().add(inverse, alpha=start + step)
    return log_k, ratio


class _ScaledK0K1(torch.autograd.Function):
    """Torch has these two, but not their derivatives."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        k0, k1 = torch.special.scaled_modified_bessel_k0(x), torch.special.scaled_modified_bessel_k1(x)
        ctx.save_for_backward(x, k0, k1)
        return k0, k1

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        x, k0, k1 = ctx.saved_tensors
        return gradients[0] * (k0 - k1) + gradients[1] * (k1 - k0 - k1 / x)
