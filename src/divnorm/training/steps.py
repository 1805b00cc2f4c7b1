"""One step of training, in one process or shared between several."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from divnorm._kernels.compat import remove_ddp_hooks
from divnorm.devices import device_of
from divnorm.lab import answers
from divnorm.stimuli import Batch
from divnorm.training.ranks import Ranks


class Step(NamedTuple):
    loss: float
    accuracy: float
    suspect: Batch | None
    """The sequences on which this process's loss was not finite."""


def adam(model: nn.Module, learning_rate: float = 1e-3) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), learning_rate, fused=True)


def training_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> tuple[float, float]:
    """The loss and accuracy on a batch. The model learns from it unless the loss is not finite."""
    loss, *scores = _score(model, batch)
    if math.isfinite(scores[0]):
        _learn(optimizer, loss)
    return scores[0], scores[1]


def gradients_only(model: nn.Module, batch: Batch) -> float:
    """Return the loss on a batch and leave its gradients on the weights, with no weight or buffer changed."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        model.zero_grad()
        loss, value, _ = _score(model, batch)
        loss.backward()
    finally:
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.copy_(before)
    return value


class Learner:
    """Each rank takes its share of every batch, and the gradient is that of the whole batch."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, team: Ranks) -> None:
        self.model, self.optimizer, self.team = model, optimizer, team
        if team.size > 1:
            # With both of these settings the forward pass sends nothing, so one rank can fail in it.
            self._parallel = DistributedDataParallel(
                _Scorer(model), process_group=team.group_for(device_of(model)), find_unused_parameters=True
            )
            self._parallel.broadcast_buffers = False

    def step(self, next_batch: Callable[[], Batch]) -> Step:
        if self.team.size > 1:
            return self._shared_step(next_batch)
        loss, accuracy = training_step(self.model, self.optimizer, batch := next_batch())
        return Step(loss, accuracy, None if math.isfinite(loss) else batch)

    def close(self) -> None:
        """After an error DDP still awaits a backward pass, and would take the model's next one for it."""
        if self.team.size > 1:
            remove_ddp_hooks(self._parallel)

    def _shared_step(self, next_batch: Callable[[], Batch]) -> Step:
        error, share, own_loss, own_accuracy = None, 0.0, 0.0, 0.0
        try:
            own, share = next_batch(), 1 / self.team.size
            if (count := len(own.labels)) >= 2 * self.team.size:  # batch norm needs two, so fewer are not split
                own = Batch(*(part.tensor_split(self.team.size)[self.team.rank] for part in own))
                share = len(own.labels) / count
            loss, own_loss, own_accuracy = self._parallel(own)
        except Exception as caught:
            error = caught
        mean_loss, accuracy, errors = self.team.total([share * own_loss, share * own_accuracy, error is not None])
        if errors:
            self.team.agree(error)
        if math.isfinite(mean_loss):
            _learn(self.optimizer, loss * (share * self.team.size))  # DDP takes the mean over ranks
        return Step(mean_loss, accuracy, None if math.isfinite(own_loss) else own)


class _Scorer(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # DDP prints a warning if it looks for unused parameters and finds none.
        self.unused = nn.Parameter(torch.zeros(1, device=device_of(model)))

    def forward(self, batch: Batch) -> tuple[Tensor, float, float]:
        return _score(self.model, batch)


def _score(model: nn.Module, batch: Batch) -> tuple[Tensor, float, float]:
    """The loss, its value and the accuracy. Only here does the host wait for a GPU."""
    torch.clear_autocast_cache()  # within one block, autocast would go on using its casts of the old weights
    logits = answers(model, batch).flatten(0, -2)
    labels = batch.labels.flatten().to(logits.device)
    try:
        loss = functional.cross_entropy(logits, labels)
    except IndexError as error:
        raise ValueError(
            f"The model gives {logits.shape[1]} logits, and this batch has labels from {int(labels.min())} to "
            f"{int(labels.max())}. Number the classes from 0, and give the model an output for each."
        ) from error
    hits = (logits.argmax(1) == labels).sum()
    return loss, loss.item(), int(hits) / len(labels)


def _learn(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
