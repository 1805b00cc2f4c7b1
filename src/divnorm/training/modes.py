"""Decides which modules are in training mode during training, and which stay in evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from torch import nn

from divnorm.temporal import Mechanism

_earlier_choices: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()
"""Training leaves a whole model in evaluation mode, so this remembers the parts that its user had put there."""


@contextmanager
def training_modes(model: nn.Module) -> Iterator[None]:
    """Put a model in training mode within the block, except for its `modules_in_eval_mode`.

    The block leaves the whole model in evaluation mode. After an error, it restores the modes that it found.
    """
    old_modes = {module: module.training for module in model.modules()}
    chosen = _chosen_by_user(model)
    held = set(modules_in_eval_mode(model))
    try:
        model.train()
        for name, module in model.named_modules():
            if name in held:
                module.training = False
        yield
    except BaseException:
        for module, mode in old_modes.items():
            module.training = mode
        raise
    model.eval()
    _earlier_choices[model] = chosen


def modules_in_eval_mode(model: nn.Module) -> list[str]:
    """Return the names of the modules that stay in evaluation mode during training.

    Those are the ones that the user put there on purpose, and the parts of frozen modules. A frozen part keeps its
    mode, unless it has buffers: then it is always in evaluation mode, since training mode would update them.
    """
    held = set(_chosen_by_user(model))
    follows_frozen_layer = False
    for name, module in model.named_modules():
        is_frozen = _is_frozen(module)
        if is_frozen:
            for part_name, part in module.named_modules(prefix=name):
                if not isinstance(part, Mechanism) and (list(part.buffers(recurse=False)) or not part.training):
                    held.add(part_name)
        if list(module.parameters(recurse=False)) and not isinstance(module, Mechanism):
            follows_frozen_layer = is_frozen
        elif follows_frozen_layer and hasattr(module, "running_mean"):  # This batch norm has no weights to freeze.
            held.add(name)
    return sorted(held)


def _chosen_by_user(model: nn.Module) -> list[str]:
    """Return the names of the modules that the user put in evaluation mode on purpose.

    Training and loading leave every layer in evaluation mode, and the layers keep it when they are reused in a new
    model. Nobody calls `eval()` on a convolution or a linear layer for its own sake. So a module's mode counts as left
    over if the nearest such layer, inside or before it, is in evaluation mode too, and either of the two is trained.
    """
    if not model.training:
        return _earlier_choices.get(model, [])
    chosen = []
    nearest = model
    for name, module in model.named_modules():
        nearest = next(filter(_has_weight_matrix, module.modules()), nearest)
        is_left_over = not nearest.training and (_is_trained(nearest) or _is_trained(module))
        if not (module.training or is_left_over):
            chosen.append(name)
    return chosen


def _has_weight_matrix(module: nn.Module) -> bool:
    """Return whether a module holds filters or a matrix itself, as a convolution or a linear layer does."""
    if isinstance(module, Mechanism):
        return False
    return any(nn.parameter.is_lazy(weights) or weights.dim() > 1 for weights in module.parameters(recurse=False))


def _is_trained(module: nn.Module) -> bool:
    return any(weights.requires_grad for weights in _ordinary_weights(module))


def _is_frozen(module: nn.Module) -> bool:
    weights = _ordinary_weights(module)
    return bool(weights) and not any(x.requires_grad for x in weights)


def _ordinary_weights(module: nn.Module) -> list[nn.Parameter]:
    """Return a module's parameters without those of its mechanisms, which may learn inside a frozen network."""
    in_mechanisms = {id(x) for part in module.modules() if isinstance(part, Mechanism) for x in part.parameters()}
    return [weights for weights in module.parameters() if id(weights) not in in_mechanisms]
