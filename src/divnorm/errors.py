"""Exceptions for failures that the user can fix. The command prints their messages without a traceback."""

import errno

__all__ = ["ArgumentError", "ConvergenceError", "DataError", "DivnormError", "ModelFileError", "RunError"]

_FREE_SPACE = "Free some space, and the same command goes on from where it stopped."
_REMEDIES = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EROFS: "Choose a folder that can be written to.",
}


class DivnormError(Exception):
    """The base class of divnorm's own exceptions, whose messages name the cause and the fix.

    Examples
    --------
    >>> import divnorm as dn
    >>> try:
    ...     dn.load("missing.safetensors")
    ... except dn.errors.DivnormError as error:
    ...     print(type(error).__name__)
    ModelFileError
    """


class ArgumentError(DivnormError, ValueError):
    """Raised when an argument has a value that cannot be used. It is a `ValueError` too.

    Examples
    --------
    >>> import divnorm as dn
    >>> try:
    ...     dn.run_study("dynamics", "out", seed=-1)
    ... except ValueError as error:
    ...     print(type(error).__name__)
    ArgumentError
    """


class DataError(DivnormError):
    """Raised when a data set, an image or a table is missing, damaged or ambiguous.

    Examples
    --------
    >>> import divnorm as dn
    >>> try:
    ...     dn.stimuli.read_image("missing.png")
    ... except dn.errors.DataError as error:
    ...     print("missing.png" in str(error))
    True
    """


class ModelFileError(DivnormError):
    """Raised when a model file cannot be read, or does not fit the model that it is read into.

    Examples
    --------
    >>> import divnorm as dn
    >>> dn.save(dn.Additive(), "layer.safetensors")
    >>> try:
    ...     dn.load("layer.safetensors", into=dn.Divisive())
    ... except dn.errors.ModelFileError:
    ...     print("The file holds another kind of model.")
    The file holds another kind of model.
    """


class RunError(DivnormError):
    """Raised when a study, a sweep or a training run cannot start or go on.

    Examples
    --------
    >>> from pathlib import Path
    >>> import divnorm as dn
    >>> _ = Path("my-notes.txt").write_text("A run never overwrites this.")
    >>> try:
    ...     dn.run_study("dynamics", ".")
    ... except dn.errors.RunError:
    ...     print("The folder holds other files.")
    The folder holds other files.
    """


class ConvergenceError(DivnormError):
    """Raised when inference or a fit reaches its limit of work before it reaches its tolerance.

    Attributes
    ----------
    stimuli : tuple of int
        The positions in the batch of the stimuli that did not converge, where that is known.

    Examples
    --------
    >>> import divnorm as dn
    >>> patch = dn.stimuli.display(dn.stimuli.Grating(diameter=21))
    >>> try:
    ...     dn.load("third-order-bsds500").respond(patch[None], tolerance=1e-6, absolute_tolerance=1e-9, max_draws=4096)
    ... except dn.errors.ConvergenceError as error:
    ...     print(error.stimuli)
    (0,)
    """

    def __init__(self, message: str, stimuli: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.stimuli = stimuli


def describe_error(error: BaseException) -> str:
    """Return a message, never empty, that explains an exception to a reader who does not see its traceback."""
    if isinstance(error, OSError) and error.errno in _REMEDIES:
        return f"{error}. {_REMEDIES[error.errno]}"
    if not str(error):
        return type(error).__name__
    if isinstance(error, DivnormError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}"
