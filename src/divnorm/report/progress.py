"""Progress bars, which show on standard error or in a notebook."""

import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

# Importing Rich draws from Python's random generator, and the import happens in the middle of a user's program.
_random_state = random.getstate()
try:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
finally:
    random.setstate(_random_state)

_Tracked = TypeVar("_Tracked")
_REFRESHES_PER_SECOND = 2


def track_items(items: Mapping[str, _Tracked], label: str) -> Iterator[tuple[str, _Tracked]]:
    """Yield each name and item of a mapping, while a progress bar shows the name of the current one."""
    with progress_bar() as bar:
        task = bar.add_task(label, total=len(items), note="")
        for name, item in items.items():
            bar.update(task, note=name)
            yield name, item
            bar.update(task, advance=1, note="")


@contextmanager
def track_fraction(label: str | None) -> Iterator[Callable[[float], None]]:
    """Show a progress bar, and yield a function that sets the fraction of the work that is done, from 0 to 1.

    No bar is shown if the label is None.
    """
    with progress_bar(shown=bool(label)) as bar:
        task = bar.add_task(label or "", total=1, note="")
        yield lambda fraction: bar.update(task, completed=fraction)


def progress_bar(*, shown: bool = True) -> Progress:
    """Return a Rich progress display. Each task added to it needs a field `note`, the text to show after its bar."""
    console = Console(stderr=True)
    display_type = _NotebookProgress if console.is_jupyter else Progress
    return display_type(
        TextColumn("{task.description:<28}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        refresh_per_second=_REFRESHES_PER_SECOND,
        # Rich moves printed text above the bar, to standard error. Text meant for a file or a pipe must stay there.
        redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
        disable=not shown,
    )


class _NotebookProgress(Progress):
    """A progress display that redraws one output of a notebook cell. Unlike Rich's, it does not need ipywidgets."""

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
