"""Write files atomically, and keep two processes from writing to the same place."""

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

_RENAME_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4)  # seconds
_WAIT_FOR_OTHER_RANK = 3600  # seconds
_LOCKS_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}


def write_atomically(path: Path, content: bytes | memoryview | str, *, old: Path | None = None) -> None:
    """Write a file so that, whatever happens, it either keeps its old content or gets all of the new.

    If several processes under torchrun write the same content, one writes it and the others wait for that. The old
    content is kept at the path `old`, if the file system has hard links. As with an ordinary write, a symbolic link
    is followed, the file keeps its permissions, and a read-only file is refused.
    """
    path = real_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if not is_one_of_several():
        _replace(path, data, old)
        return
    with exclusively(path.with_name(".divnorm-writer.lock"), path, _WAIT_FOR_OTHER_RANK):
        is_written = path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
        if not is_written:
            _replace(path, data, old)


@contextmanager
def exclusively(lock_file: Path, target: Path, wait: float = 0) -> Iterator[None]:
    """Hold the lock that guards `target`, or raise `RunError` if another process holds it for over `wait` seconds.

    The system releases the lock if this process dies. Where the file system has no locks, a marker file stands in.
    A process on the same machine takes over a dead holder's marker, but one on another machine cannot tell that the
    holder is dead.
    """
    problem = f"Another run is writing to {target}. Wait for it, or write elsewhere."
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_file, timeout=wait, fallback_to_soft=False))
        except Timeout:
            raise RunError(problem) from None
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED:
                raise OSError(error.errno, error.strerror, str(lock_file)) from error
            marker = lock_file.with_name(f"{lock_file.name}.held")
            try:
                # Taking over a dead holder's marker takes a second attempt, so the timeout cannot be zero.
                stack.enter_context(SoftFileLock(marker, timeout=max(wait, 0.2)))
            except Timeout:
                raise RunError(f"{problem} If that run is dead, delete divnorm's marker {marker}.") from None
        yield


def real_path(path: Path) -> Path:
    """Return the absolute path of a file, with all symbolic links resolved."""
    return Path(os.path.realpath(path))


def partial_prefix(path: Path) -> str:
    """Return the prefix of the temporary files in which a file's new content is written before it is renamed."""
    return f".{hashlib.sha256(json.dumps(path.name).encode()).hexdigest()[:16]}-"


def remove_partials(folder: Path, pattern: str = "*") -> None:
    """Delete the unfinished files that killed writers left in a folder, if their names match a glob pattern.

    The caller must hold the lock, or it may delete a file that another process is still writing.
    """
    for leftover in folder.glob(f"{pattern}{PARTIAL}"):
        with suppress(OSError):  # A virus scanner may have it open, and it does no harm.
            leftover.unlink()


def _replace(path: Path, content: bytes | memoryview, old: Path | None) -> None:
    """Write the content to a temporary file beside `path`, flush it to disk, and rename it to `path`."""
    partial = path.with_name(f"{partial_prefix(path)}{uuid.uuid4().hex[:12]}{PARTIAL}")
    try:
        previous = _writable_status(path)
        mode = 0o600 if previous else 0o666  # The file that it replaces may be private.
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if previous:
            _copy_permissions(previous, partial)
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


def _writable_status(path: Path) -> os.stat_result | None:
    """Return the status of the file at a path, or None if there is none.

    Anything but a writable, regular file raises `OSError`, because a rename would replace it regardless.
    """
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "This is a folder or a device. Give the path of a file")
    if not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise OSError(errno.EACCES, "This file is read-only. Make it writable, or give another path")
    return status


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    """Give a file the group, the owner and the mode of another file, as far as the file system allows."""
    if hasattr(os, "chown"):
        for user, group in (-1, status.st_gid), (status.st_uid, -1):
            with suppress(OSError):
                os.chown(path, user, group)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(status.st_mode))


def _rename(source: Path, target: Path) -> None:
    """Rename a file, and keep trying for some seconds if permission is denied.

    Windows refuses while any program has either file open, as virus scanners and indexers briefly do.
    """
    for pause in _RENAME_PAUSES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    try:
        source.replace(target)
    except PermissionError as error:
        raise OSError(error.errno, f"{error.strerror}. If another program has this file open, close it") from error
