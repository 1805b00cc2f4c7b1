"""A module's output may be a tuple or a dict. Its *activation* is the first floating-point tensor in it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from divnorm._kernels.compat import pytree


def activation(output: Any) -> Tensor:
    leaves = pytree.tree_flatten(output)[0]
    return leaves[_place(leaves, output)]


def change_activation(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(output, Tensor):
        return change(output)
    leaves, structure = pytree.tree_flatten(output)
    place = _place(leaves, output)
    leaves[place] = change(leaves[place])
    return pytree.tree_unflatten(leaves, structure)


def has_axes(output: Any) -> bool:
    return isinstance(output, Tensor) and output.dim() > 0


def last_frame(output: Any) -> Any:
    return pytree.tree_map(lambda x: x[:, -1] if has_axes(x) else x, output)


def tensors_in(output: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)]


def map_tensors(change: Callable[[Tensor], Tensor], output: Any) -> Any:
    return pytree.tree_map_only(Tensor, change, output)


def map_leaves(change: Callable[..., Any], *outputs: Any) -> Any:
    return pytree.tree_map(change, *outputs)


def leaves_by_path(output: Any) -> dict[str, Any]:
    """Return the parts of an output, each under a path such as "[1]['logits']". A lone tensor has the path ""."""
    return dict(_with_paths(output, ""))


def map_with_paths(change: Callable[[str, Any], Any], output: Any) -> Any:
    if isinstance(output, Tensor):
        return change("", output)
    return pytree.tree_unflatten([change(*x) for x in _with_paths(output, "")], pytree.tree_structure(output))


def _with_paths(output: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Torch's own paths do not cover the containers that libraries register, such as transformers' outputs."""
    if isinstance(output, Tensor) or pytree.tree_is_leaf(output):
        yield path, output
        return
    parts = pytree.tree_leaves(output, is_leaf=lambda x: x is not output)
    for key, part in zip(output if isinstance(output, Mapping) else range(len(parts)), parts, strict=True):
        yield from _with_paths(part, f"{path}[{key!r}]")


def _place(leaves: list[Any], output: Any) -> int:
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            return place
    raise TypeError(f"Expected floating-point tensors, alone or in tuples and dicts, not a {type(output).__name__}.")
