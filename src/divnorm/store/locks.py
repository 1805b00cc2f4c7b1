"""Locks between processes, on any file system."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from divnorm.errors import RunError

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
