"""`dn.save` and `dn.load`."""

from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from divnorm import notes
from divnorm._kernels.compat import uncompiled
from divnorm.errors import ModelFileError
from divnorm.spatial import ImageModel
from divnorm.store import architecture, files
from divnorm.store.architecture import as_json, layer_differences, layer_settings, mechanism_settings

SHIPPED = {file.stem: file for file in sorted(Path(__file__).with_name("shipped").glob("*.safetensors"))}
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, AssertionError)
"""What a description that is not as `save` wrote it can raise, here or in a layer's constructor."""


def save(model: nn.Module, path: str | PathLike[str]) -> None:
    """Write a model as safetensors, atomically, with its structure if `load` can rebuild that."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Call dn.save(model, path) with a torch module, not a {type(model).__name__}.")
    if isinstance(path, str) and path in SHIPPED:
        raise ValueError(f"dn.load takes {path!r} for a shipped model. Save yours as '{path}.safetensors'.")
    model = uncompiled(model)
    files.check_savable(tensors := model.state_dict())
    if any(isinstance(part, ImageModel) and not part.is_fitted for part in model.modules()):
        raise ValueError("This model is not fitted, so there is nothing to save. Call its fit first.")
    details: dict[str, Any] = {
        "mechanisms": mechanism_settings(model),
        "layers": layer_settings(model),
        "frozen": [name for name, parameter in model.named_parameters() if not parameter.requires_grad],
        **notes.notes_of(model),
    }
    try:
        details["architecture"] = as_json(architecture.describe(model))
        architecture.check_rebuilt(model, _rebuild(tensors, details))
    except architecture.Unlisted as part:
        details.update(architecture=None, unlisted=str(part))
    except _MALFORMED:
        details.update(architecture=None, unlisted="a layer whose attributes do not describe it")
    files.write_tensors(Path(path).expanduser(), "model", tensors, details)


def load(path: str | PathLike[str], *, into: nn.Module | None = None) -> Any:
    """Rebuild a saved or `SHIPPED` model on the CPU, or fill `into` with its weights and notes and return that."""
    if not isinstance(into, nn.Module | None):
        raise TypeError(f"into must be a torch module, not a {type(into).__name__}. Make the model first.")
    tensors, details = files.read_tensors(_located(path), "model")
    if into is not None:
        _fill(uncompiled(into), tensors, details, path)
        return into
    if details.get("architecture") is None:
        raise ModelFileError(
            f"{path} has {details.get('unlisted', 'a model')}, which divnorm cannot rebuild. "
            "Make the model yourself, then call dn.load(path, into=model)."
        )
    try:
        return _rebuild(tensors, details)
    except _MALFORMED as error:
        raise ModelFileError(
            f"{path} describes a model that this divnorm cannot build ({error!r}). "
            "Upgrade divnorm and torch, or make the model yourself and call dn.load(path, into=model)."
        ) from error


def _located(path: str | PathLike[str]) -> Path:
    file = Path(path).expanduser()
    if isinstance(path, str) and path in SHIPPED:
        if file.is_file():
            raise ModelFileError(
                f"{path} names both a shipped model and a file in {Path.cwd()}. "
                f"For the file, give './{path}'. For the shipped model, rename the file."
            )
        return SHIPPED[path]
    if not file.is_file():
        raise ModelFileError(f"There is no file at {path}, and the shipped models are {', '.join(SHIPPED)}.")
    return file


def _rebuild(tensors: dict[str, Tensor], details: dict[str, Any]) -> nn.Module:
    model = architecture.build(details["architecture"], [tensor.shape for tensor in tensors.values()])
    model.load_state_dict(tensors, assign=True)
    # The settings are in a file twice, which is all that protects them in one from divnorm 0.3.0.
    if problem := next(_unequal(details["mechanisms"], mechanism_settings(model)), None):
        raise ValueError(f"the file contradicts itself, and is damaged: {problem}")
    parameters = dict(model.named_parameters())
    for name in details["frozen"]:
        parameters.pop(name).requires_grad_(False)
    for parameter in parameters.values():
        parameter.requires_grad_(True)
    notes.set_notes(model, notes.stored_notes(details))
    return model


def _fill(model: nn.Module, tensors: dict[str, Tensor], details: dict[str, Any], path: object) -> None:
    own = model.state_dict(keep_vars=True)
    files.check_savable(own)
    shapes = [{name: list(x.shape) for name, x in found.items()} for found in (tensors, own)]
    mechanisms, layers = mechanism_settings(model), layer_settings(model)
    try:
        stored = notes.stored_notes(details)
        problems = [*_unequal(*shapes), *_unequal(details["mechanisms"], mechanisms)]
        problems = problems or layer_differences(_saved_layers(tensors, details) or layers, layers)
    except _MALFORMED as error:
        raise ModelFileError(f"{path} is damaged: its description is not as dn.save writes it ({error!r}).") from error
    if problems := problems or [*_untied(tensors, own)]:
        raise ModelFileError(f"{path} does not fit this model, which is unchanged: {'; '.join(problems[:4])}.")
    model.load_state_dict(tensors)
    notes.set_notes(model, stored)


def _saved_layers(tensors: dict[str, Tensor], details: dict[str, Any]) -> dict[str, Any] | None:
    """A file from divnorm 0.3.0 has its layers' settings only if it has their architecture."""
    if "layers" not in details:
        with suppress(*_MALFORMED):
            return layer_settings(_rebuild(tensors, details))
    return details.get("layers")


def _unequal(saved: dict[str, Any], own: dict[str, Any]) -> Iterator[str]:
    return (
        f"{name or 'the layer'} is {saved.get(name, 'absent')} in the file and {own.get(name, 'absent')} in the model"
        for name in {**saved, **own}
        if saved.get(name) != own.get(name)
    )


def _untied(tensors: dict[str, Tensor], own: dict[str, Tensor]) -> Iterator[str]:
    """Name the weights that the model shares and the file does not, of which loading would keep only the last."""
    first_names: dict[int, str] = {}
    for name, tensor in own.items():
        first = first_names.setdefault(id(tensor), name)
        if first != name and not torch.equal(tensors[first], tensors[name]):
            yield f"{first} and {name} differ in the file and are shared in the model"
