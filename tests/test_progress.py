"""Progress bars show in a notebook, and leave a program's own output alone."""

import pytest
from helpers import python
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from divnorm.report.progress import track_fraction

CELL = """
import sys
sys.modules["ipywidgets"] = None  # as if it were not installed
from divnorm import lab
from divnorm.errors import DataError
from divnorm.stimuli import load_dataset
try:
    load_dataset("cifar10", download=False)
except DataError:
    pass
from divnorm.report.progress import track_fraction, track_items
for _ in track_items({"a": 1, "b": 2}, "Counting"):
    pass
with track_fraction(None) as done:
    done(1)
"""


@pytest.mark.filterwarnings("ignore")  # the client's own. The kernel's would be among the outputs.
def test_a_fresh_kernel_shows_one_finished_bar_and_no_warning(tmp_path, monkeypatch):
    for name in "IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "DIVNORM_DATA":
        monkeypatch.setenv(name, str(tmp_path))
    notebook = NotebookClient(new_notebook(cells=[new_code_cell(CELL)]), startup_timeout=300).execute()
    (output,) = notebook.cells[0].outputs
    assert output.output_type == "display_data"
    assert all(word in output.data["text/html"] for word in ("Counting", "100%"))


def test_what_is_printed_under_a_bar_still_goes_to_a_redirected_output(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # standard error is then taken for a terminal
    with track_fraction("Working"):
        print("a result")
    assert capsys.readouterr().out == "a result\n"


def test_the_first_bar_leaves_pythons_generator_alone():
    code = """
import random
before = random.getstate()
from divnorm.report.progress import track_fraction
with track_fraction("Working") as done:
    done(1)
print(random.getstate() == before)
"""
    assert python(code).strip() == "True"
