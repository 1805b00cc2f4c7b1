"""The base of every adaptation mechanism: it turns one step into a layer."""

import random
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from divnorm import _kernels
from divnorm._hooks import taps
from divnorm._hooks.carry import Carry
from divnorm._kernels import Frames, compat
from divnorm.devices import device_of
from divnorm.parameters import Numbers, RangedParameters, Real, checked_flag, names_in_code_of, suggestion
from divnorm.temporal.base import Temporal, check_sequence
from divnorm.temporal.time_axis import check_time_axis

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_FEWEST_FUSED = 1 << 14  # units in a lone frame: up to this, torch's own operations beat a launch on the CPU


class Options(TypedDict, total=False):
    """What every mechanism takes besides its parameters."""

    channels: int | None
    channel_dim: int | None
    learn: bool | Collection[str]
    rectify: bool


def known(options: Options) -> dict[str, Any]:
    """The options, once it is clear that no misspelt one would be taken for a parameter."""
    for name in options.keys() - Options.__optional_keys__:
        raise _unknown_argument(name)
    return dict(options)


def _unknown_argument(name: str, parameters: Collection[str] = ()) -> TypeError:
    options = list(Options.__annotations__)
    hint = suggestion(name, [*options, *parameters])
    return TypeError(f"This mechanism has no argument {name!r}.{hint} Its options are {', '.join(options)}.")


def _check_parameter_names(kind: type, parameters: dict[str, Any]) -> None:
    """Refuse a plain value that the class never mentions: it is a misspelt option, which `**options` passed on.

    A class that names none of its parameters, or that computes their names, leaves only near misses to refuse.
    """
    named = names_in_code_of(kind)
    declared = [name for name, value in parameters.items() if name in named or isinstance(value, Real)]
    is_open = named.isdisjoint(declared) or not named.isdisjoint(("getattr", "vars"))
    for name in parameters:
        if name not in declared and (not is_open or suggestion(name, Options.__annotations__)):
            raise _unknown_argument(name, declared)


class Signed(NamedTuple):
    """The state of a mechanism that does not rectify: one for the positive drive, and one for the negative."""

    on: Any
    off: Any


