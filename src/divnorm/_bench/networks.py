"""Whole training steps: their time, their memory, and the making of their batches."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

from divnorm import lab
from divnorm._bench.baselines import Folded, FrameLoop, can_compile
from divnorm._bench.timing import OURS, Result, check_agreement, peaks, race
from divnorm.stimuli import (
    AugmentedTask,
    Batch,
    LabelledImages,
    NoiseTask,
    NovelObjectTask,
    ReplacementTask,
    Task,
    batches,
    load_dataset,
)
from divnorm.temporal import Additive, Divisive, Mechanism, Sequential
from divnorm.temporal.networks import noise_network, novel_object_network
from divnorm.training.steps import adam, training_step

BATCH = 64
MECHANISMS = {"additive": Additive, "divisive": Divisive}


def _task(name: str) -> Task:
    """The built-in digits. For the colour network, three of them are the channels of a 32x32 image."""
    digits = load_dataset("digits").train
    images = digits[:BATCH]
    if name == "noise, colour":
        pixels = np.pad(digits.pixels[: 3 * BATCH].reshape(BATCH, 3, 28, 28), [(0, 0), (0, 0), (2, 2), (2, 2)])
        images = LabelledImages(pixels, images.labels)
    if name == "replacement":
        return ReplacementTask(images)
    if name.startswith("augmented"):
        return AugmentedTask(NovelObjectTask(images))
    return NoiseTask(images) if name.startswith("noise") else NovelObjectTask(images)


def setting(name: str, mechanism: Mechanism) -> tuple[Sequential, Batch]:
    torch.manual_seed(0)
    batch = next(batches(_task(name), BATCH))
    if name.startswith("noise"):
        return noise_network(mechanism, batch.frames.shape[2:]), batch
    if name.endswith("all frames differ"):
        batch.frames.add_(0.05 * torch.randn_like(batch.frames))
    return novel_object_network(mechanism, every_layer=name.endswith("every layer")), batch


def step_of(model: nn.Module, batch: Batch) -> Callable[[], object]:
    """Adam does all its work at a rate of zero, and every contender keeps the same weights."""
    return partial(training_step, model, adam(model, 0.0), batch)


def training_steps(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    for kind, mechanism in MECHANISMS.items():
        for name in "novel object", "novel object, all frames differ", "noise, colour", "noise, grey":
            network, batch = setting(name, mechanism())
            others = _rivals(network, batch, slow_rivals)
            others["folded, channels-last"] = Folded(network, last=batch.labels.dim() == 1, channels_last=True)
            _check(network, {"folded": others["folded, channels-last"]}, batch)
            steps = {rival: step_of(x, batch) for rival, x in {OURS: network, **others}.items()}
            yield race(f"Step: {name}, {kind}", steps, rounds)


def every_layer_steps(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    """Ours makes and augments its batch at each step. The rivals' is ready-made."""
    name = "augmented, every layer"
    make = partial(_task(name).batch, np.arange(BATCH), np.random.default_rng(0))
    for kind, mechanism in MECHANISMS.items():
        network, batch = setting(name, mechanism())
        steps = {rival: step_of(x, batch) for rival, x in _rivals(network, batch, slow_rivals).items()}
        ours = partial(_step_on_new_batch, network, adam(network, 0.0), make)
        yield race(f"Step: {name}, {kind}", {OURS: ours, **steps}, rounds)


def _step_on_new_batch(model: nn.Module, optimizer: torch.optim.Optimizer, make: Callable[[], Batch]) -> None:
    training_step(model, optimizer, make())


def _rivals(network: Sequential, batch: Batch, slow_rivals: bool) -> dict[str, nn.Module]:
    loop = partial(FrameLoop, network, last=batch.labels.dim() == 1)
    models: dict[str, nn.Module] = {"loop": loop(), "loop, channels-last": loop(channels_last=True)}
    _check(network, models, batch)
    if slow_rivals and can_compile():
        torch.compiler.reset()
        for rival, model in ("compiled", loop()), ("compiled, channels-last", loop(channels_last=True)):
            model.compile(dynamic=False)
            models[rival] = model
    return models


def _check(network: Sequential, rivals: dict[str, nn.Module], batch: Batch) -> None:
    for rival, model in rivals.items():
        with lab.evaluating(network), lab.evaluating(model):
            check_agreement(rival, lab.answers(model, batch), lab.answers(network, batch))


def batch_making(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    for name in "novel object", "augmented, every layer", "replacement", "noise, colour", "noise, grey":
        make = partial(_task(name).batch, np.arange(BATCH), np.random.default_rng(0))
        yield race(f"Batch: {name}", {OURS: make, "a training step": step_of(*setting(name, Additive()))}, rounds)


def peak_memory(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    for kind in MECHANISMS:
        jobs = {contender: partial(_three_steps, kind, contender) for contender in (OURS, "loop")}
        yield from peaks(f"Memory: novel object, {kind}", jobs)


def _three_steps(kind: str, contender: str) -> None:
    network, batch = setting("novel object", MECHANISMS[kind]())
    step = step_of(network if contender == OURS else FrameLoop(network, last=False), batch)
    for _ in range(3):
        step()
