"""A list of square matrices that a module holds as buffers."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn


class Blocks(nn.Module):
    """They hold NaN until they are assigned, and are read in float64 whatever the module was cast to."""

    def __init__(self, sizes: Iterable[int]) -> None:
        super().__init__()
        for number, size in enumerate(sizes):
            self.register_buffer(str(number), torch.full((size, size), math.nan, dtype=torch.float64))

    def __iter__(self) -> Iterator[Tensor]:
        return (matrix.double() for matrix in self.buffers(recurse=False))

    def __getitem__(self, number: int) -> Tensor:
        return [*self][number]

    def assign(self, matrices: Iterable[Tensor]) -> None:
        for (name, old), new in zip(list(self.named_buffers()), list(matrices), strict=True):
            setattr(self, name, new.detach().to(old.device, torch.float64, copy=True).contiguous())
