"""Learns about a model from dry runs on a few frames: where its axes are, and whether it mixes a batch."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from divnorm._hooks.channels import ChannelMark, ChannelTracer
from divnorm._hooks.forward_hooks import Arguments, HookHandler, intercept_calls
from divnorm._hooks.isolation import evaluating, fork_rng, is_torch_layer, restoring_attributes
from divnorm._hooks.outputs import Layout, activation, leaves_by_path, tensors_in
from divnorm._hooks.taps import suspend_taps
from divnorm._kernels import compat

_UNUSUAL_SEED = 918_273  # The user's example may itself be noise from seed 0.


class CallObserver(HookHandler):
    """A handler that shows each output of some modules to its method `observe`, and changes nothing."""

    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self.names = names
        """The name of each module to observe."""
        self._finished_calls: Counter[nn.Module] = Counter()

    def before_call(self, module: nn.Module, arguments: Arguments, *, skips_hooks: bool) -> Arguments:
        """Return a module's arguments unchanged. Unlike the default handler, this lets an adapted module run alone."""
        return arguments

    def after_call(self, module: nn.Module, arguments: Arguments, output: Any) -> Any:
        """Count the call, show its output to `observe`, and return that output."""
        if module in self.names:
            self._finished_calls[module] += 1
            self.observe(self.names[module], self._finished_calls[module], output)
        return output

    def observe(self, name: str, call: int, output: Any) -> None:
        """Look at the output of a module's call, whose number counts from 1. By default this does nothing."""


@contextmanager
def dry_run(
    model: nn.Module, device: torch.device, observer: CallObserver, training: Iterable[nn.Module] = ()
) -> Iterator[None]:
    """Return a `with` block for a trial run of a model, whose calls the `observer` sees and whose effects are undone.

    Dropout, adaptation, recordings and interventions are off. The modules in `training` are put in training mode.
    """
    with (
        suspend_taps(),
        evaluating(model),
        fork_rng(device),
        restoring_attributes(model),
        intercept_calls(observer.names, observer),
    ):
        for module in training:
            module.training = True
        yield


def hookable_modules(model: nn.Module) -> dict[nn.Module, str]:
    """Return the first name of each of a model's modules that can take a hook, which TorchScript cannot."""
    return {module: name for name, module in model.named_modules() if not compat.is_scripted(module)}


@dataclass
class ModelLayouts:
    """Where the batch and channel axes are in the output of each module of a model. The model's own name is empty."""

    layers: dict[str, dict[int, Layout]]
    """The layout of each activation, by the module's name and the call's number. A module that did not run has none."""
    order: list[tuple[str, int]]
    """The name and number of each call, in the order in which they ended."""
    outputs: dict[str, Layout]
    """The layout of each tensor in the model's output, by its path."""
    failure: str | None
    """The error at which the model stopped, if it did and that was allowed."""


