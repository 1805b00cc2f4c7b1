"""`dn.adapt`: learns from an example where a model's activations are, and gives each a mechanism."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from divnorm._hooks import layouts, probing, taps
from divnorm._hooks.isolation import keeping_generators
from divnorm._hooks.outputs import activation
from divnorm._kernels import compat
from divnorm.temporal import verifying
from divnorm.temporal.adapted import Adapted, Findings, Site, check_mechanism, check_positive
from divnorm.temporal.base import Temporal, check_sequence
from divnorm.temporal.copying import Copier
from divnorm.temporal.mechanism import Mechanism
from divnorm.temporal.names import OUTPUT, matching

Choice = str | type[nn.Module]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def adapt(
    model: nn.Module,
    mechanism: Mechanism | Callable[..., Mechanism],
    *,
    after: Choice | Iterable[Choice] = nn.ReLU,
    example: Tensor,
    rectify: bool | None = None,
) -> Adapted:
    """A copy of a model for images that takes [batch, time, ...], and adapts after some of its modules.

    It is an error unless, on the example, the copy runs every chosen module, uses no part of the original, and gives
    the original's output with adaptation off.

    Args:
        mechanism: Each call of each chosen module gets a copy of this one. Or a class or function, which is called
            with `channels=` for each, to give every channel its own parameters.
        after: Module types, names, or patterns with `*`.
        example: A sequence, [batch, time, ...]. The model is run on its first frame to find the calls.
        rectify: What to do with negative activations: False keeps their sign, and True sets them to zero.
            By default they are an error.
    """
    if not isinstance(model, nn.Module) or any(isinstance(part, Temporal) for part in model.modules()):
        raise TypeError("dn.adapt takes a torch module for single frames, with no mechanism or dn.Sequential in it.")
    if any(taps.SITE in vars(part) for part in model.modules()):
        raise TypeError("This model is a part of an adapted network. Give dn.adapt the original.")
    if rectify not in (None, True, False):
        raise TypeError(f"rectify must be True, False or None, not {rectify!r}.")
    check_sequence(example)
    if not example.numel():
        raise ValueError(f"The example has shape {list(example.shape)}. It needs at least one frame.")
    with torch.inference_mode(False), keeping_generators(example.device):
        return _adapt(
            compat.uncompiled(model), mechanism, after, example.detach(), None if rectify is None else bool(rectify)
        )


def _adapt(
    original: nn.Module, mechanism: Any, after: Choice | Iterable[Choice], example: Tensor, rectify: bool | None
) -> Adapted:
    chosen = _chosen(original, after)
    model, computed = _copied(original)
    survey = _survey(model, example)

    lowest: dict[str, list[Tensor]] = defaultdict(list)
    probes = [taps.Tap(model.get_submodule(name), probe=partial(_note_lowest, lowest[name])) for name in chosen]
    verifying.check_equals_original(original, model, computed, torch.stack([example[0, 0]] * 2), probes)
    _check_reached(chosen, survey)

    mechanisms = {}
    for name, call in survey.order:
        if name in chosen:
            site = _site(model, name, call, survey, lowest[name][0].device)
            own = mechanisms[site] = _mechanism_for(site, mechanism, rectify)
            if rectify is None and own.rectify:
                check_positive(site.name, lowest[name][call - 1])
    mixes, mixes_in_training = verifying.mixes_frames(model, survey, chosen, example[0, 0])
    findings = Findings(
        rank=example.dim(),
        growth=max(math.prod(site.frame) for site in mechanisms) / example[0, 0].numel(),
        survey=survey,
        mixes_frames=mixes,
        mixes_frames_in_training=mixes_in_training,
    )
    return Adapted(model, mechanisms, findings, rectify)


def _chosen(model: nn.Module, after: Choice | Iterable[Choice]) -> list[str]:
    """Return the first name of each chosen module, since one that has several is still one."""
    modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    modules = modules or {OUTPUT: model}
    picked: set[nn.Module] = set()
    for choice in after if isinstance(after, Iterable) and not isinstance(after, str | nn.Module) else [after]:
        if isinstance(choice, str):
            matches = [modules[name] for name in matching(choice, modules)]
            picked.update([x for x in matches if type(x) not in _CONTAINERS] or matches)
        elif not isinstance(choice, type):
            raise TypeError(f"after takes module types, such as nn.ReLU, and names, not {choice!r}.")
        elif found := [module for module in modules.values() if _is_of_type(module, choice)]:
            picked.update(found)
        else:
            types = Counter(type(module).__name__ for module in modules.values() if not [*module.children()])
            raise ValueError(
                f"The model has no {choice.__name__}. Its layers are of the types {', '.join(types)}. If it calls "
                "its activation as a function, name the module before that, and pass rectify=True."
            )
    if not picked:
        raise ValueError("after is empty. Give it a module type or a name.")
    names = [name for name, module in model.named_modules() if module in picked]
    if scripted := [name for name in names if compat.is_scripted(model.get_submodule(name))]:
        raise ValueError(f"{scripted[0]} is TorchScript, which takes no hooks. Adapt the model before it is scripted.")
    return names


def _is_of_type(module: nn.Module, kind: type) -> bool:
    is_scripted = compat.is_scripted(module)
    return module.original_name == kind.__name__ if is_scripted else isinstance(module, kind)


def _copied(original: nn.Module) -> tuple[nn.Module, list[Tensor]]:
    copier = Copier()
    try:
        model = copier.copy(original)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"dn.adapt works on a copy, and this model cannot be copied: {error}. Take that attribute off the "
            "model, or give its class a __getstate__ that leaves it out."
        ) from error
    verifying.check_shares_nothing(original, model)
    return model, copier.computed


def _survey(model: nn.Module, example: Tensor) -> probing.Survey:
    try:
        return probing.survey(model, example[0, 0])
    except Exception as error:
        error.add_note(
            f"dn.adapt took the example for [batch, time, ...], and gave the model {example.dtype} frames of shape "
            f"{list(example.shape[2:])}. For a batch of images x, pass example=x[:, None]."
        )
        raise


def _note_lowest(found: list[Tensor], *_: Any) -> Callable[[Any], None]:
    return lambda output: found.append(activation(output).amin())


def _check_reached(chosen: list[str], survey: probing.Survey) -> None:
    missed = [name for name in chosen if not survey.layers[name]]
    listed = ", ".join(missed[:5]) + (f" and {len(missed) - 5} more" if len(missed) > 5 else "")
    if missed == chosen:
        raise ValueError(f"None of {listed} ran for the example. Choose modules that do.")
    if missed:
        raise ValueError(
            f"{listed} did not run for the example, with dropout off, and would go without adaptation. The model may "
            "use a module only in training, or use only its weights. Give after the names of the others, or patterns."
        )


def _site(model: nn.Module, name: str, call: int, survey: probing.Survey, device: torch.device) -> Site:
    label = f"{name or OUTPUT}#{call}" if len(survey.layers[name]) > 1 else name or OUTPUT
    layout = survey.layers[name][call]
    frame = layout.frame(label)
    axis = layouts.channel_axis(model, model, len(frame) + 1, layout.channel_axis)
    return Site(label, name, call, frame, -1 if axis == len(frame) > 1 else axis + 1, device)


def _mechanism_for(site: Site, given: Any, rectify: bool | None) -> Mechanism:
    if isinstance(given, nn.Module) or not callable(given):
        mechanism = Copier().copy(given)
    else:  # only a first one can tell its channel_dim
        check_mechanism(trial := given(channels=1))
        mechanism = given(channels=site.count_channels(trial.channel_dim))
    check_mechanism(mechanism)
    if rectify and not mechanism.rectify:
        raise ValueError("The mechanism has rectify=False, and dn.adapt was given rectify=True. Leave one of them out.")
    return mechanism
