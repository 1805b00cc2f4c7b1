"""The root of the commands, which runs one of them and turns its failure into a message and an exit code."""

import io
import os
import re
import sys
from collections.abc import Sequence
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

import divnorm
from divnorm.errors import DivnormError, describe_error
from divnorm.store.launcher import is_one_of_several

Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
"""An option that is off unless it is given, and takes no value."""
Words = Annotated[list[str] | None, Parameter(negative=(), consume_multiple=True)]
"""An option that takes several values, separated by spaces."""

app = App(name="divnorm", help=divnorm.__doc__, version=divnorm.__version__, result_action="return_value")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or with those of the process, and return its exit code.

    The code is 0 for success, 1 for a failure whose cause is printed, and 2 for a misspelt command. Ctrl-C exits
    with 130.
    """
    words = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A redirected stream may have a code page that lacks a letter in a file's name. Standard error copes already.
        sys.stdout.reconfigure(errors="backslashreplace")
    if _is_idle_rank(words):
        return 0
    try:
        app(words, exit_on_error=False)
    except CycloptsError:
        return 2
    except (DivnormError, OSError) as error:
        print(f"divnorm: {_name_flags(describe_error(error), words)}", file=sys.stderr)
        return 1
    return 0


def _is_idle_rank(words: list[str]) -> bool:
    """Return whether this process has nothing to do. Under torchrun, only studies use ranks other than the first."""
    runs_study = words[:1] == ["run"] and {"-h", "--help"}.isdisjoint(words)
    return is_one_of_several() and os.environ["RANK"] != "0" and not runs_study


def _name_flags(message: str, words: list[str]) -> str:
    """Rewrite each Python argument that a message names in backticks as the flag of the command that was run.

    For example, `seed` becomes --seed, `bits=12` becomes --bits 12, and `retrain=True` becomes --retrain.
    """
    _, apps, _ = app.parse_commands(words)
    flags = {name for argument in apps[-1].assemble_argument_collection() for name in argument.names}

    def as_flag(match: re.Match[str]) -> str:
        flag = "--" + match["name"].replace("_", "-")
        if flag not in flags:
            return match[0]
        if match["value"] in (None, "", "True"):
            return flag
        return f"{flag} {match['value']}"

    return re.sub(r"`(?P<name>\w+)(?:=(?P<value>[^`]*))?`", as_flag, message)
