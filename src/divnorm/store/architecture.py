"""A network's structure as plain data, from a fixed list of layers."""

import inspect
import math
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from divnorm.notes import as_tuples
from divnorm.parameters import RangedParameters
from divnorm.spatial import GSM, MGSM, Filters, Graph, ImageModel, Lattice, Normalization, ReynoldsHeeger, ThirdOrder
from divnorm.store.settings import replaced_methods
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
