"""Any torch model with mechanisms after some of its modules. `adapt` makes one."""

from collections.abc import Iterator, Mapping, MutableMapping, Set
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn

from divnorm import _kernels
from divnorm._hooks import probing, taps
from divnorm._hooks.carry import Carry, NetworkState, divide
from divnorm._hooks.isolation import is_torch_layer
from divnorm._hooks.layouts import Layout
from divnorm._hooks.outputs import has_axes, last_frame, leaves_by_path, map_leaves, map_with_paths
from divnorm._kernels import Frames
from divnorm.notes import HasNotes
from divnorm.temporal import layers as kinds
from divnorm.temporal.base import Temporal, check_sequence
from divnorm.temporal.copying import Copier
from divnorm.temporal.mechanism import Mechanism

_NUMBERS_AT_A_TIME = 1 << 24  # in the widest activation, when no gradients are kept
_FEWEST_FRAMES = 8  # with fewer, passing the state on would cost more than the frames themselves
_NEVER_NEGATIVE = (nn.ReLU, nn.ReLU6, nn.Sigmoid, nn.Softplus, nn.Hardsigmoid)


class Site(NamedTuple):
    """One call of a module."""

    name: str
    module: str
    """The module's name in the model."""
    call: int
    frame: tuple[int, ...]
    """The shape of one frame of its activation, for the example."""
    channel_dim: int
    """The axis of the channels in a sequence of those frames."""
    device: torch.device

    @property
    def key(self) -> str:
        return f"/{self.name.replace('.', '/')}"  # torch allows no dots

    def count_channels(self, channel_dim: int | None) -> int:
        """Return the length of a mechanism's channel axis here."""
        axis = self.channel_dim if channel_dim is None else channel_dim
        axis = axis if axis < 0 else axis - 2
        if self.frame and not -len(self.frame) <= axis < len(self.frame):
            raise ValueError(f"{self.name} has frames of shape {list(self.frame)}, and so no axis {channel_dim}.")
        return self.frame[axis] if self.frame else 1


@dataclass
class Findings:
    """What `adapt` learned from the example."""

    rank: int
    """That of a sequence."""
    growth: float
    """How many times larger than a frame the largest adapted activation is."""
    survey: probing.Survey
    mixes_frames: bool
    """Whether a frame's result depends on the rest of its batch."""
    mixes_frames_in_training: bool


