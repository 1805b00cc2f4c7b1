"""Makes a deep copy of a model that does not lead back to the original.

`copy.deepcopy` shares functions, so a lambda, a patched `forward` or a hook in its copy still uses the original's
layers. Here each function that can reach the original is made anew, with the copy's parts in their place.
"""

import copy
import dis
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

_ATOMS = (str, bytes, int, float, complex, type, type(None), ModuleType, Tensor)  # The search does not look inside.


class Copier:
    """A maker of deep copies in which lambdas, hooks and other functions refer to the copy, and not to the original.

    All its copies share one `memo`, like that of `copy.deepcopy`.
    """

    def __init__(self, memo: dict[int, Any] | None = None) -> None:
        self.memo = {} if memo is None else memo
        self.computed_tensors: list[Tensor] = []
        """The tensors that were computed from weights, as `weight_norm` keeps one, and their detached copies."""
        self._copies: dict[int, Any] = {}
        # Each value is held beside its result, so that no other object can take its id.
        self._rebound: dict[int, tuple[Any, Any]] = {}

    def copy(self, value: Any) -> Any:
        """Return a deep copy of a value."""
        for part in _reachable(value, self._copies):
            if _is_computed(part) and id(part) not in self.memo:  # deepcopy refuses these.
                self.memo[id(part)] = part.detach().clone()
                self.computed_tensors += [part, self.memo[id(part)]]
        copied = copy.deepcopy(value, self.memo)
        self._copies = {id(part): part for part in self.memo.values()}
        self.memo.update(self._copies)  # A `__setstate__` may have made functions that lead to the copy already.
        return self._rebind(copied)

    def _rebind(self, value: Any) -> Any:
        """Return a part of a deep copy, with each function in it made to use the copied objects and not the originals.

        Each part is visited once.
        """
        if isinstance(value, _ATOMS):
            return value
        if id(value) not in self._rebound:
            self._rebound[id(value)] = (value, value)  # This ends the recursion if the value contains itself.
            self._rebound[id(value)] = (value, self._rebuild(value))
        return self._rebound[id(value)][1]

    def _rebuild(self, value: Any) -> Any:
        """Make one object in a deep copy refer to the copied objects and not the originals, and return it.

        A function, method, weak reference or tuple is made anew. Anything else is updated in place.
        """
        if isinstance(value, FunctionType):
            return self._copy_function(value) if self._belongs_to_model(value) else value
        if isinstance(value, MethodType):
            return MethodType(self._rebind(value.__func__), self._rebind(value.__self__))
        if isinstance(value, BuiltinMethodType) and id(value.__self__) in self.memo:
            return getattr(self.memo[id(value.__self__)], value.__name__)
        if isinstance(value, weakref.ref) and id(value()) in self.memo:
            return weakref.ref(self.memo[id(value())])
        if isinstance(value, tuple):
            parts = [self._rebind(part) for part in value]
            is_unchanged = all(new is old for new, old in zip(parts, value, strict=True))
            return value if is_unchanged else getattr(value, "_make", tuple)(parts)
        if id(value) in self._copies:  # Anything else is shared with the original, and must not be changed.
            self._rebind_contents(value)
        return value

    def _rebind_contents(self, value: Any) -> None:
        """Make the functions among a copied object's items and attributes use the copied model and not the original."""
        if isinstance(value, partial):
            function, arguments = self._rebind((value.func, value.args))
            keywords = {name: self._rebind(keyword) for name, keyword in value.keywords.items()}
            value.__setstate__((function, arguments, keywords, vars(value)))  # type: ignore[attr-defined]
        if isinstance(value, dict | list):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                rebound = self._rebind(item)
                if rebound is not item:
                    value[key] = rebound
        if isinstance(getattr(value, "__dict__", None), dict):
            self._rebind_contents(vars(value))
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            self._copy_class(value)

    def _copy_class(self, module: nn.Module) -> None:
        """Give a parametrized module a new class. Torch made its old one, whose properties close over the original."""
        cls = type(module)
        members = dict(vars(cls))
        for name, member in members.items():
            if isinstance(member, property):
                members[name] = property(self._rebind(member.fget), self._rebind(member.fset))
        module.__class__ = type(cls.__name__, cls.__bases__, members)

    def _copy_function(self, function: FunctionType) -> FunctionType:
        """Return a function with the same code, whose closure, globals and defaults hold the copy's parts."""
        old_cells = function.__closure__ or ()
        cells = [CellType() if any(map(self._belongs_to_model, _contents([cell]))) else cell for cell in old_cells]
        names = [name for name, value in _globals_of(function).items() if self._belongs_to_model(value)]
        namespace = dict(function.__globals__) if names else function.__globals__
        twin = FunctionType(function.__code__, namespace, function.__name__, None, tuple(cells))
        self._rebound[id(function)] = (function, twin)  # It may lead to itself.
        for cell, old_cell in zip(cells, old_cells, strict=True):
            if cell is not old_cell:
                cell.cell_contents = self._copy_captured(old_cell.cell_contents)
        namespace.update({name: self._copy_captured(namespace[name]) for name in names})
        twin.__defaults__ = function.__defaults__ and tuple(map(self._copy_captured, function.__defaults__))
        twin.__kwdefaults__ = {name: self._copy_captured(x) for name, x in (function.__kwdefaults__ or {}).items()}
        vars(twin).update({name: self._copy_captured(x) for name, x in vars(function).items()})
        return twin

    def _copy_captured(self, value: Any) -> Any:
        """Copy a value that a function holds if it is a part of the model. A hook's list of results stays shared."""
        return self.copy(value) if self._belongs_to_model(value) else value

    def _belongs_to_model(self, value: Any) -> bool:
        """Return whether a value leads to anything that was copied, or to a layer that only a function holds.

        A list or dict does not become a part of the model by holding the outputs of an earlier run.
        """
        held = _reachable(value, self._copies, through_objects=False)
        if any(isinstance(x, nn.Module | nn.Parameter) or _is_computed(x) for x in held):
            return True
        copied = (x for x in _reachable(value, self._copies) if id(x) in self.memo)
        return any(not isinstance(x, tuple) and not _is_computed(x) for x in copied)


