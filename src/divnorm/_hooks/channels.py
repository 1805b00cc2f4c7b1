"""Follows the axis of the channels through the operations that a model performs.

A convolution or a linear layer says where the channels of its input and its output are. To learn where any other
operation puts them, it is repeated with that axis made longer.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from divnorm._hooks.outputs import map_tensors, tensors_in

_WEIGHTED = {
    **{f"conv{kind}{rank}d": -1 - rank for kind in ("", "_transpose") for rank in (1, 2, 3)},
    **dict.fromkeys(("linear", "bilinear", "multi_head_attention_forward", "scaled_dot_product_attention"), -1),
    **{f"{kind}{cell}": -1 for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")},
}
_EMBEDDINGS = {"embedding", "one_hot"}
_NORMS_OF_MAPS = {"batch_norm", "group_norm", "instance_norm"}
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"}
_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "einsum", "tensordot"}
# These can move axes without changing the shape. `__get__` is that of `x.T` and `x.mT`.
_PERMUTATIONS = {"permute", "transpose", "t", "swapaxes", "swapdims", "movedim", "moveaxis", "rot90", "__get__"}


@dataclass
class Mark:
    """Shared by the tensors that have their channels on the same axis, so that a later operation can tell of all."""

    axis: int | None
    """From -1 for the last, which broadcasting leaves as it is."""
    age: int = 0
    tell_source: Callable[[int], None] | None = None
    """Passes the axis back to the tensor that these were made from, once it is known."""

    def learn(self, axis: int | None) -> None:
        if self.axis is None and axis is not None:
            self.axis = axis
            if self.tell_source is not None:
                self.tell_source(axis)


class ChannelTracer(TorchFunctionMode):
    """Within the block, marks each tensor that is computed from `start`."""

    def __init__(self, start: Tensor, axis: int | None) -> None:
        super().__init__()
        self._marks = WeakIdKeyDictionary()
        self._marks[start] = Mark(None if axis is None else axis % start.dim() - start.dim())
        self._ages = itertools.count(1)

    def mark_of(self, tensor: Tensor) -> Mark:
        return self._marks.get(tensor) or Mark(None)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        result = function(*arguments, **options)
        sources = [x for x in tensors_in((arguments, options)) if x in self._marks]
        for place, output in enumerate(tensors_in(result) if sources else ()):
            if output not in self._marks and output.dim():
                self._marks[output] = self._mark(_Call(function, arguments, options, place), sources, output)
        return result

    def _mark(self, call: "_Call", sources: list[Tensor], output: Tensor) -> Mark:
        name, first = getattr(call.function, "__name__", ""), self._marks[sources[0]]
        if sources[0].dim() > 1:
            first.learn(_expected_axis(name, sources[0], call.arguments))
        if name in _WEIGHTED or name in _EMBEDDINGS:
            return Mark(_WEIGHTED.get(name, -1), next(self._ages))
        if name in _PRODUCTS and (made := call.axis_of_weights(output)) is not None:
            return Mark(made, next(self._ages))

        # Where two layouts meet, as in a residual sum after a layer that mixes tokens, the older one holds.
        source = min(sources, key=lambda x: (self._marks[x].axis is None, x.dim() < output.dim(), self._marks[x].age))
        mark: Mark = self._marks[source]
        if source.shape == output.shape and name not in _PERMUTATIONS | _PRODUCTS:
            return mark
        alike = [x for x in sources if x is source or self._marks[x].axis is not None]

        def follow(axis: int) -> int | None:
            if name in _RESHAPES:
                return _axis_after_reshape(source.shape, output.shape, axis)
            found = call.axis_that_follows({id(x): axis if x is source else self._marks[x].axis for x in alike}, output)
            return axis if found is None and output.dim() >= source.dim() else found

        def tell_source(axis: int) -> None:
            candidates = [own for own in range(1 - source.dim(), 0) if follow(own) == axis]
            mark.learn(candidates[0] if len(candidates) == 1 else None)

        if mark.axis is None:
            return Mark(None, mark.age, tell_source)
        return Mark(follow(mark.axis), mark.age)


@dataclass
class _Call:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    place: int
    """Which of the tensors in its result is meant."""

    def axis_that_follows(self, longer: dict[int, int], output: Tensor) -> int | None:
        """Return the axis of the output that grows when these axes of the arguments do, which are given by id."""

        def lengthened(x: Tensor) -> Tensor:
            shape = list(x.shape)
            if id(x) in longer:
                shape[longer[id(x)]] += 1
            return x.new_zeros(shape) if id(x) in longer else x

        if "out" in self.options:
            return None
        try:
            result = self.function(*map_tensors(lengthened, self.arguments), **map_tensors(lengthened, self.options))
            shape = tensors_in(result)[self.place].shape
        except (RuntimeError, ValueError, IndexError, AssertionError):  # it has weights for each channel, say
            return None
        if len(shape) != output.dim():  # a lone channel was squeezed away
            return None
        return next((axis for axis in range(-len(shape), 0) if shape[axis] != output.shape[axis]), None)

    def axis_of_weights(self, output: Tensor) -> int | None:
        """Return the axis of a product that comes from a matrix of weights alone."""
        return next((axis for axis in self._axes_of_weights(output) if axis is not None), None)

    def _axes_of_weights(self, output: Tensor) -> Iterator[int | None]:
        for weights in tensors_in(self.arguments):
            if isinstance(weights, nn.Parameter) and weights.dim() == 2:
                yield from (self.axis_that_follows({id(weights): axis}, output) for axis in (0, 1))


def _expected_axis(name: str, given: Tensor, arguments: tuple[Any, ...]) -> int | None:
    """Return the axis on which an operation takes its input to have channels, if it does."""
    if name in _NORMS_OF_MAPS:
        return 1 - given.dim()
    if name in ("layer_norm", "rms_norm") and len(arguments) > 1 and len(arguments[1]) == 1:
        return -1
    return _WEIGHTED.get(name)


def _axis_after_reshape(before: tuple[int, ...], after: tuple[int, ...], axis: int) -> int | None:
    """Return the axis that steps from one channel to the next. Of heads × width, that is the width."""
    if len(before) == 2 and before[axis] not in after:  # a vector becomes maps, whose next layer will tell
        return None
    step = math.prod(before[axis:][1:])
    for own in range(-len(after), 0):
        own_step = math.prod(after[own:][1:])
        if before[axis] == 1 and (after[own], own_step) == (1, step):
            return own
        if before[axis] > 1 and own_step <= step < own_step * after[own]:
            return own
    return None
