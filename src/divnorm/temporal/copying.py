"""A deep copy of a model that does not lead back to it.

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

_ATOMS = (str, bytes, int, float, complex, type, type(None), ModuleType, Tensor)


class Copier:
    """Makes copies that share one `memo`, which is that of `copy.deepcopy`."""

    def __init__(self, memo: dict[int, Any] | None = None) -> None:
        self.memo = {} if memo is None else memo
        self.computed: list[Tensor] = []
        """The copies of tensors that were computed from weights, which lose that link. `weight_norm` keeps one."""
        self._rebound: dict[int, tuple[Any, Any]] = {}
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        for part in _reachable(value, self._copies):
            if isinstance(part, Tensor) and not part.is_leaf and id(part) not in self.memo:
                self.memo[id(part)] = part.detach().clone()
                self.computed.append(self.memo[id(part)])
        copied = copy.deepcopy(value, self.memo)
        self._copies = {id(x): x for x in self.memo.values()}
        self.memo.update(self._copies)  # a `__setstate__` may have made functions that lead to the copy already
        return self._rebind(copied)

    def _rebind(self, value: Any) -> Any:
        """Return a part of the copy, with the functions in it leading to the copy."""
        if isinstance(value, _ATOMS):
            return value
        if id(value) not in self._rebound:
            self._rebound[id(value)] = value, value
            self._rebound[id(value)] = value, self._rebuilt(value)
        return self._rebound[id(value)][1]

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return MethodType(self._rebind(value.__func__), self._rebind(value.__self__))
        if isinstance(value, BuiltinMethodType) and id(value.__self__) in self.memo:
            return getattr(self.memo[id(value.__self__)], value.__name__)
        if isinstance(value, weakref.ref) and id(value()) in self.memo:
            return weakref.ref(self.memo[id(value())])
        if isinstance(value, tuple):
            parts = [self._rebind(part) for part in value]
            is_same = all(new is old for new, old in zip(parts, value, strict=True))
            return value if is_same else getattr(value, "_make", tuple)(parts)
        if id(value) not in self._copies:
            return value
        if isinstance(value, partial):
            function, arguments = self._rebind((value.func, value.args))
            keywords = {name: self._rebind(x) for name, x in value.keywords.items()}
            value.__setstate__((function, arguments, keywords, vars(value)))  # type: ignore[attr-defined]
        if isinstance(value, dict | list):
            self._rebind_items(value)
        if isinstance(getattr(value, "__dict__", None), dict):
            self._rebind_items(vars(value))
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            self._give_own_class(value)
        return value

    def _rebind_items(self, items: Any) -> None:
        for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
            if (rebound := self._rebind(item)) is not item:
                items[key] = rebound

    def _give_own_class(self, module: nn.Module) -> None:
        """Parametrizations are properties of a class that torch makes for one module, and they close over it."""
        kind = type(module)
        members = {
            name: property(self._rebind(x.fget), self._rebind(x.fset)) if isinstance(x, property) else x
            for name, x in vars(kind).items()
        }
        module.__class__ = type(kind.__name__, kind.__bases__, members)

    def _function(self, function: FunctionType) -> FunctionType:
        if not self._belongs_to_model(function):
            return function
        cells = [
            CellType() if any(map(self._belongs_to_model, _contents([cell]))) else cell
            for cell in function.__closure__ or ()
        ]
        names = [name for name, value in _globals_of(function).items() if self._belongs_to_model(value)]
        namespace = dict(function.__globals__) if names else function.__globals__
        twin = FunctionType(function.__code__, namespace, function.__name__, None, tuple(cells))
        self._rebound[id(function)] = function, twin  # it may lead to itself
        for own, cell in zip(cells, function.__closure__ or (), strict=True):
            if own is not cell:
                own.cell_contents = self._captured(cell.cell_contents)
        namespace.update({name: self._captured(namespace[name]) for name in names})
        twin.__defaults__ = function.__defaults__ and tuple(map(self._captured, function.__defaults__))
        twin.__kwdefaults__ = {name: self._captured(x) for name, x in (function.__kwdefaults__ or {}).items()}
        vars(twin).update({name: self._captured(x) for name, x in vars(function).items()})
        return twin

    def _captured(self, value: Any) -> Any:
        """What is no part of the model stays shared, such as the list to which a user's hook adds."""
        return self.copy(value) if self._belongs_to_model(value) else value

    def _belongs_to_model(self, value: Any) -> bool:
        """Layers and weights count even if the model holds them only through a function."""
        if any(isinstance(x, nn.Module | nn.Parameter) for x in _reachable(value, self._copies, through_objects=False)):
            return True
        return any(id(x) in self.memo and not isinstance(x, tuple) for x in _reachable(value, self._copies))


def _reachable(start: Any, skipped: dict[int, Any], *, through_objects: bool = True) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    pending = [start]
    while pending:
        if id(value := pending.pop()) not in seen and id(value) not in skipped:
            seen[id(value)] = value
            yield value
            if not isinstance(value, _ATOMS) and (through_objects or callable(value) or isinstance(value, tuple)):
                pending.extend(_parts(value))


def _parts(value: Any) -> Iterator[Any]:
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
    if isinstance(attributes := getattr(value, "__dict__", None), dict):
        yield from list(attributes.values())


def _contents(cells: Iterable[CellType]) -> Iterator[Any]:
    for cell in cells:
        try:
            yield cell.cell_contents
        except ValueError:  # its variable has no value yet
            continue


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """Return the global variables that a function reads, without the functions that it imports."""
    namespace = function.__globals__
    values = {name: namespace[name] for name in _global_names(function.__code__) if name in namespace}
    return {name: x for name, x in values.items() if not isinstance(x, FunctionType) or x.__globals__ is namespace}


def _global_names(code: CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return own.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
