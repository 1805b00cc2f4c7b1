"""Which training a checkpoint belongs to, so that it resumes no other."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from divnorm._hooks import taps
from divnorm._kernels.compat import hooks_of
from divnorm.devices import device_of
from divnorm.parameters import RangedParameters
from divnorm.report.folder import differences
from divnorm.stimuli import Task
from divnorm.store.files import check_savable, digest, json_digest
from divnorm.store.settings import layer_differences, layer_settings, mechanism_settings
from divnorm.training.fingerprint import PYTHON, fingerprint

FirstStep = dict[str, Any]
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SINCE_0_3 = ("images", "modules in evaluation mode")
_INTERVENED = "under an intervention"
_ROUNDING = 1e-5  # relative, as between one process and several


class Provenance:
    """All that decides a training, as it was before the first step.

    The arguments, layers, weights and the model's own code must be the same. A change in anything else that the
    user wrote, such as a hook, a global variable or the task's code, may be harmless. Then the first step is taken
    again by `replay`, and must have the same loss and gradients.
    """

    def __init__(self, model: nn.Module, task: Task, arguments: Mapping[str, Any], replay: Callable[[], FirstStep]):
        check_savable(weights := model.state_dict())
        self._replay = replay
        self._configuration = {
            **arguments,
            "task": _ADDRESS.sub("", repr(task)),
            "images": repr(task.images),
            "initial weights": digest(weights),
            **structure(model),
        }
        self._layers = layer_settings(model)
        # A library that was installed is still the user's code if a mechanism comes from it.
        packages = {type(x).__module__.partition(".")[0] for x in model.modules() if isinstance(x, RangedParameters)}
        self._code, values = fingerprint([model], packages)
        has_whole_repr = not ("..." in repr(task) or _ADDRESS.search(repr(task)))
        hooks = [hook for module in model.modules() for hook in hooks_of(module)]
        others = fingerprint([hooks, type(task) if has_whole_repr else task], packages)
        self._surroundings = json_digest([PYTHON if self._code else None, values, others, _autocast(model)])
        if any(map(taps.on, model.modules())):  # only the first step tells one intervention from another
            self._surroundings = _INTERVENED
        self.first_step: FirstStep | None = None

    def details(self) -> dict[str, Any]:
        """Return the entries of a checkpoint's header."""
        return {
            "training": self._configuration,
            "layers": self._layers,
            "code": {PYTHON: self._code} if self._code else {},
            "surroundings": self._surroundings,
            "first step": self.first_step,
        }

    def changes_since(self, details: dict[str, Any]) -> str:
        """Return in words how this training differs from a checkpoint's, and nothing if it is the same."""
        if "code" not in details:
            return self._changes_since_0_3(details["training"])
        changes = _differences(details["training"], self._configuration)
        changes = changes or "; ".join(layer_differences(details["layers"], self._layers)[:4])
        code = details["code"].get(PYTHON, self._code if details["code"] else {})
        if not changes and (edited := [name for name in code | self._code if code.get(name) != self._code.get(name)]):
            changes = f"the code of {', '.join(edited[:4])} has changed"
        self.first_step = details["first step"]
        if changes or self.first_step is None or details["surroundings"] == self._surroundings != _INTERVENED:
            return changes
        if _is_same_step(self.first_step, self._replay()):
            return ""
        return (
            "a hook, an intervention, autocast, the task's code or a value that the model reads has changed, "
            "and with it the first step"
        )

    def _changes_since_0_3(self, stored: dict[str, Any]) -> str:
        """That release recorded less, and its list of layers has the mechanisms as it printed them."""
        wanted = {name: value for name, value in self._configuration.items() if name not in _SINCE_0_3}
        kinds = tuple(f"{own['type']}(" for own in wanted["mechanisms"].values())
        before, now = (
            {name: own.get(name) for name in wanted}
            | {"layers": [x for x in own.get("layers", ()) if not x.startswith(kinds)]}
            for own in (stored, wanted)
        )
        if not (changes := _differences(before, now)):
            self.first_step = self._replay()
        return changes


def _autocast(model: nn.Module) -> str | None:
    """Return the precision of autocast, if it is on for the model's device."""
    kind = device_of(model).type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return str(torch.get_autocast_dtype(kind)) if is_on else None


def _differences(*configurations: dict[str, Any]) -> str:
    """Compare two configurations. Only newer releases of torch print that a norm has the bias that it should have."""
    before, now = (
        own | {"layers": [re.sub(r"(affine=(\w+)), bias=\2", r"\1", layer) for layer in own.get("layers", ())]}
        for own in configurations
    )
    return differences(before, now)


def structure(model: nn.Module) -> dict[str, Any]:
    """Return a model's layers, and which of its weights are learned, as plain data."""
    return {
        "layers": [
            f"{type(x).__name__}({x.settings() if isinstance(x, RangedParameters) else x.extra_repr()})"
            for x in model.modules()
        ],
        "mechanisms": mechanism_settings(model),
        "learned": [name for name, weights in model.named_parameters() if weights.requires_grad],
    }


def step_summary(model: nn.Module, loss: float) -> FirstStep:
    """Return a step's loss, and for each gradient its sum under fixed weights and the sum of its magnitudes."""
    sums = []
    for gradient in (x.grad for x in model.parameters() if x.requires_grad):
        flat = torch.zeros(0, device="cpu") if gradient is None else gradient.cpu().to_dense().flatten()
        ramp = torch.linspace(1, 0, len(flat), dtype=torch.float32, device="cpu")  # a plain sum is often just 0
        sums.append([float((flat * ramp).sum()), float(flat.float().abs().sum())])
    return {"loss": loss, "gradients": sums}


def _is_same_step(first: FirstStep, second: FirstStep) -> bool:
    # A gradient that is 0 but for rounding, as of a bias before batch norm, is measured against all the others.
    floor = 1e-3 * sum(size for _, size in first["gradients"]) / max(len(first["gradients"]), 1)
    return math.isclose(first["loss"], second["loss"], rel_tol=_ROUNDING) and all(
        abs(a - b) <= 10 * _ROUNDING * max(before[1], floor)
        for before, now in zip(first["gradients"], second["gradients"], strict=True)
        for a, b in zip(before, now, strict=True)
    )
