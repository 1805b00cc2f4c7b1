"""The layer, a training step and the third-order model on a GPU, with the targets that they should meet."""

import copy
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import nn

from divnorm import lab
from divnorm._bench import baselines
from divnorm._bench.networks import MECHANISMS, setting
from divnorm._bench.timing import OURS, Result, both_ways, check_agreement, race
from divnorm.devices import default_device
from divnorm.errors import RunError
from divnorm.spatial import ThirdOrder
from divnorm.stimuli import Batch, random_patches, sample_photographs
from divnorm.store.models import load
from divnorm.training.steps import adam, training_step

SHAPE = (64, 20, 32, 52, 52)  # the novel-object network's first layer, which is far larger than any GPU's cache
PATCHES, FIT_ROWS, FIT_STEPS = 1000, 4000, 50
LAYER_TARGETS, STEP_TARGETS, BANDWIDTH_TARGET = {"loop": 5, "compiled": 1}, {"loop": 3, "compiled": 2}, 0.7
_PASSES = 5  # over a tensor, at the least: the drive twice, the response, and the gradients of both
_TOLERANCE = 0.03  # the rivals keep their state in the drive's type, and convolutions may use TF32

Rows = Iterator[list[Result]]


def on_gpu(rounds: int, slow_rivals: bool) -> Rows:
    if (device := default_device()).type != "cuda":
        raise RunError("The benchmark gpu needs an NVIDIA GPU, and torch sees none. Install a CUDA build of torch.")
    print(f"\n{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}")
    compiles = slow_rivals and baselines.can_compile()
    yield from layers(device, rounds, compiles)
    yield from training_steps(device, rounds, compiles)
    yield from third_order(device, rounds)


def layers(device: torch.device, rounds: int, compiles: bool) -> Rows:
    for kind, mechanism in MECHANISMS.items():
        for dtype in torch.float32, torch.bfloat16:
            drive, gradient = ((0.1 * torch.randn(SHAPE, device=device)).to(dtype) for _ in range(2))
            layer, case = mechanism().to(device), f"{list(SHAPE)}, {kind}, {str(dtype).removeprefix('torch.')}"
            cell = baselines.plain_cell(layer).to(device)
            others = {"loop": baselines.layer_loop(cell)}
            if compiles:
                torch.compiler.reset()
                others["compiled"] = torch.compile(baselines.layer_loop(cell), dynamic=False)
            contenders = {OURS: both_ways(layer, layer, drive.requires_grad_(), gradient)}
            for name, rival in others.items():
                check_agreement(name, rival(drive).float(), layer(drive).float(), _TOLERANCE)
                contenders[name] = both_ways(rival, cell, drive, gradient)
            duplicate = partial(torch.empty_like(gradient).copy_, gradient)
            *times, copying = race(f"GPU layer: {case}", {**contenders, "copy": duplicate}, rounds)
            yield times
            _judge(times, LAYER_TARGETS)

            rates = {OURS: _PASSES / times[0].value, "copy": 2 / copying.value}
            yield [Result(f"GPU bandwidth: {case}", name, x * drive.nbytes / 1e6, "GB/s") for name, x in rates.items()]
            _verdict("of a copy's bandwidth", rates[OURS] / rates["copy"], BANDWIDTH_TARGET, ".0%")


def training_steps(device: torch.device, rounds: int, compiles: bool) -> Rows:
    for kind, mechanism in MECHANISMS.items():
        network, made = setting("novel object", mechanism())
        batch, loop = Batch(*(x.to(device) for x in made)), partial(baselines.FrameLoop, network, last=False)
        models: dict[str, nn.Module] = {OURS: network, "loop": loop(), "loop, channels-last": loop(channels_last=True)}
        for name, model in models.items():
            with lab.evaluating(network), lab.evaluating(model.to(device)):
                check_agreement(name, lab.answers(model, batch), lab.answers(network, batch), _TOLERANCE)
        if compiles:
            torch.compiler.reset()
            models["compiled"] = loop().to(device)
            models["compiled"].compile(dynamic=False)
        # Adam does all its work at a rate of zero, and every contender keeps the same weights.
        steps = {name: partial(training_step, model, adam(model, 0.0), batch) for name, model in models.items()}
        yield (times := race(f"GPU step: novel object, {kind}", steps, rounds))
        _judge(times, STEP_TARGETS)


def third_order(device: torch.device, rounds: int) -> Rows:
    model, patches = load("third-order-bsds500"), random_patches(sample_photographs(), FIT_ROWS, seed=0)
    models, k = {OURS: copy.deepcopy(model).to(device), f"{OURS} on the CPU": model}, model.filters.observe(patches)
    responses = {name: partial(own.respond, patches[:PATCHES]) for name, own in models.items()}
    yield race(f"GPU inference: responses to {PATCHES:,} patches", responses, rounds)
    fits = {name: partial(ThirdOrder.fit, own, k, steps=FIT_STEPS) for name, own in models.items()}
    yield race(f"GPU fit: {FIT_STEPS} steps of the third-order model", fits, 1)


def _judge(times: list[Result], targets: Mapping[str, float]) -> None:
    for rival in (x for x in times if x.contender in targets):
        _verdict(f"times as fast as {rival.contender}", rival.value / times[0].value, targets[rival.contender], ".3g")


def _verdict(quantity: str, measured: float, target: float, form: str) -> None:
    print(f"  Target {'met' if measured >= target else 'MISSED'}: {measured:{form}} {quantity}, for {target:{form}}")
