"""What decides a model's output besides the numbers in its state dict, as plain data that can be compared."""

import inspect
import json
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
from torch import nn

from divnorm._hooks.hooking import is_ours
from divnorm.parameters import RangedParameters
from divnorm.spatial import Graph, ImageModel, ReynoldsHeeger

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
