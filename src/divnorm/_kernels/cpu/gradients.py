"""What the CPU's backward kernels are given, and how their parameters' gradients are gathered."""

from collections.abc import Sequence

import torch
from torch import Tensor

from divnorm._kernels import simd


def output_gradients(
    gradients: Sequence[Tensor | None], like: Tensor, response_shape: Sequence[int]
) -> dict[str, Tensor | None]:
    """As a kernel's arguments."""
    response_grad, final_grad = gradients[:2]
    return {
        "response_grad": like.new_zeros(response_shape) if response_grad is None else simd.dense(response_grad),
        "final_grad": None if final_grad is None else simd.dense(final_grad),
    }


class ParameterSums:
    """Zeros in float64 for each share to add to: one for each output, or if `uniform` for each lane."""

    def __init__(self, parameters: Tensor, shares: int, output: Sequence[int], uniform: bool) -> None:
        self.parameters, self.uniform = parameters, uniform
        spread = (simd.lanes_of(parameters.dtype),) if uniform else output
        self.cells = parameters.new_zeros(shares, len(parameters), *spread, dtype=torch.float64)

    def gradient(self) -> Tensor:
        shape = self.parameters.shape
        total = self.cells.sum((0, 2)).view(shape) if self.uniform else self.cells.sum_to_size(shape)
        return total.to(self.parameters.dtype)
