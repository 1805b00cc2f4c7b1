"""What `adapt` checks of its copy of a model, on the example."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from divnorm._hooks import taps
from divnorm._hooks.isolation import is_torch_layer
from divnorm._hooks.layouts import Layout
from divnorm._hooks.outputs import activation, leaves_by_path, tensors_in
from divnorm._hooks.probing import Survey, hookable, rehearsing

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


def mixes_frames(model: nn.Module, survey: Survey, chosen: list[str], frame: Tensor) -> tuple[bool, bool]:
    """Return whether a frame's result depends on the rest of its batch, with dropout off and in training.

    In training, only modules of the user's own count, such as a hand-written batch norm. The chosen modules are
    compared as well as the output, since that of a deep network with random weights hardly depends on its input.
    """
    own = [module for module in model.modules() if not is_torch_layer(module)]
    alike, mixed = _batches(frame)
    run = partial(_middle_results, model, _opened_gains(model), survey, chosen)
    alone, mixed_in_training = run(alike, ()), run(mixed, own)
    if _agree(alone, mixed_in_training):  # the usual case, in which two runs answer for both modes
        return False, False
    # If it refuses these frames, running frame by frame is right for any model. In training it may just need targets.
    in_training = bool(own) and mixed_in_training is not None and not _agree(run(alike, own), mixed_in_training)
    return not own or not _agree(alone, run(mixed, ())), in_training


def _opened_gains(model: nn.Module) -> dict[str, Tensor]:
    """Return stand-ins for the weights that are still about zero. They hide a branch, which training will open."""
    return {
        name: torch.full_like(weights.detach(), 1 / weights[0].numel() if weights.dim() > 1 else 0.5)
        for name, weights in model.named_parameters()
        if weights.is_floating_point()
        and weights.numel()
        and "bias" not in name
        and weights.detach().abs().max() < 1e-3
    }


def _batches(frame: Tensor) -> tuple[Tensor, Tensor]:
    """Return two batches with the same frame in the middle, and no values but those that the model is likely to take.

    That frame has a narrow range, so that its neighbours in the second batch change the largest and smallest values.
    """
    if frame.is_floating_point():
        generator = torch.Generator().manual_seed(_UNUSUAL_SEED)
        noise, other = torch.rand(2, *frame.shape, dtype=frame.dtype, device="cpu", generator=generator).to(
            frame.device
        )
        middle = (frame + noise + 1) / 4
    else:
        other = (frame == 0).to(frame.dtype)
        middle = frame if frame.dtype == torch.bool else (frame.long() // 2).to(frame.dtype)
    return torch.stack([middle] * 3), torch.stack([frame, middle, other])


def _middle_results(
    model: nn.Module,
    gains: dict[str, Tensor],
    survey: Survey,
    chosen: list[str],
    batch: Tensor,
    training: Sequence[nn.Module],
) -> dict[Any, Tensor] | None:
    """Return the activations and the outputs for the second of three frames, or None if the model raises."""
    results: dict[Any, Tensor] = {}
    calls = dict.fromkeys(chosen, 0)

    def keep(key: Any, leaf: Any, layout: Layout | None) -> None:
        if layout is not None and layout.batch_axis is not None and _has_shape(leaf, layout.for_three):
            results[key] = leaf.select(layout.batch_axis, 1).clone()

    def watch(name: str, output: Any) -> None:
        calls[name] += 1
        keep((name, calls[name]), activation(output), survey.layers[name].get(calls[name]))

    def watcher(name: str, *_: Any) -> Callable[[Any], None]:
        return partial(watch, name)

    probes = [taps.Tap(model.get_submodule(x), probe=partial(watcher, x)) for x in chosen]
    try:
        with rehearsing(model, batch.device, probes, training):
            output = torch.func.functional_call(model, gains, batch.clone()) if gains else model(batch.clone())
    except Exception:
        return None
    for path, leaf in leaves_by_path(output).items():
        keep(path, leaf, survey.outputs.get(path))
    return results


def _agree(first: dict[Any, Tensor] | None, second: dict[Any, Tensor] | None) -> bool:
    if first is None or second is None or first.keys() != second.keys():
        return False
    return all(_are_close(first[key], second[key]) for key in first)


def _has_shape(leaf: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(leaf, Tensor) and leaf.shape == shape


def _are_close(found: Any, expected: Any) -> bool:
    """Allow for sums in another order: half of the digits must agree, relative to the largest number."""
    if not isinstance(expected, Tensor) or not _has_shape(found, expected.shape) or found.dtype != expected.dtype:
        return False
    if (is_equal := torch.equal(found, expected)) or not expected.is_floating_point():
        return is_equal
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
