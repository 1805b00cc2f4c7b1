"""An index has its true value, or is undefined. Input that a protocol cannot use is refused."""

import math
import pickle

import numpy as np
import pytest
import torch
import xarray as xr
from matplotlib.figure import Figure
from scipy import signal
from torch import nn

import divnorm as dn
from divnorm import lab
from divnorm.lab.protocols.indices import recovery_time
from divnorm.stimuli import Batch, Grating, display

CHANNELS = torch.eye(3)
CONTRASTS = np.array([0, *np.geomspace(0.002, 1, 28)])


def index(result, name):
    return result.indices.loc[name].value.item()


def linear_filter(numerator, denominator):
    return lambda x: signal.lfilter(numerator, denominator, x.numpy(), axis=1)


def curve(axis, levels, values):
    return xr.DataArray(np.array(values, float), {axis: np.array(levels)}, [axis])


def naka_rushton(contrasts, c50):
    return curve("contrast", contrasts, 5 + 20 * contrasts**2 / (contrasts**2 + c50**2))


@pytest.mark.parametrize(
    "gaps", [[0, 100, 400], [20, 70, 270, 530], [130, 270, 530, 1000], [10, 20, 40], [50, 1500], [20, 60, 5000]]
)
def test_the_recovery_time_is_the_time_constant_at_any_gaps(gaps):
    cell = dn.Additive(math.exp(-10 / 200), 1)
    result = lab.repetition(cell, CHANNELS, duration=130, gaps=gaps, frame_ms=10)
    assert index(result, "recovery_time") == pytest.approx(200, rel=1e-3)


def test_the_interval_of_a_time_is_positive():
    cell = dn.Additive([0.5, 0.9, 0.98], 1, channels=3)
    value, low, high = lab.repetition(cell, CHANNELS, gaps=range(0, 100, 2)).indices.loc["recovery_time"].iloc[0]
    assert 0 < low < value < high
    assert high > 2 * value  # so an interval of this width about the value would include 0
    assert low * high == pytest.approx(value**2)


@pytest.mark.parametrize(
    ("effects", "expected"),
    [
        ([0, 0, 0, 0], math.nan),
        ([0.5, 0, 0, 0], math.nan),  # it ends somewhere between two gaps
        ([0.5, 0.5, 0.5, 0.5], math.inf),
        ([0.2, 0.3, 0.4, 0.5], math.inf),
        ([0.5, 0.3, 0.29, 0.285], math.inf),  # no exponential tells when this would get there
        ([0.1, 0.5, 0.5 / math.e**2, 0.01], 5),  # from its largest
        (-0.5 * np.exp(-np.arange(4) / 2), 20),  # facilitation
    ],
)
def test_a_recovery_that_is_not_a_plain_decay(effects, expected):
    assert recovery_time([10, 20, 30, 40], 1 - np.array(effects)) == pytest.approx(expected, nan_ok=True)


def test_a_slow_linear_filter_sums_linearly_and_has_not_peaked():
    result = lab.duration(linear_filter([0.05], [1, -0.95]), CHANNELS)
    assert index(result, "summation_exponent") == pytest.approx(1, abs=2e-3)
    assert math.isnan(index(result, "time_to_peak"))
    assert math.isnan(index(lab.duration(linear_filter([1], [1, -1]), CHANNELS), "summation_exponent"))  # never ends


def test_a_linear_filter_with_an_undershoot_is_not_suppressed():
    result = lab.repetition(linear_filter([1, 0, 0, -0.3, -0.3], [1]), CHANNELS, subtract_first=True)
    assert index(result, "suppression") == pytest.approx(0, abs=1e-6)


def test_a_lag_is_found_although_the_first_image_is_blank():
    images = torch.cat([torch.zeros(1, 3), CHANNELS])
    assert lab.alternation(linear_filter([0, 0, 1], [1]), images).responses.lag.item() == 2


def test_blends_that_differ_only_in_strength_cannot_be_told_apart():
    images = torch.rand(2, 5) + 0.1
    for protocol in lab.morph_aftereffect, lab.discriminability:
        assert protocol(dn.Additive(0.9, 0), images, 3 * images).indices.isna().all(axis=None)


def test_c50_of_a_saturating_curve_with_a_baseline():
    assert lab.c50(naka_rushton(CONTRASTS, 0.05)).item() == pytest.approx(0.05, rel=0.01)
    assert lab.c50(naka_rushton(CONTRASTS[1:], 0.05)).item() == pytest.approx(0.05, rel=0.01)


