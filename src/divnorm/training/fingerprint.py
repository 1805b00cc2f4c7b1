"""Checksums of a user's own code, and of the values that it reads, by which a checkpoint notices an edit."""

import argparse
import dis
import hashlib
import inspect
import sys
import sysconfig
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache, partial
from itertools import islice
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
"""Checksums of code can be compared only within one of these."""
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MOST_ITEMS = 10_000  # that are read of one container
_FOR_DISPLAY = ("__repr__", "__str__", "extra_repr", "__annotate__", "__annotate_func__")
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class Fingerprint(NamedTuple):
    code: dict[str, str]
    """A checksum of each of the user's functions, by its name. Comments, docstrings and line numbers do not count."""
    values: str
    """One checksum of the attributes, variables and defaults that were found with them."""


def fingerprint(roots: Iterable[object], packages: Collection[str] = ()) -> Fingerprint:
    """Follow some objects to all the user's code that they can reach, without running any of it.

    Installed libraries count by name alone, except for these `packages`.
    """
    code: dict[str, list[str]] = {}
    values, pending = hashlib.sha256(), deque(roots)
    seen: dict[int, object] = {}  # it keeps each object alive, so that no other takes its id
    while pending:
        item = pending.popleft()
        values.update(f"{_label(item)}\n".encode(errors="backslashreplace"))
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, FunctionType) and _is_users(item.__globals__.get("__name__"), packages):
            code.setdefault(item.__qualname__, []).append(json_digest(_instructions(item.__code__)))
        pending.extend(_parts(item, packages))
    return Fingerprint({name: json_digest(own) for name, own in code.items()}, values.hexdigest()[:16])


def _label(item: Any) -> str:
    """Return the value of anything simple, and otherwise a name, with no address in either."""
    if isinstance(item, Number | str | bytes | Enum | range | slice | Path | torch.dtype | np.generic | None):
        return repr(item)
    if isinstance(item, Tensor | np.ndarray):
        with suppress(RuntimeError, TypeError, ValueError):  # it may hold no plain numbers
            numbers = item if isinstance(item, Tensor) else as_tensor(item)
            return f"{list(item.shape)} {digest({'': numbers})}"
    if isinstance(item, set | frozenset):
        return str(sorted(map(_label, item)))
    if isinstance(item, type | FunctionType | BuiltinFunctionType | ModuleType | np.ufunc):
        return item.__name__
    return type(item).__name__


def _parts(item: Any, packages: Collection[str]) -> Iterator[object]:
    """Yield what an object holds or calls."""
    if isinstance(item, dict):
        for pair in islice(item.items(), _MOST_ITEMS):
            yield from pair
    elif isinstance(item, list | tuple):
        yield from item[:_MOST_ITEMS]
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
        for base in item.__mro__:
            if _is_users(base.__module__, packages) or base.__module__ == "builtins":  # as is a class made by exec
                yield {name: x for name, x in vars(base).items() if _is_behaviour(name, x)}
    elif isinstance(item, FunctionType) and _is_users(item.__globals__.get("__name__"), packages):
        yield from _read_by(item, packages)
    elif isinstance(item, nn.Module):
        yield from (type(item), *item.children())
        own = {name: x for name, x in vars(item).items() if name not in _MODULE_ATTRIBUTES}
        # A library's module may keep caches, so there only the functions that it was given count.
        yield own if _is_users(type(item).__module__, packages) else {k: x for k, x in own.items() if callable(x)}
        yield dict(item.named_buffers(recurse=False))
    elif isinstance(item, SimpleNamespace | argparse.Namespace) or _is_users(type(item).__module__, packages):
        yield from (type(item), getattr(item, "__dict__", None))
    if callable(item) and (wrapped := inspect.getattr_static(item, "__wrapped__", None)):
        yield wrapped  # a decorator's, such as torch.no_grad's


def _is_behaviour(name: str, value: object) -> bool:
    """Whether a class's attribute is a method or a constant, and not Python's own record of the class."""
    return name not in _FOR_DISPLAY and (isinstance(value, FunctionType) or not name.startswith("__"))


def _read_by(function: FunctionType, packages: Collection[str]) -> Iterator[object]:
    """Yield a function's defaults, and the variables that it reads from outside itself."""
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not assigned yet
            yield cell.cell_contents
    steps = list(_steps(function.__code__))
    attributes = dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    names = dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    found, modules = [function.__globals__[name] for name in names if name in function.__globals__], []
    for value in found:  # it grows, as with helpers.gain(x)
        yield value
        if isinstance(value, ModuleType) and value not in modules and _is_users(value.__name__, packages):
            modules.append(value)
            found += [vars(value)[name] for name in attributes if name in vars(value)]


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function, and of the functions inside it."""
    for step in dis.get_instructions(code):
        yield step
        if isinstance(step.argval, CodeType):
            yield from _steps(step.argval)


def _instructions(code: CodeType) -> list[Any]:
    """Return a function's instructions as plain data. A jump gives the number of its target among them."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return bisect_left(offsets, step.argval)
        if isinstance(step.argval, CodeType):
            return _instructions(step.argval)
        return _label(step.argval) if isinstance(step.argval, frozenset) else repr(step.argval)

    return [[step.opname, argument(step)] for step in steps]


def _is_users(module: str | None, packages: Collection[str]) -> bool:
    package = str(module).partition(".")[0]
    if package in ("divnorm", "torch", *sys.builtin_module_names):
        return False
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    return package in (*packages, "__main__") or file is None or not _is_installed(file)


@lru_cache(4096)
def _is_installed(file: str) -> bool:
    path = Path(file)
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(_STANDARD_LIBRARY)
