"""Fits to time courses, from the file to the report."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage

import divnorm as dn
from divnorm._bench import fits
from divnorm.cli import main
from divnorm.data.recordings import read_time_courses
from divnorm.fitting.problem import Problem, builtin_models

T = np.arange(160)
STIMULI = {
    ("duration", "short"): (T >= 10) & (T < 20),
    ("duration", "long"): (T >= 10) & (T < 90),
    ("duration", "faint"): 0.3 * ((T >= 10) & (T < 50)),
    ("repetition", "near"): (T >= 10) & (T < 60) & (abs(T - 35) > 3),
    ("repetition", "far"): (T >= 10) & (T < 100) & (abs(T - 55) > 25),
}
GAINS = {"duration": 2.0, "repetition": 0.5}


def recording(*stack, latency=6, smoothing=0):
    """At 200 Hz."""
    tables = []
    for (experiment, condition), stimulus in STIMULI.items():
        response = dn.Sequential(*stack)(torch.tensor(stimulus, dtype=torch.float64)[None]).detach()[0].numpy()
        response = np.pad(response, (latency, 0))[: len(T)]
        response = ndimage.gaussian_filter1d(response, smoothing) if smoothing else response
        columns = {"time_s": T / 200, "stimulus": 1.0 * stimulus, "response": GAINS[experiment] * response}
        tables.append(pd.DataFrame({"area": "V1", "experiment": experiment, "condition": condition, **columns}))
    return pd.concat(tables, ignore_index=True)


@pytest.fixture
def saved(tmp_path):
    def save(table, **options):
        table.to_csv(tmp_path / "cells.csv", index=False, **options)
        return tmp_path / "cells.csv"

    return save


@pytest.mark.parametrize(
    ("name", "stack"),
    [
        ("additive", [dn.Additive(0.95, 2.5)]),
        ("divisive", [dn.Divisive(1, 0.7, 0.04, learn=["sigma", "alpha"])]),
        ("delayed", [dn.DelayedNormalization(3, 20, 0.15, 1.6)]),
        ("delayed + additive", [dn.DelayedNormalization(3, 8, 0.3, 1.5), dn.Additive(0.98, 1.5)]),
    ],
)
def test_known_parameters_are_recovered(name, stack, saved):
    result = dn.fit_recordings(saved(recording(*stack)), models=["none", name], smoothing_ms=0, starts=4)
    assert result.ranking.index[0] == name
    assert result.ranking.cross_validated_r2.iloc[0] > 0.9999
    truth = [getattr(x, parameter).item() for x in stack for parameter in x.learned]
    fitted = result.parameters.query("model == @name")
    assert fitted.value.tolist() == pytest.approx([*truth, 6, *GAINS.values()], rel=2e-3)
    assert fitted.ms.iloc[-3] == pytest.approx(30, rel=2e-3)


def test_smoothing_is_recovered_and_missing_samples_are_not_zeros(saved):
    table = recording(dn.Additive(0.95, 2.5), smoothing=3)
    table.loc[table.index % 7 == 0, "response"] = np.nan
    table = table.drop(index=range(190, 220)).iloc[:-15].sample(frac=1, random_state=0)
    result = dn.fit_recordings(saved(table), models={"mine": dn.Additive()}, starts=3)
    values = result.parameters.set_index("parameter").value
    assert values[["alpha", "beta", "latency", "smoothing"]].tolist() == pytest.approx([0.95, 2.5, 6, 3], rel=0.015)


def test_a_held_out_condition_has_no_part_in_its_own_prediction(saved):
    table = recording(dn.DelayedNormalization(3, 20))
    spoilt = table.assign(response=table.response.where(table.condition != "far", 1 - table.response))
    clean, other = (
        dn.fit_recordings(saved(x), models="additive", starts=2).curves.query("condition == 'far'")
        for x in (table, spoilt)
    )
    np.testing.assert_allclose(clean.held_out, other.held_out, atol=1e-4)
    assert not np.allclose(clean.fitted, other.fitted, atol=1e-2)


@pytest.mark.parametrize("baseline", [-0.3, 1, 100])
def test_a_baseline_is_refused(baseline, saved):
    table = recording(dn.Additive())
    table.loc[table.experiment == "repetition", "response"] += baseline
    with pytest.raises(
        dn.errors.DataError, match=f"experiment repetition of area V1 is about {baseline}, .* baseline of 0"
    ):
        dn.fit_recordings(saved(table))


@pytest.mark.parametrize("noise", ["spikes", "drift"])
def test_noise_is_not_taken_for_a_baseline(noise, saved):
    rng, time = np.random.default_rng(0), np.arange(400) / 500
    stimulus = 1.0 * (abs(time - 0.3) < 0.1)
    responses = {
        "spikes": rng.poisson(0.6 + stimulus) - 0.6,  # the mean at rest is 0, and the median is not
        "drift": stimulus + 0.3 * np.sin(2 * np.pi * time / 0.45),
    }
    table = pd.DataFrame({"condition": "pulse", "time_s": time, "stimulus": stimulus, "response": responses[noise]})
    assert dn.fit_recordings(saved(table), models=["none"], starts=1).scores.r2.item() > 0.1


def noisy_pulses(offset, deviation):
    """Six pulses with a gain of 1 fill a quarter of the time, so the signal's SD is 0.43 and the limit is 0.14."""
    time = np.tile(np.arange(800) / 1000, 6)
    stimulus = 1.0 * (abs(time - 0.6) < 0.1)
    response = offset + stimulus + np.random.default_rng(0).normal(0, deviation, len(time))
    return pd.DataFrame(
        {"condition": np.arange(6).repeat(800), "time_s": time, "stimulus": stimulus, "response": response}
    )