class Adapted(Temporal, HasNotes):
    """A model for [batch, ...] turned into one for [batch, time, ...]. Its outputs gain the time axis too."""

    State = NetworkState

    def __init__(
        self, model: nn.Module, mechanisms: Mapping[Site, Mechanism], findings: Findings, rectify: bool | None
    ) -> None:
        super().__init__()
        self.model = model
        self.adaptation = nn.ModuleDict()
        self._sites = {site.name: site for site in mechanisms}
        self._findings = findings
        self._rectify = rectify
        self._surveys = {("[]", False): findings.survey}
        self.training = self.adaptation.training = model.training
        self.mechanisms.update({site.name: mechanism for site, mechanism in mechanisms.items()})
        for site in mechanisms:
            if site.call == 1:
                layouts = findings.survey.layers[site.module].values()
                taps.mark_site(model.get_submodule(site.module), site.name.removesuffix("#1"), layouts)

    @property
    def mechanisms(self) -> MutableMapping[str, Any]:
        """By the name of the module that each follows. One that runs at several places has `name#1`, `name#2`...

        Assigning to a name replaces that mechanism.
        """
        return _Mechanisms(self._sites, self.adaptation, self._rectify)

    @property
    def sites(self) -> list[Site]:
        """The calls that a mechanism follows, in order."""
        return list(self._sites.values())

    def forward(self, frames: Tensor, *, last: bool = False, carry: Carry | None = None, **options: Any) -> Any:
        """The output at every frame, or with `last` at the last. Other options go to the model."""
        if taps.is_bypassed(self):
            return taps.through(self, partial(Adapted.forward, self), frames, last=last, carry=carry, **options)
        check_sequence(frames)
        if frames.dim() != self._findings.rank:
            raise ValueError(
                f"This network takes [batch, time, ...] with {self._findings.rank} axes, like its example, not "
                f"{list(frames.shape)}. For a batch of images x, pass x[:, None]."
            )
        if 0 in frames.shape[:2]:
            raise ValueError(f"There are no frames in a sequence of shape {list(frames.shape)}.")
        output = _kernels.outside_compiler(self._respond, frames, carry or Carry(wanted=False), options)
        return last_frame(output) if last else output

    def mixes_frames(self) -> bool:
        """Return whether the model, in its present mode, makes a frame's result depend on the rest of its batch."""
        found = self._findings
        in_training = found.mixes_frames_in_training and any(module.training for module in self.model.modules())
        return found.mixes_frames or in_training or kinds.uses_batch_statistics(self.model)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(Copier(memo).copy(self.__getstate__()))
        return twin

    def _respond(self, frames: Tensor, carry: Carry, options: dict[str, Any]) -> Any:
        carries, chunks, outputs = divide(carry, len(self._sites)), self._chunks(frames), []
        for number, chunk in enumerate(chunks, start=1):
            for own in carries:
                own.wanted = carry.wanted or number < len(chunks)
            outputs.append(self._run(chunk, carries, options, more=number < len(chunks)))
        carry.state = NetworkState(tuple(own.state for own in carries))
        return outputs[0] if len(outputs) == 1 else map_leaves(partial(_joined, [x.shape[1] for x in chunks]), *outputs)

    def _chunks(self, frames: Tensor) -> tuple[Tensor, ...]:
        """Split a sequence into the frames that are folded into the batch at once."""
        if self.mixes_frames():  # which would show each frame the future
            return frames.split(1, 1)
        if torch.is_grad_enabled():
            return (frames,)
        fitting = int(_NUMBERS_AT_A_TIME / (self._findings.growth * frames[:, 0].numel()))
        return frames.split(max(_FEWEST_FRAMES, fitting), 1)

    def _run(self, chunk: Tensor, carries: list[Carry], options: dict[str, Any], more: bool) -> Any:
        batch, time = chunk.shape[:2]
        pending = {(x.module, x.call): (x, carry) for x, carry in zip(self._sites.values(), carries, strict=True)}
        adapted = {self.model.get_submodule(name): name for name, call in pending if call == 1}
        sites = {x: taps.Tap(x, output=partial(self._adapt, x, name, pending)) for x, name in adapted.items()}
        layouts = {x: self._findings.survey.layers[name] for x, name in adapted.items()}
        if taps.are_attached():
            tapped = {x: name for name, x in self.model.named_modules() if taps.on(x)}
            known = self._survey(chunk, options, layers=set(tapped.values())).layers
            layouts = {x: known.get(name, {}) for x, name in tapped.items()} | layouts
            taps.channel_axes()[self] = known[""][1].channel_axis if 1 in known[""] else None

        with taps.folded(batch, time, more=more, layouts=layouts, sites=sites):
            output = self.model(chunk.flatten(0, 1).clone(), **options)  # the model may write to its input
        for name, call in pending:
            if call > 1 and (name, 1) not in pending:
                raise RuntimeError(
                    f"{name} runs less often than it did for the example, so its calls cannot be matched with their "
                    "mechanisms. Give each place in the model a module of its own."
                )
        paths = {path for path, leaf in leaves_by_path(output).items() if isinstance(leaf, Tensor)}
        known_outputs = self._survey(chunk, options, outputs=paths).outputs
        return map_with_paths(lambda path, leaf: _unfolded(path, leaf, known_outputs.get(path), batch, time), output)

    def _adapt(
        self,
        module: nn.Module,
        name: str,
        pending: dict[tuple[str, int], tuple[Site, Carry]],
        frames: Frames,
        memory: taps.Memory,
    ) -> Frames:
        site, carry = pending.pop((name, memory.call))
        mechanism = self.adaptation[site.key]
        is_plain = not kinds.has_hooks(module)  # so its output is what its class makes, and nobody else has seen it
        if self._rectify is None and mechanism.rectify and not (is_plain and type(module) in _NEVER_NEGATIVE):
            check_positive(site.name, frames.rows)
        carry.may_overwrite = is_plain and type(module) in kinds.ACTIVATIONS and not kinds.is_watched(mechanism)
        taps.channel_axes()[mechanism] = memory.channel_axis
        if len(frames.rows) > 1 or not torch.is_grad_enabled():
            return Frames.of(mechanism(frames.sequence(), carry=carry))
        # A lone image has ambiguous strides, which mislead the backward pass of torch's batch norm.
        return Frames.of(_kernels.row_major(mechanism(_kernels.row_major(frames.sequence()), carry=carry)))

    def _survey(
        self, chunk: Tensor, options: dict[str, Any], layers: Set[str] = frozenset(), outputs: Set[str] = frozenset()
    ) -> probing.Survey:
        """Return the layouts under these options. The model is probed again if it has gained layers or outputs."""
        key = repr([(name, x if isinstance(x, bool | int | str | None) else type(x)) for name, x in options.items()])
        found = self._surveys.get((key, self.model.training)) or self._surveys.get((key, False))
        if found is not None and found.layers.keys() >= layers and found.outputs.keys() >= outputs:
            return found

        def repeated(count: int) -> dict[str, Any]:
            """An option may have a value for each frame, as labels do."""
            own = {name: x for name, x in options.items() if has_axes(x) and len(x) == chunk.shape[:2].numel()}
            return options | {name: torch.stack([x[0]] * count) for name, x in own.items()}

        training = [module for module in self.model.modules() if module.training and not is_torch_layer(module)]
        for attempt in (lambda count: options), repeated:
            found = probing.survey(self.model, chunk[0, 0], options=attempt, training=training, may_fail=True)
            if not found.failure:
                break
        else:
            found = self._findings.survey
        self._surveys[key, self.model.training] = found
        return found


