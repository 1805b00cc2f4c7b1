"""Finds where a number stopped being finite."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from divnorm.lab import answers
from divnorm.stimuli import Batch


def broken_weights(model: nn.Module) -> str | None:
    """Which weights are not finite, or None if all are."""
    broken = [name for name, weights in model.named_parameters() if not weights.isfinite().all()]
    if not broken:
        return None
    return f"the weights {', '.join(broken[:3])} are not finite. A gradient overflowed: lower the learning rate"


def broken_statistics(model: nn.Module) -> str | None:
    """Say which running variances overflowed, if any. The loss in training mode does not show that."""
    # Other buffers, such as masks, may be infinite by design.
    broken = [name for name, x in model.named_buffers() if name.endswith("running_var") and not x.isfinite().all()]
    return f"the statistics {', '.join(broken[:3])} are not finite. Scale that layer's input down" if broken else None


def cause_of_bad_loss(model: nn.Module, batch: Batch) -> str:
    if not batch.frames.isfinite().all():
        return "the task made frames that are not finite. Check the images and the task's settings"
    if weights := broken_weights(model):
        return weights

    culprits = []

    def watch(name: str, module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor) and not output.isfinite().all():
            culprits.append(f"layer {name}, {module}, is the first whose output is not finite")

    leaves = [(name, module) for name, module in model.named_modules() if not list(module.children())]
    hooks = [module.register_forward_hook(partial(watch, name)) for name, module in leaves]
    try:
        with torch.no_grad():
            answers(model, batch)
    finally:
        for hook in hooks:
            hook.remove()
    return f"{culprits[0] if culprits else 'the output overflowed'}. Check its parameters, or lower the learning rate"
