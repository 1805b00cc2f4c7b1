"""Seeded training that can be killed at any moment and resumed to the same result."""

import copy
import math
import operator
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from divnorm.devices import device_of, reseed, seeded
from divnorm.errors import RunError
from divnorm.report.folder import differences
from divnorm.report.progress import progress_bar
from divnorm.stimuli import Batch, Task, batch_on
from divnorm.store.files import real_path
from divnorm.temporal import Mechanism
from divnorm.training import diagnosis
from divnorm.training.checkpoint import Checkpoint, History, Snapshot
from divnorm.training.modes import held_modules, training_modes
from divnorm.training.provenance import FirstStep, Provenance, step_summary, structure
from divnorm.training.ranks import Ranks, current_ranks
from divnorm.training.steps import Learner, adam, gradients_only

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
    ddp: bool = True,
) -> pd.DataFrame:
    """Train a model in place with Adam on the cross-entropy, and leave it in evaluation mode.

    Frozen parts keep their weights and their batch norm's statistics. A part that is in evaluation mode, in a model
    that is in training mode, stays so.

    Batches are made on the model's device. Under torchrun, each process takes a share of every batch, and all end
    with the same model. One that is on a GPU moves to its process's own.

    Args:
        epoch_size: Sequences in an epoch. By default, one for each of the task's images.
        seed: Decides the order of the images, the task's randomness and the dropout. The global generators of
            torch, NumPy and Python are left as they were.
        checkpoint: A file to keep up to date. If it exists, training goes on from it. With more epochs than
            before, the weights end as if they had been asked for at the start.
        progress: The label of the progress bar, or None for no bar.
        ddp: False trains in this process alone, even under torchrun.

    Returns:
        The history: step, epoch, training loss and accuracy, and the mean of each mechanism's parameters.
    """
    epoch_size = len(task.images) if epoch_size is None else epoch_size
    if min(epochs, epoch_size, batch_size) < 1 or seed < 0:
        raise ValueError("epochs, epoch_size and batch_size must be at least 1, and seed at least 0.")
    if not 0 <= learning_rate < math.inf:
        raise ValueError(f"learning_rate must be finite and not negative, not {learning_rate}.")
    if not any(weights.requires_grad for weights in model.parameters()):
        raise ValueError("This model has no weights to learn. Unfreeze some, or give a mechanism learn=True.")
    if any(weights.requires_grad and weights.dtype == torch.float16 for weights in model.parameters()):
        raise ValueError(
            "In float16, Adam's squared gradients round to zero, and its steps become far too large. "
            "Train model.float(), within torch.autocast if you like, or freeze the float16 weights."
        )
    counts = map(operator.index, (epochs, epoch_size, batch_size, seed))
    plan, team = _Plan(float(learning_rate), *counts), current_ranks() if ddp else Ranks()
    if team.has_helpers:
        team.order(partial(_help, copy.deepcopy(model).cpu(), device_of(model), task, plan))
    path = None if checkpoint is None else real_path(Path(checkpoint).expanduser())
    return pd.DataFrame(_train(model, task, plan, team, path, progress or None))


@dataclass(frozen=True)
class _Plan:
    learning_rate: float
    epochs: int
    epoch_size: int
    batch_size: int
    seed: int

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.epoch_size / self.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.per_epoch

    def batches(self, task: Task, done: int, device: torch.device, rank: int) -> Iterator[Batch]:
        """The batches after step `done`. Each depends on the seed and its step alone, its dropout on the rank too."""
        images, size = len(task.images), self.batch_size
        for step in range(done, self.steps):
            epoch, place = divmod(step, self.per_epoch)
            if place == 0 or step == done:
                shuffler = np.random.default_rng([self.seed, 1, epoch])
                passes = [shuffler.permutation(images) for _ in range(math.ceil(self.epoch_size / images))]
                order = np.concatenate(passes)[: self.epoch_size]
            rng = np.random.default_rng([self.seed, 2, step])
            seed = int(rng.integers(1 << 32))
            _reseed_all(device, seed)  # a user's task or layer may draw from a global generator
            batch = batch_on(device, task, order[place * size : (place + 1) * size], rng)
            if rank:
                _reseed_all(device, seed + rank)
            yield batch


def _reseed_all(device: torch.device, seed: int) -> None:
    reseed(device, seed)
    np.random.seed(seed % (1 << 32))
    random.seed(seed)


@contextmanager
def _own_generators(device: torch.device) -> Iterator[None]:
    """Put the global generators of torch, NumPy and Python back as they were, after the block."""
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    try:
        with seeded(device, 0):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _help(model: nn.Module, device: torch.device, task: Task, plan: _Plan) -> None:
    team = current_ranks()
    _train(model.to(team.own_device(device)), task, plan, team, None, None)


