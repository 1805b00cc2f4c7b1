"""Other libraries that some tests compare with. None of them is needed to run divnorm."""

import importlib
import warnings

import pytest


def reference(name):
    """Import a library, or skip the test if it is missing or does not work with this release of torch."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(name)
    except Exception as error:
        pytest.skip(f"{name} cannot be imported: {error!r}")
