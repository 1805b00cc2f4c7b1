"""Times a layer, a training step and the third-order model on a GPU, and says whether each meets its target."""

import copy
from collections.abc import Mapping
from functools import partial

import torch
from torch import nn

from divnorm._bench import baselines
from divnorm._bench.networks import MECHANISMS, check_same_answers, layer_contenders, make_workload, training_contender
from divnorm._bench.timing import DIVNORM, BenchmarkRow, Comparisons, compare_times
from divnorm.devices import default_device
from divnorm.errors import RunError
from divnorm.stimuli import Batch, random_patches, sample_photographs
from divnorm.store.models import load

SHAPE = (64, 20, 32, 52, 52)  # This is the novel-object network's first layer, which is far larger than a GPU's cache.
_LAYER_SPEEDUPS = {"loop": 5, "compiled": 1}
_STEP_SPEEDUPS = {"loop": 3, "compiled": 2}
_BANDWIDTH_FRACTION = 0.7
_MIN_PASSES = 5  # A layer must read the drive twice, write the response, and read or write the gradients of both.
_TOLERANCE = 0.03  # The baselines keep their state in the drive's type, and convolutions may use TF32.
_RESPONSE_PATCHES = 1000
_FIT_PATCHES = 4000
_FIT_STEPS = 50


def on_gpu(rounds: int, include_slow: bool) -> Comparisons:
    """Run every comparison that needs an NVIDIA GPU."""
    device = default_device()
    if device.type != "cuda":
        raise RunError("The benchmark gpu needs an NVIDIA GPU, and torch sees none. Install a CUDA build of torch.")
    print(f"\n{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}")
    compiles = include_slow and baselines.can_compile()
    yield from layers(device, rounds, compiles)
    yield from training_steps(device, rounds, compiles)
    yield from third_order(device, rounds)


def layers(device: torch.device, rounds: int, compiles: bool) -> Comparisons:
    """Time a lone mechanism beside loops, and compare the rate at which it moves memory with that of a plain copy."""
    for label, mechanism in MECHANISMS.items():
        for dtype in torch.float32, torch.bfloat16:
            case = f"{list(SHAPE)}, {label}, {str(dtype).removeprefix('torch.')}"
            drive, gradient = ((0.1 * torch.randn(SHAPE, device=device)).to(dtype) for _ in range(2))
            layer = mechanism().to(device)
            cell = baselines.plain_cell(layer).to(device)
            loops = {"loop": baselines.layer_loop(cell)}
            if compiles:
                torch.compiler.reset()
                loops["compiled"] = baselines.compiled_loop(cell, frames=SHAPE[1])
            contenders = layer_contenders(layer, cell, loops, drive.requires_grad_(), gradient, _TOLERANCE)
            contenders["copy"] = partial(torch.empty_like(gradient).copy_, gradient)
            *times, copy_time = compare_times(f"GPU layer: {case}", contenders, rounds)
            yield times
            _print_speedups(times, _LAYER_SPEEDUPS)

            megabytes = drive.nbytes / 1e6  # Megabytes per millisecond are gigabytes per second.
            rates = {DIVNORM: _MIN_PASSES * megabytes / times[0].value, "copy": 2 * megabytes / copy_time.value}
            yield [BenchmarkRow(f"GPU bandwidth: {case}", name, rate, "GB/s") for name, rate in rates.items()]
            _print_verdict("of a copy's bandwidth", rates[DIVNORM] / rates["copy"], _BANDWIDTH_FRACTION, ".0%")


def training_steps(device: torch.device, rounds: int, compiles: bool) -> Comparisons:
    """Time a training step of the novel-object network on a device, beside loops."""
    for label, mechanism in MECHANISMS.items():
        network, batch = make_workload("novel object", mechanism())
        network.to(device)
        batch = Batch(*(tensor.to(device) for tensor in batch))
        make_loop = partial(baselines.FrameLoop, network, last=False)
        models: dict[str, nn.Module] = {
            DIVNORM: network,
            "loop": make_loop().to(device),
            "loop, channels-last": make_loop(channels_last=True).to(device),
        }
        check_same_answers(network, models, batch, _TOLERANCE)
        if compiles:
            torch.compiler.reset()
            models["compiled"] = make_loop().to(device)
            models["compiled"].compile(dynamic=False)
        steps = {name: training_contender(model, batch) for name, model in models.items()}
        times = compare_times(f"GPU step: novel object, {label}", steps, rounds)
        yield times
        _print_speedups(times, _STEP_SPEEDUPS)


def third_order(device: torch.device, rounds: int) -> Comparisons:
    """Time the third-order model's responses and its fit on a device, beside the same work on the CPU."""
    on_cpu = load("third-order-bsds500")
    models = {DIVNORM: copy.deepcopy(on_cpu).to(device), f"{DIVNORM} on the CPU": on_cpu}
    patches = random_patches(sample_photographs(), _FIT_PATCHES, seed=0)
    coefficients = on_cpu.filters.observe(patches)
    responses = {name: partial(model.respond, patches[:_RESPONSE_PATCHES]) for name, model in models.items()}
    yield compare_times(f"GPU inference: responses to {_RESPONSE_PATCHES:,} patches", responses, rounds)
    fits = {name: partial(model.fit, coefficients, steps=_FIT_STEPS) for name, model in models.items()}
    yield compare_times(f"GPU fit: {_FIT_STEPS} steps of the third-order model", fits, 1)


def _print_speedups(times: list[BenchmarkRow], targets: Mapping[str, float]) -> None:
    """Print whether divnorm, whose time comes first in `times`, beats each baseline by the factor in `targets`."""
    for row in times:
        if row.contender in targets:
            speedup = row.value / times[0].value
            _print_verdict(f"times as fast as {row.contender}", speedup, targets[row.contender], ".3g")


def _print_verdict(quantity: str, measured: float, target: float, number_format: str) -> None:
    verdict = "met" if measured >= target else "MISSED"
    print(f"  Target {verdict}: {measured:{number_format}} {quantity}, for {target:{number_format}}")
