"""`dn.train`: a seeded training loop that can be killed at any moment, and resumes to the same result."""

import logging
import math
import operator
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from divnorm._hooks import excuse_taps, fork_rng
from divnorm.devices import device_of, reseed
from divnorm.errors import RunError
from divnorm.report.folder import describe_differences
from divnorm.report.progress import progress_bar
from divnorm.stimuli import Batch, Task, batch_on
from divnorm.store.writing import real_path
from divnorm.temporal import Mechanism
from divnorm.training.checkpoint import Checkpoint, History, Provenance, Snapshot, describe_structure
from divnorm.training.modes import modules_in_eval_mode, training_modes
from divnorm.training.ranks import Ranks, current_ranks
from divnorm.training.steps import DivergenceError, Learner, ParallelLearner, adam, describe_overflow

STEPS_PER_ROW = 50
"""Each row of the history averages this many steps. Checkpoints are written only at the end of a row."""
SECONDS_PER_CHECKPOINT = 5.0

_ROUNDING = 1e-5  # Rows may differ by this fraction, as they do between one process and several.
_SURROUNDINGS = "a hook, an intervention, autocast, the task's code, a value that your code reads, or Python's version"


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
    ddp: bool = True,
) -> pd.DataFrame:
    """Train a classifier in place with Adam on the cross-entropy, and leave it in evaluation mode.

    The model trains in training mode, with two exceptions. Frozen parts keep their weights and their batch norm's
    statistics. A layer that you put in evaluation mode on its own, as with `model[1].eval()`, stays there.

    Under torchrun, each process trains on a part of every batch with `DistributedDataParallel`, and all end with the
    same model. A model that is on a GPU moves to its process's own GPU.

    Parameters
    ----------
    model : torch.nn.Module
        A module that maps frames `[batch, time, ...]` to logits `[batch, time, classes]`. Batches are made on its
        device.
    task : Task
        The source of labelled sequences, such as `dn.stimuli.NoiseTask`. If a sequence has one label, only its last
        frame is scored.
    epochs : int
        The number of epochs.
    epoch_size : int, optional
        The number of sequences in an epoch. By default there is one for each of the task's images.
    batch_size : int
        The number of sequences in a step, over all processes together.
    learning_rate : float
        Adam's learning rate.
    seed : int
        The seed of the images' order, the task's randomness and the dropout. It does not set the initial weights.
        The global generators of torch, NumPy and Python are left as they were.
    checkpoint : str or path, optional
        A file to keep up to date. If it exists, training resumes from it, so build the model from the same seed as
        before. With more epochs than before, the weights end as if those had been asked for at the start.
    progress : str or None
        The label of the progress bar, or None for no bar.
    ddp : bool
        Whether to train together with the other processes of torchrun. False trains in this process alone.

    Returns
    -------
    pandas.DataFrame
        The history, with a row for every 50 steps and one for the last. It has the `step`, the `epoch`, the mean
        training `loss` and `accuracy` (from 0 to 1), and each mechanism's parameters, averaged over channels.

    Raises
    ------
    ValueError
        If a number is out of range, or the model has no weights to learn or learns some in float16.
    divnorm.errors.RunError
        If the loss stops being finite, or the checkpoint is from other training. The message names the cause.

    Examples
    --------
    >>> import divnorm as dn
    >>> from torch import nn
    >>> task = dn.stimuli.NoiseTask(dn.stimuli.load_dataset("digits").train[:128])
    >>> network = dn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 32), dn.Additive(), nn.Linear(32, 10))
    >>> history = dn.train(network, task, epochs=3, checkpoint="checkpoint.safetensors", progress=None)
    >>> list(history.columns)
    ['step', 'epoch', 'loss', 'accuracy', '2.alpha', '2.beta']
    >>> history[["step", "epoch"]]
       step  epoch
    0     6    3.0
    """
    _check_trainable(model)
    if not (hasattr(task, "images") and hasattr(task, "batch")):
        raise TypeError(
            f"`task` must have `images` and a method `batch`, and a {type(task).__name__} does not. Use a task such as "
            "dn.stimuli.NoiseTask(data.train), or write one as dn.stimuli.Task describes."
        )
    schedule = _Schedule(
        epochs=operator.index(epochs),
        epoch_size=len(task.images) if epoch_size is None else operator.index(epoch_size),
        batch_size=operator.index(batch_size),
        learning_rate=float(learning_rate),
        seed=operator.index(seed),
    )
    ranks = current_ranks() if ddp else Ranks()
    path = None if checkpoint is None else real_path(Path(checkpoint).expanduser())
    with torch.inference_mode(False), torch.enable_grad():
        if ranks.size > 1:
            _check_same_on_all_ranks(model, task, schedule, ranks)
            model.to(ranks.select_device(device_of(model)))
        return pd.DataFrame(_Training(model, task, schedule, ranks, path, progress).run())


