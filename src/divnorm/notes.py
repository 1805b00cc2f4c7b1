"""The notes that a model carries about itself, and their conversion to and from JSON."""

from collections.abc import Mapping
from typing import Any

from torch import nn

_ITEMS = "divnorm items"
"""The key under which a dict is stored as pairs, if its own keys are not all text."""


class HasNotes(nn.Module):
    """A model with a dictionary `notes` of plain data, which `dn.save` stores beside its weights.

    Fits and studies record in it how they made the model.
    """

    def __init__(self) -> None:
        super().__init__()
        self.notes: dict[Any, Any] = {}


def notes_of(model: nn.Module) -> dict[str, Any]:
    """Return the entries of a file's header that hold the notes, if there are any."""
    found = {name: _encoded(module.notes, "notes") for name, module in _holders(model).items() if module.notes}
    if not all(isinstance(own, dict) for own in found.values()):
        raise TypeError('A model\'s notes must be a dict, such as {"about": "my first network"}.')
    entries = {"notes": found.pop("", None), "inner notes": found}
    return {key: notes for key, notes in entries.items() if notes}


def stored_notes(details: dict[str, Any]) -> dict[str, dict[Any, Any]]:
    """Return the notes in a file's header, by the name of their module."""
    found = {**_within(details.get("architecture") or {}, ""), **details.get("inner notes", {})}
    if "notes" in details:
        found[""] = details["notes"]
    return {name: dict(_decoded(notes)) for name, notes in found.items()}


def set_notes(model: nn.Module, notes: dict[str, dict[Any, Any]]) -> None:
    """Replace all of a model's notes, since its own were about other weights."""
    for name, module in _holders(model).items():
        module.notes = notes.get(name, {})


def as_tuples(value: Any) -> Any:
    """Return a value from JSON with tuples for its lists, at any depth."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def _holders(model: nn.Module) -> dict[str, HasNotes]:
    return {name: module for name, module in model.named_modules() if isinstance(module, HasNotes)}


def _within(description: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the notes that divnorm 0.3.0 kept in the description of a spatial model."""
    found = {name: description["notes"]} if "notes" in description else {}
    for child, own in description.get("layers", ()):
        found |= _within(own, f"{name}.{child}" if name else child)
    return found


def _encoded(value: Any, place: str) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        pairs = [[_encoded(key, place), _encoded(x, f"{place}[{key!r}]")] for key, x in value.items()]
        return dict(pairs) if all(isinstance(key, str) and key != _ITEMS for key in value) else {_ITEMS: pairs}
    if isinstance(value, list | tuple):
        return [_encoded(x, place) for x in value]
    if not isinstance(value, str | int | float | None):
        raise TypeError(
            f"{place} holds a {type(value).__name__}, which cannot be saved. "
            "Convert it to text, numbers, lists or dicts."
        )
    return value


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return {as_tuples(key): _decoded(x) for key, x in value.get(_ITEMS, value.items())}
    return [_decoded(x) for x in value] if isinstance(value, list) else value