class _Mechanisms(MutableMapping[str, Any]):
    """A view of an adapted network's mechanisms, by the names of their sites."""

    def __init__(self, sites: dict[str, Site], held: nn.ModuleDict, rectify: bool | None) -> None:
        self._sites = sites
        self._held = held
        self._rectify = rectify

    def __getitem__(self, name: str) -> Any:
        return self._held[self._site(name).key]

    def __setitem__(self, name: str, mechanism: Any) -> None:
        """The mechanism itself goes in, once it has the site's device, channel axis and treatment of signs."""
        site = self._site(name)
        check_mechanism(mechanism)
        if any(held is mechanism and key != site.key for key, held in self._held.items()):
            raise ValueError(  # a recording or an intervention could not tell its two sites apart
                f"This mechanism already follows another module. Give {name} a copy. To share a parameter, assign "
                "the raw one, as in second.raw_alpha = first.raw_alpha."
            )
        if mechanism.channels not in (None, channels := site.count_channels(mechanism.channel_dim)):
            raise ValueError(
                f"The mechanism has {mechanism.channels} channels, and {name} has {channels}. To size each one for "
                f"its place, give dn.adapt the class dn.{type(mechanism).__name__} itself, or a function of channels."
            )
        if mechanism.channel_dim is None and site.channel_dim != 2:
            mechanism.channel_dim = site.channel_dim
        if self._rectify is False:
            mechanism.rectify = False
        replaced = (
            [*self._held[site.key].parameters(), *self._held[site.key].buffers()] if site.key in self._held else []
        )
        self._held[site.key] = mechanism.to(replaced[0].device if replaced else site.device).train(self._held.training)

    def __delitem__(self, name: str) -> NoReturn:
        raise TypeError(f"A site cannot be removed. Call dn.adapt again, and leave {name} out of after.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._sites)

    def __len__(self) -> int:
        return len(self._sites)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _site(self, name: str) -> Site:
        if name not in self._sites:
            raise KeyError(f"No mechanism follows {name!r}. The sites are {', '.join(self._sites)}.")
        return self._sites[name]


def check_mechanism(mechanism: Any) -> None:
    if not isinstance(mechanism, Mechanism):
        raise TypeError(f"Expected a mechanism, such as dn.Additive(), not a {type(mechanism).__name__}.")


def check_positive(name: str, drive: Tensor) -> None:
    if drive.detach().amin() < 0:
        raise ValueError(
            f"{name} gives negative values, which a mechanism would rectify away. Pass rectify=False to dn.adapt "
            "to keep their sign, or rectify=True to set them to zero."
        )


def _unfolded(path: str, leaf: Any, layout: Layout | None, batch: int, time: int) -> Any:
    """Return a part of the model's output as [batch, time, ...], unless it is a single number for all frames."""
    if isinstance(leaf, float | int | str | None):
        return leaf
    if isinstance(leaf, Tensor) and layout is not None and layout.batch_axis is not None:
        return layout.rows(leaf, batch * time, f"The model's output{path}").unflatten(0, (batch, time))
    if isinstance(leaf, Tensor) and not leaf.dim():
        return leaf
    found = f"has shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else f"is a {type(leaf).__name__}"
    raise TypeError(
        f"The model must return tensors that have a batch axis, alone or in tuples and dicts, but its output{path} "
        f"{found}, and probing found no such axis. Wrap it in a module that picks what you need."
    )


def _joined(lengths: list[int], *chunks: Any) -> Any:
    """A single number, such as an auxiliary loss, is taken for a mean over the frames."""
    if has_axes(chunks[0]):
        return torch.cat(chunks, 1)
    if isinstance(chunks[0], Tensor | float):
        return sum(length * x for length, x in zip(lengths, chunks, strict=True)) / sum(lengths)
    return chunks[-1]
