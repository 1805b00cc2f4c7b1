"""Seeded training that can be killed at any moment and resumed to the same result."""

import math
import operator
import time
from collections.abc import Iterator
from contextlib import ExitStack
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional

from divnorm.errors import RunError
from divnorm.lab import answers
from divnorm.runs import diagnosis
from divnorm.runs.checkpoint import Checkpoint, History
from divnorm.runs.folder import exclusively
from divnorm.runs.progress import progress_bar
from divnorm.stimuli import Batch, Task
from divnorm.store.files import digest
from divnorm.store.models import mechanism_settings
from divnorm.temporal import Mechanism

STEPS_PER_ROW = 50
"""The history has a row for this many steps. Checkpoints fall on the ends of rows."""
SECONDS_PER_CHECKPOINT = 5.0


def train(
    model: nn.Module,
    task: Task,
    *,
    epochs: int,
    epoch_size: int | None = None,
    batch_size: int = 64,
    learning_rate: float = 1e-3,
    seed: int = 0,
    checkpoint: str | PathLike[str] | None = None,
    progress: str | None = "Training",
) -> pd.DataFrame:
    """Train a model in place with Adam on the cross-entropy, and leave it in evaluation mode.

    Args:
        epoch_size: Sequences in an epoch. By default, one for each of the task's images.
        seed: Decides the order of the images, the task's chance and the dropout. Torch's generator is left alone.
        checkpoint: A file to keep up to date. If it exists, training goes on from it. With more epochs than
            before, the weights end as if they had been asked for at the start.
        progress: The label of the progress bar, or None for no bar.

    Returns:
        The history: step, epoch, training loss and accuracy, and the mean of each mechanism's parameters.
    """
    epoch_size = len(task.images) if epoch_size is None else epoch_size
    if min(epochs, epoch_size, batch_size) < 1 or seed < 0:
        raise ValueError("epochs, epoch_size and batch_size must be at least 1, and seed at least 0.")
    epochs, epoch_size, batch_size, seed = map(operator.index, (epochs, epoch_size, batch_size, seed))
    learning_rate = float(learning_rate)
    per_epoch = math.ceil(epoch_size / batch_size)
    steps, optimizer = epochs * per_epoch, adam(model, learning_rate)

    with ExitStack() as stack:
        history: History = []
        saved = None
        if checkpoint is not None:
            path = Path(checkpoint).expanduser()
            stack.enter_context(exclusively(path.with_name(f".{path.name}.lock"), path))
            configuration = {
                "epoch size": epoch_size,
                "batch size": batch_size,
                "seed": seed,
                "learning rate": learning_rate,
                "task": repr(task),
                **_identity(model),
            }
            saved = Checkpoint(path, model, optimizer, configuration)
            history = saved.restore()
        done = int(history[-1]["step"]) if history else 0
        if done > steps:
            raise RunError(f"{checkpoint} is already past {epochs} epochs. Ask for more, or use another path.")
        if saved and not done:
            saved.save(history)
        bar = stack.enter_context(progress_bar(shown=progress is not None))
        line = bar.add_task(progress or "", total=steps, completed=done, note="")
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.enable_grad())

        def stop(problem: str, step: int) -> RunError:
            kept = f" The last good checkpoint is kept at {checkpoint}." if saved else ""
            return RunError(f"Training stopped at step {step} of {steps}: {problem}.{kept}")

        model.train()
        scores, last_saved = [], time.monotonic()
        for step, batch in enumerate(_schedule(task, epoch_size, batch_size, seed, done, steps), start=done + 1):
            scores.append(training_step(model, optimizer, batch))
            if not math.isfinite(scores[-1][0]):
                raise stop(f"the loss is {scores[-1][0]}, because {diagnosis.cause_of_bad_loss(model, batch)}", step)
            bar.advance(line)
            if step % STEPS_PER_ROW and step < steps:
                continue
            if problem := diagnosis.broken_weights(model):
                raise stop(problem, step)
            (loss, accuracy), scores = np.mean(scores, 0).tolist(), []
            history.append(
                {
                    "step": step,
                    "epoch": step / per_epoch,
                    "loss": loss,
                    "accuracy": accuracy,
                    **_parameters(model),
                }
            )
            bar.update(line, note=f"loss {loss:.3f}")
            if saved and (step == steps or time.monotonic() - last_saved >= SECONDS_PER_CHECKPOINT):
                saved.save(history)
                last_saved = time.monotonic()
    model.eval()
    return pd.DataFrame(history)


def adam(model: nn.Module, learning_rate: float = 1e-3) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), learning_rate, fused=True)


def training_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> tuple[float, float]:
    """The loss and accuracy on a batch. The model learns from it unless the loss is not finite."""
    optimizer.zero_grad()
    logits = answers(model, batch).flatten(0, -2)
    labels = batch.labels.flatten().to(logits.device)
    loss = functional.cross_entropy(logits, labels)
    if loss.isfinite():
        loss.backward()
        optimizer.step()
    return loss.item(), int((logits.argmax(1) == labels).sum()) / len(labels)


def _schedule(task: Task, epoch_size: int, batch_size: int, seed: int, done: int, steps: int) -> Iterator[Batch]:
    """The batches after step `done`. Each, with its dropout, depends on the seed and its step alone."""
    per_epoch, images = math.ceil(epoch_size / batch_size), len(task.images)
    for step in range(done, steps):
        epoch, place = divmod(step, per_epoch)
        if place == 0 or step == done:
            shuffler = np.random.default_rng([seed, 1, epoch])
            passes = [shuffler.permutation(images) for _ in range(math.ceil(epoch_size / images))]
            order = np.concatenate(passes)[:epoch_size]
        rng = np.random.default_rng([seed, 2, step])
        torch.default_generator.manual_seed(int(rng.integers(1 << 32)))
        yield task.batch(order[place * batch_size : (place + 1) * batch_size], rng)


def _identity(model: nn.Module) -> dict[str, object]:
    return {
        "initial weights": digest(model.state_dict()),
        "layers": [f"{type(x).__name__}({x.extra_repr()})" for x in model.modules()],
        "mechanisms": mechanism_settings(model),
        "learned": [name for name, weights in model.named_parameters() if weights.requires_grad],
    }


def _parameters(model: nn.Module) -> dict[str, float]:
    return {
        f"{layer}.{name}": float(value.detach().mean())
        for layer, module in model.named_modules()
        if isinstance(module, Mechanism)
        for name, value in module.natural_values().items()
    }
