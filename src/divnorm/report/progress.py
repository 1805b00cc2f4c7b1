"""Progress bars, on standard error or in a notebook."""

import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

_generator = random.getstate()
try:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
finally:
    random.setstate(_generator)  # importing rich draws from it, and that happens in the middle of a user's program

_Item = TypeVar("_Item")
_REFRESHES_PER_SECOND = 2


def tracked(items: Mapping[str, _Item], label: str) -> Iterator[tuple[str, _Item]]:
    """The items under a bar, which names the one in progress."""
    with progress_bar() as bar:
        line = bar.add_task(label, total=len(items), note="")
        for name, item in items.items():
            bar.update(line, note=name)
            yield name, item
            bar.update(line, advance=1, note="")


@contextmanager
def share_done(label: str | None) -> Iterator[Callable[[float], None]]:
    """A bar, as a function that takes how much of the work is done, from 0 to 1. No label shows none."""
    with progress_bar(shown=bool(label)) as bar:
        line = bar.add_task(label or "", total=1, note="")
        yield lambda done: bar.update(line, completed=done)


def progress_bar(*, shown: bool = True) -> Progress:
    """Its tasks need a field `note`."""
    console = Console(stderr=True)
    return (_NotebookProgress if console.is_jupyter else Progress)(
        TextColumn("{task.description:<28}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        refresh_per_second=_REFRESHES_PER_SECOND,
        # Rich prints above the bar, on standard error, which would take the text out of a file or a pipe.
        redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
        disable=not shown,
    )


class _NotebookProgress(Progress):
    """A bar that redraws one output of the cell. Rich's own needs ipywidgets, and without it only warns."""

    _output: Any = None
    _drawn_at = 0.0

    def start(self) -> None:
        from IPython.display import display

        if not self.disable:
            self._output = display(self.make_tasks_table(self.tasks), display_id=True)

    def stop(self) -> None:
        self.refresh()

    def refresh(self) -> None:
        if self._output is not None:
            self._output.update(self.make_tasks_table(self.tasks))
            self._drawn_at = time.monotonic()

    def update(self, task_id: TaskID, **changes: Any) -> None:
        is_due = time.monotonic() - self._drawn_at > 1 / _REFRESHES_PER_SECOND
        super().update(task_id, **{"refresh": is_due, **changes})

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        self.update(task_id, advance=advance)
