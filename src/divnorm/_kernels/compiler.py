"""Imported only under `torch.compile`, because these decorators load torch's compiler."""

from collections.abc import Callable
from typing import Any

import torch

from divnorm._kernels import compat


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def needs_one_graph() -> bool:
    """Whether this is `fullgraph=True` or an export, where only the plain loop will do."""
    return compat.compiles_one_graph()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
