"""The command names flags in its messages, and the library never does."""

import ast
import re
from pathlib import Path

import pytest

import divnorm as dn
from divnorm.cli import main


@pytest.mark.parametrize(
    ("message", "printed"),
    [
        ("`seed` must be positive.", "--seed must be positive."),
        ("Pass `smoothing_ms=5`.", "Pass --smoothing-ms 5."),
        ("The column `time_s` is missing, and `bits` is for images.", None),
    ],
)
def test_an_argument_in_a_message_becomes_the_flag_of_the_command(message, printed, monkeypatch, capsys):
    def refuse(*arguments, **options):
        raise dn.errors.ArgumentError(message)

    monkeypatch.setattr(dn, "fit_recordings", refuse)
    assert main(["fit", "recordings", "responses.csv"]) == 1
    assert capsys.readouterr().err == f"divnorm: {printed or message}\n"


def test_no_exception_outside_the_command_names_one_of_its_flags():
    flag = re.compile(r"(?<![\w-])--(out|seed|data|dataset|quick|epochs|retrain|bits|size|stride|slurm|model|task)\b")
    package = Path(dn.__file__).parent
    offenders = [
        f"{file.relative_to(package)}:{node.lineno}"
        for file in package.rglob("*.py")
        if package / "cli" not in file.parents
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Raise) and flag.search(ast.unparse(node))
    ]
    assert offenders == []
