"""Compares mechanisms and networks with plain torch on the CPU: training steps, lone layers, recording and `adapt`."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from divnorm import lab, stimuli
from divnorm._bench import baselines
from divnorm._bench.timing import (
    DIVNORM,
    Comparisons,
    Contender,
    check_agreement,
    compare_memory,
    compare_times,
    forward_and_backward,
)
from divnorm.stimuli import Batch
from divnorm.temporal import Adapted, Additive, Divisive, Fraction, Mechanism, Sequential, adapt
from divnorm.temporal.networks import noise_network, novel_object_network
from divnorm.training.steps import adam, training_step

BATCH = 64
MECHANISMS = {"additive": Additive, "divisive": Divisive}
LAYER_SHAPES = ((64, 3, 32, 28, 28), (16, 20, 32, 52, 52), (8, 500, 32, 12, 12), (4, 20, 256))
_RESNET_FRAMES = 20
_RESNET_IMAGE = (3, 224, 224)


def make_task(workload: str) -> stimuli.Task:
    """Return the task for a benchmark's named workload, such as "noise, grey", on the built-in digits.

    For colour, three digits are the channels of one image.
    """
    digits = stimuli.load_dataset("digits").train
    images = digits[:BATCH]
    if workload == "noise, colour":
        pixels = np.pad(digits.pixels[: 3 * BATCH].reshape(BATCH, 3, 28, 28), [(0, 0), (0, 0), (2, 2), (2, 2)])
        images = stimuli.LabelledImages(pixels, images.labels)
    if workload.startswith("noise"):
        return stimuli.NoiseTask(images)
    if workload == "replacement":
        return stimuli.ReplacementTask(images)
    task = stimuli.NovelObjectTask(images)
    return stimuli.AugmentedTask(task) if workload.startswith("augmented") else task


def make_workload(workload: str, mechanism: Mechanism) -> tuple[Sequential, Batch]:
    """Return the network, with this mechanism, and one batch for a named workload such as "noise, grey"."""
    torch.manual_seed(0)
    batch = next(stimuli.batches(make_task(workload), BATCH))
    if workload.startswith("noise"):
        return noise_network(mechanism, batch.frames.shape[2:]), batch
    if workload.endswith("all frames differ"):
        batch.frames.add_(0.05 * torch.randn_like(batch.frames))
    return novel_object_network(mechanism, every_layer=workload.endswith("every layer")), batch


def batch_maker(workload: str) -> Callable[[], Batch]:
    """Return a function that makes a new batch at each call, for a named workload such as "noise, grey"."""
    return partial(make_task(workload).batch, np.arange(BATCH), np.random.default_rng(0))


def training_contender(model: nn.Module, batch: Batch) -> Contender:
    """Return a function to time, which takes one training step on `batch`.

    The learning rate is zero, so Adam does all its work and changes nothing.
    """
    return partial(training_step, model, adam(model, 0.0), batch)


def check_same_answers(
    network: Sequential, models: Mapping[str, nn.Module], batch: Batch, tolerance: float = 1e-3
) -> None:
    """Raise an error unless each baseline gives the network's answers to a batch, with dropout off."""
    for name, model in models.items():
        with lab.evaluating(network), lab.evaluating(model):
            check_agreement(name, lab.answers(model, batch), lab.answers(network, batch), tolerance)


def training_steps(rounds: int, include_slow: bool) -> Comparisons:
    """Time a training step of the noise and novel-object networks, beside copies of them in plain torch.

    The copies either loop over frames, or fold time into the batch wherever they can.
    """
    for label, mechanism in MECHANISMS.items():
        for workload in "novel object", "novel object, all frames differ", "noise, colour", "noise, grey":
            network, batch = make_workload(workload, mechanism())
            folded = baselines.Folded(network, last=batch.labels.dim() == 1, channels_last=True)
            check_same_answers(network, {"folded": folded}, batch)
            models = {DIVNORM: network, **_frame_loops(network, batch, include_slow), "folded, channels-last": folded}
            steps = {name: training_contender(model, batch) for name, model in models.items()}
            yield compare_times(f"Step: {workload}, {label}", steps, rounds)


