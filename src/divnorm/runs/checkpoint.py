"""All that training needs in order to go on as if it had never stopped."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from divnorm.errors import ModelFileError, RunError
from divnorm.runs.folder import differences
from divnorm.store import files

History = list[dict[str, float]]


@dataclass
class Checkpoint:
    path: Path
    model: nn.Module
    optimizer: torch.optim.Optimizer
    configuration: dict[str, Any]

    def save(self, history: History) -> None:
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for number, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{number}/{name}": tensor for name, tensor in state.items()}
        files.write_tensors(self.path, "checkpoint", tensors, {"training": self.configuration, "history": history})

    def restore(self) -> History:
        """Load the model and the optimizer if there is a checkpoint, and return the history up to it."""
        if not self.path.exists():
            return []
        try:
            tensors, details = files.read_tensors(self.path, "checkpoint")
        except ModelFileError as error:
            raise RunError(f"{error} To train this model from the start, delete that file.") from error
        stored = {name: details["training"].get(name) for name in self.configuration}
        if changes := differences(stored, self.configuration):
            raise RunError(
                f"{self.path} is from other training ({changes}). Use another path, or to resume, "
                "make the model from the same seed and pass the same arguments."
            )
        parts: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            owner, name = key.split("/", 1)
            parts[owner][name] = tensor
        self.model.load_state_dict(parts.pop("model"))
        state = {int(number): values for number, values in parts.items()}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
        return details["history"]
