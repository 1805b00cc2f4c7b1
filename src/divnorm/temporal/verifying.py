"""What `adapt` checks of its copy of a model, on the example."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from divnorm._hooks import taps
from divnorm._hooks.outputs import leaves_by_path, tensors_in
from divnorm._hooks.probing import _are_close, detect_batch_mixing, hookable, rehearsing

_UNUSUAL_SEED = 918_273  # the example may itself be noise from seed 0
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
) -> None:
    """Run the copy under some probes. It must use only its own parts, and give what the original gives.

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
        return  # the original has no weights yet, and running it would make them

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


mixes_frames = detect_batch_mixing  # SHIM