def every_layer_steps(rounds: int, include_slow: bool) -> Comparisons:
    """Time a training step with adaptation in every layer. Only divnorm's time includes making its batch."""
    workload = "augmented, every layer"
    make_batch = batch_maker(workload)
    for label, mechanism in MECHANISMS.items():
        network, batch = make_workload(workload, mechanism())
        steps: dict[str, Contender] = {DIVNORM: partial(_step_on_new_batch, network, adam(network, 0.0), make_batch)}
        for name, model in _frame_loops(network, batch, include_slow).items():
            steps[name] = training_contender(model, batch)
        yield compare_times(f"Step: {workload}, {label}", steps, rounds)


def _step_on_new_batch(model: nn.Module, optimizer: torch.optim.Optimizer, make_batch: Callable[[], Batch]) -> None:
    training_step(model, optimizer, make_batch())


def _frame_loops(network: Sequential, batch: Batch, include_slow: bool) -> dict[str, nn.Module]:
    """Return plain torch copies of a network that run frame by frame, in the default and the channels-last layout.

    With `include_slow`, there is also a copy of each under torch.compile.
    """
    make_loop = partial(baselines.FrameLoop, network, last=batch.labels.dim() == 1)
    models: dict[str, nn.Module] = {"loop": make_loop(), "loop, channels-last": make_loop(channels_last=True)}
    check_same_answers(network, models, batch)
    if include_slow and baselines.can_compile():
        torch.compiler.reset()
        for name, model in ("compiled", make_loop()), ("compiled, channels-last", make_loop(channels_last=True)):
            model.compile(dynamic=False)
            models[name] = model
    return models


def training_memory(rounds: int, include_slow: bool) -> Comparisons:
    """Measure the peak memory of training the novel-object network, beside that of a loop."""
    for label in MECHANISMS:
        jobs = {contender: partial(_take_three_steps, label, contender) for contender in (DIVNORM, "loop")}
        yield from compare_memory(f"Memory: novel object, {label}", jobs)


def _take_three_steps(mechanism: str, contender: str) -> None:
    network, batch = make_workload("novel object", MECHANISMS[mechanism]())
    step = training_contender(network if contender == DIVNORM else baselines.FrameLoop(network, last=False), batch)
    for _ in range(3):
        step()


def layer_alone(rounds: int, include_slow: bool) -> Comparisons:
    """Time the forward and backward pass of a lone mechanism, beside a loop and compiled loops."""
    for label, mechanism in MECHANISMS.items():
        for shape in LAYER_SHAPES:
            layer = mechanism()
            drive, gradient = _drive_and_gradient(shape)
            cell = baselines.plain_cell(layer)
            loops = {"loop": baselines.layer_loop(cell)}
            if include_slow and baselines.can_compile():
                torch.compiler.reset()
                loops["compiled"] = baselines.compiled_loop(cell, frames=shape[1])
                loops["loop of compiled steps"] = baselines.layer_loop(torch.compile(cell, dynamic=False))
            contenders = layer_contenders(layer, cell, loops, drive, gradient)
            yield compare_times(f"Layer: {list(shape)}, {label}", contenders, rounds)


def layer_contenders(
    layer: Mechanism,
    cell: nn.Module,
    loops: Mapping[str, Callable[[Tensor], Tensor]],
    drive: Tensor,
    gradient: Tensor,
    tolerance: float = 1e-3,
) -> dict[str, Contender]:
    """Return functions to time, for the forward and backward pass of `layer` and of each plain torch loop in `loops`.

    The loops use the parameters of `cell`, a module for one time step. Each must give the layer's output for `drive`.
    """
    contenders = {DIVNORM: forward_and_backward(layer, layer, drive, gradient)}
    for name, loop in loops.items():
        check_agreement(name, loop(drive).float(), layer(drive).float(), tolerance)
        contenders[name] = forward_and_backward(loop, cell, drive, gradient)
    return contenders


