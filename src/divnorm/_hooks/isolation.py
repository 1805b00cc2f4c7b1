"""Runs a user's model in ways that leave no trace, in the model or in the global generators."""

import copy
import random
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from divnorm._hooks import hooking
from divnorm._kernels import compat
from divnorm.devices import reseed

_lock = threading.RLock()
_users: Counter[nn.Module] = Counter()
_modes: dict[nn.Module, bool] = {}


@contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Dropout off and no gradients, for the length of the block. The model may be a plain function."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    with _lock:  # blocks in several threads may overlap, and only the last to end restores a module's mode
        for module in modules:
            _modes.setdefault(module, module.training)
        _users.update(modules)
        if any(module.training for module in modules):
            modules[0].eval()
    try:
        with torch.no_grad():
            yield
    finally:
        with _lock:
            _users.subtract(modules)
            modes = {module: not _users[module] and _modes[module] for module in modules}
            for module, mode in modes.items():
                if module.training != mode:
                    module.train(mode)  # a subclass may do more here than set the flag
            for module, mode in modes.items():
                module.training = mode
                if not _users[module]:
                    del _users[module], _modes[module]


@contextmanager
def keeping_generators(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """The global generators of torch, NumPy and Python end the block as they began it. A seed restarts them."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type in ("cpu", "meta") else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
            if seed is not None:
                reseed(device, seed)
                random.seed(int(seed))
                np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def keeping_state(model: nn.Module) -> Iterator[None]:
    """Whatever the model stores in its own attributes and buffers during the block is undone at the end."""
    restorers: list[Callable[[], object]] = []
    empty: list[dict[Any, Any]] = []  # most of a module's attributes are empty tables, which need no copy
    for module in model.modules():
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) or compat.is_scripted(module):
            continue
        restorers.append(partial(_restore_dict, vars(module), dict(vars(module))))
        # Torch's own layers leave their weights alone, and those are most of the memory.
        writes_weights = not is_torch_layer(module) or getattr(module, "max_norm", None)
        weights = module.parameters(recurse=False) if writes_weights else ()
        for value in (*vars(module).values(), *module.buffers(recurse=False), *weights):
            if isinstance(value, dict) and not value:
                empty.append(value)
            elif restore := _restorer(value):
                restorers.append(restore)
    try:
        yield
    finally:
        for table in filter(None, empty):
            _restore_dict(table, {})
        for restore in reversed(restorers):
            restore()


def is_torch_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.modules.")


def _restorer(value: Any) -> Callable[[], object] | None:
    """Return a function that gives the value back its present contents, if those can change."""
    if isinstance(value, dict):
        return partial(_restore_dict, value, dict(value))
    if isinstance(value, list | deque):
        return partial(_restore_items, value, list(value))
    if isinstance(value, Tensor) and value.layout == torch.strided and value.is_leaf:
        return partial(_restore_tensor, value, value.detach().clone())
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", copy.deepcopy(value.bit_generator.state))
    return None


def _restore_dict(now: dict[Any, Any], before: dict[Any, Any]) -> None:
    """Modes and divnorm's hooks are left alone, since another thread may have changed them meanwhile."""
    for key in {**before, **now}:
        if key in now and key in before and now[key] is before[key]:
            continue
        if key == "training" or hooking.is_ours(now.get(key)) or hooking.is_ours(before.get(key)):
            continue
        if key in before:
            now[key] = before[key]
        else:
            del now[key]


def _restore_items(now: list[Any] | deque[Any], before: list[Any]) -> None:
    if list(map(id, now)) != list(map(id, before)):
        now.clear()
        now.extend(before)


def _restore_tensor(now: Tensor, before: Tensor) -> None:
    if now.shape != before.shape:
        now.data = before
    elif not now.is_meta and not torch.equal(now, before) and not ((now == before) | (before != before)).all():
        now.detach().copy_(before)
