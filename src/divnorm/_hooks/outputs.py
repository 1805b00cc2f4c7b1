"""Finds the tensors in a module's output, which may be nested in tuples and dicts, and describes their axes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from divnorm._kernels.compat import pytree


@dataclass(frozen=True)
class Layout:
    """Which axes of a layer's or a model's output tensor are the batch and the channels, as two trial runs showed."""

    shape_for_two: tuple[int, ...]
    """The tensor's shape when the model gets two frames."""
    shape_for_three: tuple[int, ...]
    """The tensor's shape when the model gets three frames."""
    channels_from_end: int | None = None
    """The axis of the channels, where -1 is the last, or None if it is unknown."""
    in_place: bool = False
    """Whether the module writes to its input, and returns that."""
    skips_hooks: bool = False
    """Whether the model calls the module's `forward` directly."""

    @cached_property
    def batch_axis(self) -> int | None:
        """Return the one axis whose length follows the number of frames, or None if there is no such axis."""
        if len(self.shape_for_two) != len(self.shape_for_three):
            return None
        lengths = list(zip(self.shape_for_two, self.shape_for_three, strict=True))
        changed = [axis for axis, (two, three) in enumerate(lengths) if two != three]
        return changed[0] if len(changed) == 1 and lengths[changed[0]] == (2, 3) else None

    @cached_property
    def channel_axis(self) -> int | None:
        """Return the axis of the channels once the batch has been moved first, or None if it is unknown."""
        if self.channels_from_end is None or self.batch_axis is None:
            return None
        axis = len(self.shape_for_two) + self.channels_from_end
        if axis == self.batch_axis:
            return None
        return axis + 1 if axis < self.batch_axis else axis

    def frame_shape(self, name: str) -> tuple[int, ...]:
        """Return the tensor's shape without its batch axis. An error calls the tensor by `name`."""
        axis = self._checked_batch_axis(name)
        return self.shape_for_two[:axis] + self.shape_for_two[axis + 1 :]

    def rows(self, tensor: Tensor, count: int, name: str) -> Tensor:
        """Move the batch axis of a layer's output `tensor` first, which gives `[count, ...]`.

        An error, which calls the layer by `name`, is raised if that axis does not hold `count` frames.
        """
        axis = self._checked_batch_axis(name)
        if self._is_squeezed(tensor, count):
            tensor = tensor.unsqueeze(axis)
        if (axis and tensor.dim() != len(self.shape_for_two)) or tensor.shape[axis : axis + 1] != (count,):
            raise ValueError(
                f"{name} gave shape {list(tensor.shape)} for {count} frames, and {list(self.shape_for_two)} for two "
                f"when it was probed, so its axis {axis} is no longer the batch. Its layout must not depend on the "
                "input."
            )
        return tensor.movedim(axis, 0) if axis else tensor

    def restore(self, rows: Tensor, original: Tensor) -> Tensor:
        """Move the first axis of `rows` back to where the layer's `original` output has its batch axis.

        The axis is dropped if that output has none, because the model squeezed a batch of one.
        """
        if self._is_squeezed(original, len(rows)):
            rows = rows[0]
        elif self.batch_axis:
            rows = rows.movedim(0, self.batch_axis)
        return rows.contiguous() if original.is_contiguous() else rows  # The model may call view().

    def _is_squeezed(self, tensor: Tensor, count: int) -> bool:
        """Return whether the tensor has lost a batch axis of length 1, as it does to `squeeze()`."""
        return count == 1 and tensor.dim() == len(self.shape_for_two) - 1

    def _checked_batch_axis(self, name: str) -> int:
        """Return the batch axis, or raise an error that calls the tensor by `name` if it has none."""
        if self.batch_axis is None:
            raise ValueError(
                f"{name} has no axis that is the batch alone: its output has shape {list(self.shape_for_two)} for two "
                f"frames, and {list(self.shape_for_three)} for three. Choose another module."
            )
        return self.batch_axis


def activation(output: Any) -> Tensor:
    """Return the first floating-point tensor in a module's output."""
    leaves = pytree.tree_leaves(output)
    return leaves[_activation_index(leaves, output)]


def change_activation(output: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return a module's output with a function applied to its first floating-point tensor."""
    if isinstance(output, Tensor):
        return function(output)
    leaves, structure = pytree.tree_flatten(output)
    index = _activation_index(leaves, output)
    leaves[index] = function(leaves[index])
    return pytree.tree_unflatten(leaves, structure)


def _activation_index(leaves: list[Any], output: Any) -> int:
    """Return the index of the first floating-point tensor among the leaves of an output."""
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            return index
    raise TypeError(f"Expected floating-point tensors, alone or in tuples and dicts, not a {type(output).__name__}.")


def has_axes(value: Any) -> bool:
    """Return whether a value is a tensor with at least one axis."""
    return isinstance(value, Tensor) and value.dim() > 0


def last_frame(output: Any) -> Any:
    """Return an output with only the last frame of each of its tensors `[batch, time, ...]`."""
    return pytree.tree_map(lambda leaf: leaf[:, -1] if has_axes(leaf) else leaf, output)


def tensors_in(output: Any) -> list[Tensor]:
    """Return all the tensors in a nested output, in order."""
    return [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)]


def leaves_by_path(output: Any, path: str = "") -> dict[str, Any]:
    """Return the parts of an output, each under a path such as `[1]['logits']`. A lone tensor has the empty path."""
    if isinstance(output, Tensor) or pytree.tree_is_leaf(output):
        return {path: output}
    # Torch's own paths do not cover the containers that libraries register, such as transformers' outputs.
    parts = pytree.tree_leaves(output, is_leaf=lambda part: part is not output)
    keys = output if isinstance(output, Mapping) else range(len(parts))
    leaves: dict[str, Any] = {}
    for key, part in zip(keys, parts, strict=True):
        leaves |= leaves_by_path(part, f"{path}[{key!r}]")
    return leaves


def replace_leaves(output: Any, leaves: list[Any]) -> Any:
    """Return a nested output with new leaves in place of its own, in order."""
    return leaves[0] if isinstance(output, Tensor) else pytree.tree_unflatten(leaves, pytree.tree_structure(output))
