"""`dn.adapt`: learns from an example where a model's activations are, and gives each a mechanism."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from divnorm.temporal import layouts
from divnorm.temporal.adapted import Adapted, Site, SiteHooks, check_positive, visiting
from divnorm.temporal.base import Temporal, check_sequence, evaluating, uncompiled
from divnorm.temporal.mechanism import Mechanism
from divnorm.temporal.names import matching

Choice = str | type[nn.Module]

_NEVER_NEGATIVE = (nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Softplus, nn.Hardsigmoid)


class _Seen(NamedTuple):
    shape: torch.Size
    lowest: Tensor


def adapt(
    model: nn.Module,
    mechanism: Mechanism | Callable[..., Mechanism],
    *,
    after: Choice | Iterable[Choice] = nn.ReLU,
    example: Tensor,
    rectify: bool | None = None,
) -> Adapted:
    """A copy of a model for images that takes [batch, time, ...], and adapts after some of its modules.

    Args:
        mechanism: Each call of each chosen module gets a copy of this one. Or a class or function, which is called
            with `channels=` for each, to give every channel its own parameters.
        after: Module types, names, or patterns with `*`.
        example: A sequence, [batch, time, ...]. The model is run on its first frame to find the calls.
        rectify: What to do with negative activations: False keeps their sign, and True sets them to zero.
            By default they are an error.
    """
    if not isinstance(model, nn.Module) or any(isinstance(part, Temporal) for part in model.modules()):
        raise TypeError("dn.adapt takes a torch module for single frames, with no mechanism or dn.Sequential in it.")
    check_sequence(example)
    model = copy.deepcopy(uncompiled(model))
    chosen = _chosen(model, after)
    hooks = {name: SiteHooks(name).attach(module) for name, module in chosen.items()}
    with layouts.watching_layouts(model) as found:
        pair = _rehearse(model, example, 2)
    triple = _rehearse(model, example, 3)
    for module, is_last in found.items():
        setattr(module, layouts.NOTE, is_last)
    if not pair:
        raise ValueError(f"None of {', '.join([*chosen][:5])} ran for the example. Choose modules that do.")

    calls, sites, mechanisms = Counter(name for name, _ in pair), {}, []
    for name in chosen.keys() - calls.keys():
        if name in ([after] if isinstance(after, str | type) else after):
            raise ValueError(f"{name} did not run for the example, so there is nothing to adapt. Leave it out.")
        for handle in hooks[name]:
            handle.remove()
    for (name, call), seen in pair.items():
        label = f"{name}#{call}" if calls[name] > 1 else name
        axis = _batch_axis(label, seen.shape, triple.get((name, call), seen).shape)
        frame = seen.shape[:axis] + seen.shape[axis + 1 :]
        is_last = len(frame) > 1 and layouts.has_channels_last(model, chosen[name], len(frame))
        own = _mechanism_for(label, mechanism, frame, -1 if is_last else 2).to(seen.lowest.device)
        if rectify is not None:
            own.rectify = rectify
        is_checked = rectify is None and own.rectify and type(chosen[name]) not in _NEVER_NEGATIVE
        if is_checked:
            check_positive(label, seen.lowest)
        sites[name, call] = Site(label, axis, is_checked)
        mechanisms.append(own)
    growth = max(seen.shape.numel() for seen in pair.values()) / (2 * example[0, 0].numel())
    return Adapted(model, sites, mechanisms, example.dim(), growth)


def _chosen(model: nn.Module, after: Choice | Iterable[Choice]) -> dict[str, nn.Module]:
    """By the first name of each, since a module that has several is still one."""
    modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    modules = modules or {"output": model}
    picked: set[nn.Module] = set()
    for choice in [after] if isinstance(after, str | type | nn.Module) else after:
        if isinstance(choice, str):
            picked.update(modules[name] for name in matching(choice, modules))
        elif not isinstance(choice, type):
            raise TypeError(f"after takes module types, such as nn.ReLU, and names, not {choice!r}.")
        elif found := [module for module in modules.values() if isinstance(module, choice)]:
            picked.update(found)
        else:
            types = Counter(type(module).__name__ for module in modules.values() if not module._modules)
            raise ValueError(
                f"The model has no {choice.__name__}. Its layers are of the types {', '.join(types)}. If it calls "
                "its activation as a function, name the module before that, and pass rectify=True."
            )
    if not picked:
        raise ValueError("after is empty. Give it a module type or a name.")
    first_names = {module: name for name, module in reversed(modules.items())}
    return {name: module for name, module in modules.items() if module in picked and first_names[module] == name}


def _rehearse(model: nn.Module, example: Tensor, rows: int) -> dict[tuple[str, int], _Seen]:
    seen: dict[tuple[str, int], _Seen] = {}

    def visit(name: str, call: int, activation: Tensor, _: bool) -> Tensor:
        seen[name, call] = _Seen(activation.shape, activation.amin())
        return activation

    with evaluating(model), visiting(visit):
        try:
            model(example[0, :1].repeat_interleave(rows, 0))
        except Exception as error:
            error.add_note(
                f"dn.adapt took the example for [batch, time, ...], and gave the model frames of shape "
                f"{list(example.shape[2:])}. For a batch of images x, pass example=x[:, None]."
            )
            raise
    return seen


def _batch_axis(name: str, for_two: torch.Size, for_three: torch.Size) -> int:
    changes = {axis: sizes for axis, sizes in enumerate(zip(for_two, for_three, strict=False)) if sizes[0] != sizes[1]}
    if [*changes.values()] != [(2, 3)]:
        raise ValueError(
            f"No axis of {name}'s output is the batch: it has shape {list(for_two)} for two images, and "
            f"{list(for_three)} for three. Adapt after another module."
        )
    return next(iter(changes))


def _mechanism_for(name: str, given: Any, frame: torch.Size, default_axis: int) -> Mechanism:
    if isinstance(given, nn.Module):
        mechanism = copy.deepcopy(given)
    else:  # only a first one can tell its channel_dim
        mechanism = given(channels=_channels(frame, given(channels=1).channel_dim or default_axis))
    if not isinstance(mechanism, Mechanism):
        raise TypeError(f"Give dn.adapt a mechanism, such as dn.Additive(), not a {type(mechanism).__name__}.")
    if mechanism.channel_dim is None and default_axis != 2:
        mechanism.channel_dim = default_axis
    if mechanism.channels not in (None, channels := _channels(frame, mechanism.channel_dim or 2)):
        raise ValueError(
            f"The mechanism has {mechanism.channels} channels, and {name} has {channels}. To size each one for its "
            f"place, pass the class dn.{type(mechanism).__name__} itself, or a function of channels."
        )
    return mechanism


def _channels(frame: torch.Size, channel_dim: int) -> int:
    return frame[channel_dim if channel_dim < 0 else channel_dim - 2] if frame else 1
