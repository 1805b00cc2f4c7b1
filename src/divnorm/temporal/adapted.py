"""Any torch model with mechanisms after some of its modules. `adapt` makes one."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from divnorm import scan
from divnorm.temporal import layers as kinds
from divnorm.temporal import taps
from divnorm.temporal.base import Temporal, check_sequence
from divnorm.temporal.carry import Carry, NetworkState, divide
from divnorm.temporal.mechanism import Mechanism
from divnorm.temporal.outputs import change_activation, has_axes, last_frame

_NUMBERS_AT_A_TIME = 1 << 24  # in the widest activation, when no gradients are kept
_FEWEST_FRAMES = 8  # with fewer, passing the state on would cost more than the frames themselves

Visit = Callable[[str, int, Tensor, bool], Tensor]
"""(module's name, which call of it, activation, whether that may be overwritten) -> what the model goes on with"""


class Site(NamedTuple):
    """One call of a module."""

    name: str
    batch_axis: int
    must_be_positive: bool
    """Whether rectifying was never asked for, and might change the activation."""


class Adapted(Temporal):
    """A model for [batch, ...] turned into one for [batch, time, ...]. Its outputs gain the time axis too."""

    State = NetworkState

    def __init__(
        self,
        model: nn.Module,
        sites: Mapping[tuple[str, int], Site],
        mechanisms: list[Mechanism],
        rank: int,
        growth: float,
    ) -> None:
        super().__init__()
        self.model, self._sites, self._rank, self._growth = model, dict(sites), rank, growth
        keys = (f"/{site.name.replace('.', '/')}" for site in sites.values())  # torch allows no dots
        self.adaptation = nn.ModuleDict(dict(zip(keys, mechanisms, strict=True)))
        self.adaptation.train(model.training)
        self.training = model.training

    @property
    def mechanisms(self) -> dict[str, Any]:
        """By the name of the module that each follows. One that runs at several places has `name#1`, `name#2`..."""
        return {site.name: x for site, x in zip(self._sites.values(), self.adaptation.values(), strict=True)}

    def forward(self, frames: Tensor, *, last: bool = False, carry: Carry | None = None, **options: Any) -> Any:
        """The output at every frame, or with `last` at the last. Other options go to the model."""
        check_sequence(frames)
        if frames.dim() != self._rank:
            raise ValueError(
                f"This network takes [batch, time, ...] with {self._rank} axes, like its example, not "
                f"{list(frames.shape)}. For a batch of images x, pass x[:, None]."
            )
        if 0 in frames.shape[:2]:
            raise ValueError(f"There are no frames in a sequence of shape {list(frames.shape)}.")
        output = scan.outside_compiler(self._respond, frames, carry or Carry(wanted=False), options)
        return last_frame(output) if last else output

    def _respond(self, frames: Tensor, carry: Carry, options: dict[str, Any]) -> Any:
        carries, chunks, outputs = divide(carry, len(self._sites)), frames.split(self._span(frames), 1), []
        for number, chunk in enumerate(chunks, start=1):
            for own in carries:
                own.wanted = carry.wanted or number < len(chunks)
            with taps.folded(*chunk.shape[:2], more=number < len(chunks)):
                outputs.append(self._run(chunk, carries, options))
        carry.state = NetworkState(tuple(own.state for own in carries))
        return outputs[0] if len(outputs) == 1 else tree_map(partial(_joined, [x.shape[1] for x in chunks]), *outputs)

    def _span(self, frames: Tensor) -> int:
        """How many frames to fold into the batch at once."""
        if kinds.uses_batch_statistics(self.model):  # which would show each frame the future
            return 1
        if torch.is_grad_enabled():
            return frames.shape[1]
        return max(_FEWEST_FRAMES, int(_NUMBERS_AT_A_TIME / (self._growth * frames[:, 0].numel())))

    def _run(self, chunk: Tensor, carries: list[Carry], options: dict[str, Any]) -> Any:
        folded = chunk.shape[:2]
        jobs = dict(zip(self._sites, zip(self.adaptation.values(), carries, strict=True), strict=True))

        def visit(name: str, call: int, drive: Tensor, is_spare: bool) -> Tensor:
            if (name, call) not in jobs:
                raise RuntimeError(
                    f"{name} runs more often than it did for the example, so its call {call} has no mechanism. "
                    "Give dn.adapt an example that takes the same path through the model."
                )
            site, (mechanism, carry) = self._sites[name, call], jobs[name, call]
            if site.must_be_positive:
                check_positive(site.name, drive)
            carry.may_overwrite = is_spare and not kinds.is_watched(mechanism)
            response = mechanism(drive.movedim(site.batch_axis, 0).unflatten(0, folded), carry=carry)
            response = response.flatten(0, 1).movedim(0, site.batch_axis)
            return response.contiguous() if drive.is_contiguous() else response  # the model may call view()

        def unfold(output: Any) -> Any:
            if has_axes(output) and len(output) == folded.numel():
                return output.unflatten(0, folded)
            if has_axes(output) or not isinstance(output, Tensor | float | int | str | None):
                found = f"shape {list(output.shape)}" if has_axes(output) else f"a {type(output).__name__}"
                raise TypeError(
                    f"The model must return tensors that start with the batch axis, alone or in tuples and dicts, "
                    f"but its output has {found}. Wrap it in a module that picks what you need."
                )
            return output

        with visiting(visit):
            return tree_map(unfold, self.model(chunk.flatten(0, 1), **options))


def check_positive(name: str, drive: Tensor) -> None:
    if drive.detach().amin() < 0:
        raise ValueError(
            f"{name} gives negative values, which a mechanism would rectify away. Pass rectify=False to dn.adapt "
            "to keep their sign, or rectify=True to set them to zero."
        )


@dataclass
class _Visitor:
    visit: Visit
    calls: Counter[str]
    overwritten: Tensor | None = None


_visitor: ContextVar[_Visitor | None] = ContextVar("visitor", default=None)


@contextmanager
def visiting(visit: Visit) -> Iterator[None]:
    """Within the block, which is one pass through a model, its `SiteHooks` hand their activations to `visit`."""
    token = _visitor.set(_Visitor(visit, Counter()))
    try:
        yield
    finally:
        _visitor.reset(token)


@dataclass
class SiteHooks:
    """Those of one module. They hold only its name, so the model can be copied and shared among threads."""

    name: str

    def attach(self, module: nn.Module) -> list[Any]:
        return [module.register_forward_pre_hook(self.before), module.register_forward_hook(self.after)]

    def before(self, module: nn.Module, arguments: tuple[Any, ...]) -> Any:
        """The caller of an in-place module may ignore what it returns, so the response must go into its input."""
        if getattr(module, "inplace", False) and arguments:
            self._visitor().overwritten = arguments[0]
            if torch.is_grad_enabled():  # the backward pass needs what the module itself made
                return arguments[0].clone(), *arguments[1:]
        return None

    def after(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> Any:
        visitor = self._visitor()
        visitor.calls[self.name] += 1
        target, visitor.overwritten = visitor.overwritten, None
        is_spare = type(module) in kinds.ACTIVATIONS and len(module._forward_hooks) == 1
        changed = change_activation(output, lambda x: visitor.visit(self.name, visitor.calls[self.name], x, is_spare))
        if target is None or output is not arguments[0]:
            return changed
        return target.copy_(changed)  # which costs nothing if it is there already

    def _visitor(self) -> _Visitor:
        if (visitor := _visitor.get()) is None:
            raise RuntimeError(
                f"{self.name} adapts, and was called outside its network. Call what dn.adapt returned, "
                "and turn gradient checkpointing off."
            )
        return visitor


def _joined(lengths: list[int], *chunks: Any) -> Any:
    """A single number, such as an auxiliary loss, is taken for a mean over the frames."""
    if has_axes(chunks[0]):
        return torch.cat(chunks, 1)
    if isinstance(chunks[0], Tensor | float):
        return sum(length * x for length, x in zip(lengths, chunks, strict=True)) / sum(lengths)
    return chunks[-1]