class Depression(Mechanism):
    """A mechanism as a user would write it, with as many states, parameters and operations as `Additive`."""

    class State(NamedTuple):
        """The fraction of each unit's resources that is spent, and its last response."""

        spent: Tensor
        response: Tensor

    def __init__(self) -> None:
        super().__init__(recovery=Fraction(0.1), use=Fraction(0.3))

    def step(self, drive: Tensor, state: State, p: Any) -> tuple[Tensor, State]:
        spent = (1 - p.recovery) * state.spent + p.use * state.response
        response = drive * (1 - spent).relu()
        return response, self.State(spent, response)


def user_mechanism(rounds: int, include_slow: bool) -> Comparisons:
    """Time a user's mechanism beside a built-in one of the same size."""
    shape = LAYER_SHAPES[1]
    drive, gradient = _drive_and_gradient(shape)
    layers = {DIVNORM: Depression(), "built-in": Additive()}
    contenders = {name: forward_and_backward(layer, layer, drive, gradient) for name, layer in layers.items()}
    yield compare_times(f"User's mechanism: {list(shape)}", contenders, 3 * rounds)


def _drive_and_gradient(shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return a random input for a layer, and a random gradient for its output."""
    generator = torch.Generator().manual_seed(0)
    drive = 0.1 * torch.randn(shape, generator=generator)
    return drive.requires_grad_(), torch.randn(shape, generator=generator)


def recording(rounds: int, include_slow: bool) -> Comparisons:
    """Time the recording of each channel's mean, beside a forward pass that records nothing."""
    for label, mechanism in MECHANISMS.items():
        for workload in "novel object", "augmented, every layer":
            network, batch = make_workload(workload, mechanism())
            contenders: dict[str, Contender] = {
                DIVNORM: partial(lab.record, network, batch.frames, reduce="mean"),
                "plain forward": _forward_contender(network, batch.frames),
            }
            yield compare_times(f"Recording means: {workload}, {label}", contenders, rounds)


def adapted_resnet(rounds: int, include_slow: bool) -> Comparisons:
    """Time ResNet-50 with and without adaptation after every ReLU, and measure the memory of streaming through it."""
    if find_spec("transformers") is None:
        print("Leaving out ResNet-50, which needs: pip install '.[bench]'")
        return
    resnet = _resnet()
    frames = torch.rand(1, _RESNET_FRAMES, *_RESNET_IMAGE)
    with torch.no_grad():
        switched_off = adapt(resnet, Additive(beta=0), example=frames)
        check_agreement("ResNet-50", resnet(frames[0, :2]).logits, switched_off(frames[:, :2]).logits[0])
    contenders = {
        DIVNORM: _forward_contender(_adapt_every_relu(resnet), frames),
        "plain network": _forward_contender(resnet, frames[0]),
    }
    yield compare_times(f"ResNet-50: {_RESNET_FRAMES} different frames", contenders, rounds)
    streams = {f"{length} frames": partial(_stream_held_image, length) for length in (60, 500)}
    yield from compare_memory("Memory: a held image through ResNet-50", streams)


def _forward_contender(network: nn.Module, frames: Tensor) -> Contender:
    """Return a function to time, which runs a network on `frames` in evaluation mode, without gradients."""
    return partial(torch.no_grad()(network.eval().__call__), frames)


def _resnet() -> nn.Module:
    """Build ResNet-50 with random weights, which take as long as trained ones and need no download."""
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    return ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()


def _adapt_every_relu(resnet: nn.Module) -> Adapted:
    return adapt(resnet, Additive(0.96, 0.7), after=nn.ReLU, example=torch.rand(1, 1, *_RESNET_IMAGE))


def _stream_held_image(frames: int) -> None:
    """Show one image to an adapting ResNet-50 for so many frames, chunk by chunk."""
    network = _adapt_every_relu(_resnet())
    chunk = torch.rand(1, 1, *_RESNET_IMAGE).expand(-1, _RESNET_FRAMES, *_RESNET_IMAGE)
    state = None
    with torch.no_grad():
        for _ in range(frames // _RESNET_FRAMES):
            _, state = network.stream(chunk, state)
