"""What images evoke in a model that has adapted to a blank. Every protocol over time measures through this."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from divnorm.devices import as_tensor
from divnorm.lab.presentation import Recording, Script, Summarizer, play
from divnorm.lab.protocols.courses import ROUNDING
from divnorm.lab.protocols.settling import BLANK, IMAGE, Settled, settle
from divnorm.lab.recorder import Model, Names, Recorder

Blank = Tensor | float | None

_ONSET = 8  # frames, in which a unit shows whether an image excites or suppresses it
_NUMBERS_AT_A_TIME = 1 << 20


class Experiment:
    """A model that has seen the blank, and the images that it will be shown.

    `images` is [trials, images, ...]. Image 0 is the blank, the same in all trials, and image 1 is the one whose
    responses are measured. It is shown for up to `longest` frames at a time. Each layer is read late by its lag.
    """

    def __init__(self, model: Model, images: Tensor, settled: Settled, longest: int) -> None:
        self.model = model
        self.images = images
        self.settled = settled
        self.longest = longest

    @staticmethod
    def prepare(model: Model, images: Tensor, layers: Names, longest: int, settling: int | None = None) -> "Experiment":
        return Experiment(model, images, settle(model, images, layers, settling, longest), longest)

    @property
    def layer_labels(self) -> dict[str, Any]:
        """The coordinates that results have along their axis of layers."""
        lags = self.settled.lags
        return {
            "layer": list(lags),
            "lag": ("layer", list(lags.values())),
            "unsteady": ("layer", [name in self.settled.unsteady for name in lags]),
        }

    def responses(self, scripts: Sequence[Script]) -> list[Recording]:
        """Return each layer's [trials, time] for each script: the mean of its units, less that in the blank alone.

        A unit that the image suppresses counts with the opposite sign, or ON and OFF units would cancel.
        """
        lags, (rests, signs) = self.settled.lags, self._onset

        def summarize(name: str, activity: Tensor, trials: slice) -> Tensor:
            return _signed_mean(activity, rests[name], signs[name][trials])

        start, longest = self.settled.start, max(map(len, scripts))
        padded = [[*x, *[BLANK] * max(lags.values())] for x in (*scripts, [BLANK] * longest)]
        if start.seed is not None:  # only scripts of one length get the same noise
            padded = [[*x, *[BLANK] * (len(padded[-1]) - len(x))] for x in padded]
        summarizer = Summarizer(self.model, list(lags), summarize)
        # Among the others, the blank shares their noise, any rounding that an oscillation amplifies, and their work.
        if start.seed is not None or self.settled.unsteady or any(x[0] == BLANK for x in scripts):
            *shown, blank = play(summarizer, self.images, padded, start)
        else:
            shown, blank = play(summarizer, self.images, padded[:-1], start), self._steady_blank(padded[-1])
        results: list[Recording] = [{} for _ in scripts]
        for name, lag in lags.items():
            for result, script, own in zip(results, scripts, shown, strict=True):
                frames = slice(lag, lag + len(script))
                response = own[name][:, frames].double() - blank[name][:, frames]
                result[name] = response.masked_fill(response.abs() <= ROUNDING * rests[name].abs().mean(), 0)
        return results

    def last_frames(self, scripts: Sequence[Script]) -> list[Recording]:
        """Return each layer's [trials, ...] at the last frame of each script, with nothing subtracted."""
        lags = self.settled.lags
        results: list[Recording] = [{} for _ in scripts]
        for lag in set(lags.values()):
            recorder = self._recorder([name for name in lags if lags[name] == lag])
            padded = [[*script, *[BLANK] * lag] for script in scripts]
            for result, own in zip(
                results, play(recorder, self.images, padded, self.settled.start, last=True), strict=True
            ):
                result |= own
        return [{name: result[name] for name in lags} for result in results]

    def _steady_blank(self, script: Script) -> Recording:
        """Return each layer's [trials, time] in the blank, from one run. The trials differ only in their signs."""
        rests, signs = self._onset

        def summarize(name: str, activity: Tensor, _: slice) -> Tensor:
            return torch.stack([_signed_mean(activity, rests[name], own) for own in signs[name].split(1)], -1)

        (blank,) = play(Summarizer(self.model, list(rests), summarize), self.images[:1], [script], self.settled.start)
        return {name: x[0].T for name, x in blank.items()}

    @cached_property
    def _onset(self) -> tuple[Recording, Recording]:
        """Each layer's activity in the blank, and the [trials, ...] signs of its first responses to the image."""
        lags = self.settled.lags
        start = self.settled.start.reseeded(-2)  # signs that shared the responses' noise would rectify it
        rests: Recording = {}
        signs: Recording = {}
        for lag in set(lags.values()):
            recorder = self._recorder([name for name in lags if lags[name] == lag])
            frames = lag + min(self.longest, _ONSET)
            (blank,) = play(recorder, self.images[:1], [[BLANK] * frames], start)
            rests |= {name: x[0, 0].clone() for name, x in blank.items()}
            parts: dict[str, list[Tensor]] = {name: [] for name in blank}
            for images in self.images.split(recorder.shape_of_chunks(self.images[0, 0].numel(), frames)[0]):
                (shown,) = play(recorder, images, [[IMAGE] * frames], start)
                if start.seed is not None:
                    (blank,) = play(recorder, images, [[BLANK] * frames], start)
                for name, activity in shown.items():
                    evoked = activity.sub_(blank[name])
                    is_suppressed = evoked.amax(1) + evoked.amin(1) < -ROUNDING * rests[name].abs()
                    parts[name].append(1 - 2 * is_suppressed.to(torch.int8))
            signs |= {name: torch.cat(own) for name, own in parts.items()}
        return rests, signs

    def _recorder(self, layers: list[str]) -> Recorder:
        return Recorder(self.model, layers, None)


