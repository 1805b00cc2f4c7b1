"""The same models in plain torch, as a skilled user would write them. They share no code with divnorm's.

A *cell* maps one frame `x`, the feedback `g` and the last response `r` to the next feedback and response.
"""

import copy
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from divnorm.temporal import Additive, Mechanism, Sequential

PlainStep = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
_FRAMES_PER_GRAPH = 20  # A longer loop unrolls into more than torch.compile can take.


class PlainAdditive(nn.Module):
    """One time step of `Additive` with its default parameters, in plain torch, as a baseline for timing.

    It maps a frame `x`, the feedback `g` and the last response `r` to the next feedback and response.
    """

    def __init__(self) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor(0.5))
        self.beta = nn.Parameter(torch.tensor(1.0))

    def forward(self, x: Tensor, g: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
        g = self.alpha * g + (1 - self.alpha) * r
        return g, (x.relu() - self.beta * g).relu_()


class PlainDivisive(nn.Module):
    """One time step of `Divisive` with its default parameters, in plain torch, as a baseline for timing.

    It maps a frame `x`, the feedback `g` and the last response `r` to the next feedback and response.
    """

    def __init__(self) -> None:
        super().__init__()
        self.k, self.sigma, self.alpha = (nn.Parameter(torch.tensor(value)) for value in (0.3, 0.3, 0.1))

    def forward(self, x: Tensor, g: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
        response = x.relu() * ((self.k - g).clamp_min(1e-20).sqrt() * (1 / self.sigma))
        return (1 - self.alpha) * g + self.alpha * r, response


def plain_cell(mechanism: nn.Module) -> nn.Module:
    """Return a plain torch module for one time step of an `Additive` or a `Divisive` layer with default parameters."""
    return PlainAdditive() if isinstance(mechanism, Additive) else PlainDivisive()


def _scan(cell: PlainStep, x: Tensor, g: Tensor, r: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Apply `cell`, a function for one time step, to each frame of `x`, which is `[batch, time, ...]`.

    Start from the feedback `g` and the response `r`, and return all responses with the final feedback and response.
    """
    responses = []
    for frame in x.unbind(1):
        g, r = cell(frame, g, r)
        responses.append(r)
    return torch.stack(responses, 1), g, r


def layer_loop(cell: PlainStep) -> Callable[[Tensor], Tensor]:
    """Return a function that loops `cell`, one time step, over `[batch, time, ...]` in Python, from a zero state."""

    def run(x: Tensor) -> Tensor:
        rest = x.new_zeros(())
        return _scan(cell, x, rest, rest)[0]

    return run


def compiled_loop(cell: PlainStep, frames: int) -> Callable[[Tensor], Tensor]:
    """Return a function that loops the time step `cell` over a sequence of so many frames under torch.compile.

    A long sequence is compiled and run in chunks.
    """
    if frames <= _FRAMES_PER_GRAPH:
        return torch.compile(layer_loop(cell), dynamic=False)
    scan_chunk = torch.compile(_scan, dynamic=False)

    def run(x: Tensor) -> Tensor:
        g, r = torch.zeros_like(x[:, 0]), torch.zeros_like(x[:, 0])
        responses = []
        for chunk in x.split(_FRAMES_PER_GRAPH, 1):
            response, g, r = scan_chunk(cell, chunk, g, r)
            responses.append(response)
        return torch.cat(responses, 1)

    return run


class FrameLoop(nn.Module):
    """A plain torch copy of a network that runs frame by frame, as a baseline for timing.

    With `last`, the layers after the first mechanism run only on the last frame.
    """

    def __init__(self, network: Sequential, *, last: bool, channels_last: bool = False) -> None:
        """Copy a network that starts with a convolution and a mechanism, and replace each mechanism by plain torch."""
        super().__init__()
        convolution, cell, *rest = (plain_cell(x) if isinstance(x, Mechanism) else x for x in copy.deepcopy(network))
        if channels_last:  # Whoever tunes the layout also rectifies after the pool, on a quarter of the units.
            for i in range(len(rest) - 1):
                if isinstance(rest[i], nn.ReLU) and isinstance(rest[i + 1], nn.MaxPool2d):
                    rest[i : i + 2] = rest[i + 1], rest[i]
        self.convolution = convolution
        self.cell = cell
        self.rest = nn.Sequential(*rest)
        self.last = last
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.to(memory_format=self.layout)  # type: ignore[call-overload]

    def forward(self, frames: Tensor) -> Tensor:
        """Return the outputs `[batch, time, classes]` for `[batch, time, channels, height, width]`.

        With `last`, the time axis holds only the last frame.
        """
        g = r = frames.new_zeros(())
        later_states = {layer: (g, r) for layer in self.rest if isinstance(layer, PlainAdditive | PlainDivisive)}
        outputs = []
        for frame in frames.unbind(1):
            g, r = self.cell(self.convolution(frame.contiguous(memory_format=self.layout)), g, r)
            if self.last:
                continue
            x = r
            for layer in self.rest:
                if layer in later_states:
                    later_states[layer] = layer(x, *later_states[layer])
                    x = later_states[layer][1]
                else:
                    x = layer(x)
            outputs.append(x)
        return self.rest(r)[:, None] if self.last else torch.stack(outputs, 1)


class Folded(FrameLoop):
    """A copy of a network that folds time into the batch everywhere but in the loop of its one mechanism."""

    def forward(self, frames: Tensor) -> Tensor:
        batch, time = frames.shape[:2]
        drive = self.convolution(frames.transpose(0, 1).flatten(0, 1).contiguous(memory_format=self.layout))
        g = r = frames.new_zeros(())
        pooled = []
        for t, frame in enumerate(drive.split(batch)):
            g, r = self.cell(frame, g, r)
            if not self.last or t == time - 1:
                pooled.append(self.rest[0](r))
        return self.rest[1:](torch.cat(pooled)).unflatten(0, (-1, batch)).transpose(0, 1)


@cache
def can_compile() -> bool:
    """Return whether torch.compile works on this machine, and print the reason once if it does not."""
    try:
        torch.compile(torch.sin)(torch.ones(2))
    except RuntimeError as error:
        print(f"Leaving out torch.compile, which does not work here: {str(error).splitlines()[0]}")
        return False
    return True
