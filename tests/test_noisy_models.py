"""A model's own noise biases no index, and leaves the global generators alone."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import divnorm as dn
from divnorm import lab

VECTORS = 0.2 + torch.rand(4, 6, generator=torch.Generator().manual_seed(0))
PROTOCOLS = {
    "duration": lab.duration,
    "repetition": lab.repetition,
    "oddball": lab.oddball,
    "morph": lambda model, images: lab.morph_aftereffect(model, images[:2], images[2:]),
    "discriminability": lambda model, images: lab.discriminability(model, images[:2], images[2:]),
}


class Noise(nn.Module):
    def __init__(self, deviation, gain=1):
        super().__init__()
        self.deviation, self.gain = deviation, gain

    def forward(self, x):
        return 2 + self.gain * x + self.deviation * torch.randn_like(x)


class Spikes(nn.Module):
    def forward(self, x):
        return torch.poisson(20 * x)


def cell(deviation, gain=1):
    return dn.Sequential(Noise(deviation, gain), dn.Additive(0.9, 0.5))


@pytest.mark.parametrize("name", PROTOCOLS)
def test_additive_noise_cancels(name):
    before = torch.get_rng_state()
    noisy, clean = (PROTOCOLS[name](cell(deviation), VECTORS).indices.value for deviation in (0.1, 0))
    np.testing.assert_allclose(noisy, clean, rtol=1e-3, atol=1e-4)
    assert torch.equal(before, torch.get_rng_state())


def test_noise_is_not_taken_for_a_response():
    assert lab.duration(cell(0.1, gain=0), VECTORS).indices.isna().all(axis=None)
    late = dn.Sequential(dn.DelayedNormalization(), Noise(0.1))
    assert lab.alternation(late, VECTORS, "1").responses.lag.item() == 1


def test_a_spiking_cell_has_its_own_noise_in_each_trial_and_for_each_seed():
    spiking, results = dn.Sequential(Noise(0), dn.Additive(0.9, 0.5), Spikes()), []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        results.append(lab.repetition(spiking, torch.ones(16, 400), "2", gaps=[1, 4, 8], settling=100))
    value, low, high = results[0].indices.loc["recovery_time"].iloc[0]
    assert low < value < high
    assert value == pytest.approx(-1 / math.log(0.9 - 0.1 * 0.5), rel=0.15)
    assert results[0].responses.equals(results[1].responses)
    assert not results[0].responses.equals(results[2].responses)


def test_gratings_and_the_audit_leave_the_generator_alone():
    network = dn.Sequential(nn.Conv2d(1, 2, 3), Noise(0.01), dn.Additive(), nn.Flatten(), nn.Linear(72, 4))
    task = dn.stimuli.NoiseTask(dn.stimuli.LabelledImages(np.full((4, 1, 8, 8), 200, np.uint8), np.arange(4)))
    before = torch.get_rng_state()
    lab.contrast_response(lab.Unit(network, "2", 0, (1, 8, 8), settling=4))
    lab.contrast_response(lambda images: Noise(0.1)(images.mean((1, 2))))
    dn.audit(network, task, sequences=2)
    assert torch.equal(before, torch.get_rng_state())
