"""Failures that the user can mend. The command prints these without a traceback."""


class DivnormError(Exception):
    """The message names the cause and the fix."""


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
