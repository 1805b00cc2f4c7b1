"""Helpers for `torch.compile`. They have their own module because their decorators load torch's compiler."""

from collections.abc import Callable
from typing import Any

import torch

from divnorm._kernels import compat


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def needs_one_graph() -> bool:
    """Return whether `torch.compile` has `fullgraph=True` or is exporting, so that mechanisms cannot use kernels."""
    return compat.compiles_one_graph()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call_eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Break the compiler's graph, and call a function without compiling it."""
    return function(*arguments)
