"""A cell's folder, through which a sweep and its workers talk."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from divnorm.errors import RunError, described
from divnorm.store.files import json_digest, remove_partials, write_atomically
from divnorm.store.locks import exclusively

FORMAT = 1
ATTEMPTS = 3
"""How often one sweep starts a cell whose process keeps dying."""
_LOCK_WAIT = 120  # seconds, for the last owner to go: NFS keeps a dead node's locks for 90

Work = Callable[[Path, dict[str, Any]], dict[str, Any]]
"""From a cell's folder and request to its result. It must resume if it was killed."""


@dataclass(frozen=True)
class CellFolder:
    path: Path

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    def request(self, content: dict[str, Any]) -> None:
        """Say what the next attempt is to do, and forget the last one's failure."""
        self._write("request", content)
        (self.path / "failure.json").unlink(missing_ok=True)

    def requested(self) -> dict[str, Any] | None:
        """Return the last request, or None if there is none that is whole."""
        return self._read("request")

    def result(self, identity: dict[str, Any]) -> dict[str, Any] | None:
        """None unless it is whole, and is the answer to a request with this identity."""
        found = self._read("result")
        return found if found and found["identity"] == identity else None

    def failure(self) -> str | None:
        return (self._read("failure") or {}).get("cause")

    def fail(self, cause: str) -> str:
        with suppress(OSError):  # the cause may be a full disk
            self._write("failure", {"cause": cause})
        return cause

    def perform(self, work: Work, threads: int) -> str | None:
        """In a worker: do the request unless it is done, and return the cause if that fails."""
        try:
            self._capture_output()
            torch.set_num_threads(threads)
            with exclusively(self.path / ".lock", self.path, _LOCK_WAIT):
                if (request := self.requested()) is None:
                    raise RunError(f"{self.path} holds no request. Run the sweep again.")
                if self.result(request["identity"]) is None:
                    remove_partials(self.path)
                    self._write("result", {"identity": request["identity"], **work(self.path, request)})
        except Exception as error:
            with suppress(OSError):
                traceback.print_exc()
            return self.fail(described(error).replace(f"{self.path}{os.sep}", ""))  # equal causes read alike
        return None

    def _capture_output(self) -> None:
        with self.log.open("ab") as log:
            for stream in sys.stdout, sys.stderr:
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())

    def _write(self, name: str, content: dict[str, Any]) -> None:
        record = {"format": FORMAT, "checksum": json_digest(content), name: content}
        write_atomically(self.path / f"{name}.json", json.dumps(record))

    def _read(self, name: str) -> dict[str, Any] | None:
        """None if the file is missing or damaged."""
        file = self.path / f"{name}.json"
        try:
            record = json.loads(file.read_bytes())
            if record["format"] > FORMAT:
                raise RunError(f"{file} has format {record['format']}, and this divnorm reads {FORMAT}. Upgrade it.")
            return record[name] if record["checksum"] == json_digest(record[name]) else None
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None


class Job(NamedTuple):
    folder: CellFolder
    identity: dict[str, Any]
    """All that decides the result."""
    details: dict[str, Any]
    """What else the work needs, such as where its data are."""

    def request(self) -> None:
        self.folder.request({"identity": self.identity, **self.details})

    def result(self) -> dict[str, Any] | None:
        return self.folder.result(self.identity)


Outcome = tuple[Job, str | None]
"""With the cause, if it failed."""