def probe_layouts(
    model: nn.Module,
    frame: Tensor,
    channel_axis: int | None = None,
    *,
    options: Callable[[int], Mapping[str, Any]] = lambda count: {},
    training: Sequence[nn.Module] = (),
    may_fail: bool = False,
) -> ModelLayouts:
    """Find the batch and channel axes in each module's output, by running a model on two and three copies of a frame.

    Parameters
    ----------
    model, frame
        The model, and one frame without a batch axis.
    channel_axis
        The axis of the channels in the model's input, if it is known.
    options
        A function that returns the model's other arguments, given the number of frames.
    training
        The modules to run in training mode.
    may_fail
        Whether to return what was seen up to an error, and not raise it.
    """

    def run(rows: Tensor, tracer: ChannelTracer | None) -> tuple[dict[tuple[str, int], _ObservedCall], Any]:
        observer = _LayoutObserver(hookable_modules(model), tracer)
        keywords = options(len(rows))
        with dry_run(model, rows.device, observer, training), tracer or nullcontext():
            try:
                return observer.calls, model(rows, **keywords)
            except Exception as error:
                if not may_fail:
                    raise
                return observer.calls, error

    with torch.inference_mode(False):  # In inference mode, torch counts no writes to a tensor.
        pair = torch.stack([frame.detach()] * 2)
        calls_for_two, output_for_two = run(pair, ChannelTracer(pair, channel_axis))
        calls_for_three, output_for_three = run(torch.stack([frame.detach()] * 3), None)

    layers: dict[str, dict[int, Layout]] = {name: {} for name, _ in model.named_modules()}
    for (name, number), call in calls_for_two.items():
        shape_for_three = calls_for_three.get((name, number), call).shape
        layers[name][number] = Layout(call.shape, shape_for_three, call.mark.axis, call.in_place, call.skips_hooks)
    leaves_for_three = leaves_by_path(output_for_three)
    outputs = {
        path: Layout(tuple(leaf.shape), tuple(getattr(leaves_for_three.get(path), "shape", leaf.shape)))
        for path, leaf in leaves_by_path(output_for_two).items()
        if isinstance(leaf, Tensor)
    }
    errors = [repr(output) for output in (output_for_two, output_for_three) if isinstance(output, Exception)]
    return ModelLayouts(layers, list(calls_for_two), outputs, errors[0] if errors else None)


class _ObservedCall(NamedTuple):
    """What a trial run shows of one call of a module: its output's shape and channel axis, and how it was called."""

    shape: tuple[int, ...]
    mark: ChannelMark
    in_place: bool
    skips_hooks: bool


class _LayoutObserver(CallObserver):
    """An observer that notes the shape and channel axis of each activation, and how its module was called."""

    def __init__(self, names: Mapping[nn.Module, str], tracer: ChannelTracer | None) -> None:
        super().__init__(names)
        self.calls: dict[tuple[str, int], _ObservedCall] = {}
        self._tracer = tracer
        self._inputs: dict[str, tuple[Tensor | None, float | None, bool]] = {}

    def before_call(self, module: nn.Module, arguments: Arguments, *, skips_hooks: bool) -> Arguments:
        """Note the module's first argument and its version, which will show whether the module writes to it."""
        if module in self.names:
            first = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
            version = None if first is None else compat.tensor_version(first)
            self._inputs[self.names[module]] = (first, version, skips_hooks)
        return arguments

    def observe(self, name: str, call: int, output: Any) -> None:
        """Note the shape and channel axis of a module's first floating-point output, or else of its first tensor."""
        first, version, skips_hooks = self._inputs.pop(name, (None, None, False))
        if tensors := tensors_in(output):
            tensor = next((x for x in tensors if x.is_floating_point()), tensors[0])
            mark = ChannelMark(None) if self._tracer is None else self._tracer.mark_of(tensor)
            in_place = output is first and compat.tensor_version(tensor) != version
            self.calls[name, call] = _ObservedCall(tuple(tensor.shape), mark, in_place, skips_hooks)


class BatchMixing(NamedTuple):
    """Whether a model's result for one frame depends on the rest of the batch."""

    always: bool
    """Whether it does even in evaluation mode."""
    in_training: bool
    """Whether it does while the user's own modules are in training mode, as a hand-written batch norm does."""