def test_c50_from_a_protocol_needs_no_contrast_of_zero():
    def cell(images):
        energy = 8 * (images - 0.5).square().mean((1, 2))
        return 5 + energy / (0.05**2 + energy)

    responses = lab.contrast_response(cell, Grating(20), contrasts=np.geomspace(0.035, 1, 20))
    assert lab.c50(responses).item() == pytest.approx(0.05, rel=0.01)


@pytest.mark.parametrize(
    "responses",
    [
        curve("contrast", [0, 0.1, 0.2, 0.5, 1], [1, 1, 1 + 1e-7, 1 + 1e-7, 1 + 1e-7]),
        curve("contrast", CONTRASTS, CONTRASTS),
        curve("contrast", CONTRASTS, 1 - CONTRASTS),
        curve("contrast", [0, 0.1, 0.2, 0.3, 0.5, 1], [0, 0.1, 0.9, 0.1, 1, 1]),
        curve("contrast", [0, 0.1, 0.2, 0.5, 1], [0, 0.1, np.nan, 1, 1]),
        naka_rushton(CONTRASTS, 2),
        naka_rushton(CONTRASTS, 0.001),
        naka_rushton(CONTRASTS[-10:], 0.05),
    ],
    ids=["flat", "linear", "falling", "rising twice", "missing", "above the range", "below it", "no baseline"],
)
def test_c50_is_undefined(responses):
    assert math.isnan(lab.c50(responses).item())


@pytest.mark.parametrize(
    ("values", "suppression", "field"),
    [
        ([1, 4, 3, 2], 0.5, 4),
        ([1, 3, 3.9, 4], 0, 6),
        ([1, 2, 3, 4], 0, math.nan),
        ([4, 3, 2, 1], 0.75, math.nan),
        ([4, 4, 4, 4], 0, math.nan),
        ([-1, 1e-9, -3, -4], math.nan, math.nan),
        ([1, math.inf, 3, 2], math.nan, math.nan),
    ],
)
def test_the_indices_of_size_tuning(values, suppression, field):
    responses = curve("diameter", [2, 4, 6, 8], values)
    measured = lab.suppression_index(responses).item(), lab.summation_field(responses).item()
    assert measured == pytest.approx((suppression, field), nan_ok=True)


@pytest.mark.parametrize("protocol", [lab.size_tuning, lab.surround_orientation, lab.contrast_response])
def test_several_units_are_measured_at_once(protocol):
    def cells(images):
        return torch.stack([images.std((1, 2)), images.amax((1, 2)), images.amin((1, 2))], 1)

    both = protocol(cells, unit=[2, 0])
    assert both.dims[0] == "unit"
    for unit in 2, 0:
        np.testing.assert_allclose(both.sel(unit=unit), protocol(cells, unit=unit), atol=1e-12)


def test_arrays_and_the_default_dtype_change_nothing():
    network, images = dn.Sequential(nn.Conv2d(1, 2, 3), dn.Additive(0.9, 1)), torch.rand(3, 1, 12, 12)
    network[0].bias.data.fill_(1)

    def measure(images):
        results = lab.oddball(network, images), lab.tilt_aftereffect(network, (1, 12, 12), orientations=[0, 90])
        unit = lab.Unit(network, "1", 0, (1, 12, 12))
        return [*(x.responses.values for x in results), unit.centre, unit(images[:, 0])]

    expected = measure(images)
    torch.set_default_dtype(torch.float64)
    try:
        measured = measure(images.flip(0).numpy()[::-1])
    finally:
        torch.set_default_dtype(torch.float32)
    for ours, theirs in zip(measured, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_model_that_works_in_place_leaves_the_images_alone():
    network, images = dn.Sequential(nn.ReLU(inplace=True), dn.Additive()), torch.randn(3, 3, 4)
    before = images.clone()
    lab.subtraction_weight(network, images)
    lab.duration(network, images, blank=images[0])
    assert torch.equal(images, before)


def test_a_figure_shows_itself_in_a_notebook():
    """IPython asks an object for its picture by this method."""
    assert lab.alternation(dn.Additive(), CHANNELS).plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("protocol", "arguments"),
    [
        *((protocol, [CHANNELS]) for protocol in (lab.duration, lab.repetition, lab.alternation, lab.oddball)),
        *((protocol, [CHANNELS[:2], CHANNELS[1:]]) for protocol in (lab.morph_aftereffect, lab.discriminability)),
        (lab.tilt_aftereffect, [(9, 9)]),
    ],
)
def test_a_measurement_can_be_pickled(protocol, arguments):
    result = protocol(dn.Additive(0.8, 1), *arguments, settling=0)
    assert pickle.loads(pickle.dumps(result)).indices.equals(result.indices)


