"""The mechanisms that a sweep can name. A file never names code to import."""

import inspect
from collections.abc import Mapping
from typing import Any

from divnorm.temporal import Additive, DelayedNormalization, Divisive, Lateral, Mechanism, PooledDivisive, PowerLaw

NONE = "none"
TYPES: dict[str, type[Mechanism]] = {
    "additive": Additive,
    "divisive": Divisive,
    "pooled-divisive": PooledDivisive,
    "delayed-normalization": DelayedNormalization,
    "power-law": PowerLaw,
    "lateral": Lateral,
}


def arguments_of(kind: str) -> dict[str, Any]:
    """What a file may set, with the defaults."""
    found: dict[str, Any] = {"learn": True, **({} if kind == "lateral" else {"per_channel": False})}
    for base in TYPES[kind].__mro__[: TYPES[kind].__mro__.index(Mechanism)]:
        parameters = inspect.signature(base).parameters.values()
        found |= {x.name: x.default for x in parameters if x.default is not x.empty}
    return {name: default for name, default in found.items() if name not in ("channel_dim", "rectify")}


def build(description: Mapping[str, Any], channels: int) -> Mechanism:
    """From a `type` and its arguments."""
    arguments = dict(description)
    kind = arguments.pop("type")
    if arguments.pop("per_channel", False) or kind == "lateral":
        arguments["channels"] = channels
    return TYPES[kind](**arguments)
