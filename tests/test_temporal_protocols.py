"""The temporal protocols, against closed forms."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import divnorm as dn
from divnorm import lab
from divnorm.stimuli import Grating

ALPHA, BETA = 0.8, 1.0
RATE = ALPHA - (1 - ALPHA) * BETA  # at which a held response settles
CHANNELS = torch.eye(8)  # each image drives one unit


def layer():
    return dn.Additive(ALPHA, BETA)


def held(frames):
    return (1 + BETA * RATE ** np.arange(frames)) / (1 + BETA)


def index(result, name):
    return result.indices.loc[name].value.item()


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=30), min_size=1, max_size=6))
def test_shared_beginnings_change_no_response(scripts):
    images, model = torch.rand(2, 3, 4), dn.Sequential(nn.Linear(4, 4), layer())
    for streaming in model, lambda x: model(x).numpy():
        for script, shown in zip(scripts, lab.present(streaming, images, scripts, "output", None), strict=True):
            torch.testing.assert_close(shown["output"], model(images[:, script]))


def test_shared_beginnings_are_computed_once():
    model, frames = dn.Sequential(layer()), []
    model[0].register_forward_pre_hook(lambda _, inputs: frames.append(inputs[0].shape[1]))
    lab.present(model, torch.rand(1, 4, 2), [[0] * 50 + [test] for test in (1, 2, 3)], None)
    assert sum(frames) == 53


def test_duration():
    result, lengths = lab.duration(layer(), CHANNELS), [1, 2, 4, 8, 16, 32]
    np.testing.assert_allclose(result.curve.value[0], held(32), rtol=1e-5)
    slope = np.polyfit(np.log(lengths), np.log([held(x).sum() for x in lengths]), 1)[0]
    assert [index(result, x) for x in result.definitions] == pytest.approx([slope, 0.5, 0], abs=1e-5)


def test_a_delayed_linear_model_sums_linearly_and_is_not_suppressed():
    def model(x):
        return x + x.roll(3, 1) * (torch.arange(x.shape[1]) >= 3)[:, None]

    assert index(lab.duration(model, CHANNELS), "summation_exponent") == pytest.approx(1)
    assert index(lab.repetition(model, CHANNELS, subtract_first=True), "suppression") == pytest.approx(0, abs=1e-6)


def test_a_late_layer_is_read_later():
    def late(x):
        return layer()(torch.cat([0 * x[:, :1].expand(-1, 3, -1), x], 1))[:, :-3]

    for protocol in lab.oddball, lambda model, x: lab.morph_aftereffect(model, x[:2], x[2:4]):
        np.testing.assert_allclose(protocol(late, CHANNELS).responses, protocol(layer(), CHANNELS).responses, atol=1e-6)


def test_recovery_in_milliseconds():
    result = lab.repetition(layer(), CHANNELS, duration=500, gaps=[0, 19, 40, 80, 160], frame_ms=10)
    assert result.responses.gap.values.tolist() == [0, 20, 40, 80, 160]
    assert index(result, "recovery_time") == pytest.approx(-10 / math.log(ALPHA), rel=1e-3)
    assert index(lab.repetition(layer(), CHANNELS, gaps=[0, 1]), "recovery_time") == pytest.approx(
        -1 / math.log(ALPHA), rel=1e-3
    )


def test_alternation_and_its_interval():
    result = lab.alternation(layer(), CHANNELS, duration=1, gap=2)
    repeated = 1 - BETA * (1 - ALPHA) * ALPHA**2
    assert index(result, "repetition_index") == pytest.approx((1 - repeated) / (1 + repeated))
    # For a mean, the jackknife is Student's interval.
    responses = lab.alternation(layer(), torch.rand(6, 5), duration=1).responses.isel(condition=0, time=0, drop=True)
    mean = lab.Measurement("", responses, lambda x: x, {"mean": lambda x: x}).indices.iloc[0]
    assert (mean.low, mean.high) == pytest.approx(stats.ttest_1samp(responses.values[0], 0).confidence_interval())


def test_the_oddball_control_tells_adaptation_from_deviance_detection():
    separate = lab.oddball(layer(), CHANNELS)
    assert index(separate, "ssa_index") == pytest.approx(index(separate, "repetition_suppression"))
    assert index(separate, "ssa_index") > 0.1
    assert index(separate, "deviance_detection") == pytest.approx(0, abs=1e-6)
    # A second layer that all images share is spared by an adapted standard, and tired by the control's variety.
    pool = nn.Linear(8, 1, bias=False)
    nn.init.ones_(pool.weight)
    assert index(lab.oddball(dn.Sequential(layer(), pool, layer()), CHANNELS, "2"), "deviance_detection") > 0.03


def test_the_morph_aftereffect_of_two_channels():
    """The adapter takes `lost` from its own channel, and the reader goes by direction."""
    lost = BETA * (1 - ALPHA) * ALPHA
    result = lab.morph_aftereffect(layer(), CHANNELS[:2], CHANNELS[2:4], adaptation=1, duration=1)
    assert index(result, "repulsion") == pytest.approx(0.5 / (1 - lost) - 0.5, abs=5e-3)
    # Both channels lose half as much to the even blend, and the angles between blends widen.
    angle = [math.atan2(0.6 - x, 0.4 - x) - math.pi / 4 for x in (lost / 2, 0)]
    result = lab.discriminability(layer(), CHANNELS[:2], CHANNELS[2:4], adaptation=1, duration=1)
    assert index(result, "enhancement") == pytest.approx(math.sin(angle[0]) / math.sin(angle[1]) - 1, rel=1e-4)


def oriented_filters():
    bank, angles = nn.Conv2d(1, 48, 15, bias=False), range(0, 180, 15)
    shapes = [Grating(15, 0.2, angle, 1, phase, 11).modulation() for angle in angles for phase in (0, 90, 180, 270)]
    bank.weight.data = torch.stack([x - x.mean() for x in shapes])[:, None].float()
    return bank


@pytest.mark.parametrize(("beta", "sign"), [(1, 1), (0, 0), (-0.5, -1)])
def test_the_tilt_aftereffect_repels_with_suppression_and_attracts_with_facilitation(beta, sign):
    result = lab.tilt_aftereffect(dn.Sequential(oriented_filters(), dn.Additive(0.9, beta)), (1, 15, 15), frequency=0.2)
    assert np.sign(round(index(result, "repulsion"), 1)) == sign
    assert result.plot().axes[0].get_xlabel() == "Tilt (degrees)"


def test_a_cnn_unit_is_measured_at_its_preferred_grating():
    cnn = nn.Sequential(oriented_filters(), nn.ReLU(), nn.AvgPool2d(1, 4))
    unit = lab.Unit(cnn, "2", 4 * 4, (1, 41, 45), position=(1, 6))
    assert unit.centre == pytest.approx([7 + 4, 7 + 24], abs=0.5)
    assert (unit.preferred.orientation, unit.preferred.frequency) == pytest.approx((60, 0.2), rel=0.13)
    responses = lab.contrast_response(unit, contrasts=(0.25, 0.5)).values
    assert responses[1] == pytest.approx(2 * responses[0], rel=1e-3)
    assert lab.suppression_index(lab.size_tuning(unit)).max() < 0.05


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lab.repetition(layer(), CHANNELS, duration=0.5), "give `frame_ms`"),
        (lambda: lab.repetition(layer(), CHANNELS, duration=3, frame_ms=10), "0.3 frames"),
        (lambda: lab.duration(layer(), CHANNELS, durations=[10, 12], frame_ms=10), "differ by at least a frame"),
        (lambda: lab.oddball(layer(), CHANNELS[:2]), "at least 3 different images"),
        (lambda: lab.duration(lambda x: x[:, 0], CHANNELS), r"must give \[batch, time"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
