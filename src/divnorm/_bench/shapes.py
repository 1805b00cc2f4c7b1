"""Every layer beside the plain torch that a user would write, on shapes that nobody tuned for."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from divnorm._bench import baselines
from divnorm._bench.timing import OURS, Result, both_ways, check_agreement, race
from divnorm.spatial import Normalization
from divnorm.temporal import Additive, DelayedNormalization, Divisive, Lateral, PooledDivisive, PowerLaw, Sequential

SHAPES = {
    "small": (4, 20, 16, 12, 12),
    "ten times that": (40, 20, 16, 12, 12),
    "batch 1": (1, 20, 32, 24, 24),
    "3 channels": (8, 20, 3, 32, 32),
    "odd sizes": (5, 7, 13, 17, 19),
    "2,000 frames": (2, 2000, 8, 6, 6),
    "vectors": (16, 50, 100),
    "one time course": (1, 2000, 1),
    "one frame": (1, 1, 16, 12, 12),
}


class _Plain(nn.Module):
    def __init__(self, *values: float | Tensor) -> None:
        super().__init__()
        self.values = nn.ParameterList(torch.as_tensor(x).clone() for x in values)


class PlainPowerLaw(_Plain):
    def forward(self, x: Tensor) -> Tensor:
        (slow, fast, beta), responses = self.values, []
        first = second = r = x.new_zeros(())
        for frame in x.relu().unbind(1):
            first, second = slow * first + (1 - slow) * r, fast * second + (1 - fast) * r
            responses.append(r := (frame - beta * (first + second)).relu())
        return torch.stack(responses, 1)


class PlainDelayed(_Plain):
    def forward(self, x: Tensor) -> Tensor:
        (tau1, tau2, sigma, n), lines, pools = self.values, [], []
        fast, slow = (-1 / tau1).exp(), (-1 / tau2).exp()
        smoothed = linear = pool = torch.zeros_like(x[:, 0])
        for frame in x.relu().unbind(1):
            smoothed, linear = frame.lerp(smoothed, fast), smoothed.lerp(linear, fast)
            lines.append(linear)
            pools.append(pool := linear.lerp(pool, slow))
        return torch.stack(lines, 1) ** n / (sigma**n + torch.stack(pools, 1) ** n)


class PlainLateral(_Plain):
    def forward(self, x: Tensor) -> Tensor:
        [weight], responses, r = self.values, [], torch.zeros_like(x[:, 0])
        for frame in x.unbind(1):
            heard = functional.conv2d(r, weight[..., None, None]) if r.dim() == 4 else functional.linear(r, weight)
            responses.append(r := (frame + heard).relu())
        return torch.stack(responses, 1)


def _around(x: Tensor) -> Tensor:
    return functional.avg_pool2d(x, 3, 1, 1, divisor_override=1) if x.dim() == 4 else x


class PlainPooled(baselines.PlainDivisive):
    def forward(self, x: Tensor, g: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
        return super().forward(x, g, _around(r))


class PlainNormalization(_Plain):
    def forward(self, x: Tensor) -> Tensor:
        n, sigma = (value.view(-1, *[1] * (x.dim() - 3)) for value in self.values)
        raised = x.flatten(0, 1).relu() ** n
        return (raised / (sigma**n + _around(raised.sum(1, keepdim=True)) - raised)).view(x.shape)


class _Looped(nn.Module):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor) -> Tensor:
        return baselines.layer_loop(self.cell)(x)


def _lateral(channels: int) -> tuple[nn.Module, nn.Module]:
    layer = Lateral(channels)
    nn.init.uniform_(layer.weight, -0.5 / channels, 0.5 / channels)
    return layer, PlainLateral(layer.weight.detach())


PAIRS: dict[str, Callable[[int], tuple[nn.Module, nn.Module]]] = {
    "Additive": lambda _: (Additive(), _Looped(baselines.PlainAdditive())),
    "Divisive": lambda _: (Divisive(), _Looped(baselines.PlainDivisive())),
    "PowerLaw": lambda _: (PowerLaw(), PlainPowerLaw(0.96, 0.75, 0.15)),
    "DelayedNormalization": lambda _: (DelayedNormalization(), PlainDelayed(1.0, 5.0, 0.1, 2.0)),
    "Lateral": _lateral,
    "PooledDivisive": lambda _: (PooledDivisive(), _Looped(PlainPooled())),
    "Normalization": lambda n: (Sequential(Normalization(n)), PlainNormalization(torch.full((n,), 2.0), torch.ones(n))),
}
"""For so many channels, a layer and its rival."""


def untuned(rounds: int, slow_rivals: bool) -> Iterator[list[Result]]:
    for kind, pair in PAIRS.items():
        for name, shape in SHAPES.items():
            torch.manual_seed(0)
            (ours, theirs), tensors = pair(shape[2]), ((0.05 * torch.randn(shape)).requires_grad_(), torch.randn(shape))
            check_agreement("plain torch", theirs(tensors[0]), ours(tensors[0]))
            layers = {OURS: ours, "plain torch": theirs}
            learning = {rival: both_ways(layer, layer, *tensors) for rival, layer in layers.items()}
            yield race(f"{kind}: {name}, forward and backward", learning, min(rounds, 3))
            running = {rival: torch.no_grad()(partial(layer, tensors[0])) for rival, layer in layers.items()}
            yield race(f"{kind}: {name}, forward", running, min(rounds, 3))