@dataclass(frozen=True)
class _Schedule:
    """The numbers that decide which batches a training sees, and how fast it learns from them."""

    epochs: int
    epoch_size: int
    batch_size: int
    learning_rate: float
    seed: int

    def __post_init__(self) -> None:
        if min(self.epochs, self.epoch_size, self.batch_size) < 1 or self.seed < 0:
            raise ValueError("`epochs`, `epoch_size` and `batch_size` must be at least 1, and `seed` at least 0.")
        if not 0 <= self.learning_rate < math.inf:
            raise ValueError(f"`learning_rate` must be finite and not negative, not {self.learning_rate}.")

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.epoch_size / self.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def batches(self, task: Task, start: int, device: torch.device, rank: int) -> Iterator[Batch]:
        """Yield the batches that follow the first `start`, and seed the global generators for each.

        A batch depends only on the seed and on its step. The dropout that follows also depends on the rank.
        """
        for step in range(start, self.steps):
            epoch, index = divmod(step, self.steps_per_epoch)
            if index == 0 or step == start:
                order = self._image_order(len(task.images), epoch)
            rng = np.random.default_rng([self.seed, 2, step])
            seed = int(rng.integers(1 << 32))
            _seed_global_generators(device, seed)  # A user's task or layer may draw from any of them.
            batch = batch_on(device, task, order[index * self.batch_size : (index + 1) * self.batch_size], rng)
            if rank:
                _seed_global_generators(device, seed + rank)
            yield batch

    def _image_order(self, images: int, epoch: int) -> np.ndarray:
        """Return the index of the image in each of an epoch's sequences. No image repeats before all were shown."""
        rng = np.random.default_rng([self.seed, 1, epoch])
        passes = [rng.permutation(images) for _ in range(math.ceil(self.epoch_size / images))]
        return np.concatenate(passes)[: self.epoch_size]


