"""Exceptions for failures that the user can fix."""

import errno


class DivnormError(Exception):
    """The message names the cause and the fix."""


class ArgumentError(DivnormError, ValueError):
    """An argument has a value that cannot be used. The message names the argument in backticks."""


class DataError(DivnormError):
    """A data set is missing or damaged."""


class ModelFileError(DivnormError):
    """A model file cannot be read, or does not fit the model it is read into."""


class RunError(DivnormError):
    """A run cannot start or go on."""


class ConvergenceError(DivnormError):
    """Inference or a fit reached its limit before its tolerance."""

    def __init__(self, message: str, stimuli: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.stimuli = stimuli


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
