"""Learns the axes of a model's activations by running it on two frames, and then on three."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from divnorm._hooks import taps
from divnorm._hooks.channels import ChannelTracer, Mark
from divnorm._hooks.isolation import evaluating, is_torch_layer, keeping_generators, keeping_state
from divnorm._hooks.layouts import Layout
from divnorm._hooks.outputs import activation, leaves_by_path, tensors_in
from divnorm._kernels import compat


@dataclass
class Survey:
    """The layouts of a model's modules and of its output. The model itself has the name ""."""

    layers: dict[str, dict[int, Layout]] = field(default_factory=dict)
    """By name and call. A module that did not run has no calls."""
    order: list[tuple[str, int]] = field(default_factory=list)
    """The calls, as they ended."""
    outputs: dict[str, Layout] = field(default_factory=dict)
    """By the path to each tensor in the output."""
    failure: str | None = None
    """The error at which the model stopped, if it did and that was allowed."""


class _Call(NamedTuple):
    shape: tuple[int, ...]
    mark: Mark
    in_place: bool
    skips_hooks: bool


def survey(
    model: nn.Module,
    frame: Tensor,
    channel_axis: int | None = None,
    *,
    options: Callable[[int], Mapping[str, Any]] = lambda count: {},
    training: Sequence[nn.Module] = (),
    may_fail: bool = False,
) -> Survey:
    """Probe a model for [frames, ...] with copies of one frame, whose channels may be known to lie on an axis.

    Args:
        options: Gives the model's other arguments, for a number of frames.
        training: The modules to leave in training mode.
        may_fail: Whether to return what was seen up to an error, and not raise it.
    """
    with torch.inference_mode(False):  # in which no writes are counted
        pair, triple = (torch.stack([frame.detach()] * count) for count in (2, 3))
        for_two, output = _calls(model, pair, options(2), training, ChannelTracer(pair, channel_axis), may_fail)
        for_three, other_output = _calls(model, triple, options(3), training, None, may_fail)

    found = Survey({name: {} for name, _ in model.named_modules()}, list(for_two))
    found.failure = next((repr(x) for x in (output, other_output) if isinstance(x, Exception)), None)
    for (name, call), seen in for_two.items():
        other = for_three.get((name, call), seen)
        found.layers[name][call] = Layout(seen.shape, other.shape, seen.mark.axis, seen.in_place, seen.skips_hooks)
    others = leaves_by_path(other_output)
    for path, leaf in leaves_by_path(output).items():
        if isinstance(leaf, Tensor):
            found.outputs[path] = Layout(tuple(leaf.shape), tuple(getattr(others.get(path), "shape", leaf.shape)))
    return found


@contextmanager
def rehearsing(
    model: nn.Module, device: torch.device, probes: list[taps.Tap], training: Sequence[nn.Module] = ()
) -> Iterator[None]:
    """Within the block, the model runs with dropout and adaptation off, no taps but these, and leaves no trace."""
    with (
        taps.suspended(),
        evaluating(model),
        keeping_generators(device),
        keeping_state(model),
        taps.attached(probes),
        taps.folded(0, 0, layouts={tap.layer: {} for tap in probes}, is_probe=True),
    ):
        for module in training:
            module.training = True
        yield


