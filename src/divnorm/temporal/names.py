"""Finds a model's layers by the names that users give."""

import difflib
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from divnorm._kernels.compat import uncompiled
from divnorm.temporal.adapted import Adapted
from divnorm.temporal.base import Temporal

OUTPUT = "output"
"""Names the model itself, unless one of its layers is called so."""


class Layer(NamedTuple):
    name: str
    module: nn.Module
    call: int | None = None
    """Which of the module's calls is meant, from 1, or None for all."""
    calls = property(lambda self: self.call)  # type: ignore


def layers_of(model: nn.Module) -> dict[str, list[Layer]]:
    """What each name stands for. In a model from `adapt`, that of an adapted module stands for its mechanisms."""
    model = uncompiled(model)
    walked = list(_walk(model, "", in_order=True))
    places: dict[nn.Module, list[tuple[str, bool]]] = {}
    for name, module, in_order in walked:
        places.setdefault(module, []).append((name, in_order))

    found: dict[str, list[Layer]] = {}
    for name, module, _ in walked:
        own = places[module]
        is_told_apart = len(own) > 1 and all(in_order for _, in_order in own)  # by its places in Sequentials
        found[name] = [Layer(name, module, own.index((name, True)) + 1 if is_told_apart else None)]
        if (stem := name.partition("#")[0]) != name and stem in found:
            found[stem] = [*(layer for layer in found[stem] if "#" in layer.name), *found[name]]
    found.setdefault(OUTPUT, [Layer(OUTPUT, model)])
    return found


def listed(names: str | Iterable[str]) -> list[str]:
    """Return one name or several as a list. A number names that layer of a `Sequential`."""
    if isinstance(names, nn.Module | type):
        raise TypeError("Choose layers by name, as named_modules() gives them, and not by the module or its type.")
    return [str(name) for name in names] if isinstance(names, Iterable) and not isinstance(names, str) else [str(names)]


def find(model: nn.Module, names: str | Iterable[str]) -> list[Layer]:
    """The layers with these names or patterns. `name#2` is the second call of a module that runs at several places."""
    own = layers_of(model)
    found: dict[str, Layer] = {}
    for name in listed(names):
        stem, _, call = name.partition("#")
        known = own if _fitting(stem, own) or name in own else _aliases(model) | own
        if name not in known and call.isdecimal() and len(known.get(stem, ())) == 1:
            layers = [Layer(name, known[stem][0].module, int(call))]
        else:
            layers = [
                layer for match in matching(name, known if _fitting(name, known) else own) for layer in known[match]
            ]
        found |= {layer.name: layer for layer in layers}
    if not found:
        raise ValueError("The list of layers is empty. Name at least one.")
    return list(found.values())


def mechanisms_in(model: nn.Module, within: Iterable[Layer] | None = None) -> list[Layer]:
    """The layers that have a state of their own: all, or those in and `within` some layers."""
    known = layers_of(model)
    every = {x.name: x for layers in known.values() for x in layers if has_state(x.module)}
    if within is None:
        return list(every.values())
    found: dict[str, Layer] = {}
    for outer in within:
        if outer.name in known and outer.module is not uncompiled(model):
            inside = [x for x in every.values() if x.name.startswith(f"{outer.name}.")]
        else:
            held = {
                x.module for layers in _aliases(model).values() for x in layers if x.name.startswith(f"{outer.name}.")
            }
            inside = [x for x in every.values() if x.module in held or outer.module is uncompiled(model)]
        found |= {x.name: x for x in ([outer] if has_state(outer.module) else inside)}
    return list(found.values())


def has_state(module: nn.Module) -> bool:
    is_network = isinstance(module, nn.Sequential) or any(isinstance(x, Temporal) for x in [*module.modules()][1:])
    return isinstance(module, Temporal) and not is_network


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The name itself, or those that fit it as a pattern with `*`. It is an error if there are none."""
    if found := _fitting(pattern, names):
        return found
    holding = sorted((name for name in names if pattern.lower() in name.lower()), key=len)[:3]
    near = list(dict.fromkeys([*holding, *difflib.get_close_matches(pattern, names, 5, 0.5)]))[:5]
    hint = f"The nearest names are {', '.join(near)}" if near else f"The first names are {', '.join([*names][:8])}"
    raise ValueError(f"The model has no layer called {pattern!r}. {hint}.")


def _fitting(pattern: str, names: Collection[str]) -> list[str]:
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]


def _aliases(model: nn.Module) -> dict[str, list[Layer]]:
    """Return what the names of `named_modules()` stand for. They differ within a model from `adapt`."""
    modules = dict(uncompiled(model).named_modules(remove_duplicate=False))
    following: dict[nn.Module, list[tuple[str, nn.Module]]] = {}
    for network in dict.fromkeys(modules.values()):
        if isinstance(network, Adapted):
            for site in network.sites:
                suffix = site.name.removeprefix(site.module or OUTPUT)
                adapted = network.model.get_submodule(site.module)
                following.setdefault(adapted, []).append((suffix, network.mechanisms[site.name]))
    aliases = {}
    for name, module in modules.items():
        aliases[name] = [Layer(name + suffix, x) for suffix, x in following.get(module, [("", module)])]
        aliases |= {layer.name: [layer] for layer in aliases[name]}
    return aliases


def _walk(module: nn.Module, prefix: str, in_order: bool) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each inner module, with whether the order of its names is that of its calls."""
    if isinstance(module, Adapted):
        yield from _walk(module.model, prefix, in_order=False)
        yield from ((prefix + name, mechanism, False) for name, mechanism in module.mechanisms.items())
        return
    in_order = in_order and isinstance(module, nn.Sequential)
    for name, child in module.named_modules(remove_duplicate=False):
        if name and "." not in name:
            yield prefix + name, child, in_order
            yield from _walk(child, f"{prefix}{name}.", in_order)


LayerNames = str | Iterable[str]
find_layers = find
layers_by_name = layers_of
