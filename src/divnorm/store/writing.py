"""Atomic writes and locks."""

import errno
import hashlib
import json
import os
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from divnorm.errors import RunError
from divnorm.store.launcher import is_one_of_several

PARTIAL = ".divnorm-partial"
"""The suffix of a file that is still being written, or whose writer was killed."""
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4)  # seconds between attempts to replace a file that is in use
_WRITER_WAIT = 3600  # seconds, for another rank to finish writing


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
    return f".{hashlib.sha256(json.dumps(path.name).encode()).hexdigest()[:16]}-"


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


_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}


@contextmanager
def exclusively(lock_file: Path, target: Path, wait: float = 0) -> Iterator[None]:
    """Hold a lock that the system releases if this process dies, waiting for at most `wait` seconds.

    Where the file system has no locks, a marker file stands in. A process on the same machine takes over a dead
    holder's marker, but one on another machine cannot tell that the holder is dead.
    """
    problem = f"Another run is writing to {target}. Wait for it, or write elsewhere."
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_file, timeout=wait, fallback_to_soft=False))
        except Timeout:
            raise RunError(problem) from None
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise OSError(error.errno, error.strerror, str(lock_file)) from error
            marker = lock_file.with_name(f"{lock_file.name}.held")
            try:  # taking over a dead holder's marker takes a second attempt
                stack.enter_context(SoftFileLock(marker, timeout=max(wait, 0.2)))
            except Timeout:
                raise RunError(f"{problem} If that run is dead, delete divnorm's marker {marker}.") from None
        yield
