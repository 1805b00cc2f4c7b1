"""An error in words, for a reader who does not see its traceback."""

import errno

from divnorm.errors import DivnormError

_REMEDIES = {
    errno.ENOSPC: "Free some space, and the same command goes on from where it stopped.",
    errno.EDQUOT: "Free some space, and the same command goes on from where it stopped.",
    errno.EROFS: "Choose a folder that can be written to.",
}


def described(error: BaseException) -> str:
    """Return the cause in words, which are never empty."""
    if isinstance(error, OSError) and error.errno in _REMEDIES:
        return f"{error}. {_REMEDIES[error.errno]}"
    if not str(error):
        return type(error).__name__
    return str(error) if isinstance(error, DivnormError | OSError) else f"{type(error).__name__}: {error}"
