"""Run folders. Each belongs to one configuration, and only one process at a time may write to it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from divnorm.errors import RunError
from divnorm.store.writing import exclusively, remove_partials, write_atomically

FORMAT = 1
_MAX_DIFFERENCES = 4


@contextmanager
def run_folder(folder: Path, configuration: Mapping[str, Any]) -> Iterator[None]:
    """Lock a folder for a run, and check that the folder is new, empty or from a run with the same configuration.

    The configuration is everything that decides the results. It is stored in the folder as `run.json`.
    """
    manifest = folder / "run.json"
    if folder.exists() and not folder.is_dir():
        raise RunError(f"{folder} is a file. Give `out` a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if any(not entry.name.startswith(".") for entry in folder.iterdir()) and not manifest.exists():
        raise RunError(f"{folder} holds files that are not from a divnorm run. Give `out` a new or empty folder.")
    with exclusively(folder / ".run.lock", folder):
        if not manifest.exists():
            write_atomically(manifest, json.dumps({"format": FORMAT, "configuration": configuration}, indent=2))
        if changes := describe_differences(_read_configuration(manifest), configuration):
            raise RunError(f"{folder} holds a different run ({changes}). Give `out` another folder.")
        # Deeper folders are left alone, because a sweep's cells may be writing in them.
        remove_partials(folder)
        remove_partials(folder, "*/*")
        yield


def describe_differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Say in words how a configuration differs from one that was read from JSON, or return "" if they are equal."""
    current = json.loads(json.dumps(current))
    changed = [name for name in {**stored, **current} if stored.get(name) != current.get(name)]
    return "; ".join(
        f"{name} was {stored.get(name)} and is now {current.get(name)}" for name in changed[:_MAX_DIFFERENCES]
    )


def _read_configuration(manifest: Path) -> dict[str, Any]:
    """Return the configuration in a `run.json` file, or raise a `RunError` if the file cannot be used."""
    try:
        content = json.loads(manifest.read_bytes())
        if content["format"] == FORMAT:
            return dict(content["configuration"])
    except (ValueError, LookupError, TypeError) as error:
        raise RunError(f"{manifest} is damaged, or is not divnorm's. Give `out` another folder.") from error
    raise RunError(f"{manifest} has format {content['format']}, and this divnorm reads {FORMAT}. Upgrade divnorm.")
