"""How well a model does a task."""

import math
from statistics import NormalDist
from typing import NamedTuple

from torch import Tensor, nn

from divnorm._hooks.isolation import keeping_generators
from divnorm._hooks.outputs import activation
from divnorm.devices import device_of, precision_of
from divnorm.stimuli import Batch, Task, batches
from divnorm.temporal import Sequential, evaluating


class Accuracy(NamedTuple):
    """A proportion of correct answers, with Wilson's 95% interval over the sequences."""

    accuracy: float
    low: float
    high: float
    sequences: int

    @staticmethod
    def of(correct: float, sequences: int) -> "Accuracy":
        z, share = NormalDist().inv_cdf(0.975), correct / sequences
        centre = (correct + z**2 / 2) / (sequences + z**2)
        margin = z * math.sqrt(correct * (1 - share) + z**2 / 4) / (sequences + z**2)
        return Accuracy(share, min(max(centre - margin, 0), share), max(min(centre + margin, 1), share), sequences)


def answers(model: nn.Module, batch: Batch) -> Tensor:
    """The model's logits at the frames that have labels."""
    frames = batch.frames.to(device_of(model, batch.frames.device))
    if frames.is_floating_point():
        frames = frames.to(precision_of(model, frames.dtype))
    if batch.labels.dim() > 1:
        return activation(model(frames))
    return model(frames, last=True) if type(model).forward is Sequential.forward else activation(model(frames))[:, -1]


def accuracy(model: nn.Module, task: Task, seed: int = 0, sequences: int | None = None) -> Accuracy:
    """Accuracy over one sequence for each of the task's images, or for its first `sequences`, with dropout off.

    Where every frame has a label, a sequence scores its share of correct frames, and the interval is conservative.
    """
    correct, total = 0.0, len(task.images) if sequences is None else min(sequences, len(task.images))
    if total < 1:
        raise ValueError(f"Accuracy needs at least one sequence, not {total}.")
    with evaluating(model), keeping_generators(device_of(model)):
        for batch in batches(task, seed=seed, count=total, device=device_of(model)):
            logits = answers(model, batch)
            if logits.shape[:-1] != batch.labels.shape or logits.shape[-1] < 2:
                raise ValueError(
                    f"The model must give a logit for each class, but gave {list(logits.shape)} for labels of shape "
                    f"{list(batch.labels.shape)}."
                )
            hits = (logits.argmax(-1) == batch.labels.to(logits.device)) & ~logits.isnan().any(-1)
            correct += float(hits.cpu().double().reshape(len(hits), -1).mean(1).sum())
    return Accuracy.of(correct, total)
