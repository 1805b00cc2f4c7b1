"""The `divnorm` command. Torch is imported only once there is work for it."""

import io
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from divnorm.cli import bench, models, studies, sweeps  # noqa: F401, since importing them registers their commands
from divnorm.cli.app import app
from divnorm.errors import DivnormError, described
from divnorm.store.launcher import is_one_of_several


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit code: 0 for success, 1 for a failure with its cause printed, 2 for misuse, 130 if interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A redirected stream may have a code page that lacks a letter in a file's name. Standard error copes already.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not is_one_of_several():
        return _command(arguments)
    from divnorm.training.ranks import current_ranks

    return current_ranks().lead(lambda: _command(arguments)) or 0


def _command(arguments: Sequence[str] | None) -> int:
    try:
        app(arguments, exit_on_error=False)
    except CycloptsError:
        return 2
    except (DivnormError, OSError) as error:
        print(f"divnorm: {described(error)}", file=sys.stderr)
        return 1
    return 0
