"""Failures that the user can mend. The command prints these without a traceback."""


class DivnormError(Exception):
    """The message names the cause and the fix."""


class DataError(DivnormError):
    """A data set is missing or damaged."""


class ModelFileError(DivnormError):
    """A model file cannot be read, or does not fit the model it is read into."""


class RunError(DivnormError):
    """A run cannot start or go on."""
