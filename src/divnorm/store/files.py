"""Atomic writes, and the versioned safetensors container of models and checkpoints."""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from divnorm.errors import ModelFileError
from divnorm.store.launcher import is_one_of_several

FORMAT = 1
PARTIAL = ".divnorm-partial"
"""The suffix of a file that is still being written, or whose writer was killed."""


class DamagedFileError(ModelFileError):
    """A file is cut short, or fails its checksum."""


def write_atomically(path: Path, content: bytes | memoryview | str, *, old: Path | None = None) -> None:
    """Whatever happens, `path` keeps its old content or gets all of the new.

    Of the processes under torchrun that write the same content, one does, and the others return once it has.
    The old content moves to `old`, if the file system has hard links.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content.encode() if isinstance(content, str) else content
    if not is_one_of_several():
        return _replace(path, data, old)
    with FileLock(path.with_name(".divnorm-writer.lock")):
        if not (path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data):
            _replace(path, data, old)
    return None


def remove_partials(path: Path) -> None:
    """Remove what killed writers of a file have left. Only its sole writer may."""
    for leftover in path.parent.glob(f".{json_digest(path.name)}-*{PARTIAL}"):
        leftover.unlink()


def _replace(path: Path, content: bytes | memoryview, old: Path | None) -> None:
    partial = path.with_name(f".{json_digest(path.name)}-{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if old:
            with suppress(OSError):
                old.unlink(missing_ok=True)
                old.hardlink_to(path)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def json_digest(value: Any) -> str:
    """A checksum of plain data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def digest(tensors: Mapping[str, Tensor]) -> str:
    """A checksum of the names and bytes of some tensors."""
    checksum = hashlib.sha256()
    for name in sorted(tensors):
        checksum.update(name.encode())
        checksum.update(tensors[name].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()[:16]


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], details: dict[str, Any], *, old: Path | None = None
) -> None:
    if others := [name for name, tensor in tensors.items() if not isinstance(tensor, Tensor)]:
        raise TypeError(f"Only tensors can be saved, and {others[0]} is not one. Keep it in a buffer.")
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, tensor in tensors.items()
    }
    header = {"format": FORMAT, "kind": kind, "checksum": digest(copies), **details}
    write_atomically(path, safetensors.torch.save(copies, {"divnorm": json.dumps(header)}), old=old)


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("divnorm", "null"))
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, ValueError) as error:
        raise DamagedFileError(
            f"{path} is cut short or is not a safetensors file ({error}). "
            "divnorm does not read pickles, such as those of torch.save."
        ) from error
    if not isinstance(header, dict):
        raise ModelFileError(f"{path} was not written by divnorm. Read it with safetensors.torch.load_file.")
    if header.get("format") != FORMAT:
        raise ModelFileError(
            f"{path} has format {header.get('format')}, and this divnorm reads format {FORMAT}. Upgrade divnorm."
        )
    if header.get("kind") != kind:
        raise ModelFileError(f"{path} holds a {header.get('kind')}, not a {kind}.")
    if header.get("checksum") != digest(tensors):
        raise DamagedFileError(f"{path} is damaged: its numbers do not match their checksum.")
    return tensors, header
