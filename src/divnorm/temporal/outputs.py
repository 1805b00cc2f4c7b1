"""A module's output may be a tuple or a dict. Its *activation* is the first floating-point tensor in it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten


def activation(output: Any) -> Tensor:
    leaves = tree_flatten(output)[0]
    return leaves[_place(leaves, output)]


def change_activation(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(output, Tensor):
        return change(output)
    leaves, structure = tree_flatten(output)
    place = _place(leaves, output)
    leaves[place] = change(leaves[place])
    return tree_unflatten(leaves, structure)


def has_axes(output: Any) -> bool:
    return isinstance(output, Tensor) and output.dim() > 0


def last_frame(output: Any) -> Any:
    return tree_map(lambda x: x[:, -1] if has_axes(x) else x, output)


def _place(leaves: list[Any], output: Any) -> int:
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            return place
    raise TypeError(f"Expected floating-point tensors, alone or in tuples and dicts, not a {type(output).__name__}.")