def hookable(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that can take a hook, by the first name of each."""
    return {name: x for name, x in model.named_modules() if not compat.is_scripted(x)}


def _calls(
    model: nn.Module,
    rows: Tensor,
    options: Mapping[str, Any],
    training: Sequence[nn.Module],
    tracer: ChannelTracer | None,
    may_fail: bool,
) -> tuple[dict[tuple[str, int], _Call], Any]:
    calls: dict[tuple[str, int], _Call] = {}
    counts: Counter[str] = Counter()

    def enter(name: str, arguments: tuple[Any, ...], skips_hooks: bool) -> Callable[[Any], None]:
        given = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
        stamp = None if given is None else compat.write_stamp(given)

        def leave(output: Any) -> None:
            counts[name] += 1
            if found := tensors_in(output):
                own = activation(output) if any(x.is_floating_point() for x in found) else found[0]
                mark = Mark(None) if tracer is None else tracer.mark_of(own)
                in_place = given is not None and output is given and compat.write_stamp(output) != stamp
                calls[name, counts[name]] = _Call(tuple(own.shape), mark, in_place, skips_hooks)

        return leave

    probes = [taps.Tap(module, probe=partial(enter, name)) for name, module in hookable(model).items()]
    with rehearsing(model, rows.device, probes, training), tracer or nullcontext():
        try:
            return calls, model(rows, **options)
        except Exception as error:
            if not may_fail:
                raise
            return calls, error


_UNUSUAL_SEED = 918_273


def detect_batch_mixing(model: nn.Module, survey: Survey, chosen: list[str], frame: Tensor) -> tuple[bool, bool]:
    """Return whether a frame's result depends on the rest of its batch, with dropout off and in training.

    In training, only modules of the user's own count, such as a hand-written batch norm. The chosen modules are
    compared as well as the output, since that of a deep network with random weights hardly depends on its input.
    """
    own = [module for module in model.modules() if not is_torch_layer(module)]
    alike, mixed = _batches(frame)
    run = partial(_middle_results, model, _opened_gains(model), survey, chosen)
    alone, mixed_in_training = run(alike, ()), run(mixed, own)
    if _agree(alone, mixed_in_training):  # the usual case, in which two runs answer for both modes
        return False, False
    # If it refuses these frames, running frame by frame is right for any model. In training it may just need targets.
    in_training = bool(own) and mixed_in_training is not None and not _agree(run(alike, own), mixed_in_training)
    return not own or not _agree(alone, run(mixed, ())), in_training


def _opened_gains(model: nn.Module) -> dict[str, Tensor]:
    """Return stand-ins for the weights that are still about zero. They hide a branch, which training will open."""
    return {
        name: torch.full_like(weights.detach(), 1 / weights[0].numel() if weights.dim() > 1 else 0.5)
        for name, weights in model.named_parameters()
        if weights.is_floating_point()
        and weights.numel()
        and "bias" not in name
        and weights.detach().abs().max() < 1e-3
    }


def _batches(frame: Tensor) -> tuple[Tensor, Tensor]:
    """Return two batches with the same frame in the middle, and no values but those that the model is likely to take.

    That frame has a narrow range, so that its neighbours in the second batch change the largest and smallest values.
    """
    if frame.is_floating_point():
        generator = torch.Generator().manual_seed(_UNUSUAL_SEED)
        noise, other = torch.rand(2, *frame.shape, dtype=frame.dtype, device="cpu", generator=generator).to(
            frame.device
        )
        middle = (frame + noise + 1) / 4
    else:
        other = (frame == 0).to(frame.dtype)
        middle = frame if frame.dtype == torch.bool else (frame.long() // 2).to(frame.dtype)
    return torch.stack([middle] * 3), torch.stack([frame, middle, other])


def _middle_results(
    model: nn.Module,
    gains: dict[str, Tensor],
    survey: Survey,
    chosen: list[str],
    batch: Tensor,
    training: Sequence[nn.Module],
) -> dict[Any, Tensor] | None:
    """Return the activations and the outputs for the second of three frames, or None if the model raises."""
    results: dict[Any, Tensor] = {}
    calls = dict.fromkeys(chosen, 0)

    def keep(key: Any, leaf: Any, layout: Layout | None) -> None:
        if layout is not None and layout.batch_axis is not None and _has_shape(leaf, layout.for_three):
            results[key] = leaf.select(layout.batch_axis, 1).clone()

    def watch(name: str, output: Any) -> None:
        calls[name] += 1
        keep((name, calls[name]), activation(output), survey.layers[name].get(calls[name]))

    def watcher(name: str, *_: Any) -> Callable[[Any], None]:
        return partial(watch, name)

    probes = [taps.Tap(model.get_submodule(x), probe=partial(watcher, x)) for x in chosen]
    try:
        with rehearsing(model, batch.device, probes, training):
            output = torch.func.functional_call(model, gains, batch.clone()) if gains else model(batch.clone())
    except Exception:
        return None
    for path, leaf in leaves_by_path(output).items():
        keep(path, leaf, survey.outputs.get(path))
    return results


def _agree(first: dict[Any, Tensor] | None, second: dict[Any, Tensor] | None) -> bool:
    if first is None or second is None or first.keys() != second.keys():
        return False
    return all(_are_close(first[key], second[key]) for key in first)


def _has_shape(leaf: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(leaf, Tensor) and leaf.shape == shape


def _are_close(found: Any, expected: Any) -> bool:
    """Allow for sums in another order: half of the digits must agree, relative to the largest number."""
    if not isinstance(expected, Tensor) or not _has_shape(found, expected.shape) or found.dtype != expected.dtype:
        return False
    if (is_equal := torch.equal(found, expected)) or not expected.is_floating_point():
        return is_equal
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, 0, torch.finfo(expected.dtype).eps ** 0.5 * largest, equal_nan=True)