def _train(model: nn.Module, task: Task, plan: _Plan, team: Ranks, path: Path | None, label: str | None) -> History:
    """Only the leader's `path` and `label` count."""
    with ExitStack() as stack:
        stack.enter_context(team.together())
        stack.enter_context(torch.inference_mode(False))
        stack.callback(torch.clear_autocast_cache)  # it holds casts of the weights before the last step
        if team.size > 1:
            _check_same_training(model, task, plan, team)
            model.to(team.own_device(device_of(model)))
        device, optimizer = device_of(model), adam(model, plan.learning_rate)
        arguments, saved = _arguments(model, plan), None
        stack.enter_context(_own_generators(device))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(training_modes(model))

        def replay() -> FirstStep:
            return step_summary(model, gradients_only(model, next(plan.batches(task, 0, device, 0))))

        def resume() -> Snapshot | None:
            nonlocal saved
            if path is None:
                return None
            saved = Checkpoint(path, Provenance(model, task, arguments, replay))
            stack.enter_context(saved.held())
            found = saved.read()
            if found is None:
                saved.save(Snapshot.of(model, optimizer, []))
            elif found.history and found.history[-1]["step"] > plan.steps:
                raise RunError(f"{path} is already past {plan.epochs} epochs. Ask for more, or use another path.")
            return found

        def stop(problem: str) -> RunError:
            kept = f" The last good checkpoint is kept at {path}." if path else ""
            return RunError(f"Training stopped at step {step} of {plan.steps}: {problem}.{kept}")

        def keep() -> None:
            if problem := diagnosis.broken_weights(model) or diagnosis.broken_statistics(model):
                raise stop(problem)
            if saved and (step == plan.steps or time.monotonic() - saved.saved_at >= SECONDS_PER_CHECKPOINT):
                saved.save(Snapshot.of(model, optimizer, history))

        snapshot = team.from_leader(resume)
        history = snapshot.restore(model, optimizer) if snapshot else []
        done = int(history[-1]["step"]) if history else 0
        bar = stack.enter_context(progress_bar(shown=label is not None and team.leads))
        line = bar.add_task(label or "", total=plan.steps, completed=done, note="")

        learner = stack.enter_context(closing(Learner(model, optimizer, team)))
        batches, scores = plan.batches(task, done, device, team.rank), []
        for step in range(done + 1, plan.steps + 1):
            loss, accuracy, suspect = learner.step(batches.__next__)
            if not math.isfinite(loss):
                causes = team.gather(suspect and diagnosis.cause_of_bad_loss(model, suspect))
                team.agree(stop(f"the loss is {loss}, because {next(filter(None, causes))}"))
            if saved and step == 1:
                saved.provenance.first_step = step_summary(model, loss)
            scores.append((loss, accuracy))
            bar.advance(line)
            if step % STEPS_PER_ROW and step < plan.steps:
                continue
            (loss, accuracy), scores = np.mean(scores, 0).tolist(), []
            row = {"step": step, "epoch": step / plan.per_epoch, "loss": loss, "accuracy": accuracy}
            history.append(row | _parameters(model))
            bar.update(line, note=f"loss {loss:.3f}")
            team.from_leader(keep)
        if team.size > 1:  # batch norm's running statistics are each rank's own
            leaders = team.from_leader(lambda: [buffer.cpu() for buffer in model.buffers()])
            for own, buffer in zip(model.buffers(), leaders, strict=True):
                own.copy_(buffer)
    return history


def _check_same_training(model: nn.Module, task: Task, plan: _Plan, team: Ranks) -> None:
    """The initial weights may differ, since DDP hands out the leader's."""
    is_lazy = any(map(nn.parameter.is_lazy, model.parameters()))
    team.agree(RunError("DDP needs a lazy layer's weights. Call the model once before training.") if is_lazy else None)
    shapes = {f"the shape of {name}": list(x.shape) for name, x in model.named_parameters()}
    own = {"epochs": plan.epochs, **_arguments(model, plan), "images": repr(task.images), **shapes, **structure(model)}
    first, *others = team.gather(own)
    for rank, other in enumerate(others, start=1):
        if changes := differences(first, other):
            advice = "Give every rank the same ones, or pass ddp=False to train a model in each."
            team.agree(RunError(f"From rank 0 to rank {rank} the arguments of train differ ({changes}). {advice}"))


def _arguments(model: nn.Module, plan: _Plan) -> dict[str, object]:
    return {
        "epoch size": plan.epoch_size,
        "batch size": plan.batch_size,
        "seed": plan.seed,
        "learning rate": plan.learning_rate,
        "modules in evaluation mode": held_modules(model),
    }


def _parameters(model: nn.Module) -> dict[str, float]:
    return {
        f"{layer}.{name}": float(value.detach().mean())
        for layer, module in model.named_modules()
        if isinstance(module, Mechanism)
        for name, value in module.natural_values().items()
    }
