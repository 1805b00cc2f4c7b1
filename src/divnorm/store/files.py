"""Atomic writes, and the versioned safetensors container of models and checkpoints."""

import errno
import hashlib
import json
import os
import stat
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from divnorm.errors import ModelFileError
from divnorm.store.launcher import is_one_of_several
from divnorm.store.locks import exclusively

FORMAT = 1
PARTIAL = ".divnorm-partial"
"""The suffix of a file that is still being written, or whose writer was killed."""
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4)  # seconds between attempts to replace a file that is in use
_WRITER_WAIT = 3600  # seconds, for another rank to finish writing


class DamagedFileError(ModelFileError):
    """A file is cut short, or fails its checksum."""


def write_atomically(path: Path, content: bytes | memoryview | str, *, old: Path | None = None) -> None:
    """Whatever happens, `path` keeps its old content or gets all of the new.

    Of the processes under torchrun that write the same content, one does, and the others return once it has.
    The old content moves to `old`, if the file system has hard links. As with any other write, a symbolic link is
    followed, the file keeps its permissions, and one that is read-only is refused.
    """
    path = real_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if not is_one_of_several():
        return _replace(path, data, old)
    with exclusively(path.with_name(".divnorm-writer.lock"), path, _WRITER_WAIT):
        if not (path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data):
            _replace(path, data, old)
    return None


def real_path(path: Path) -> Path:
    """Return the absolute path of the file itself, behind any symbolic links."""
    return Path(os.path.realpath(path))


def remove_partials(folder: Path, pattern: str = "*") -> None:
    """Remove what killed writers have left under names that start with this pattern. Only the sole writer may."""
    for leftover in folder.glob(f"{pattern}{PARTIAL}"):
        with suppress(OSError):  # a virus scanner may have it open, and it does no harm
            leftover.unlink()


def partial_prefix(path: Path) -> str:
    """Return how the names of this file's partial copies start."""
    return f".{json_digest(path.name)}-"


def _replace(path: Path, content: bytes | memoryview, old: Path | None) -> None:
    partial = path.with_name(f"{partial_prefix(path)}{uuid.uuid4().hex[:12]}{PARTIAL}")
    try:
        before = _replaceable(path)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if before else 0o666)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if before:
            _inherit(partial, before)
        if old:
            with suppress(OSError):
                old.unlink(missing_ok=True)
                old.hardlink_to(path)
        _rename(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _replaceable(path: Path) -> os.stat_result | None:
    """Return the status of the file that is there, if any. A rename would replace even one that is protected."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "This is a folder or a device. Give the path of a file")
    if not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise OSError(errno.EACCES, "This file is read-only. Make it writable, or give another path")
    return status


def _inherit(path: Path, before: os.stat_result) -> None:
    """Give a file the owners and the permissions of its predecessor, as far as the file system allows."""
    if hasattr(os, "chown"):
        for user, group in (-1, before.st_gid), (before.st_uid, -1):
            with suppress(OSError):
                os.chown(path, user, group)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(before.st_mode))


def _rename(partial: Path, path: Path) -> None:
    """Windows refuses while any program has either file open, as virus scanners and indexers briefly do."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(pause)
    try:
        partial.replace(path)
    except PermissionError as error:
        raise OSError(error.errno, f"{error.strerror}. If another program has this file open, close it") from error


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


def check_savable(tensors: Mapping[str, Any]) -> None:
    """Refuse a state dict that holds anything but numbers."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"Only tensors can be saved, and {name} is not one. Keep it in a buffer.")
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} belongs to a lazy layer, and has no values yet. Call the model once first.")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values. Make the model on a real device.")


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], details: dict[str, Any], *, old: Path | None = None
) -> None:
    check_savable(tensors)
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, tensor in tensors.items()
    }
    header = {"format": FORMAT, "kind": kind, "checksum": digest(copies), **details}
    header["header checksum"] = _header_digest(header, copies)
    write_atomically(path, safetensors.torch.save(copies, {"divnorm": json.dumps(header)}), old=old)


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("divnorm", "null"))
            _check_format(path, header)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, ValueError, RecursionError) as error:
        raise DamagedFileError(
            f"{path} is cut short or is not a safetensors file ({error}). "
            "divnorm does not read pickles, such as those of torch.save."
        ) from error
    stored = header.pop("header checksum", None)  # divnorm 0.3.0 wrote none
    if stored is not None and stored != _header_digest(header, tensors):
        raise DamagedFileError(
            f"{path} is damaged: its description does not match its checksum, so divnorm cannot build what it held."
        )
    if header.get("kind") != kind:
        raise ModelFileError(f"{path} holds a {header.get('kind')}, not a {kind}.")
    if header.get("checksum") != digest(tensors):
        raise DamagedFileError(f"{path} is damaged: its numbers do not match their checksum.")
    return tensors, header


def _check_format(path: Path, header: Any) -> None:
    if not isinstance(header, dict):
        raise ModelFileError(f"{path} was not written by divnorm. Read it with safetensors.torch.load_file.")
    if not isinstance(header.get("format"), int) or header["format"] < FORMAT:
        raise DamagedFileError(f"{path} is damaged: its description does not give its format.")
    if header["format"] > FORMAT:
        raise ModelFileError(
            f"{path} has format {header['format']}, and this divnorm reads format {FORMAT}. Upgrade divnorm."
        )


def _header_digest(header: dict[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """Return a checksum of all that `digest` leaves out: the description, and the tensors' types and shapes."""
    layouts = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    return json_digest([json.dumps(header), layouts])
