"""Keeps track of the axes along a `Sequential`'s layers, for the taps that need them."""

from collections.abc import Iterable, Mapping, Sequence
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from divnorm._hooks import layouts, probing, taps
from divnorm.temporal import layers as kinds
from divnorm.temporal.base import Temporal
from divnorm.temporal.mechanism import Mechanism

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)
_OF_MAPS = (*kinds.BATCH_NORMS, nn.GroupNorm)
_latest: WeakKeyDictionary[nn.Module, tuple[object, probing.Survey]] = WeakKeyDictionary()


class Follower:
    """Knows where torch's usual layers put the channels, and probes any other layer."""

    def __init__(self, network: nn.Module, layers: Sequence[nn.Module], tapped: Mapping[int, list[nn.Module]]) -> None:
        self._layers = layers
        self._axes = taps.channel_axes()
        self.axis = self._axes.get(network) or _expected_axis(layers)
        """That of the channels in [frames, ...], after the layers so far."""
        ends = [end for end, own in tapped.items() if _need_channels(own)]
        ends += [end for end, layer in enumerate(layers, start=1) if _need_channels(layer.modules())]
        self._needed_up_to = len(layers) if _need_channels([network]) or network in self._axes else max(ends, default=0)

    def enter(self, position: int, rows: Tensor) -> dict[nn.Module, Mapping[int, layouts.Layout]]:
        """Go past a layer that is about to get `rows`, and return the layouts of the modules in it that have taps."""
        layer = self._layers[position]
        if isinstance(layer, Temporal):
            if position < self._needed_up_to:
                self._axes[layer] = self.axis = self.axis_after(layer, rows.dim())
            return {}
        inner = {x: name for name, x in layer.named_modules() if name and taps.on(x)}
        if not inner and (_is_predictable(layer) or position >= self._needed_up_to or not len(rows)):
            self.axis = self.axis_after(layer, rows.dim())
            return {}

        key = layer, rows.shape[1:], self.axis
        if key not in (cache := taps.block_cache()):
            cache[key] = _survey(layer, rows[0], self.axis)
        found = cache[key].layers
        if cache[key].failure and not all(found[name] for name in inner.values()):
            raise ValueError(
                f"To find its axes, a {type(layer).__name__} was given two and three frames of shape "
                f"{list(rows.shape[1:])}, and it raised {cache[key].failure}. It must take any number of them."
            )
        self.axis = found[""][1].channel_axis if 1 in found[""] else None
        self.axis = self.axis or _expected_axis(self._layers[position + 1 :])
        return {x: found[name] for x, name in inner.items()}

    def leave(self, position: int, rank: int, tapped: Iterable[nn.Module]) -> None:
        """Note the axis for the taps of the modules that end with a layer. An inner network has noted its own."""
        if isinstance(layer := self._layers[position], Mechanism):  # it may have shared a kernel, and not been entered
            self.axis = self.axis_after(layer, rank)
        elif isinstance(layer, Temporal):
            self.axis = self._axes.get(layer)
        self._axes.update(dict.fromkeys(tapped, self.axis))

    def axis_after(self, layer: nn.Module, rank: int) -> int | None:
        """Return the axis after a layer that needs no probing, whose input has `rank` axes."""
        if isinstance(layer, Mechanism):
            return layouts.declared_channel_axis(layer, rank) or self.axis
        if type(layer) in (*_CONVOLUTIONS, nn.Flatten):
            return 1
        return -1 if type(layer) in (nn.Linear, nn.Embedding) else self.axis


def _survey(layer: nn.Module, frame: Tensor, axis: int | None) -> probing.Survey:
    """Probe a layer, unless it was last probed with the same parts and switches, for the same kind of frame."""
    parts = [
        (name, id(part), [item for item in vars(part).items() if _is_switch(*item)])
        for name, part in layer.named_modules()
    ]
    conditions = frame.shape, frame.dtype, axis, parts
    if (latest := _latest.get(layer)) is None or latest[0] != conditions:
        latest = _latest[layer] = conditions, probing.survey(layer, frame, axis, may_fail=True)
    return latest[1]


def _is_switch(name: str, value: object) -> bool:
    return name != "training" and isinstance(value, int | str | None)


def _need_channels(modules: Iterable[nn.Module]) -> bool:
    return any(tap.needs_channels for module in modules for tap in taps.on(module))


def _is_predictable(layer: nn.Module) -> bool:
    if type(layer) in (nn.Flatten, nn.Unflatten):
        return type(layer) is nn.Flatten and layer.start_dim == 1 and layer.end_dim == -1
    return type(layer) in (*kinds.DETERMINISTIC, *kinds.DROPOUTS, *kinds.BATCH_NORMS, nn.Embedding)


def _expected_axis(layers: Iterable[nn.Module]) -> int | None:
    """Return the axis on which the first layer that has a view on it takes the channels of the input to be."""
    for layer in layers:
        if type(layer) in (*_CONVOLUTIONS, *_OF_MAPS):
            return 1
        if type(layer) is nn.Linear or (type(layer) is nn.LayerNorm and len(layer.normalized_shape) == 1):
            return -1
        if type(layer) is nn.Flatten or not (isinstance(layer, Mechanism) or _is_predictable(layer)):
            break
    return None
