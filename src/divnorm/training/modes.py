"""Which modules train, and which are held in evaluation mode while they do."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from torch import nn

from divnorm.temporal import Mechanism

_held_before: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()
"""Training leaves a whole model in evaluation mode, which hides the parts that its user had put there."""


def held_modules(model: nn.Module) -> list[str]:
    """Return the names of the modules that stay in evaluation mode during training.

    A model that is itself in evaluation mode, as after loading or training, says nothing by that. So there only the
    frozen parts stay. In a frozen part, a module with buffers stays whatever its mode, since it would update them.
    """
    held, follows_frozen = set(_chosen(model)), False
    for name, module in model.named_modules():
        is_frozen = _is_frozen(module)
        if is_frozen:
            parts = (pair for pair in module.named_modules(prefix=name) if not isinstance(pair[1], Mechanism))
            held.update(own for own, part in parts if _has_buffers(part) or not part.training)
        if next(module.parameters(recurse=False), None) is not None and not isinstance(module, Mechanism):
            follows_frozen = is_frozen
        elif follows_frozen and hasattr(module, "running_mean"):  # batch norm without weights of its own
            held.add(name)
    return sorted(held)


@contextmanager
def training_modes(model: nn.Module) -> Iterator[None]:
    """Train all but the `held_modules` within the block. Its end leaves evaluation mode, and an error the old modes."""
    modes = [(module, module.training) for module in model.modules()]
    chosen, held = _chosen(model), set(held_modules(model))
    try:
        model.train()
        for name, module in model.named_modules():
            if name in held:
                module.training = False
        yield
    except BaseException:
        for module, mode in modes:
            module.training = mode
        raise
    model.eval()
    _held_before[model] = chosen


def _chosen(model: nn.Module) -> list[str]:
    """Return the names of the modules that the user has put in evaluation mode within a model in training mode."""
    if not model.training:
        return _held_before.get(model, [])
    return [name for name, module in model.named_modules() if not module.training]


def _is_frozen(module: nn.Module) -> bool:
    """Whether a module has weights and learns none, apart from those of its mechanisms."""
    adapting = {id(x) for part in module.modules() if isinstance(part, Mechanism) for x in part.parameters()}
    learns = [x.requires_grad for x in module.parameters() if id(x) not in adapting]
    return bool(learns) and not any(learns)


def _has_buffers(module: nn.Module) -> bool:
    return next(module.buffers(recurse=False), None) is not None
