"""Progress bars, on standard error."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_Item = TypeVar("_Item")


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
    with progress_bar(shown=label is not None) as bar:
        line = bar.add_task(label or "", total=1, note="")
        yield lambda done: bar.update(line, completed=done)


def progress_bar(*, shown: bool = True) -> Progress:
    """Its tasks need a field `note`."""
    return Progress(
        TextColumn("{task.description:<28}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=2,
        disable=not shown,
    )
