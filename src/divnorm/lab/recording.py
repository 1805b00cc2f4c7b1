"""`dn.record`: responses and state, by layer and time."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from divnorm._hooks import taps
from divnorm._hooks.carry import Carry
from divnorm._hooks.isolation import keeping_generators, keeping_state
from divnorm.devices import device_of
from divnorm.lab.fields import receptive_fields
from divnorm.lab.recorder import Model, Names, Recorder, check_output
from divnorm.lab.reductions import Reduce, check_reduce
from divnorm.stimuli import Task, batches
from divnorm.temporal import Temporal
from divnorm.temporal.base import check_sequence
from divnorm.temporal.names import listed

MOST_BYTES = 16 << 30


def record(
    model: Model,
    frames: Tensor | Task,
    layers: Names = None,
    *,
    reduce: Reduce = None,
    regions: Mapping[str, Any] | None = None,
    state: bool = False,
    seed: int | None = None,
) -> dict[str, xr.DataArray]:
    """What layers do, as arrays by (batch, time, ...), with dropout off. The model sees a few frames at a time.

    Args:
        frames: [batch, time, ...], or a task, which gives a sequence for each of its images.
        layers: Names or patterns, where "output" is the model's. By default, every mechanism.
        reduce: What to keep of each frame: the "mean" of its units, their mean "magnitude", the mean of each of its
            "channels", or what a function makes of [frames, ...]. By default, all.
        regions: Parts of the image by name, as for `receptive_fields`. Means are then over each one's units.
        state: Also record each mechanism's state after every frame, as in `name.feedback`.
        seed: That of a task (0 by default), and of any noise that the model draws. Without it, such noise is the
            next that the global generators would give. They are left as they were.
    """
    check_reduce(reduce, by_region=regions is not None)
    layers = None if layers is None else listed(layers)
    with keeping_generators(device_of(model), seed):
        count, parts = _parts(frames, seed or 0, device_of(model))
        first = next(parts)
        fields = None if regions is None else _filled_fields(model, first, regions, layers)
        recorder = Recorder(model, layers, reduce, state=state, fields=fields)
        with recorder.running():
            results = _played(recorder, chain([first], parts), count)
            _check_output_axes(recorder, first)

    labels = {
        "batch": np.arange(count),
        "time": np.arange(first.shape[1]),
        **({"region": [*regions]} if regions else {}),
    }
    return {
        name: xr.DataArray(x.numpy(), labels, ["batch", "time", *recorder.reductions[name].axes(x.dim() - 2)], name)
        for name, x in results.items()
    }


def _played(recorder: Recorder, parts: Iterable[Tensor], count: int) -> dict[str, Tensor]:
    results: dict[str, Tensor] = {}
    done = 0
    for part in parts:
        time = part.shape[1]
        sequences, span = recorder.shape_of_chunks(part[0, 0].numel(), time)
        for some in [part] if recorder.mixes_sequences() else part.split(sequences):
            carry = Carry()
            for start in range(0, time, span):
                carry.wanted = start + span < time
                played = recorder.play(some[:, start : start + span], carry)
                results = results or _allocated(played, count, time)
                for name, values in played.items():
                    results[name][done : done + len(some), start : start + span] = values
            done += len(some)
    return results


def _check_output_axes(recorder: Recorder, frames: Tensor) -> None:
    """A model of the user's own may give axes that are as long as the batch and time by chance. Try other lengths."""
    if isinstance(recorder.model, Temporal) or all(x.module is not recorder.module for x in recorder.layers):
        return
    other = frames[:1, [0] * (3 if frames.shape[1] == 2 else 2)]
    try:
        with taps.suspended(), keeping_generators(device_of(recorder.module)), keeping_state(recorder.module):
            output = recorder.output_for(other)
    except Exception:  # it may take sequences of one length only
        return
    check_output(output, other)


def _parts(frames: Tensor | Task, seed: int, device: torch.device) -> tuple[int, Iterator[Tensor]]:
    if hasattr(frames, "images") and not isinstance(frames, Tensor):
        return len(frames.images), (batch.frames for batch in batches(frames, seed=seed, device=device))
    check_sequence(frames)
    if not frames.numel():
        raise ValueError(f"There is nothing to record in a sequence of shape {list(frames.shape)}.")
    return len(frames), iter([frames])


def _filled_fields(
    model: Model, frames: Tensor, regions: Mapping[str, Any], layers: Names
) -> dict[str, dict[str, Tensor]]:
    fields = receptive_fields(model, frames, regions, layers)
    for layer, own in fields.items():
        for region in (region for region, units in own.items() if not units.any()):
            raise ValueError(
                f"No unit of the layer {layer} is centred in the region {region}. Record an earlier layer, whose units "
                "see less than the whole image, or a larger region."
            )
    return fields


def _allocated(played: dict[str, Tensor], count: int, time: int) -> dict[str, Tensor]:
    if (size := count * time * sum(x[0, 0].nbytes for x in played.values())) > MOST_BYTES:
        raise ValueError(
            f"This recording would take {size / 2**30:,.0f} GiB, and the limit is {MOST_BYTES >> 30}. "
            "Pass reduce='mean' or reduce='channels', or record fewer layers or sequences."
        )
    return {name: torch.empty(count, time, *x.shape[2:], dtype=x.dtype, device="cpu") for name, x in played.items()}