class Mechanism(RangedParameters, Temporal):
    """A layer whose units adapt. It takes [batch, time, ...], rectifies it, and starts each call at rest.

    A subclass gives a named tuple `State` and a `step`, and passes its parameters to this constructor.

    Args:
        channels: Give each of this many channels its own parameters. By default all units share them.
        channel_dim: The axis of the channels in a sequence: 2 by default, -1 for tokens.
        learn: Whether the parameters are learned, or the names of those that are.
        rectify: False keeps signed input. Each unit is then a pair, of which one adapts to the positive part and
            the other to the negative part, and the response is their difference.
        parameters: Initial values, each plain or wrapped in `Fraction` or `Positive`.
    """

    _is_common_base = True
    _step_methods: tuple[str, ...] = ("step",)
    State: Any
    rectify = True
    derived: tuple[str, ...] = ()
    """The names of what `derive` gives."""
    is_elementwise = True
    """False spares a step that mixes units the attempt to trace it."""
    takes_signed_drive = False
    """True hands the step its input as it is, for the step to rectify."""

    def __init__(
        self,
        *,
        channels: int | None = None,
        channel_dim: int | None = None,
        learn: bool | Collection[str] = True,
        rectify: bool = True,
        **parameters: Real | Numbers,
    ) -> None:
        if not getattr(getattr(self, "State", None), "_fields", None):
            raise TypeError(f"{type(self).__name__} needs a NamedTuple called State, with at least one field.")
        _check_parameter_names(type(self), parameters)
        super().__init__(parameters, channels, learn)
        self.channel_dim = channel_dim
        if not checked_flag("rectify", rectify):
            self.rectify = False

    def _checked_setting(self, name: str, value: Any) -> Any:
        if name == "channel_dim" and value is not None:
            if not isinstance(value, Integral) or value in (0, 1):
                raise ValueError(
                    f"channel_dim must be an axis after the batch and time, such as 2 or -1, not {value!r}."
                )
            return int(value)
        return checked_flag(name, value) if name == "rectify" else super()._checked_setting(name, value)

    @property
    def frame_axis(self) -> int:
        """The axis of the channels in what `step` gets, which is [batch, ...]."""
        axis = 2 if self.channel_dim is None else self.channel_dim
        return axis if axis < 0 else axis - 1

    def step(self, drive: Tensor, state: Any, p: Any) -> tuple[Tensor, Any]:
        """One frame: the response and the next state, from the rectified drive and the parameters `p.name`.

        It must have no side effects.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(drive, state, p).")

    def derive(self, p: Any) -> Sequence[Tensor]:
        """Costly functions of the parameters alone, computed once for each call. The step finds them in `p` too."""
        return ()

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "channel_dim": self.channel_dim, **({} if self.rectify else {"rectify": False})}

    def why_not_fused(self) -> str | None:
        """Why the step runs on the reference loop on every device, or None if it has kernels."""
        if (mixing := self._mixing()) and not mixing.has_kernels():
            return "its pool is too wide, or it has too many channels"
        dtypes = [torch.float32, torch.float64]
        if any(x.dtype == torch.float64 for x in self.natural_values().values()):
            dtypes.reverse()
        # The input decides the precision, so a kernel may have failed in the one that the parameters lack.
        own, other = (self._program(dtype, device_of(self)) for dtype in dtypes)
        if isinstance(own, _kernels.NotFusable):
            return str(own)
        return str(other) if isinstance(other, _kernels.KernelFailure) else None

    def forward(self, drive: Tensor, *, carry: Carry | None = None) -> Tensor:
        if taps.is_bypassed(self):
            return taps.through(self, partial(Mechanism.forward, self), drive, carry=carry)
        if carry is None:
            self._check_bare(drive)
        return _kernels.outside_compiler(self._respond, drive, carry or Carry(wanted=False))

    def stream(self, chunk: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        self._check_bare(chunk)
        return super().stream(chunk, state)

    def _respond(self, drive: Tensor, carry: Carry) -> Tensor:
        if drive.shape[:2] == (1, 1) and torch.is_grad_enabled():
            drive = _kernels.row_major(drive)  # a batch norm may lie before or after this layer
        if drive.is_complex():
            raise TypeError("A mechanism takes real numbers. Pass the magnitude, or the two parts as channels.")
        if not drive.is_floating_point():
            drive = drive.to(torch.get_default_dtype())
        worth_a_kernel = drive.shape[1] > 1 or drive.numel() > _FEWEST_FUSED or not _kernels.kernels_apply(drive)
        if worth_a_kernel and (program := self.program(drive)):
            in_place = carry.may_overwrite and not torch.is_grad_enabled()
            return self.run_fused(program, Frames.of(drive), drive.shape[2:], carry, in_place=in_place).sequence()

        dtype, shape = _kernels.working_type(drive), (drive.shape[0], *drive.shape[2:])
        state = self._given_state(carry.state, shape, drive)
        if (mixing := self._mixing()) and self.channel_dim is not None:
            self._channel_axis(drive.dim())
        if worth_a_kernel and mixing and (program := self._mixed_program(drive, mixing)):
            arguments = drive.to(dtype), state, self._aligned(shape[1:], dtype), carry.wanted
            response, kept = _kernels.mixed_scan(self._step, program, mixing, 2 - self.rectify, *arguments)
            carry.state = kept and self._packed(kept)
            return response.to(drive.dtype)

        like = drive[:, 0] if drive.shape[1] else drive.new_empty(shape)
        state = state or [torch.full_like(like, value, dtype=dtype) for value in self._rest()]
        if not self._is_built_in:  # a user's step may write to its state, which `freeze` or the caller uses again
            state = [x.clone() for x in state]
        with _kernels.without_autocast(drive):
            parameters = self._aligned(shape[1:], dtype)
            with self._running_step(is_probe=False):
                response, final = _kernels.loop(self._step, drive.to(dtype), state, parameters)
        if self.takes_signed_drive and not self._is_built_in:  # it may have kept the caller's own memory
            final = [x.clone() for x in final]
        carry.state = self._packed([x.expand(shape) for x in final])
        return response.to(drive.dtype)

    def program(self, drive: Tensor) -> _kernels.Program | None:
        """The traced step for `run_fused`, if the kernels can take this drive."""
        if self._mixing() or not drive.is_floating_point():
            return None
        if not _kernels.scans_apply(drive, *self.parameters(), *self.buffers()):
            return None
        program = self._program(_kernels.working_type(drive), drive.device)
        return program if isinstance(program, _kernels.Program) else None

    def run_fused(
        self, program: _kernels.Program, frames: Frames, frame: Sequence[int], carry: Carry, **options: Any
    ) -> Frames:
        """Run on the kernels, with the options of `_kernels.fused`. `frame` is the shape of one frame of drive."""
        dtype = _kernels.working_type(frames.rows)
        state = self._given_state(carry.state, (frames.batch, *frame), frames.rows)
        parameters = self._aligned(frame, dtype)
        with _kernels.without_autocast(frames.rows):
            response, final = _kernels.fused(
                self._step, program, frames, state, parameters, keep_state=carry.wanted, **options
            )
        carry.state = final and self._packed(final)
        return response

    def _mixing(self) -> _kernels.Mixing | None:
        """That which the step passes to `_kernels.mix`, if it calls that."""
        return None

    def _mixed_program(self, drive: Tensor, mixing: _kernels.Mixing) -> _kernels.Program | None:
        if not (
            drive.dim() > 2
            and mixing.has_kernels()
            and _kernels.kernels_apply(drive, *self.parameters(), *self.buffers())
        ):
            return None
        program = self._program(_kernels.working_type(drive), drive.device)
        return program if isinstance(program, _kernels.Program) else None

    def _step(
        self, drive: Tensor, state: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        p = _Named([*self.ranges, *self.derived], parameters)
        if self.rectify:
            return self._one_sided(drive, state, p)
        half = len(state) // 2
        on, on_state = self._one_sided(drive, state[:half], p)
        off, off_state = self._one_sided(-drive, state[half:], p)
        return on - off, [*on_state, *off_state]

    def _one_sided(self, drive: Tensor, state: Sequence[Tensor], p: Any) -> tuple[Tensor, Sequence[Tensor]]:
        result = self.step(drive if self.takes_signed_drive else drive.relu(), self.State(*state), p)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], self.State)):
            raise TypeError(f"{type(self).__name__}.step must return (response, self.State(...)).")
        return result

    def _rest(self) -> list[float]:
        rest = [float(self.State._field_defaults.get(name, 0)) for name in self.State._fields]
        return rest if self.rectify else 2 * rest

    def _packed(self, state: Sequence[Tensor]) -> Any:
        half = len(state) // 2
        return self.State(*state) if self.rectify else Signed(self.State(*state[:half]), self.State(*state[half:]))

    def _program(self, dtype: torch.dtype, device: torch.device) -> _kernels.Program | _kernels.NotFusable:
        if reason := self._reason_not_to_probe():
            return _kernels.NotFusable(reason)
        parameters = len(self.ranges) + len(self.derived)
        identity = self._identity()
        mixings = 2 - self.rectify if self._mixing() else 0
        with self._running_step(is_probe=True):
            if mixings:
                return _kernels.mixed_program(self._step, self._rest(), mixings, parameters, dtype, identity=identity)
            return _kernels.program_for(self._step, self._rest(), parameters, dtype, device, identity=identity)

    def _identity(self) -> Hashable:
        """Return all that the step depends on. That is known only of a built-in one that nobody has replaced."""
        methods = [getattr(type(self), name) for name in self._step_methods]
        homes = (getattr(method, "__globals__", {}).get("__name__", "") for method in methods)
        is_intact = vars(self).keys().isdisjoint(self._step_methods) and all(x.startswith("divnorm.") for x in homes)
        if not (self._is_built_in and is_intact):
            return None
        return type(self), self.takes_signed_drive, *methods, *self.settings().values()

    def _reason_not_to_probe(self) -> str | None:
        """A probe is a call of the step, so it would use up a generator's numbers and set off hooks."""
        if not self.is_elementwise:
            return "its class says that it is not elementwise"
        if not self._is_built_in and any(isinstance(value, _GENERATORS) for value in vars(self).values()):
            return "it holds a generator of random numbers"
        if compat.may_have_children(self) and any(compat.has_hooks(x) for x in self.modules() if x is not self):
            return "it holds a module that has hooks"
        return None

    def _aligned(self, frame: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        """The parameters, shaped to broadcast against a frame."""
        values = [value.to(dtype) for value in self.natural_values().values()]
        values += self.derive(_Named(self.ranges, values))
        if self.channels is None:
            return values
        axis = self._channel_axis(rank := len(frame) + 2)
        if frame[axis - 2] != self.channels:
            raise ValueError(
                f"This layer expects {self.channels} channels on axis {self.channel_dim or 2}, but its input has shape "
                f"[{', '.join(map(str, ['batch', 'time', *frame]))}]. Change channels or channel_dim."
            )
        return [value.view(-1, *[1] * (rank - 1 - axis)) for value in values]

    def _channel_axis(self, rank: int) -> int:
        given = 2 if self.channel_dim is None else self.channel_dim
        if not 2 <= (axis := given + rank if given < 0 else given) < rank:
            raise ValueError(
                f"This layer expects channels on axis {given}, but its input has {rank} axes, of which 0 is the "
                "batch and 1 is time. Change channels or channel_dim."
            )
        return axis

    def _given_state(self, state: Any, shape: Sequence[int], drive: Tensor) -> list[Tensor] | None:
        if state is None:
            return None
        sides = state if isinstance(state, Signed) else [state]
        fits = all(getattr(side, "_fields", None) == self.State._fields for side in sides)
        state = [x for side in sides for x in side] if fits else []
        if len(state) != len(self._rest()) or not all(isinstance(x, Tensor) for x in state):
            raise TypeError(f"The state must be a {type(self).__name__}.State of tensors, as stream returns.")
        if any(x.shape != tuple(shape) for x in state):
            raise ValueError(
                f"The state has shape {list(state[0].shape)}, but this chunk needs {list(shape)}. "
                "Pass state=None to start new sequences."
            )
        return [x.to(drive.device, _kernels.working_type(drive)) for x in state]

    def _check_bare(self, drive: Tensor) -> None:
        check_sequence(drive)
        if self.channel_dim is None:
            check_time_axis(self, drive)


class _Named:
    """Values as attributes. Unlike a SimpleNamespace, torch.compile can trace it."""

    def __init__(self, names: Iterable[str], values: Iterable[Tensor]) -> None:
        for name, value in zip(names, values, strict=True):
            setattr(self, name, value)
