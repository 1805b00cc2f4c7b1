"""Checksums of a user's own code and of the values that it reads, by which checkpoints and sweeps notice an edit."""

import argparse
import dataclasses
import dis
import hashlib
import inspect
import re
import sys
import sysconfig
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache, partial
from numbers import Number
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from divnorm.devices import as_tensor
from divnorm.store.files import digest, json_digest

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
"""This names the running Python. Checksums of code can be compared only if they come from the same one."""

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_DISPLAY_METHODS = ("__repr__", "__str__", "extra_repr", "__annotate__", "__annotate_func__")
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_MODULE_METADATA = frozenset(vars(ModuleType(""))) | {"__builtins__"}
_SIMPLE = Number | str | bytes | Enum | range | slice | Path | torch.dtype | np.generic | None
_NAMED = type | FunctionType | BuiltinFunctionType | ModuleType | np.ufunc


class Fingerprint(NamedTuple):
    """The checksums of all the user's code and data that some objects can reach."""

    code: dict[str, str]
    """Each of the user's functions has a checksum here. Comments, docstrings and line numbers do not count."""
    values: str
    """This one checksum covers the attributes, variables and defaults that the functions can read."""
    modules: set[str]
    """These are the Python modules that define the user's functions and classes, without the installed ones."""
    names: set[str]
    """These are the names of all the attributes that the user's functions may read."""


def fingerprint(roots: Sequence[object], packages: Collection[str] = ()) -> Fingerprint:
    """Follow some objects to all the user's code and data that they can reach, without calling it.

    The code of an installed library counts by its name alone, unless the library is one of the `packages`.
    """
    # The caller compares the settings and weights of a model that it passes as a root.
    root_layers = {id(layer) for root in roots if isinstance(root, nn.Module) for layer in root.modules()}
    code: dict[str, list[str]] = {}
    values = hashlib.sha256()
    modules = set()
    names: set[str] = set()
    seen: dict[int, object] = {}  # This keeps each object alive, so that no other can take its id.
    unread: list[dict[str, object]] = []  # Each of the user's Python modules has here the members not yet followed.
    pending = deque(roots)
    while pending or _add_named_members(pending, unread, names):
        item = pending.popleft()
        values.update(f"{_label(item)}\n".encode(errors="backslashreplace"))
        if id(item) in seen:
            continue
        seen[id(item)] = item
        pending.extend(_references(item, packages))
        if isinstance(item, FunctionType) and _is_user_function(item, packages):
            code.setdefault(item.__qualname__, []).append(json_digest(_instructions(item.__code__)))
            names.update(_attribute_names(item.__code__))
        if isinstance(item, ModuleType) and is_user_module(item.__name__, packages):
            unread.append({name: member for name, member in vars(item).items() if name not in _MODULE_METADATA})
        if isinstance(item, FunctionType | type) and is_user_module(item.__module__):
            modules.add(item.__module__)
        if isinstance(item, nn.Module) and id(item) not in root_layers:
            pending.extend([item.extra_repr(), *item.parameters(recurse=False)])
    checksums = {name: json_digest(versions) for name, versions in code.items()}
    return Fingerprint(checksums, values.hexdigest()[:16], modules, names)


def _add_named_members(pending: deque[object], unread: list[dict[str, object]], names: set[str]) -> bool:
    """Move the members of Python modules that have one of these `names` to `pending`, and return whether any did.

    One function may store a module and another read it, as in `self.config.GAIN`, so the names of all functions count.
    """
    for members in unread:
        pending.extend((name, members.pop(name)) for name in sorted(members.keys() & names))
    return bool(pending)


