"""Protocols start adapted to the blank and subtract its response, so that a baseline changes no estimate."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import divnorm as dn
from divnorm import lab
from divnorm.stimuli import Grating, LabelledImages, NoiseTask

CHANNELS = torch.eye(4)
PICTURES = torch.rand(3, 1, 9, 9, generator=torch.Generator().manual_seed(0))
PROTOCOLS = {
    "duration": lab.duration,
    "repetition": lab.repetition,
    "alternation": lab.alternation,
    "oddball": lab.oddball,
    "morph": lambda model, images: lab.morph_aftereffect(model, images[:2], images[1:3]),
    "discriminability": lambda model, images: lab.discriminability(model, images[:2], images[1:3]),
}


def affine(gains, bias):
    layer = nn.Linear(len(gains), len(gains))
    layer.weight.data = torch.diag(torch.tensor(gains))
    layer.bias.data.fill_(bias)
    return layer


def convolution(weight, bias):
    layer = nn.Conv2d(1, 2, 3)
    layer.weight.data.fill_(weight)
    layer.bias.data.fill_(bias)
    return layer


def index(result, name):
    return result.indices.loc[name].value.item()


@pytest.mark.parametrize("weight", [0, 1e-7])
@pytest.mark.parametrize("name", [*PROTOCOLS, "tilt"])
def test_a_network_that_ignores_its_input_has_no_indices(name, weight):
    network = dn.Sequential(convolution(weight, 1), dn.Additive(0.9, 1))
    result = lab.tilt_aftereffect(network, (1, 9, 9)) if name == "tilt" else PROTOCOLS[name](network, PICTURES)
    assert result.indices.isna().all(axis=None)


def test_the_audit_finds_such_a_network_silent():
    task = NoiseTask(LabelledImages(np.full((4, 1, 8, 8), 128, np.uint8), np.arange(4)))
    assert dn.audit(dn.Sequential(convolution(0, 1), dn.Additive(0.9, 1)), task).verdict == "silent"


@pytest.mark.parametrize("name", PROTOCOLS)
def test_offsets_and_signs_of_the_output_change_no_index(name):
    """With these gains and offsets, the mean and the mean magnitude both hide the response."""
    cell, flip = dn.Additive(0.8, 1), affine([1.0, -1.0, 2.0, -2.0], -0.5)
    expected = PROTOCOLS[name](lambda x: cell(x) * flip.weight.diagonal().abs(), CHANNELS).indices
    np.testing.assert_allclose(PROTOCOLS[name](lambda x: flip(cell(x)), CHANNELS).indices, expected, atol=2e-4)


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("alpha", [0.8, 0.995, 0.9995])
def test_a_driven_cell_starts_at_its_steady_state(alpha, streams):
    """Above its threshold the cell is linear, so a step adds the usual course to the steady response."""
    network, rate = dn.Sequential(affine([1.0] * 4, 2), dn.Additive(alpha, 1)), 2 * alpha - 1
    model = network if streams else lambda x: network(x)
    course = lab.duration(model, CHANNELS).responses.sel(duration=32).isel(layer=0, trial=0, time=slice(32))
    np.testing.assert_allclose(4 * course, (1 + rate ** np.arange(32)) / 2, rtol=1e-4)
    recovery = lab.repetition(model, CHANNELS, duration=200, gaps=[0, 10, 100])
    assert not recovery.responses.unsteady.item()
    assert index(recovery, "recovery_time") == pytest.approx(-1 / math.log(rate), rel=2e-3)


@pytest.mark.parametrize("streams", [True, False])
def test_adaptation_behind_a_layer_that_is_silent_in_the_blank_is_awaited(streams):
    """The blank's drive of 1 settles at 1/2, so that the image's first response is 3 - 1/2, less the threshold."""
    network = dn.Sequential(affine([2.0], 1), dn.Additive(0.99, 1), affine([1.0], -1.5), nn.ReLU())
    model = network if streams else lambda x: network(x)
    for settling, first in (None, 1), (0, 1.5), (2000, 1):
        result = lab.duration(model, torch.ones(1, 1), "output", durations=[1], settling=settling)
        assert result.responses.sel(duration=1, time=0).item() == pytest.approx(first, rel=2e-4)


@pytest.mark.parametrize("streams", [True, False])
def test_an_intervention_counts_frames_from_the_end_of_the_blank(streams):
    network, doubled = (dn.Sequential(affine([x] * 4, x), dn.Additive(0.9, 1)) for x in (1.0, 2.0))
    model = network if streams else lambda x: network(x)
    plain = lab.duration(model, CHANNELS, durations=[8]).responses
    with lab.ablate(network, "1", start=5):
        late = lab.duration(model, CHANNELS, durations=[8]).responses
    np.testing.assert_allclose(late, plain.where(plain.time < 5, 0), atol=1e-6)
    with lab.rescale(network, "0", 2):  # from frame 0, so it was always there
        early = lab.duration(model, CHANNELS).responses
    np.testing.assert_allclose(early, lab.duration(doubled, CHANNELS).responses, atol=1e-5)
    with lab.freeze(network):
        assert index(lab.repetition(model, CHANNELS), "suppression") == 0


def test_a_layer_that_never_settles_says_so(monkeypatch):
    oscillating = lab.alternation(dn.Divisive(), CHANNELS, blank=1)
    assert oscillating.responses.unsteady.item()
    assert oscillating.responses.lag.item() == 0
    assert lab.alternation(dn.Additive(0, 1), CHANNELS, blank=0.5).responses.unsteady.item()  # every other frame
    assert "oscillate, drift or are noisy in the blank" in repr(oscillating)
    assert "oscillate" not in repr(lab.alternation(dn.Divisive(), CHANNELS))
    assert lab.alternation(dn.Additive(1 - 2e-5, 1), CHANNELS, blank=0.5).responses.unsteady.item()  # a slow drift
    with pytest.raises(dn.errors.ConvergenceError, match="not finite after"):
        lab.duration(dn.Additive(0.5, -3), CHANNELS, blank=0.5)
    monkeypatch.setattr("divnorm.lab.protocols.settling.MAX_FRAMES", 1000)
    with pytest.raises(dn.errors.ConvergenceError, match="still growing"):
        lab.duration(dn.Additive(0.5, -1), CHANNELS, blank=0.5)


def test_the_audit_names_a_layer_that_diverges_in_the_blank():
    task = NoiseTask(LabelledImages(np.full((4, 1, 8, 8), 128, np.uint8), np.arange(4)))
    network = dn.Sequential(convolution(1, 0), dn.Additive(0.5, -3), nn.ReLU())
    assert dn.audit(network, task, "1").verdict == "diverges"


def test_grating_protocols_subtract_a_spontaneous_rate():
    def cell(images):
        energy = (images - 0.5).square()
        return energy[:, 8:13, 8:13].sum((1, 2)) / (1 + energy.sum((1, 2)))

    plain, offset = (lab.size_tuning(lambda x, rate=rate: cell(x) + rate) for rate in (0, 3))
    assert (plain.blank, offset.blank) == (0, 3)
    np.testing.assert_allclose(lab.suppression_index(offset), lab.suppression_index(plain), atol=1e-4)
    linear = lab.size_tuning(lambda images: images[:, 9:12, 10].sum(1))  # its mean over phases is its baseline
    assert lab.suppression_index(linear).isnull().all()


class Wrapped(nn.Module):
    """It passes no state on, so it cannot stream."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, frames):
        return self.network(frames)


