"""All that training needs in order to go on as if it had never stopped."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from divnorm.errors import ModelFileError, RunError
from divnorm.store import files
from divnorm.store.locks import exclusively
from divnorm.training.provenance import Provenance

History = list[dict[str, float]]
_ELSEWHERE = "Move it away, or give the checkpoint another path."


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
    provenance: Provenance
    saved_at: float = 0.0

    @contextmanager
    def held(self) -> Iterator[None]:
        with exclusively(self._beside("lock"), self.path):
            files.remove_partials(self.path.parent, f"{files.partial_prefix(self.path)}*")
            self.saved_at = time.monotonic()
            yield

    def save(self, snapshot: Snapshot) -> None:
        details = {**self.provenance.details(), "history": snapshot.history}
        files.write_tensors(self.path, "checkpoint", snapshot.tensors, details, old=self._beside("previous"))
        self.saved_at = time.monotonic()

    def read(self) -> Snapshot | None:
        """None if there is no checkpoint."""
        previous = self._beside("previous")
        if self.path.is_dir():
            raise RunError(f"{self.path} is a folder. Give the checkpoint the path of a file.")
        if not self.path.exists():
            previous.unlink(missing_ok=True)
            return None
        try:
            return self._read(self.path)
        except files.DamagedFileError as error:
            try:
                snapshot = self._read(previous)
            except (ModelFileError, RunError, OSError):
                # With no checkpoint before it, the file may be something else of the user's.
                advice = "To train this model from the start, delete that file." if previous.exists() else _ELSEWHERE
                raise DamagedCheckpointError(f"{error} {advice}") from error
        except ModelFileError as error:
            raise RunError(f"{error} {_ELSEWHERE}") from error
        # Whatever is there may be someone's own file, so it is kept.
        aside = self.path.with_name(f"{self.path.name}.damaged")
        files.write_atomically(self.path, previous.read_bytes(), old=aside)
        logging.getLogger("divnorm").warning("%s is damaged. Training goes on from the one before it.", self.path)
        return snapshot

    def _read(self, file: Path) -> Snapshot:
        tensors, details = files.read_tensors(file, "checkpoint")
        checksum = files.json_digest(details.get("history"))  # a file from 0.3.0 has this in place of the header's
        if details.get("history checksum", checksum) != checksum:
            raise files.DamagedFileError(f"{file} is damaged: its history does not match its checksum.")
        if not (isinstance(details.get("history"), list) and isinstance(details.get("training"), dict)):
            raise files.DamagedFileError(f"{file} is damaged: it lacks its history or its arguments.")
        if changes := self.provenance.changes_since(details):
            raise RunError(
                f"{file} is from other training ({changes}). Use another path, or to resume, "
                "make the model from the same seed and code, and pass the same arguments."
            )
        return Snapshot(tensors, details["history"])

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(f".{self.path.name}.{suffix}")


class DamagedCheckpointError(RunError):
    """Neither a checkpoint nor the one before it can be read."""
