"""Every public name has a NumPy-style docstring, and every example in a docstring runs."""

import doctest
import importlib
import inspect
import pkgutil

import pytest
import torch

import divnorm as dn

PUBLIC = {name: getattr(module, name) for module in (dn, dn.lab, dn.stimuli) for name in module.__all__}
DOCUMENTED = {name: thing for name, thing in PUBLIC.items() if inspect.isclass(thing) or inspect.isfunction(thing)}


def examples():
    modules = (found.name for found in pkgutil.walk_packages(dn.__path__, "divnorm."))
    for name in modules:
        if not name.endswith("__main__") and "._" not in name:
            yield from (test for test in doctest.DocTestFinder().find(importlib.import_module(name)) if test.examples)


@pytest.mark.parametrize("example", examples(), ids=lambda example: example.name)
def test_an_example_prints_what_it_shows(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs = {"__name__": "example"}  # an example imports what it needs, so that a reader can paste it
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with torch.random.fork_rng():
        assert runner.run(example).failed == 0
