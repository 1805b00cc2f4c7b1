"""All that training needs in order to go on as if it had never stopped."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from divnorm.errors import ModelFileError, RunError
from divnorm.runs.folder import differences, exclusively
from divnorm.store import files

History = list[dict[str, float]]
_START_AGAIN = "To train this model from the start, delete that file."


class Snapshot(NamedTuple):
    tensors: dict[str, Tensor]
    history: History

    @staticmethod
    def of(model: nn.Module, optimizer: torch.optim.Optimizer, history: History) -> "Snapshot":
        tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
        for number, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{number}/{name}": tensor for name, tensor in state.items()}
        return Snapshot(tensors, history)

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> History:
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in self.tensors.items():
            owner, name = key.split("/", 1)
            parts[owner][name] = tensor
        model.load_state_dict(parts.pop("model"))
        # Fused Adam pairs a weight with its moments by their order in memory.
        weights = [x for group in optimizer.param_groups for x in group["params"]]
        state = {
            int(number): {name: torch.empty_like(like).copy_(x) if x.dim() else x for name, x in values.items()}
            for number, values in parts.items()
            for like in [weights[int(number)]]
        }
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        return self.history


@dataclass
class Checkpoint:
    """A file, and hidden beside it the one before, for when something else damages the newest."""

    path: Path
    configuration: dict[str, Any]
    saved_at: float = 0.0

    @contextmanager
    def held(self) -> Iterator[None]:
        with exclusively(self._beside("lock"), self.path):
            files.remove_partials(self.path)
            self.saved_at = time.monotonic()
            yield

    def save(self, snapshot: Snapshot) -> None:
        history = snapshot.history
        details = {"training": self.configuration, "history": history, "history checksum": files.json_digest(history)}
        files.write_tensors(self.path, "checkpoint", snapshot.tensors, details, old=self._beside("previous"))
        self.saved_at = time.monotonic()

    def read(self) -> Snapshot | None:
        """None if there is no checkpoint."""
        previous = self._beside("previous")
        if not self.path.exists():
            previous.unlink(missing_ok=True)
            return None
        try:
            return self._read(self.path)
        except files.DamagedFileError as error:
            try:
                snapshot = self._read(previous)
            except (ModelFileError, RunError, OSError):
                raise DamagedCheckpointError(f"{error} {_START_AGAIN}") from error
        except ModelFileError as error:
            raise RunError(f"{error} {_START_AGAIN}") from error
        # Whatever is there may be someone's own file, so it is kept.
        aside = self.path.with_name(f"{self.path.name}.damaged")
        files.write_atomically(self.path, previous.read_bytes(), old=aside)
        logging.getLogger("divnorm").warning("%s is damaged. Training goes on from the one before it.", self.path)
        return snapshot

    def _read(self, file: Path) -> Snapshot:
        tensors, details = files.read_tensors(file, "checkpoint")
        checksum = files.json_digest(details.get("history"))
        if not {"history", "training"} <= details.keys() or details.get("history checksum", checksum) != checksum:
            raise files.DamagedFileError(f"{file} is damaged: its history does not match its checksum.")
        stored = {name: details["training"].get(name) for name in self.configuration}
        if changes := differences(stored, self.configuration):
            raise RunError(
                f"{file} is from other training ({changes}). Use another path, or to resume, "
                "make the model from the same seed and pass the same arguments."
            )
        return Snapshot(tensors, details["history"])

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(f".{self.path.name}.{suffix}")


class DamagedCheckpointError(RunError):
    """Neither a checkpoint nor the one before it can be read."""
