"""A list of square matrices that a module holds as buffers."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn


class Blocks(nn.Module):
    """They start as identities, and are read in float64 whatever the module was cast to."""

    def __init__(self, sizes: Iterable[int]) -> None:
        super().__init__()
        for number, size in enumerate(sizes):
            self.register_buffer(str(number), torch.eye(size, dtype=torch.float64))

    def __iter__(self) -> Iterator[Tensor]:
        return (matrix.double() for matrix in self.buffers(recurse=False))

    def __getitem__(self, number: int) -> Tensor:
        return [*self][number]

    def assign(self, matrices: Iterable[Tensor]) -> None:
        for old, new in zip(self.buffers(), list(matrices), strict=True):
            old.copy_(new.detach())