def _signed_mean(activity: Tensor, rest: Tensor, signs: Tensor) -> Tensor:
    """Subtract `rest` from each frame of [trials, time, ...], and average over the units with `signs` [trials, ...]."""
    # Tensors that are laid out alike in memory, and parts that fit the cache, make this several times faster.
    frame = activity[:, :1]
    rest, signs = (torch.empty_like(frame, dtype=rest.dtype).copy_(x) for x in (rest, signs[:, None]))
    parts = activity.split(max(_NUMBERS_AT_A_TIME // frame.numel(), 1), 1)
    units = tuple(range(2, activity.dim() + 1))  # with an axis added, since a frame may be a single number
    return torch.cat([(part - rest).mul_(signs)[..., None].mean(units) for part in parts], 1)


def checked_images(images: Any, name: str = "images") -> Tensor:
    """Return a user's [n, ...] as a tensor. Integers are refused, since their scale is not known."""
    tensor = as_tensor(images).detach()
    if not tensor.is_floating_point():
        raise ValueError(
            f"{name} must be floating-point and ready for the model, not {tensor.dtype}. Divide 8-bit images by 255."
        )
    if tensor.dim() < 1 or not tensor.numel() or not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite numbers of shape [n, ...], with n at least 1.")
    return tensor


def blank_like(images: Tensor, blank: Blank) -> Tensor:
    """Return the blank once for each of the images."""
    level = (0.5 if images.dim() > 2 else 0.0) if blank is None else blank
    frame = as_tensor(level, images.dtype, images.device).detach()
    frame = frame[:, None, None] if frame.dim() == 1 and images.dim() == 4 else frame  # a colour
    shape = images.shape[1:]
    fits = frame.dim() <= len(shape) and all(x in (1, n) for x, n in zip(frame.shape[::-1], shape[::-1], strict=False))
    if not fits or not frame.isfinite().all():
        raise ValueError(f"blank must be a finite number, a colour or a frame of shape {list(shape)}.")
    return frame.expand_as(images)
