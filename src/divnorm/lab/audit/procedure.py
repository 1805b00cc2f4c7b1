"""`dn.audit`: what a trained network really does with its adaptation (Lange 2023, sections 3.2 and 3.3)."""

from contextlib import nullcontext

import numpy as np
from torch import Tensor, nn

from divnorm._kernels.compat import uncompiled
from divnorm.errors import ConvergenceError
from divnorm.lab.audit import choice, dynamics
from divnorm.lab.audit.dynamics import Subtraction
from divnorm.lab.audit.findings import Audit, Course, Finding, cancels, changes
from divnorm.lab.interventions import freeze
from divnorm.lab.presentation import present
from divnorm.lab.protocols.experiment import Experiment, checked_images
from divnorm.lab.recorder import Names
from divnorm.stimuli import Task, batches
from divnorm.temporal import Sequential
from divnorm.temporal.layers import ACTIVATIONS
from divnorm.temporal.names import OUTPUT, find, has_state, layers_of, mechanisms_in

LAYER_SEQUENCES, CONTEST_SEQUENCES = 32, 256  # sequences at most


def audit(
    model: nn.Module,
    task: Task,
    layers: Names = None,
    *,
    baseline: nn.Module | None = None,
    sequences: int = 1000,
    seed: int = 0,
) -> Audit:
    """Probe a network with the task's images, and say what each layer does. No parameter is read.

    Args:
        layers: By default every mechanism, and in a `dn.Sequential` every activation function.
        baseline: A network trained without adaptation, to compare with.
        sequences: How many to score. The probes of layers use the first 32, and the swaps the first 256.
    """
    if min(sequences, len(task.images)) < 2:
        raise ValueError("An audit needs at least two sequences, so that one can be unrelated to another.")
    model = uncompiled(model)
    chosen = _usual_layers(model) if layers is None else [layer.name for layer in find(model, layers)]
    batch = next(batches(task, min(sequences, LAYER_SEQUENCES), seed))
    tests = checked_images(batch.frames[:, -1], "The task's frames")
    images = dynamics.probe_images(tests, choice.blanks_for(task, tests).mean(0).expand_as(tests))

    experiment, unsettled = _adapted(model, images, chosen)
    held, ratios = dynamics.recovery(experiment)
    names = list(held)
    exactness = dynamics.exactness(experiment)
    output = present(model, images[:1], [[dynamics.TEST]], OUTPUT, None, last=True)[0][OUTPUT]
    classifies = output.dim() == 2 and tests.dim() > 1 and output.shape[1] > max(task.images.labels.max(), 1)
    contest, swapped = (
        choice.contests(model, task, names, min(sequences, CONTEST_SEQUENCES), seed) if classifies else (None, {})
    )

    findings = {
        name: Finding(
            name,
            held[name],
            ratios[name],
            exactness[name],
            contest,
            swapped.get(name),
            *_own(model, experiment, name, held[name]),
            unsteady=name in experiment.settled.unsteady,
        )
        for name in names
    }
    if unsettled and not any(finding.verdict == "diverges" for finding in findings.values()):
        raise ConvergenceError(
            "This network never becomes steady in the blank, although none of these layers diverges by itself. "
            "Audit the layers before them."
        ) from unsettled
    return Audit(findings, choice.behaviour(model, task, baseline, sequences, seed) if classifies else None)


def _adapted(model: nn.Module, images: Tensor, layers: list[str]) -> tuple[Experiment, ConvergenceError | None]:
    """A model that diverges in the blank is probed from rest, so that the audit can tell where it does."""
    try:
        return Experiment.prepare(model, images, layers, dynamics.HELD), None
    except ConvergenceError as error:
        return Experiment.prepare(model, images, layers, dynamics.HELD, settling=0), error


def _own(model: nn.Module, whole: Experiment, name: str, course: Course) -> tuple[Course, bool, Subtraction, int]:
    """A layer's response to a steady input, whether that diverges, and its subtraction with the gap for it."""
    (layer,), diverges = find(model, name), False
    experiment = Experiment(model, whole.images, whole.settled._replace(lags={name: whole.settled.lags[name]}), 1)
    if has_state(layer.module):
        # Alone, it cannot be credited with what comes before it, whatever that is.
        experiment = experiment if layer.module is model else dynamics.isolated(experiment, layer)
        (own,) = dynamics.held_course(experiment).values()
        diverges = not own[-1] <= own[-2] and dynamics.grows_for_ever(layer.module, experiment.images)
    elif layer.module is model:
        own = course
    elif inside := mechanisms_in(model, [layer]):
        others = [x.name for x in mechanisms_in(model) if x not in inside]
        with freeze(model, others) if others else nullcontext():
            own = dynamics.held_course(_adapted(model, whole.images, [name])[0])[name]
    else:  # it gets each frame alone, so it has no memory
        own = np.full_like(course, course[0])
    (weights,) = dynamics.subtractions(experiment).values()
    cancelling = [gap for gap, found in weights.items() if changes(own) and cancels(found)] or dynamics.SHORT_GAPS[:1]
    gap = min(cancelling, key=lambda gap: abs(weights[gap].weight - 1))
    return own, diverges, weights[gap], gap


def _usual_layers(model: nn.Module) -> list[str]:
    own = {layer for part in model.modules() if isinstance(part, Sequential) for layer in part}
    every = (layer for layers in layers_of(model).values() for layer in layers)
    found = (x.name for x in every if has_state(x.module) or (x.module in own and isinstance(x.module, ACTIVATIONS)))
    return list(dict.fromkeys(found)) or [OUTPUT]
