"""Follows the channel axis through the operations that a model performs.

A convolution or a linear layer shows where the channels of its input and its output are. To learn where any other
operation puts them, it is repeated with that axis made longer. Axes here count from the end, where -1 is the last,
because broadcasting leaves such numbers as they are.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from divnorm._hooks.outputs import tensors_in
from divnorm._kernels.compat import pytree

# These operations have their channels on a fixed axis, in both their input and their output.
_FIXED_AXES = {
    **{f"{name}{rank}d": -1 - rank for name in ("conv", "conv_transpose") for rank in (1, 2, 3)},
    **dict.fromkeys(("linear", "bilinear", "multi_head_attention_forward", "scaled_dot_product_attention"), -1),
    **{f"{name}{suffix}": -1 for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for suffix in ("", "_cell")},
}
_EMBEDDINGS = {"embedding", "one_hot"}
_NORMS_OF_MAPS = {"batch_norm", "group_norm", "instance_norm"}
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"}
_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "einsum", "tensordot"}
# These can move axes without changing the shape. `x.T` and `x.mT` appear as `__get__`.
_PERMUTATIONS = {"permute", "transpose", "t", "swapaxes", "swapdims", "movedim", "moveaxis", "rot90", "__get__"}


def resolve_channel_axis(model: nn.Module, layer: nn.Module, rank: int, probed: int | None) -> int:
    """Return the axis of the channels in a layer's output `[frames, ...]`, which has `rank` axes.

    A mechanism's own settings come first, and then the axis that a trial run has `probed`. Where neither tells, the
    channels come first in a frame, except that a frame with two axes is `[tokens, channels]` unless the model has a
    `Conv1d`.
    """
    if rank < 3:
        return 1
    axis = declared_channel_axis(layer, rank) or probed
    if axis is not None:
        return axis % rank
    has_tokens = rank == 3 and not any(isinstance(module, nn.Conv1d) for module in model.modules())
    return 2 if has_tokens else 1


def declared_channel_axis(layer: nn.Module, rank: int) -> int | None:
    """Return the axis of `[frames, ...]` on which a mechanism's own settings put the channels.

    It is None for any other layer, and for a mechanism with neither `channels` nor a `channel_dim`.
    """
    if not hasattr(layer, "frame_axis") or (layer.channel_dim is None and layer.channels is None):
        return None
    axis: int = layer.frame_axis  # type: ignore[assignment]
    return axis % rank


@dataclass
class ChannelMark:
    """A note of which axis of a tensor holds its channels, made while a model is traced.

    Tensors that must have the same axis share one note, so that learning the axis of one settles it for all.
    """

    axis: int | None
    """The axis of the channels, or None while it is unknown."""
    step: int = 0
    """How many layers with weights had run when these channels were made."""
    tell_source: Callable[[int], None] | None = None
    """A function that passes the axis, once it is known, back to the tensor that these were computed from."""

    def learn(self, axis: int | None) -> None:
        """Record which axis holds the channels if that was unknown, and tell the tensor that this one came from."""
        if self.axis is None and axis is not None:
            self.axis = axis
            if self.tell_source is not None:
                self.tell_source(axis)


class ChannelTracer(TorchFunctionMode):
    """A `with` block that follows which axis holds the channels, in every tensor computed from the input `start`."""

    def __init__(self, start: Tensor, axis: int | None) -> None:
        super().__init__()
        self._marks = WeakIdKeyDictionary()
        self._marks[start] = ChannelMark(None if axis is None else axis % start.dim() - start.dim())
        self._steps = itertools.count(1)

    def mark_of(self, tensor: Tensor) -> ChannelMark:
        """Return the note of which axis holds a tensor's channels. Later operations may still fill that axis in."""
        return self._marks.get(tensor) or ChannelMark(None)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        result = function(*arguments, **options)
        sources = [tensor for tensor in tensors_in((arguments, options)) if tensor in self._marks]
        if sources:
            for index, output in enumerate(tensors_in(result)):
                if output not in self._marks and output.dim():
                    self._marks[output] = self._mark(
                        _AxisOperation(function, arguments, options, index), sources, output
                    )
        return result

    def _mark(self, operation: "_AxisOperation", sources: list[Tensor], output: Tensor) -> ChannelMark:
        """Work out which axis holds the channels in an operation's `output`, from what is known of its `sources`."""
        name = operation.name
        if sources[0].dim() > 1:
            self._marks[sources[0]].learn(operation.input_axis(sources[0].dim()))
        if name in _FIXED_AXES or name in _EMBEDDINGS:
            return ChannelMark(_FIXED_AXES.get(name, -1), next(self._steps))
        if name in _PRODUCTS and (axis := operation.axis_from_weights(output)) is not None:
            return ChannelMark(axis, next(self._steps))

        # Where two layouts meet, as in a residual sum after a layer that mixes tokens, the older one holds.
        source = min(sources, key=lambda x: (self._marks[x].axis is None, x.dim() < output.dim(), self._marks[x].step))
        mark: ChannelMark = self._marks[source]
        if source.shape == output.shape and name not in _PERMUTATIONS | _PRODUCTS:
            return mark
        known_axes = {id(x): self._marks[x].axis for x in sources if self._marks[x].axis is not None}

        def output_axis(source_axis: int) -> int | None:
            if name in _RESHAPES:
                return _axis_after_reshape(source.shape, output.shape, source_axis)
            axis = operation.axis_that_grows(known_axes | {id(source): source_axis}, output)
            return source_axis if axis is None and output.dim() >= source.dim() else axis

        def tell_source(axis: int) -> None:
            candidates = [candidate for candidate in range(1 - source.dim(), 0) if output_axis(candidate) == axis]
            if len(candidates) == 1:
                mark.learn(candidates[0])

        if mark.axis is None:
            return ChannelMark(None, mark.step, tell_source)
        return ChannelMark(output_axis(mark.axis), mark.step)


