"""`dn.save` and `dn.load`."""

import json
from numbers import Number
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from divnorm.errors import ModelFileError
from divnorm.spatial import Fitted, Graph
from divnorm.store import architecture, files
from divnorm.temporal import Sequential
from divnorm.temporal.base import uncompiled
from divnorm.units import RangedParameters

SHIPPED = {file.stem: file for file in sorted(Path(__file__).with_name("shipped").glob("*.safetensors"))}


def save(model: nn.Module, path: str | PathLike[str]) -> None:
    """Write a model as safetensors, atomically, with its structure if `load` can rebuild that."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Call dn.save(model, path) with a torch module, not a {type(model).__name__}.")
    model = uncompiled(model)
    if any(isinstance(part, Fitted) and not part.is_fitted for part in model.modules()):
        raise ValueError("This model is not fitted, so there is nothing to save. Call its fit first.")
    details: dict[str, Any] = {
        "mechanisms": mechanism_settings(model),
        "frozen": [name for name, parameter in model.named_parameters() if not parameter.requires_grad],
    }
    if isinstance(model, Sequential) and model.notes:
        details["notes"] = _as_json(dict(model.notes))
    try:
        details["architecture"] = _as_json(architecture.describe(model))
        _rebuild(model.state_dict(), details)  # layers can be changed in ways that their attributes do not show
    except architecture.Unlisted as part:
        details.update(architecture=None, unlisted=str(part))
    except (TypeError, ValueError, RuntimeError):
        details.update(architecture=None, unlisted="a layer that was altered after it was made")
    files.write_tensors(Path(path).expanduser(), "model", model.state_dict(), details)


def load(path: str | PathLike[str], *, into: nn.Module | None = None) -> Any:
    """Rebuild a saved or `SHIPPED` model on the CPU, or fill `into` with its weights and return that."""
    file = SHIPPED[path] if isinstance(path, str) and path in SHIPPED else Path(path).expanduser()
    if not file.is_file():
        raise ModelFileError(f"There is no file at {path}, and the shipped models are {', '.join(SHIPPED)}.")
    tensors, details = files.read_tensors(file, "model")
    if into is not None:
        if problems := _differences(uncompiled(into), tensors, details):
            raise ModelFileError(f"{path} does not fit this model, which is unchanged: {'; '.join(problems[:4])}.")
        uncompiled(into).load_state_dict(tensors)
        if isinstance(into, Fitted):
            into.notes = (details.get("architecture") or {}).get("notes", {})
        elif "notes" in details:
            into.notes = details["notes"]
        return into
    if details.get("architecture") is None:
        raise ModelFileError(
            f"{path} has {details.get('unlisted')}, which divnorm cannot rebuild. "
            "Make the model yourself, then call dn.load(path, into=model)."
        )
    try:
        return _rebuild(tensors, details)
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ModelFileError(
            f"{path} describes a model that this divnorm cannot build ({error!r}). "
            "Upgrade divnorm and torch, or make the model yourself and call dn.load(path, into=model)."
        ) from error


def mechanism_settings(model: nn.Module) -> dict[str, Any]:
    """What decides the equations of each mechanism and spatial model, beyond the numbers in a `state_dict`."""
    found = {
        name: {"type": type(module).__name__, **_plain_attributes(module), **module.settings()}
        for name, module in model.named_modules()
        if isinstance(module, RangedParameters | Fitted | Graph)
    }
    return _as_json(found)


def _plain_attributes(mechanism: nn.Module) -> dict[str, Any]:
    """A user's step may depend on any of these. A built-in one depends on its `settings` alone."""
    if type(mechanism).__module__.startswith("divnorm."):
        return {}
    public = {name: x for name, x in vars(mechanism).items() if not name.startswith("_") and name != "training"}
    return {name: x for name, x in public.items() if isinstance(x, Number | str | tuple)}


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else repr(x)))


def _rebuild(tensors: dict[str, Tensor], details: dict[str, Any]) -> nn.Module:
    with torch.device("meta"):  # no memory is taken and no random number drawn
        model = architecture.build(details["architecture"])
    model.load_state_dict(tensors, assign=True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in details["frozen"])
    if "notes" in details:
        model.notes = details["notes"]
    return model


def _differences(model: nn.Module, tensors: dict[str, Tensor], details: dict[str, Any]) -> list[str]:
    shapes = [{name: list(x.shape) for name, x in found.items()} for found in (tensors, model.state_dict())]
    return [
        f"{name or 'the layer'} is {saved.get(name, 'absent')} in the file and {own.get(name, 'absent')} in the model"
        for saved, own in (shapes, (details["mechanisms"], mechanism_settings(model)))
        for name in {**saved, **own}
        if saved.get(name) != own.get(name)
    ]
