"""Runs a user's model in ways that leave no trace in the model or in the global random generators."""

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

from divnorm._hooks.forward_hooks import is_divnorm_hook
from divnorm._kernels import compat
from divnorm.devices import CPU, seeded

# Blocks of `evaluating` in several threads may overlap, and only the last to end restores a module's mode.
_mode_lock = threading.RLock()
_open_blocks: Counter[nn.Module] = Counter()
_was_training: dict[nn.Module, bool] = {}


@contextmanager
def evaluating(model: object) -> Iterator[None]:
    """Put a model in evaluation mode, and turn gradients off, for the length of a `with` block.

    Afterwards each module is back in its own mode, so a frozen batch norm in a training network stays frozen.

    Parameters
    ----------
    model : torch.nn.Module or callable
        A torch module. For anything else, such as a plain function, only the gradients are turned off.

    Examples
    --------
    >>> import torch
    >>> import divnorm as dn
    >>> dropout = torch.nn.Dropout()
    >>> with dn.lab.evaluating(dropout):
    ...     dropout(torch.ones(4))
    tensor([1., 1., 1., 1.])
    >>> dropout.training
    True
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    with _mode_lock:
        for module in modules:
            _was_training.setdefault(module, module.training)
        _open_blocks.update(modules)
        if any(module.training for module in modules):
            modules[0].eval()
    try:
        with torch.no_grad():
            yield
    finally:
        with _mode_lock:
            _open_blocks.subtract(modules)
            modes = {module: _was_training[module] and not _open_blocks[module] for module in modules}
            for module, mode in modes.items():
                if module.training != mode:
                    module.train(mode)  # A subclass may do more here than set the flag.
            for module, mode in modes.items():
                module.training = mode
                if not _open_blocks[module]:
                    del _open_blocks[module], _was_training[module]


@contextmanager
def fork_rng(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Restore the global generators of torch, NumPy and Python when the block ends. A seed restarts them within it.

    A user's model may draw from any of them, whereas `devices.seeded` covers only torch's.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    device = CPU if device.type == "meta" else device
    other_devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(other_devices, device_type=device.type) if seed is None else seeded(device, seed):
            if seed is not None:
                random.seed(int(seed))
                np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def restoring_attributes(model: nn.Module) -> Iterator[None]:
    """Undo, when the block ends, whatever the model has stored in its own attributes, buffers and weights."""
    restorers: list[Callable[[], object]] = []
    empty_dicts: list[dict[Any, Any]] = []  # Most of a module's attributes are such, and they need no copy.
    for module in model.modules():
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) or compat.is_scripted(module):
            continue
        restorers.append(partial(_restore_dict, vars(module), dict(vars(module))))
        # Torch's own layers leave their weights alone, and those are most of the memory.
        may_write_weights = not is_torch_layer(module) or getattr(module, "max_norm", None)
        weights = module.parameters(recurse=False) if may_write_weights else ()
        for value in (*vars(module).values(), *module.buffers(recurse=False), *weights):
            if isinstance(value, dict) and not value:
                empty_dicts.append(value)
            elif restore := _restorer(value):
                restorers.append(restore)
    try:
        yield
    finally:
        for filled in filter(None, empty_dicts):
            _restore_dict(filled, {})
        for restore in reversed(restorers):
            restore()


def is_torch_layer(module: nn.Module) -> bool:
    """Return whether a module's class is one of torch's own, and not a subclass or a user's."""
    return type(module).__module__.startswith("torch.nn.modules.")


def _restorer(value: Any) -> Callable[[], object] | None:
    """Return a function that gives a value back its present contents, or None if they cannot change."""
    if isinstance(value, dict):
        return partial(_restore_dict, value, dict(value))
    if isinstance(value, list | deque):
        return partial(_restore_items, value, list(value))
    if isinstance(value, Tensor) and value.layout == torch.strided and value.is_leaf:
        return partial(_restore_tensor, value, value.detach().clone())
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", copy.deepcopy(value.bit_generator.state))
    return None


def _restore_dict(current: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Give a dict its saved entries, but for modes and divnorm's hooks, which another thread may have changed."""
    for key in {**saved, **current}:
        if key in current and key in saved and current[key] is saved[key]:
            continue
        if key == "training" or is_divnorm_hook(current.get(key)) or is_divnorm_hook(saved.get(key)):
            continue
        if key in saved:
            current[key] = saved[key]
        else:
            del current[key]


def _restore_items(current: list[Any] | deque[Any], saved: list[Any]) -> None:
    """Give a list or a deque its saved items, if they have changed."""
    if list(map(id, current)) != list(map(id, saved)):
        current.clear()
        current.extend(saved)


def _restore_tensor(current: Tensor, saved: Tensor) -> None:
    """Give a tensor its saved values. It is written to only if they have changed, since autograd counts writes."""
    if current.shape != saved.shape:
        current.data = saved
    elif not current.is_meta and not torch.equal(current, saved) and not ((current == saved) | (saved != saved)).all():
        current.detach().copy_(saved)