@pytest.mark.parametrize("wrapping", ["sequential", "adapted", "wrapped"])
def test_a_unit_is_read_when_it_answers_after_a_long_blank(wrapping):
    layers, mechanism = [convolution(0.2, 0.1), nn.ReLU()], dn.DelayedNormalization(2, 9, 0.5)
    network = dn.Sequential(*layers, mechanism)
    model, name = {
        "sequential": (network, "2"),
        "adapted": (dn.adapt(nn.Sequential(*layers), mechanism, example=PICTURES[None]), "1"),
        "wrapped": (Wrapped(network), "network.2"),
    }[wrapping]
    frames = torch.cat([torch.full((3, 300, 1, 9, 9), 0.5), PICTURES[:, None].expand(-1, 5, -1, -1, -1)], 1)
    course = network(frames)[:, :, 1, 3, 3].detach()
    for duration in 1, 4:
        unit = lab.Unit(model, name, 1, (1, 9, 9), duration=duration)
        assert unit.lag == 1
        torch.testing.assert_close(unit(PICTURES[:, 0]), course[:, 301 : 301 + duration].mean(1) - course[:, 299])
    assert lab.contrast_response(unit, Grating(9), contrasts=[0]).item() == 0


def test_a_unit_has_no_indices_at_contrasts_too_low_to_rectify_it():
    edge = nn.Conv2d(1, 1, 3)
    edge.weight.data, edge.bias.data = torch.tensor([-0.7, 0, 0.7]).repeat(1, 1, 3, 1), torch.tensor([0.6])
    cell = lab.Unit(nn.Sequential(edge, nn.ReLU()), "1", 0, (1, 15, 15))
    sizes = lab.size_tuning(cell, Grating(15, 0.2), contrasts=(1, 0.1))  # the drive swings by 2 and by 0.2
    assert sizes.blank == pytest.approx(0.6)
    assert not sizes.sel(contrast=0.1).any()
    assert lab.suppression_index(sizes).isnull().values.tolist() == [False, True]


def test_a_plot_says_which_indices_are_undefined():
    network = dn.Sequential(convolution(0, 1), dn.Additive(0.9, 1))
    _, suppression, recovery = lab.repetition(network, PICTURES, iter(["1"]), frame_ms=10).plot().axes
    assert [text.get_text() for text in suppression.texts] == ["undefined"]
    assert (suppression.get_ylabel(), recovery.get_ylabel()) == ("", "ms")
