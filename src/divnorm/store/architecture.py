"""What decides a model's output besides the numbers in its state dict, as plain data that can be compared."""

import inspect
import json
import math
from collections import OrderedDict
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import nn

from divnorm._hooks.hooking import is_ours
from divnorm.notes import as_tuples
from divnorm.parameters import RangedParameters
from divnorm.spatial import GSM, MGSM, Filters, Graph, ImageModel, Lattice, Normalization, ReynoldsHeeger, ThirdOrder
from divnorm.temporal import (
    Additive,
    DelayedNormalization,
    Divisive,
    Lateral,
    PooledDivisive,
    PowerLaw,
    Sequential,
    layers,
)

_NOT_SETTINGS = ("self", "device", "dtype", "inplace")
_FOR_TRAINING = ("dropout", "momentum")


def mechanism_settings(model: nn.Module) -> dict[str, Any]:
    """Return the settings of each mechanism and spatial model, by its name."""
    found = {
        name: {"type": type(module).__name__, **_plain_attributes(module), **module.settings()}
        for name, module in model.named_modules()
        if isinstance(module, RangedParameters | ImageModel | Graph)
    }
    return json.loads(json.dumps(found, default=lambda x: x.tolist() if hasattr(x, "tolist") else repr(x)))


def layer_settings(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Return what decides each layer's output in evaluation mode, by its name.

    That is its type, the methods that were replaced on it, and those of its constructor's arguments that it keeps
    as plain attributes. A module that only arranges others is no layer, unless it is one of torch's with arguments.
    """
    found: dict[str, dict[str, Any]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if (arguments := _arguments(module)) is None:
            continue
        found[name] = {"type": type(module).__name__, "replaced methods": replaced_methods(module)}
        for argument, value in arguments.items():
            with suppress(TypeError, ValueError):
                found[name][f".{argument}"] = as_json(value)
        if isinstance(module, RangedParameters):
            found[name]["ranges"] = {parameter: kind.__name__ for parameter, kind in module.ranges.items()}
    return found


def _arguments(module: Any) -> dict[str, Any] | None:
    """Return the settings that a layer was made with, or None if the module is no layer."""
    home = type(module).__module__
    if home.startswith("divnorm."):
        return module.settings() if isinstance(module, RangedParameters | ImageModel | Graph | ReynoldsHeeger) else None
    ignored = (*_FOR_TRAINING, "p") if home == nn.Dropout.__module__ else _FOR_TRAINING
    names = [name for name in _constructor_arguments(type(module)) if name in vars(module) and name not in ignored]
    holds_others = next(module.children(), None) is not None
    if holds_others and not (isinstance(module, RangedParameters) or (names and home.startswith("torch."))):
        return None
    return {name: vars(module)[name] for name in names}


def layer_differences(saved: dict[str, Any], own: dict[str, Any]) -> list[str]:
    """Compare two results of `layer_settings`. An argument that only one has is from another release of torch."""
    problems = []
    for name in {**saved, **own}:
        first, second = saved.get(name, {"type": "absent"}), own.get(name, {"type": "absent"})
        keys = ["type"] if first["type"] != second["type"] else [key for key in first if key in second]
        problems += [
            f"{key.lstrip('.')} of {f'layer {name}' if name else 'the model'} is {first[key]} in the file "
            f"and {second[key]} in the model"
            for key in keys
            if first[key] != second[key] and not _is_same_size(first[key], second[key])
        ]
    return problems


def replaced_methods(module: nn.Module) -> list[str]:
    """Return the names of the methods that were assigned on this very module, such as `forward` or `step`."""
    methods = {name: method for name, method in vars(module).items() if callable(getattr(type(module), name, None))}
    # While a module is watched, its forward may be ours, which keeps the one that it replaced.
    return sorted(name for name, method in methods.items() if not is_ours(method) or getattr(method, "replaced", None))


def _constructor_arguments(kind: type) -> list[str]:
    """Return the names of the arguments that a class and its bases take, without those that only place it."""
    constructors = [vars(base).get("__init__") for base in kind.__mro__]
    names = (
        parameter.name
        for constructor in filter(inspect.isfunction, constructors)
        for parameter in inspect.signature(constructor).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    )
    return [name for name in dict.fromkeys(names) if name not in _NOT_SETTINGS]


def as_json(value: Any) -> Any:
    """Return plain data as it would come back from JSON. Anything else is a `TypeError`."""
    return json.loads(json.dumps(value, default=_plain_number))


def _plain_number(value: Any) -> Any:
    if not isinstance(value, np.generic):
        raise TypeError(f"A {type(value).__name__} is not plain data.")
    return value.item()


def _is_same_size(first: Any, second: Any) -> bool:
    """Whether one is a size such as 2, and the other that size for each axis, such as [2, 2]."""
    return any(
        isinstance(size, int) and isinstance(sizes, list) and bool(sizes) and all(x == size for x in sizes)
        for size, sizes in ((first, second), (second, first))
    )


def _plain_attributes(mechanism: nn.Module) -> dict[str, Any]:
    """A user's step may depend on any of these. A built-in one depends on its `settings` alone."""
    if type(mechanism).__module__.startswith("divnorm."):
        return {}
    public = {name: x for name, x in vars(mechanism).items() if not name.startswith("_") and name != "training"}
    return {name: x for name, x in public.items() if isinstance(x, Number | str | tuple)}


_KINDS: dict[str, type[nn.Module]] = {
    **{
        f"dn.{kind.__name__}": kind
        for kind in (Additive, DelayedNormalization, Divisive, Lateral, PooledDivisive, PowerLaw)
    },
    **{f"dn.{kind.__name__}": kind for kind in (Sequential, Normalization, ReynoldsHeeger)},
    **{f"dn.{kind.__name__}": kind for kind in (Graph, GSM, MGSM, ThirdOrder, Lattice)},
    **{
        f"nn.{kind.__name__}": kind
        for kind in (*layers.DETERMINISTIC, *layers.DROPOUTS, *layers.BATCH_NORMS, nn.Sequential)
    },
    **{f"nn.{kind.__name__}": kind for kind in (nn.Softmax, nn.LogSoftmax)},
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_PLACEMENT = ("device", "dtype")


class Unlisted(Exception):
    """The model has a part that cannot be rebuilt from a description."""


def describe(model: nn.Module) -> dict[str, Any]:
    """Data from which `build` makes the same structure, or an `Unlisted` error."""
    tensors = [id(tensor) for tensor in model.state_dict(keep_vars=True).values()]
    if len(set(tensors)) < len(tensors):
        raise Unlisted("layers that share weights")
    description = _describe(model)
    for name, module in model.named_modules():
        place = f"layer {name}" if name else "the model"
        if methods := replaced_methods(module):
            raise Unlisted(f"a replaced {methods[0]} on {place}")
        if layers.has_hooks(module):
            raise Unlisted(f"a hook on {place}")
    return description


def check_rebuilt(model: nn.Module, rebuilt: nn.Module) -> None:
    """Raise `Unlisted` if a layer was changed in a way that its description does not show."""
    twins = dict(rebuilt.named_modules(remove_duplicate=False))
    for name, module in model.named_modules(remove_duplicate=False):
        twin, is_torchs = twins.get(name), type(module).__module__.startswith("torch.")
        if type(twin) is not type(module):
            raise Unlisted(f"a {type(module).__name__}")
        for key, value in vars(module).items():
            # The private attributes of torch's layers follow from their arguments, and those of ours are caches.
            is_setting = isinstance(value, int | float | str | tuple | list) and (is_torchs or not key.startswith("_"))
            if is_setting and key != "training" and as_tuples(getattr(twin, key, value)) != as_tuples(value):
                raise Unlisted(f"a {type(module).__name__} whose {key} was altered after it was made")


def _describe(module: nn.Module) -> dict[str, Any]:
    if type(module) not in _NAMES:
        raise Unlisted(f"a {type(module).__name__}")
    description: dict[str, Any] = {"type": _NAMES[type(module)], "training": module.training}
    if isinstance(module, nn.Sequential):
        # Unlike named_children, this lists a layer at each of its places.
        names = [name for name, _ in module.named_modules(remove_duplicate=False) if name and "." not in name]
        return {**description, "layers": [[name, _describe(module.get_submodule(name))] for name in names]}
    if isinstance(module, RangedParameters):
        return {**description, "arguments": {**module.settings(), "learn": module.learned}}
    if isinstance(module, Graph | ReynoldsHeeger):
        return {**description, "arguments": module.settings()}
    if isinstance(module, ImageModel):
        kernels = None if module.filters is None else list(module.filters.kernels.shape)
        return {**description, "arguments": module.settings(), "kernels": kernels}
    signature = inspect.signature(type(module)).parameters.values()
    names = [p.name for p in signature if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    arguments = {name: getattr(module, name) for name in names if name not in _PLACEMENT}
    if "bias" in arguments:
        arguments["bias"] = arguments["bias"] is not None
    return {**description, "arguments": arguments}


def build(description: dict[str, Any], shapes: list[torch.Size]) -> nn.Module:
    """Make the structure on the meta device, where it takes no memory and draws no random number.

    `shapes` are those of the tensors that will fill it, which bound the sizes that a description can ask for.
    """
    with torch.device("meta"):
        return _build(description, {"traces": len(shapes), "channels": max(map(math.prod, shapes), default=0)})


def _build(description: dict[str, Any], limits: dict[str, int]) -> nn.Module:
    kind: Any = _KINDS[description["type"]]
    if issubclass(kind, nn.Sequential):
        module = kind(OrderedDict((name, _build(child, limits)) for name, child in description["layers"]))
    else:
        arguments = {name: as_tuples(value) for name, value in description["arguments"].items()}
        _check_arguments(arguments, limits)
        if issubclass(kind, ImageModel):
            arguments["filters"] = description["kernels"] and Filters(kernels=torch.empty(description["kernels"]))
        if arguments.get("bias", ...) == arguments.get("affine"):
            del arguments["bias"]  # it follows by default, and the norms of older releases of torch do not take it
        module = kind(**arguments)
    if not isinstance(description["training"], bool):
        raise TypeError("a layer's mode must be true or false")
    module.training = description["training"]
    return module


def _check_arguments(arguments: dict[str, Any], limits: dict[str, int]) -> None:
    """Refuse those with which a constructor would take more memory than the file does."""
    for name, value in arguments.items():
        is_too_large = name in limits and value is not None and not value <= limits[name]
        if name in _PLACEMENT or is_too_large or (name == "variables" and not isinstance(value, tuple)):
            raise ValueError(f"divnorm does not save {name}={value} with these weights")
