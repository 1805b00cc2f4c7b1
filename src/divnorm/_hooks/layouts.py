"""Where a module's output has its batch and its channels. `probing` finds that out."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn


@dataclass(frozen=True)
class Layout:
    """That of one tensor: the activation of one call of a module, or a part of a model's output."""

    for_two: tuple[int, ...]
    """Its shape when the model gets two frames."""
    for_three: tuple[int, ...]
    channels_from_end: int | None = None
    """The axis of its channels, from -1 for the last, or None if nothing tells."""
    in_place: bool = False
    """Whether the module writes to its input, and returns that."""
    skips_hooks: bool = False
    """Whether the model calls the module's `forward` directly."""

    @cached_property
    def batch_axis(self) -> int | None:
        """Return the one axis whose length follows the number of frames, if there is one."""
        if len(self.for_two) != len(self.for_three):
            return None
        lengths = list(zip(self.for_two, self.for_three, strict=True))
        changed = [axis for axis, (two, three) in enumerate(lengths) if two != three]
        return changed[0] if len(changed) == 1 and lengths[changed[0]] == (2, 3) else None

    @cached_property
    def channel_axis(self) -> int | None:
        """Return the axis of the channels once the batch is first, or None if nothing tells."""
        if self.channels_from_end is None or self.batch_axis is None:
            return None
        axis = len(self.for_two) + self.channels_from_end
        return None if axis == self.batch_axis else axis + (axis < self.batch_axis)

    def frame(self, name: str) -> tuple[int, ...]:
        """Return the shape without the batch axis."""
        axis = self._known_batch_axis(name)
        return self.for_two[:axis] + self.for_two[axis + 1 :]

    def rows(self, tensor: Tensor, count: int, name: str) -> Tensor:
        """Return the tensor for `count` frames as [frames, ...]."""
        axis = self._known_batch_axis(name)
        if self._is_squeezed(tensor, count):
            tensor = tensor.unsqueeze(axis)
        if (axis and tensor.dim() != len(self.for_two)) or tensor.shape[axis : axis + 1] != (count,):
            raise ValueError(
                f"{name} gave shape {list(tensor.shape)} for {count} frames, and {list(self.for_two)} for two when "
                f"it was probed, so its axis {axis} is no longer the batch. Its layout must not depend on the input."
            )
        return tensor.movedim(axis, 0) if axis else tensor

    def restored(self, rows: Tensor, like: Tensor) -> Tensor:
        """Undo `rows`, which was given `like`."""
        if self._is_squeezed(like, len(rows)):
            rows = rows[0]
        elif self.batch_axis:
            rows = rows.movedim(0, self.batch_axis)
        return rows.contiguous() if like.is_contiguous() else rows  # the model may call view()

    def _is_squeezed(self, tensor: Tensor, count: int) -> bool:
        return count == 1 and tensor.dim() == len(self.for_two) - 1

    def _known_batch_axis(self, name: str) -> int:
        if self.batch_axis is None:
            raise ValueError(
                f"{name} has no axis that is the batch alone: its output has shape {list(self.for_two)} for two "
                f"frames, and {list(self.for_three)} for three. Choose another module."
            )
        return self.batch_axis


def channel_axis(model: nn.Module, layer: nn.Module, rank: int, probed: int | None) -> int:
    """Return the axis of the channels in a layer's [frames, ...], which has `rank` axes.

    A mechanism's own settings come first, and then what was probed. Where neither tells, the channels come first,
    except that frames with two axes are [tokens, channels] unless the model has a Conv1d.
    """
    if rank < 3:
        return 1
    if (own := declared_channel_axis(layer, rank) or probed) is not None:
        return own % rank
    is_tokens = rank == 3 and not any(isinstance(part, nn.Conv1d) for part in model.modules())
    return 2 if is_tokens else 1


def declared_channel_axis(layer: nn.Module, rank: int) -> int | None:
    """Return the axis in [frames, ...] that a mechanism takes for its channels, if it has said or needs one."""
    if not hasattr(layer, "frame_axis") or (layer.channel_dim is None and layer.channels is None):
        return None
    axis: int = layer.frame_axis  # type: ignore[assignment]
    return axis % rank
