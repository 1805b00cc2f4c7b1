"""Random networks of torch's layers and mechanisms give what a plain loop gives on contiguous frames."""

import copy
import random

import pytest
import torch
from helpers import assert_same, frame_by_frame, with_gradients
from torch import nn

import divnorm as dn


def lateral(channels):
    layer = dn.Lateral(channels)
    nn.init.normal_(layer.weight, std=0.3)
    return layer


NORMS = [
    nn.BatchNorm2d,
    lambda channels: nn.BatchNorm2d(channels).eval(),
    lambda channels: nn.BatchNorm2d(channels, track_running_stats=False).eval(),
    nn.InstanceNorm2d,
    lambda channels: nn.InstanceNorm2d(channels, affine=True, track_running_stats=True),
    lambda channels: nn.GroupNorm(1, channels),
    lambda channels: nn.GroupNorm(channels, channels),
    lambda channels: nn.LayerNorm(SIZE),
    lambda channels: nn.RMSNorm(SIZE),
    lambda channels: nn.LocalResponseNorm(3),
    dn.Normalization,
    lambda channels: Residual(nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels)),
]
MECHANISMS = [
    lambda channels: dn.Additive(),
    lambda channels: dn.Additive(rectify=False),
    lambda channels: dn.Divisive(5, 2, channels=channels),
    lambda channels: dn.PooledDivisive(50, 5),
    lateral,
]
SIZE = 6


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def random_network(rng, channels):
    """Draw a network that may start with any layer, and in which any norm may come before or after a mechanism."""
    layers = []
    for role in rng.sample(["convolution", "convolution", "norm", "norm", "mechanism", "mechanism", "relu"], 5):
        if role == "convolution":
            inputs, channels = channels, rng.choice([1, 3])
            layers.append(nn.Conv2d(inputs, channels, 3, padding=1))
        else:
            layers.append(
                rng.choice({"norm": NORMS, "mechanism": MECHANISMS, "relu": [lambda _: nn.ReLU()]}[role])(channels)
            )
    layers += rng.choice([[], [nn.AvgPool2d(2)], [nn.MaxPool2d(2)], [nn.Flatten()]])
    network = dn.Sequential(*layers).double()
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):  # a norm's starts at zero, which would leave units on the kink of a ReLU
            nn.init.normal_(parameter, std=0.3)
    return network


@pytest.mark.parametrize("seed", range(100))
def test_a_random_network_matches_the_loop(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, time, channels = rng.choice([1, 1, 2]), rng.choice([1, 4]), rng.choice([1, 3])
    network = random_network(rng, channels)
    twin = copy.deepcopy(network)
    if rng.random() < 0.5:
        network.to(memory_format=torch.channels_last)
    frames = torch.randn(batch, time, channels, SIZE, SIZE, dtype=torch.float64)
    if rng.random() < 0.5:
        frames = frames.movedim(2, -1).contiguous().movedim(-1, 2)
    frames.requires_grad_(rng.random() < 0.5 or not list(network.parameters()))

    state, outputs = None, []
    for chunk in frames.split(rng.choice([1, 1, 3, 4]), 1):
        output, state = network.stream(chunk, state)
        outputs.append(output)
    assert_same(
        with_gradients(torch.cat(outputs, 1), frames, *network.parameters()),
        with_gradients(frame_by_frame(twin, frames), frames, *twin.parameters()),
        1e-7,
    )
    assert_same([x.double() for x in network.buffers()], [x.double() for x in twin.buffers()])


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
@pytest.mark.parametrize("inner", ["network", "mechanism", "normalization"])
def test_norms_around_divnorms_layers_get_the_right_gradients_for_one_image(norm, inner):
    before, after, convolution = norm(3).double(), norm(3).double(), nn.Conv2d(3, 3, 1).double()
    network, normalization = dn.Sequential(convolution, dn.Additive(rectify=False)), dn.Normalization(3).double()
    layers = {
        "network": lambda x: network(x[:, None]).flatten(0, 1),
        "mechanism": lambda x: network[1](x.to(memory_format=torch.channels_last)[:, None]).flatten(0, 1),
        "normalization": lambda x: normalization(x.to(memory_format=torch.channels_last)),
    }
    image = torch.randn(1, 3, 40, 40, dtype=torch.float64, requires_grad=True)
    weights, direction = torch.randn_like(image), torch.randn_like(image)

    def loss(x):
        return (after(layers[inner](before(x))) * weights).sum()

    difference = (loss(image + 1e-7 * direction) - loss(image - 1e-7 * direction)) / 2e-7
    gradient = torch.autograd.grad(loss(image), image)[0]
    assert (gradient * direction).sum().item() == pytest.approx(difference.item(), rel=1e-4)


def test_group_norm_learns_behind_a_frozen_convolution():
    network = dn.Sequential(nn.Conv2d(2, 4, 3).requires_grad_(False), nn.GroupNorm(2, 4)).double()
    frames, parameters = torch.randn(2, 3, 2, SIZE, SIZE, dtype=torch.float64), list(network.parameters())
    assert_same(
        with_gradients(network(frames), *parameters), with_gradients(frame_by_frame(network, frames), *parameters)
    )