def _is_computed(value: Any) -> bool:
    """Return whether a value is a tensor that was computed from others, with gradients."""
    return isinstance(value, Tensor) and not value.is_leaf


def _reachable(start: Any, skipped: dict[int, Any], *, through_objects: bool = True) -> Iterator[Any]:
    """Yield a value and all that it leads to, but for the `skipped` ids.

    Without `through_objects`, only callables and tuples are looked into.
    """
    seen: dict[int, Any] = {}
    pending = [start]
    while pending:
        value = pending.pop()
        if id(value) not in seen and id(value) not in skipped:
            seen[id(value)] = value
            yield value
            if not isinstance(value, _ATOMS) and (through_objects or callable(value) or isinstance(value, tuple)):
                pending.extend(_referents(value))


def _referents(value: Any) -> Iterator[Any]:
    """Yield the values that one object refers to: its items, its attributes, or what a function has captured."""
    if isinstance(value, FunctionType):
        yield from _contents(value.__closure__ or ())
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), *_globals_of(value).values())
    elif isinstance(value, MethodType | BuiltinMethodType):
        yield from (value.__self__, getattr(value, "__func__", None))
        return
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, weakref.ref):
        yield value()
    elif isinstance(value, dict | list | tuple | set | deque):
        yield from list(value.values() if isinstance(value, dict) else value)
    if isinstance(getattr(value, "__dict__", None), dict):
        yield from list(vars(value).values())


def _contents(cells: Iterable[CellType]) -> Iterator[Any]:
    """Yield the values in the cells of a closure, and pass over a variable that has no value yet."""
    for cell in cells:
        try:
            yield cell.cell_contents
        except ValueError:
            continue


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """Return the global variables that a function reads, without the functions that its module imports."""
    namespace = function.__globals__
    values = {name: namespace[name] for name in _global_names(function.__code__) if name in namespace}
    return {name: x for name, x in values.items() if not isinstance(x, FunctionType) or x.__globals__ is namespace}


def _global_names(code: CodeType) -> set[str]:
    """Return the names of the global variables that some code reads, with those of the functions defined in it."""
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"}
    return names.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