class _Training:
    """One call of `train`, on one rank. Only rank 0 has a checkpoint and shows a progress bar."""

    def __init__(
        self, model: nn.Module, task: Task, schedule: _Schedule, ranks: Ranks, path: Path | None, label: str | None
    ) -> None:
        """Set up the optimizer, an empty history and the progress bar. `path` is the checkpoint's file, or None."""
        self.model = model
        self.task = task
        self.schedule = schedule
        self.ranks = ranks
        self.path = path
        self.arguments = _describe_arguments(model, schedule)  # This reads the modes, so it comes before they change.
        self.optimizer = adam(model, schedule.learning_rate)
        self.checkpoint: Checkpoint | None = None
        self.history: History = []
        self.step = 0
        self.bar = progress_bar(shown=bool(label) and ranks.rank == 0)
        self.bar_task = self.bar.add_task(label or "", total=schedule.steps, note="")

    def run(self) -> History:
        """Train from the checkpoint, or else from the start, and return the whole history."""
        device = device_of(self.model)
        with fork_rng(device), training_modes(self.model), ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)  # It holds casts of the weights from before the last step.
            snapshot = self.ranks.broadcast(self.ranks.run_on_rank0(partial(self._open_checkpoint, stack)))
            if snapshot is not None:
                excuse_taps()  # The stored steps ran under any intervention, which may now have no step left to act on.
            if snapshot and snapshot.history and not snapshot.needs_confirming:
                snapshot.restore(self.model, self.optimizer)
                self.history = snapshot.history
                self.step = int(self.history[-1]["step"])

            learner = Learner(self.model, self.optimizer)
            if self.ranks.size > 1:
                learner = stack.enter_context(closing(ParallelLearner(self.model, self.optimizer, self.ranks)))
            batches = self.schedule.batches(self.task, self.step, device, self.ranks.rank)
            self.bar.reset(self.bar_task, completed=self.step)
            stack.enter_context(self.bar)
            try:
                if snapshot and snapshot.needs_confirming:
                    self._confirm(snapshot.history, learner, batches)
                while self.step < self.schedule.steps:
                    next_row = (self.step // STEPS_PER_ROW + 1) * STEPS_PER_ROW
                    self._train_row(min(next_row, self.schedule.steps), learner, batches)
                    self.ranks.run_on_rank0(self._save_if_due)
            except DivergenceError as error:
                kept = f" The last good checkpoint is kept at {self.path}." if self.path else ""
                raise RunError(
                    f"Training stopped at step {self.step} of {self.schedule.steps}: {error}.{kept}"
                ) from None
            if isinstance(learner, ParallelLearner):
                learner.copy_buffers_from_rank0()
        return self.history

    def _open_checkpoint(self, stack: ExitStack) -> Snapshot | None:
        """Lock the checkpoint file until `stack` closes, and return the training state that it holds.

        If there is no file yet, save the initial state there and return None.
        """
        if self.path is None:
            return None
        self.checkpoint = Checkpoint(self.path, Provenance(self.model, self.task, self.arguments))
        stack.enter_context(self.checkpoint.locked())
        snapshot = self.checkpoint.read()
        if snapshot is None:
            self._save()
        elif snapshot.history and snapshot.history[-1]["step"] > self.schedule.steps:
            raise RunError(
                f"{self.path} is already past {self.schedule.epochs} epochs. Ask for more, or use another path."
            )
        elif snapshot.needs_confirming:
            message = "Since %s was written, %s has changed. Its steps are repeated, to see whether that matters."
            logging.getLogger("divnorm").warning(message, self.path, _SURROUNDINGS)
        return snapshot

    def _confirm(self, stored: History, learner: Learner, batches: Iterator[Batch]) -> None:
        """Train again from the start, and refuse a checkpoint if the history differs from its `stored` one.

        This is done when hooks, autocast or other code around the model changed since the checkpoint was written. No
        shorter check will do, since an edit can first take effect at any step.
        """
        initial_weights = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        for row in stored:
            self._train_row(int(row["step"]), learner, batches)
            if not all(math.isclose(x, self.history[-1][name], rel_tol=_ROUNDING) for name, x in row.items()):
                self.model.load_state_dict(initial_weights)
                raise RunError(
                    f"{self.path} is from other training: {_SURROUNDINGS} has changed. Repeated from its first step, "
                    f"the training differs by step {self.step}. Use another path, or undo the change."
                )
        self.ranks.run_on_rank0(self._save)

    def _train_row(self, last_step: int, learner: Learner, batches: Iterator[Batch]) -> None:
        """Train up to `last_step`, and add a row with the mean scores of those steps to the history."""
        scores = []
        while self.step < last_step:
            self.step += 1
            scores.append(learner.step(batches))
            self.bar.advance(self.bar_task)
        loss, accuracy = np.mean(scores, axis=0).tolist()
        row = {
            "step": self.step,
            "epoch": self.step / self.schedule.steps_per_epoch,
            "loss": loss,
            "accuracy": accuracy,
        }
        self.history.append(row | _mechanism_parameters(self.model))
        self.bar.update(self.bar_task, note=f"loss {loss:.3f}")
        if problem := next(filter(None, self.ranks.gather(describe_overflow(self.model))), None):
            raise DivergenceError(problem)

    def _save_if_due(self) -> None:
        is_last = self.step == self.schedule.steps
        if self.checkpoint and (is_last or time.monotonic() - self.checkpoint.saved_at >= SECONDS_PER_CHECKPOINT):
            self._save()

    def _save(self) -> None:
        if self.checkpoint:
            self.checkpoint.save(Snapshot.take(self.model, self.optimizer, self.history))


def _check_trainable(model: nn.Module) -> None:
    learned = [weights for weights in model.parameters() if weights.requires_grad]
    if not learned:
        raise ValueError("This model has no weights to learn. Unfreeze some, or give a mechanism `learn=True`.")
    if any(weights.dtype == torch.float16 for weights in learned):
        raise ValueError(
            "In float16, Adam's squared gradients round to zero, and its steps become far too large. "
            "Train model.float(), within torch.autocast if you like, or freeze the float16 weights."
        )


def _check_same_on_all_ranks(model: nn.Module, task: Task, schedule: _Schedule, ranks: Ranks) -> None:
    """Refuse ranks that were asked for different trainings. Initial weights may differ, since DDP copies rank 0's."""
    if any(ranks.gather(any(map(nn.parameter.is_lazy, model.parameters())))):
        raise RunError("DDP needs a lazy layer's weights. Call the model once before training.")
    description = {
        "epochs": schedule.epochs,
        **_describe_arguments(model, schedule),
        "images": repr(task.images),
        **{f"the shape of {name}": list(weights.shape) for name, weights in model.named_parameters()},
        **describe_structure(model),
    }
    first, *others = ranks.gather(description)
    for rank, other in enumerate(others, start=1):
        if changes := describe_differences(first, other):
            raise RunError(
                f"From rank 0 to rank {rank} the arguments of train differ ({changes}). "
                "Give every rank the same ones, or pass ddp=False to train a model in each."
            )


def _describe_arguments(model: nn.Module, schedule: _Schedule) -> dict[str, object]:
    """Return the settings that must stay the same when training resumes. The number of epochs may grow."""
    return {
        "epoch size": schedule.epoch_size,
        "batch size": schedule.batch_size,
        "seed": schedule.seed,
        "learning rate": schedule.learning_rate,
        "modules in evaluation mode": modules_in_eval_mode(model),
    }


def _mechanism_parameters(model: nn.Module) -> dict[str, float]:
    """Return each parameter of each mechanism, averaged over channels, under a name such as `"1.alpha"`."""
    return {
        f"{layer_name}.{name}": float(value.detach().mean())
        for layer_name, layer in model.named_modules()
        if isinstance(layer, Mechanism)
        for name, value in layer.natural_values().items()
    }


def _seed_global_generators(device: torch.device, seed: int) -> None:
    reseed(device, seed)
    np.random.seed(seed % (1 << 32))
    random.seed(seed)