@dataclass
class _AxisOperation:
    """One call of a torch function, which can be repeated on arguments of other shapes."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    output_index: int
    """Which of the tensors in its result is meant."""

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    def input_axis(self, rank: int) -> int | None:
        """Return the axis on which the operation takes an input with `rank` axes to have channels, if it does."""
        if self.name in _NORMS_OF_MAPS:
            return 1 - rank
        if self.name in ("layer_norm", "rms_norm") and len(self.arguments) > 1 and len(self.arguments[1]) == 1:
            return -1
        return _FIXED_AXES.get(self.name)

    def axis_that_grows(self, argument_axes: dict[int, int], output: Tensor) -> int | None:
        """Repeat the operation with some arguments one longer on an axis, and return the output's axis that grows.

        `argument_axes` gives the axis to lengthen by each tensor's id. The result is None if the repeat tells nothing.
        """

        def lengthened(tensor: Tensor) -> Tensor:
            if id(tensor) not in argument_axes:
                return tensor
            shape = list(tensor.shape)
            shape[argument_axes[id(tensor)]] += 1
            return tensor.new_zeros(shape)

        if "out" in self.options:
            return None
        try:
            arguments, options = pytree.tree_map_only(Tensor, lengthened, (self.arguments, self.options))
            shape = tensors_in(self.function(*arguments, **options))[self.output_index].shape
        except (RuntimeError, ValueError, IndexError, AssertionError):  # It has weights for each channel, say.
            return None
        if len(shape) != output.dim():  # A lone channel was squeezed away.
            return None
        return next((axis for axis in range(-len(shape), 0) if shape[axis] != output.shape[axis]), None)

    def axis_from_weights(self, output: Tensor) -> int | None:
        """Return the axis of a matrix product's output whose length is set by a weight matrix, or None if none is.

        That axis holds the channels, as it does after a linear layer.
        """
        matrices = [x for x in tensors_in(self.arguments) if isinstance(x, nn.Parameter) and x.dim() == 2]
        axes = (self.axis_that_grows({id(matrix): axis}, output) for matrix in matrices for axis in (0, 1))
        return next((axis for axis in axes if axis is not None), None)


def _axis_after_reshape(before: tuple[int, ...], after: tuple[int, ...], axis: int) -> int | None:
    """Return the axis that steps from one channel to the next after a reshape. Of heads × width, that is the width."""
    if len(before) == 2 and before[axis] not in after:  # A vector becomes maps, and their next layer will tell.
        return None
    channel_stride = math.prod(before[axis:][1:])
    for candidate in range(-len(after), 0):
        stride = math.prod(after[candidate:][1:])
        if before[axis] == 1 and after[candidate] == 1 and stride == channel_stride:
            return candidate
        if before[axis] > 1 and stride <= channel_stride < stride * after[candidate]:
            return candidate
    return None
