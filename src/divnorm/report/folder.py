"""A folder belongs to one configuration, and to one process at a time."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from divnorm.errors import RunError
from divnorm.store.files import remove_partials, write_atomically
from divnorm.store.locks import exclusively

FORMAT = 1
_MANIFEST, _LOCK = "run.json", ".run.lock"


@contextmanager
def run_folder(folder: Path, configuration: Mapping[str, Any]) -> Iterator[None]:
    """Claim a new or empty folder for this configuration, or return to one that it claimed before."""
    manifest = folder / _MANIFEST
    if folder.exists() and not folder.is_dir():
        raise RunError(f"{folder} is a file. Give --out a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if any(not entry.name.startswith(".") for entry in folder.iterdir()) and not manifest.exists():
        raise RunError(f"{folder} holds files that are not from a divnorm run. Give --out a new or empty folder.")
    with exclusively(folder / _LOCK, folder):
        if not manifest.exists():
            write_atomically(manifest, json.dumps({"format": FORMAT, "configuration": configuration}, indent=2))
        if changes := differences(_stored_configuration(manifest), configuration):
            raise RunError(f"{folder} holds a different run ({changes}). Give --out another folder.")
        # No deeper, where a sweep's cells may be at work.
        remove_partials(folder)
        remove_partials(folder, "*/*")
        yield


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """In words, how a configuration differs from one read from JSON. Empty if it does not."""
    wanted = json.loads(json.dumps(wanted))
    names = [name for name in {**stored, **wanted} if stored.get(name) != wanted.get(name)]
    return "; ".join(f"{name} was {stored.get(name)} and is now {wanted.get(name)}" for name in names[:4])


def _stored_configuration(manifest: Path) -> dict[str, Any]:
    try:
        content = json.loads(manifest.read_bytes())
        if content["format"] == FORMAT:
            return dict(content["configuration"])
    except (ValueError, LookupError, TypeError) as error:
        raise RunError(f"{manifest} is damaged, or is not divnorm's. Give --out another folder.") from error
    raise RunError(f"{manifest} has format {content['format']}, and this divnorm reads {FORMAT}. Upgrade divnorm.")