def test_results_draw_into_the_axes_that_they_are_given():
    figure = Figure()
    curve, repetition_index, bar = figure.subplots(1, 3)
    assert lab.alternation(dn.Additive(), CHANNELS).plot([curve, repetition_index]) is figure
    assert lab.Accuracy.of(3, 4).plot(bar) is figure
    assert curve.get_ylabel() == "Repeated over alternated response"
    assert repetition_index.get_ylim()[0] < 0  # Trials that agree but for rounding do not magnify the axis.
    assert bar.patches[0].get_width() == 0.75


@pytest.mark.parametrize(("rise", "is_determined"), [(0.5, True), (0.02, False)])
def test_a_weak_poisson_response_has_its_true_size_or_is_said_to_be_undetermined(rise, is_determined):
    """Half of the units rise by this much from a rate of 2 and half fall, so the signed mean is the rise."""
    signs = torch.tensor([1.0, -1.0]).repeat(100)
    torch.manual_seed(0)
    result = lab.duration(
        lambda x: torch.poisson(2 + signs * x), torch.full((4, 200), rise), durations=[64], tail=0, settling=0
    )
    assert ("not determined" not in repr(result)) == (result.responses.shrinkage.item() <= 0.02) == is_determined
    if is_determined:
        assert result.responses.sel(duration=64).mean().item() == pytest.approx(rise, rel=0.05)


def mean_cell(images):
    return images.mean((1, 2))


def unit(**options):
    return lab.Unit(nn.Sequential(nn.Conv2d(1, 2, 3)), "0", 0, (1, 9, 9), **options)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.Tanh()

    def forward(self, images):
        return self.act(self.act(images))


BYTES = torch.zeros(3, 3, 4, dtype=torch.uint8)
MISTAKES = {
    "would alias": [lambda: Grating(frequency=2), lambda: Grating(frequency=0.5), lambda: Grating(frequency=-0.7)],
    "cycles per pixel": [lambda: lab.tilt_aftereffect(dn.Additive(), (1, 6, 6))],
    "whole number": [lambda: Grating(0.25), lambda: Grating(20.5), lambda: unit(duration=1.5)],
    "contrast must be from 0 to 1": [lambda: Grating(contrast=50), lambda: Grating(contrast=-0.1)],
    "must be finite": [lambda: Grating(orientation=math.nan), lambda: lab.duration(dn.Additive(), CHANNELS / 0)],
    "that of its hole": [lambda: Grating(diameter=-3), lambda: Grating(diameter=5, hole=9)],
    "of the same size": [display, lambda: display(Grating(9), Grating(11))],
    "wider than the image": [lambda: lab.size_tuning(mean_cell, diameters=[10, 40])],
    "at least one contrast": [lambda: lab.contrast_response(mean_cell, contrasts=[])],
    "has units 0 to 0": [lambda: lab.contrast_response(mean_cell, unit=[0, 1])],
    "number of a column": [lambda: lab.contrast_response(mean_cell, unit=0.5)],
    "must be a Grating": [lambda: lab.contrast_response(mean_cell, [0.1, 0.5])],
    "takes sequences": [lambda: lab.contrast_response(dn.Sequential(nn.Flatten(0), dn.Additive()))],
    "mid-grey is not finite": [lambda: lab.contrast_response(lambda x: 1 / x.std((1, 2)))],
    "without repeats": [lambda: lab.c50(xr.DataArray([0, 1, 2, 2], dims="contrast"))],
    "not in the map": [lambda: unit(position=[1]), lambda: unit(position=[1, 7])],
    "runs at 2 places": [lambda: lab.Unit(Twice(), "act", 0, (1, 9, 9))],
    "that fit frames": [lambda: unit()(torch.rand(1, 21, 21))],
    "Make a new Unit": [lambda: setattr(unit(), "channel", 1)],
    "image numbers from 0 to 2": [lambda: lab.present(dn.Additive(), BYTES / 255, [[0, -1]], None)],
    "adapter, blank and test": [lambda: lab.subtraction_weight(dn.Additive(), torch.rand(1, 4, 2))],
    "Divide 8-bit images by 255": [
        lambda: lab.duration(dn.Additive(), BYTES),
        lambda: lab.morph_aftereffect(dn.Additive(), BYTES / 255, BYTES),
        lambda: lab.subtraction_weight(dn.Additive(), BYTES),
        lambda: unit()(BYTES),
    ],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_refused(message):
    for call in MISTAKES[message]:
        with pytest.raises((ValueError, TypeError, AttributeError), match=message):
            call()


def test_integer_frames_reach_a_model_as_they_are():
    model, tokens = dn.Sequential(nn.Embedding(5, 3)), torch.tensor([[1, 4]])
    torch.testing.assert_close(lab.answers(model, Batch(tokens, torch.zeros(1))), model[0].weight[4:])
