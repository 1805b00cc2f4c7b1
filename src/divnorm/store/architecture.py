"""A network's structure as plain data, from a fixed list of layers."""

import inspect
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from divnorm.spatial import GSM, MGSM, Filters, Fitted, Graph, Lattice, Normalization, ThirdOrder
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
from divnorm.units import RangedParameters

_KINDS: dict[str, type[nn.Module]] = {
    **{
        f"dn.{kind.__name__}": kind
        for kind in (Additive, DelayedNormalization, Divisive, Lateral, PooledDivisive, PowerLaw)
    },
    **{f"dn.{kind.__name__}": kind for kind in (Sequential, Normalization, Graph, GSM, MGSM, ThirdOrder, Lattice)},
    **{
        f"nn.{kind.__name__}": kind
        for kind in (*layers.DETERMINISTIC, *layers.DROPOUTS, *layers.BATCH_NORMS, nn.Sequential)
    },
    **{f"nn.{kind.__name__}": kind for kind in (nn.Softmax, nn.LogSoftmax)},
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


class Unlisted(Exception):
    """The model has a part that cannot be rebuilt from a description."""


def describe(model: nn.Module) -> dict[str, Any]:
    """Data from which `build` makes the same structure, or an `Unlisted` error."""
    tensors = [id(tensor) for tensor in model.state_dict(keep_vars=True).values()]
    if len(set(tensors)) < len(tensors):
        raise Unlisted("layers that share weights")
    return _describe(model)


def _describe(module: nn.Module) -> dict[str, Any]:
    if type(module) not in _NAMES or "forward" in vars(module):
        raise Unlisted(f"a {type(module).__name__}")
    description: dict[str, Any] = {"type": _NAMES[type(module)], "training": module.training}
    if isinstance(module, nn.Sequential):
        children = [[name, _describe(child)] for name, child in module._modules.items() if child is not None]
        return {**description, "layers": children}
    if isinstance(module, RangedParameters):
        return {**description, "arguments": {**module.settings(), "learn": module.learned}}
    if isinstance(module, Graph):
        return {**description, "arguments": module.settings()}
    if isinstance(module, Fitted):
        kernels = None if module.filters is None else list(module.filters.kernels.shape)
        return {**description, "arguments": module.settings(), "kernels": kernels, "notes": module.notes}
    signature = inspect.signature(type(module)).parameters.values()
    names = [p.name for p in signature if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    arguments = {name: getattr(module, name) for name in names if name not in ("device", "dtype")}
    if "bias" in arguments:
        arguments["bias"] = arguments["bias"] is not None
    return {**description, "arguments": arguments}


def build(description: dict[str, Any]) -> nn.Module:
    kind: Any = _KINDS[description["type"]]
    if issubclass(kind, nn.Sequential):
        module = kind(OrderedDict((name, build(child)) for name, child in description["layers"]))
    elif issubclass(kind, Fitted):
        filters = description["kernels"] and Filters(kernels=torch.empty(description["kernels"]))
        module = kind(**description["arguments"], filters=filters)
        module.notes = description["notes"]
    else:
        arguments = description["arguments"].items()
        module = kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in arguments})
    module.training = description["training"]
    return module
