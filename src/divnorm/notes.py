"""The notes that a model carries about itself, and their conversion to and from a model file's JSON header."""

from collections.abc import Mapping
from typing import Any

from torch import nn

_PAIRS = "divnorm items"
"""A dict whose keys are not all strings is stored as a list of pairs under this key, since JSON cannot hold it."""


class HasNotes(nn.Module):
    """A model with a dictionary of plain data, `notes`, which `dn.save` stores beside its weights.

    Fits and studies record in it how they made the model.
    """

    def __init__(self) -> None:
        super().__init__()
        self.notes: dict[Any, Any] = {}


def notes_to_header(model: nn.Module) -> dict[str, Any]:
    """Return the entries of a model file's header that hold the notes of a model and of its submodules."""
    notes = {
        name: _encode(module.notes, "notes")
        for name, module in model.named_modules()
        if isinstance(module, HasNotes) and module.notes
    }
    if not all(isinstance(entry, dict) for entry in notes.values()):
        raise TypeError('A model\'s notes must be a dict, such as {"about": "my first network"}.')
    entries = {"notes": notes.pop("", None), "inner notes": notes}
    return {key: entry for key, entry in entries.items() if entry}


def notes_from_header(header: dict[str, Any]) -> dict[str, dict[Any, Any]]:
    """Return the notes that a model file's header holds, by the name of the module that they belong to."""
    notes = {**_notes_in_architecture(header.get("architecture") or {}, ""), **header.get("inner notes", {})}
    if "notes" in header:
        notes[""] = header["notes"]
    return {name: dict(_decode(entry)) for name, entry in notes.items()}


def set_notes(model: nn.Module, notes: dict[str, dict[Any, Any]]) -> None:
    """Give each module of a model its notes from a file. Its old notes go, since they described other weights."""
    for name, module in model.named_modules():
        if isinstance(module, HasNotes):
            module.notes = notes.get(name, {})


def as_tuples(value: Any) -> Any:
    """Return a value that was read from JSON with its lists, at any depth, turned into tuples."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def _notes_in_architecture(description: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the notes that divnorm 0.3.0 stored inside the description of each spatial model, by module name."""
    notes = {name: description["notes"]} if "notes" in description else {}
    for child_name, child in description.get("layers", ()):
        notes |= _notes_in_architecture(child, f"{name}.{child_name}" if name else child_name)
    return notes


def _encode(value: Any, location: str) -> Any:
    """Convert a note to data that JSON can hold, or raise a `TypeError` that names its `location` in the notes."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        pairs = [[_encode(key, location), _encode(item, f"{location}[{key!r}]")] for key, item in value.items()]
        has_string_keys = all(isinstance(key, str) and key != _PAIRS for key in value)
        return dict(pairs) if has_string_keys else {_PAIRS: pairs}
    if isinstance(value, list | tuple):
        return [_encode(item, location) for item in value]
    if not isinstance(value, str | int | float | None):
        raise TypeError(
            f"{location} holds a {type(value).__name__}, which cannot be saved. "
            "Convert it to text, numbers, lists or dicts."
        )
    return value


def _decode(value: Any) -> Any:
    """Convert a note back from JSON, restoring each dict that was stored as a list of pairs."""
    if isinstance(value, dict):
        return {as_tuples(key): _decode(item) for key, item in value.get(_PAIRS, value.items())}
    return [_decode(item) for item in value] if isinstance(value, list) else value