def detect_batch_mixing(model: nn.Module, layouts: ModelLayouts, names: list[str], frame: Tensor) -> BatchMixing:
    """Find whether a model mixes its batch, by comparing its results for one frame among different neighbours.

    The named modules are compared as well as the output, since that of a deep network with random weights hardly
    depends on its input.
    """
    users_modules = [module for module in model.modules() if not is_torch_layer(module)]
    uniform, varied = contrasting_batches(frame)
    weights = _stand_ins_for_zero_weights(model)

    def run(batch: Tensor, training: Sequence[nn.Module]) -> dict[Any, Tensor] | None:
        observer = _SecondFrameObserver({model.get_submodule(name): name for name in names}, layouts)
        try:
            with dry_run(model, batch.device, observer, training):
                output = torch.func.functional_call(model, weights, batch.clone()) if weights else model(batch.clone())
        except Exception:
            return None
        for path, leaf in leaves_by_path(output).items():
            observer.keep(path, leaf, layouts.outputs.get(path))
        return observer.results

    unmixed = run(uniform, ())
    varied_in_training = run(varied, users_modules)
    if results_agree(unmixed, varied_in_training):  # In this usual case, two runs answer for both modes.
        return BatchMixing(always=False, in_training=False)
    # A model that refuses these frames counts as mixing, since running frame by frame is right for any model.
    if not users_modules:
        return BatchMixing(always=True, in_training=False)
    # One that refuses them only in training may just need targets.
    in_training = varied_in_training is not None and not results_agree(run(uniform, users_modules), varied_in_training)
    return BatchMixing(always=not results_agree(unmixed, run(varied, ())), in_training=in_training)


def contrasting_batches(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Return two batches of four whose second sample is the same. In one all are alike, and in the other they vary.

    They hold only values that a model is likely to take, if it takes `sample`. The shared sample has a narrow range, so
    that its neighbours change the largest and smallest values. It is off centre, so that flipping the batch moves it.
    """
    if sample.is_floating_point():
        generator = torch.Generator().manual_seed(_UNUSUAL_SEED)
        noise = torch.rand(2, *sample.shape, dtype=sample.dtype, device="cpu", generator=generator).to(sample.device)
        shared = (sample + noise[0] + 1) / 4
        last = noise[1]
    else:
        shared = sample if sample.dtype == torch.bool else (sample.long() // 2).to(sample.dtype)
        last = (sample == 0).to(sample.dtype)
    return torch.stack([shared] * 4), torch.stack([sample, shared, last, sample])


def _stand_ins_for_zero_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return larger values, by name, for a model's weights that are about zero, to use in a trial run.

    Such weights silence a part of the model, such as a residual path, which training will bring into play.
    """
    return {
        name: torch.full_like(weights.detach(), 1 / weights[0].numel() if weights.dim() > 1 else 0.5)
        for name, weights in model.named_parameters()
        if weights.is_floating_point()
        and weights.numel()
        and "bias" not in name
        and weights.detach().abs().max() < 1e-3
    }


class _SecondFrameObserver(CallObserver):
    """An observer that keeps each module's output for the second of four frames, to see if the others affect it."""

    def __init__(self, names: Mapping[nn.Module, str], layouts: ModelLayouts) -> None:
        super().__init__(names)
        self.results: dict[Any, Tensor] = {}
        self._layouts = layouts

    def observe(self, name: str, call: int, output: Any) -> None:
        """Store a module's output for the second of the four frames in the batch."""
        self.keep((name, call), activation(output), self._layouts.layers[name].get(call))

    def keep(self, key: Any, value: Any, layout: Layout | None) -> None:
        """Store the second of the four frames in `value` under `key`, if its shape is as `layout` expects."""
        if layout is None or layout.batch_axis is None or not isinstance(value, Tensor):
            return
        expected = list(layout.shape_for_three)
        expected[layout.batch_axis] = 4
        if list(value.shape) == expected:
            self.results[key] = value.select(layout.batch_axis, 1).clone()


def results_agree(first: Mapping[Any, Tensor] | None, second: Mapping[Any, Tensor] | None) -> bool:
    """Return whether two runs gave the same tensors, up to rounding. None stands for a run that failed."""
    if first is None or second is None or first.keys() != second.keys():
        return False
    return all(_are_close(first[key], second[key]) for key in first)


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two tensors agree in half of their digits, which allows for sums in another order."""
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    is_equal = torch.equal(actual, expected)
    if is_equal or not expected.is_floating_point():
        return is_equal
    largest = float(expected.nan_to_num(0, 0, 0).abs().max())
    tolerance = torch.finfo(expected.dtype).eps ** 0.5 * largest
    return torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