def test_a_baseline_is_judged_beside_the_signal_and_not_the_noise(saved):
    """An offset of 0.3 would make the gain 1.3."""
    with pytest.raises(dn.errors.DataError, match="baseline of 0"):
        dn.fit_recordings(saved(noisy_pulses(0.3, 1.5)))


@pytest.mark.parametrize(("offset", "deviation", "is_determined"), [(0, 1, True), (0.3, 6, False)])
def test_a_baseline_that_noise_could_hide_is_said_to_be_undetermined(offset, deviation, is_determined, saved):
    result = dn.fit_recordings(saved(noisy_pulses(offset, deviation)), models=["none"], smoothing_ms=0, starts=1)
    assert result.baselines.standard_error.item() == pytest.approx(deviation / 3000**0.5, rel=0.1)
    assert ("do not determine" not in repr(result)) == is_determined
    assert result.plot().axes[0].get_xlabel() == "Cross-validated R²"


def test_the_model_agrees_with_numpy_and_reaches_the_loss_of_scipy():
    data, point = fits.simulated_recording(), np.array([2, 4, -2, 0.3, 3.3])
    problem = Problem(builtin_models(data.step)["delayed"], data, 10)
    np.testing.assert_allclose(
        problem.shapes(torch.tensor(point)[None])[0], fits.plain_shapes(point, data.stimulus, 10), atol=1e-5
    )
    loss = fits.solver.descend(problem, torch.tensor(point)[None], torch.ones(1, 12).double())[1]
    assert loss.item() == pytest.approx(fits.plain_fit(data, 10, point, (-np.inf, np.inf)), rel=1e-5)


def test_a_file_as_spreadsheets_save_it(saved):
    table = recording(dn.Additive())
    expected = read_time_courses(saved(table))["V1"]
    table.loc[200:, ["area", "condition"]] = table.loc[200:, ["area", "condition"]].map(str.lower)
    file = saved(table.rename(columns=str.upper), sep=";", decimal=",")
    file.write_text("Broadband, 2024\r\n\r\n" + file.read_text().replace("\n", "\r\n;;;;;\r\n"), encoding="utf-8-sig")
    for ours, theirs in zip(read_time_courses(file)["V1"], expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.drop(columns="stimulus"), "no header with the columns"),
        (lambda x: pd.concat([x, x.iloc[:1]]), "repeats a time of the condition short"),
        (lambda x: x.drop(index=[9, 10]), "stimulus of the condition short .* is missing at 0.045 s"),
        (lambda x: x.drop(index=range(15)), "short .* starts later than the others"),
        (lambda x: x.assign(area=x.area.where(x.index > 0)), "Line 2 .* has no area"),
        (lambda x: x.assign(time_s=x.time_s.where(x.index != 5)), "Line 7 .* has no time_s"),
        (lambda x: x.assign(time_s=x.time_s.where(x.condition != "far", 1.3 * x.time_s)), "not evenly spaced"),
        (lambda x: x.assign(time_s=x.time_s.where(x.index != 159, 1e9)), "The limits are"),
        (lambda x: x.assign(response=0), "never varies"),
        (lambda x: x.assign(stimulus=-x.stimulus), "is negative"),
    ],
)
def test_a_bad_file_is_explained(spoil, message, saved):
    with pytest.raises(dn.errors.DataError, match=message):
        read_time_courses(saved(spoil(recording(dn.Additive()))))


def test_the_command_keeps_names_as_text(saved, tmp_path, capsys):
    table = recording(dn.Additive()).assign(area="=<script>$x^$</script>/..").replace("far", "@SUM(A1)")
    command = ["fit", "recordings", str(saved(table)), "--starts", "1", "--out", str(tmp_path / "out"), "--models"]
    assert main([*command, "additiv"]) == 1
    assert "Choose from: none, additive" in capsys.readouterr().err
    assert main([*command, "none,Power-Law"]) == 0
    assert "<script>" not in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    curves = pd.read_csv(tmp_path / "out" / "tables" / "curves.csv")
    assert (curves.area[0][:2], curves.condition.iloc[-1], curves.model[0]) == ("'=", "'@SUM(A1)", "power law")
