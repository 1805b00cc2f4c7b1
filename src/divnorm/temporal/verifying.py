"""What `adapt` checks of its copy of a model, on the example."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from divnorm.temporal import taps
from divnorm.temporal.isolation import is_torch_layer
from divnorm.temporal.layouts import Layout
from divnorm.temporal.outputs import leaves_by_path, tensors_in
from divnorm.temporal.probing import hookable, rehearsing

_SHARING = (
    "The model reaches it in a way that copying cannot follow, such as a global variable in a class's method, or a "
    "__deepcopy__ of its own. Make it use its own attributes."
)


def check_shares_nothing(original: nn.Module, twin: nn.Module) -> None:
    own = {id(x) for x in (*twin.modules(), *twin.parameters(), *twin.buffers())}
    for name, part in (*original.named_modules(), *original.named_parameters(), *original.named_buffers()):
        if id(part) in own:
            raise ValueError(f"A copy of the model shares {name or 'its outermost module'} with it. {_SHARING}")


def check_equals_original(
    original: nn.Module, twin: nn.Module, computed: list[Tensor], rows: Tensor, probes: list[taps.Tap]
) -> Any:
    """Run the copy under some probes, and return its output if it used only its own parts and equals the original.

    `computed` holds the copy's tensors that were derived from the original's weights.
    """
    forbidden = {
        id(x): f"A copy of the model still uses the original's {name}. {_SHARING}"
        for name, x in (*original.named_parameters(), *original.named_buffers())
    }
    for tensor in computed:
        forbidden[id(tensor)] = (
            f"The model uses a tensor of shape {list(tensor.shape)} that it computed earlier, with gradients, and "
            "kept. A copy would not train through it. Compute it in forward, or detach it."
        )
    alarms = [taps.Tap(x, probe=partial(_refuse_call, name)) for name, x in hookable(original).items()]
    with rehearsing(twin, rows.device, [*alarms, *probes]), _Forbidding(forbidden):
        output = twin(rows.clone())
    if any(isinstance(x, nn.modules.lazy.LazyModuleMixin) for x in original.modules()):
        return output  # the original has no weights yet, and running it would make them

    # Under the same hooks, torch's attention layers take the same path.
    with rehearsing(original, rows.device, [taps.Tap(x) for x in hookable(original).values()]), _Forbidding({}):
        expected = leaves_by_path(original(rows.clone()))
    found = leaves_by_path(output)
    for path in {**expected, **found}:
        pair = found.get(path), expected.get(path)
        if any(isinstance(x, Tensor) for x in pair) and not _are_close(*pair):
            raise ValueError(
                f"With adaptation off, a copy of the model does not give the original's output{path} for the example. "
                "The model may keep something outside its attributes, or draw noise from a source of its own. "
                "Make copy.deepcopy(model) behave like the model."
            )
    return output


def mixes_frames(model: nn.Module, layouts: dict[str, Layout], rows: Tensor, other: Tensor, output: Any) -> bool:
    """Return whether a frame's result depends on the rest of its batch, given the `output` for three equal `rows`."""
    try:
        with rehearsing(model, rows.device, []):
            among_others = model(torch.stack([other, rows[1], other]))
    except Exception:  # it refuses the other frame, and running frame by frame is right for any model
        return True
    return _middle_differs(layouts, output, among_others)


def mixes_frames_in_training(model: nn.Module, layouts: dict[str, Layout], rows: Tensor, other: Tensor) -> bool:
    """Return whether a module of the user's own does so in training, as a hand-written batch norm would."""
    own = [module for module in model.modules() if not is_torch_layer(module)]

    def run(batch: Tensor) -> Any:
        with rehearsing(model, rows.device, [], training=own):
            return model(batch)

    try:
        return bool(own) and _middle_differs(layouts, run(rows.clone()), run(torch.stack([other, rows[1], other])))
    except Exception:  # in training it may need targets, which the example lacks
        return False


def _middle_differs(layouts: dict[str, Layout], first: Any, second: Any) -> bool:
    pairs = leaves_by_path(first), leaves_by_path(second)
    return any(
        not _are_close(*(leaves[path].select(layout.batch_axis, 1) for leaves in pairs))
        for path, layout in layouts.items()
        if layout.batch_axis is not None and all(_has_shape(leaves.get(path), layout.for_three) for leaves in pairs)
    )


def _has_shape(leaf: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(leaf, Tensor) and leaf.shape == shape


def _are_close(found: Any, expected: Any) -> bool:
    """Allow for sums in another order: half of the digits must agree, relative to the largest number."""
    if not isinstance(expected, Tensor) or not _has_shape(found, expected.shape) or found.dtype != expected.dtype:
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(found, expected)
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, 0, torch.finfo(expected.dtype).eps ** 0.5 * largest, equal_nan=True)


def _refuse_call(name: str, *_: Any) -> NoReturn:
    raise ValueError(f"A copy of the model still calls the original's {name or 'outermost module'}. {_SHARING}")


class _Forbidding(TorchFunctionMode):
    """Raises the given message if a tensor with that id goes into a computation."""

    def __init__(self, messages: dict[int, str]) -> None:
        super().__init__()
        self._messages = messages

    def __torch_function__(
        self, function: Callable[..., Any], types: Iterable[type], arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        for tensor in tensors_in((arguments, options)):
            if id(tensor) in self._messages and tensors_in(result):
                raise ValueError(self._messages[id(tensor)])
        return result