def stable_repr(item: object) -> str:
    """Return an object's repr without memory addresses, which differ between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(item))


def _label(item: Any) -> str:
    """Return text for an object that is the same in every process: its value if it is simple, or else its name."""
    if isinstance(item, _SIMPLE):
        return repr(item)
    if isinstance(item, Tensor | np.ndarray):
        with suppress(RuntimeError, TypeError, ValueError):  # It may hold something other than plain numbers.
            return f"{list(item.shape)} {digest({'': as_tensor(item)})}"
    if isinstance(item, set | frozenset):
        return str(sorted(map(_label, item)))
    if isinstance(item, _NAMED):
        return item.__name__
    if isinstance(item, dict | list | tuple):
        return f"{type(item).__name__} of {len(item)}"  # Without the length, [[1, 2], [3]] would equal [[1], [2, 3]].
    return type(item).__name__


def _references(item: Any, packages: Collection[str]) -> Iterator[object]:
    """Yield the objects that an object holds or calls."""
    if isinstance(item, dict | list | tuple) and is_user_module(type(item).__module__, packages):
        yield type(item)  # A named tuple of settings may have methods and properties.
    if isinstance(item, dict):
        for pair in item.items():
            yield from pair
    elif isinstance(item, list | tuple):
        yield from item
    elif isinstance(item, partial):
        yield from (item.func, item.args, item.keywords)
    elif isinstance(item, MethodType):
        yield from (item.__func__, item.__self__)
    elif isinstance(item, property):
        yield item.fget
    elif isinstance(item, cached_property):
        yield item.func
    elif isinstance(item, staticmethod | classmethod):
        yield item.__func__
    elif isinstance(item, type):
        yield from _class_members(item, packages)
    elif isinstance(item, FunctionType):
        yield from _function_inputs(item, packages)
    elif isinstance(item, nn.Module):
        yield from _layer_members(item, packages)
    elif _is_record(item) or is_user_module(type(item).__module__, packages):
        yield from (type(item), object.__getstate__(item))  # Unlike `vars`, this includes slots.
    elif not isinstance(item, _SIMPLE | _NAMED | Tensor | np.ndarray | set | frozenset):
        yield stable_repr(item)  # A library's object may hold caches and connections, so only its repr counts.
    if callable(item) and (wrapped := inspect.getattr_static(item, "__wrapped__", None)):
        yield wrapped  # A decorator, such as torch.no_grad, keeps the function there.


def _is_record(item: object) -> bool:
    """Return whether an object only holds values, as a script's parsed arguments or a configuration do."""
    return isinstance(item, SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(item)


def _class_members(cls: type, packages: Collection[str]) -> Iterator[dict[str, object]]:
    """Yield the methods and constants of each of the user's classes among a class and its bases."""
    for base in cls.__mro__:
        # A class that was made by exec claims to be built in.
        if is_user_module(base.__module__, packages) or base.__module__ == "builtins":
            yield {
                name: member
                for name, member in vars(base).items()
                if name not in _DISPLAY_METHODS and (isinstance(member, FunctionType) or not name.startswith("__"))
            }


def _layer_members(layer: nn.Module, packages: Collection[str]) -> Iterator[object]:
    """Yield a torch module's class, children, attributes and buffers."""
    yield type(layer)
    yield from layer.children()
    attributes = {name: value for name, value in vars(layer).items() if name not in _MODULE_ATTRIBUTES}
    if not is_user_module(type(layer).__module__, packages):
        # A library's module may keep caches, so there only the functions that it was given count.
        attributes = {name: value for name, value in attributes.items() if callable(value)}
    yield attributes
    yield dict(layer.named_buffers(recurse=False))


def _function_inputs(function: FunctionType, packages: Collection[str]) -> Iterator[object]:
    """Yield the values that a function closes over, and if it is the user's, its defaults and the globals it reads."""
    is_users = _is_user_function(function, packages)
    if is_users:
        yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable may not be assigned yet.
            yield cell.cell_contents
    if is_users:
        instructions = _nested_instructions(function.__code__)
        names = dict.fromkeys(x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        yield from (function.__globals__[name] for name in names if name in function.__globals__)


def _attribute_names(code: CodeType) -> Iterator[str]:
    """Yield the names of the attributes that a function reads, and its strings, which it may pass to `getattr`."""
    for instruction in _nested_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and isinstance(instruction.argval, str):
            yield instruction.argval


def _nested_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode instructions of a function, and those of the functions inside it."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _nested_instructions(instruction.argval)


def _instructions(code: CodeType) -> list[Any]:
    """Return a function's bytecode as plain data, in which a jump gives the index of its target."""
    instructions = [x for x in dis.get_instructions(code) if x.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [x.offset for x in instructions]

    def argument(instruction: dis.Instruction) -> Any:
        if instruction.opcode in dis.hasjrel:
            return bisect_left(offsets, instruction.argval)
        if isinstance(instruction.argval, CodeType):
            return _instructions(instruction.argval)
        return _label(instruction.argval) if isinstance(instruction.argval, frozenset) else repr(instruction.argval)

    return [[x.opname, argument(x)] for x in instructions]


def _is_user_function(function: FunctionType, packages: Collection[str]) -> bool:
    return is_user_module(function.__globals__.get("__name__"), packages)


def is_user_module(name: str | None, packages: Collection[str] = ()) -> bool:
    """Return whether a Python module is the user's own: it is not installed, or it is in one of the `packages`."""
    package = str(name).partition(".")[0]
    if package in ("divnorm", "torch", *sys.builtin_module_names):
        return False
    file = getattr(sys.modules.get(str(name)), "__file__", None)
    return package in (*packages, "__main__") or file is None or not _is_installed(file)


@lru_cache(4096)
def _is_installed(file: str) -> bool:
    path = Path(file)
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(_STANDARD_LIBRARY)
