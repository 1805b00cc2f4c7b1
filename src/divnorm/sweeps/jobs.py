"""A cell's job, and the folder through which a sweep and its workers exchange the request and the result."""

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

from divnorm.errors import RunError, describe_error
from divnorm.store.files import json_digest
from divnorm.store.writing import exclusively, remove_partials, write_atomically

FORMAT = 1
ATTEMPTS = 3
"""One sweep starts a cell at most this often, if its process keeps dying."""
_SECONDS_FOR_LOCK = 120  # NFS keeps a dead node's locks for 90 seconds.

CellFunction = Callable[[Path, dict[str, Any]], dict[str, Any]]
"""Such a function takes a cell's folder and its request, and returns its result. It must resume if it was killed."""


@dataclass(frozen=True)
class CellFolder:
    """The folder of one cell, which holds its request, its log, and its result or the cause of its failure."""

    path: Path

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    def failure(self) -> str | None:
        """Return the cause of the last attempt's failure, or None if none is recorded."""
        return (self.read("failure") or {}).get("cause")

    def record_failure(self, cause: str) -> str:
        """Write down the cause of a failure if that is possible, and return it."""
        with suppress(OSError):  # The cause may be a full disk.
            self.write("failure", {"cause": cause})
        return cause

    def write(self, name: str, content: dict[str, Any]) -> None:
        """Write the file `name.json` atomically, with a format and a checksum."""
        record = {"format": FORMAT, "checksum": json_digest(content), name: content}
        write_atomically(self.path / f"{name}.json", json.dumps(record))

    def read(self, name: str) -> dict[str, Any] | None:
        """Return the content of the file `name.json`, or None if it is missing or damaged."""
        file = self.path / f"{name}.json"
        try:
            record = json.loads(file.read_bytes())
            if record["format"] > FORMAT:
                raise RunError(f"{file} has format {record['format']}, and this divnorm reads {FORMAT}. Upgrade it.")
            return record[name] if record["checksum"] == json_digest(record[name]) else None
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None


class CellJob(NamedTuple):
    """The work of one cell, in the form in which it is pickled for a worker."""

    folder: CellFolder
    function: CellFunction
    identity: dict[str, Any]
    """This plain data holds all that decides the result."""
    details: dict[str, Any]
    """This plain data holds whatever else the function needs, such as the data set's folder."""

    def write_request(self) -> None:
        """Write the job's settings to `request.json` for a worker to read, and delete any record of a failure."""
        self.folder.write("request", {"identity": self.identity, **self.details})
        (self.folder.path / "failure.json").unlink(missing_ok=True)

    def result(self) -> dict[str, Any] | None:
        """Return the result in the job's folder, or None if it is missing, damaged or was made with other settings."""
        result = self.folder.read("result")
        # Unlike the values themselves, their checksums are equal even if they hold NaN.
        return result if result and json_digest(result["identity"]) == json_digest(self.identity) else None

    def run(self, threads: int) -> str | None:
        """In a worker process, do the work that the folder's `request.json` asks for, and write `result.json`.

        Nothing is done if that result is there already. Return the cause of a failure, or None on success.
        """
        path = self.folder.path
        try:
            _redirect_output(self.folder.log)
            torch.set_num_threads(threads)
            with exclusively(path / ".lock", path, _SECONDS_FOR_LOCK):
                request = self.folder.read("request")
                if request is None:
                    raise RunError(f"{path} holds no request. Run the sweep again.")
                if self._replace(identity=request["identity"]).result() is None:
                    remove_partials(path)
                    self.folder.write("result", {"identity": request["identity"], **self.function(path, request)})
        except Exception as error:
            with suppress(OSError):
                traceback.print_exc()
            # Without the cell's own path, equal causes read alike, and the report can list them together.
            return self.folder.record_failure(describe_error(error).replace(f"{path}{os.sep}", ""))
        return None


Outcome = tuple[CellJob, str | None]
"""This pairs a job that has ended with the cause of its failure, which is None if it succeeded."""


def _redirect_output(log: Path) -> None:
    """Append all further output of this process to a file, including that of compiled libraries."""
    with log.open("ab") as file:
        for stream in sys.stdout, sys.stderr:
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
