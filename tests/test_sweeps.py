"""Sweeps: the file, the grid, the cells and what is gathered from them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import divnorm as dn
from divnorm import lab, sweeps
from divnorm.cli import main
from divnorm.errors import DataError, RunError
from divnorm.report.folder import run_folder
from divnorm.stimuli import TASKS, Dataset, LabelledImages, NoiseTask, load_dataset
from divnorm.store.files import digest
from divnorm.sweeps import mechanisms, report
from divnorm.sweeps.cell import initial_network, train_and_score
from divnorm.sweeps.designs import DESIGNS
from divnorm.sweeps.grid import cells_of
from divnorm.sweeps.settings import checked, read_settings
from divnorm.temporal.networks import noise_network

ODD = "=<b>$x$"
TINY = {"dataset": "digits", "epochs": 1, "epoch_size": 64, "batch_size": 32, "test_images": 32}
FILE = f"""
study = "noise-suppression"
mechanism = ["{ODD}", "wild", "none"]
seed = [0, 1, 2]
{chr(10).join(f"{key} = {json.dumps(value)}" for key, value in TINY.items())}

[mechanisms]
"{ODD}" = {{type = "additive", beta = 2}}
wild = {{type = "additive", beta = -1e30}}
"""
WORKING = {"study": "noise-suppression", "mechanism": [ODD, "none"], **TINY}
WORKING["mechanisms"] = {ODD: {"type": "additive", "beta": 2.0}}


def cells(folder=Path(), **settings):
    return cells_of(checked({"study": "noise-suppression", **TINY, **settings}, Path()), folder)


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """A real sweep on two processes, in which one cell fails."""
    home = tmp_path_factory.mktemp("sweep")
    (home / "grid.toml").write_text(FILE.replace("[0, 1, 2]", "0"))
    assert main(["sweep", str(home / "grid.toml"), "--out", str(home / "out"), "--processes", "2"]) == 1
    shutil.copytree(home / "out", home / "first")
    return sweeps.sweep(WORKING, home / "out", processes=1)


@pytest.fixture
def in_process(monkeypatch):
    """The folders of the cells that are run. It spares each test a worker's start, and the figures."""
    ran = []

    def run(_, jobs, *__):
        for job in jobs:
            ran.append(job.folder.path)
            job.request()
            yield job, job.folder.perform(train_and_score, torch.get_num_threads())

    monkeypatch.setattr(sweeps, "run_locally", run)
    monkeypatch.setattr(sweeps.CellFolder, "_capture_output", lambda _: None)
    monkeypatch.setattr(sweeps, "write_sweep_report", lambda *_: None)
    return ran


def test_a_failed_cell_is_listed_with_its_cause_and_stops_no_other(done):
    first = done.folder.with_name("first")
    listed = pd.read_csv(first / "tables" / "cells.csv")
    assert listed.status.tolist() == ["finished", "failed", "finished"]
    assert "the loss is nan, because layer 1" in listed.cause[1]
    assert "Traceback" in (first / listed.folder[1] / "log.txt").read_text(encoding="utf-8")
    assert "wild after 0, seed 0: Training stopped" in (first / "report.html").read_text(encoding="utf-8")
    assert pd.read_csv(first / "tables" / "summary.csv").low.isna().all()


def test_a_grown_grid_runs_only_its_new_cells(done):
    assert done.progress == "6 of 6 cells finished"
    old = list(done.folder.with_name("first").glob("cells/*/result.json"))
    assert len(old) == 2
    for file in old:
        assert (done.folder / "cells" / file.parent.name / file.name).stat().st_mtime_ns == file.stat().st_mtime_ns


def test_a_cell_is_what_a_user_would_train_and_score(done):
    data, row = load_dataset("digits"), done.cells.query("mechanism == @ODD and seed == 1").iloc[0]
    torch.manual_seed(1)
    network = noise_network(dn.Additive(beta=2), (1, 28, 28))
    dn.train(network, NoiseTask(data.train), epochs=1, epoch_size=64, batch_size=32, seed=1, progress=None)
    saved = dn.load(done.folder / row.folder / "model.safetensors")
    torch.testing.assert_close(saved.cpu().state_dict(), network.state_dict(), rtol=0, atol=2e-4)
    own = done.results.query("mechanism == @ODD and seed == 1").set_index(["measure", "condition", "level"]).value
    assert own["accuracy", "noise shift", 2] == 100 * lab.accuracy(saved, NoiseTask(data.test[:32], shift=2), 1)[0]
    assert own["beta", "layer", 0] == saved[1].beta.item()


def test_intervals_are_students_and_gains_are_paired_by_seed(done):
    scores = done.results.query("measure == 'accuracy' and condition == 'contrast' and level == 1")
    own, without = (scores[scores.mechanism == name].value.to_numpy() for name in (ODD, "none"))
    summary = done.summary.query("mechanism == @ODD and level == 1 and condition == 'contrast'").set_index("measure")
    assert (own - without).std() > 0
    assert summary.loc["gain", ["low", "high"]].tolist() == pytest.approx(
        stats.ttest_rel(own, without).confidence_interval()
    )
    assert summary.loc["accuracy", ["mean", "seeds"]].tolist() == pytest.approx([own.mean(), 3])
    assert summary.high["accuracy"] == pytest.approx(stats.ttest_1samp(own, 0).confidence_interval().high)


def test_the_report_is_whole_and_a_name_stays_text(done):
    page = (done.folder / "report.html").read_text(encoding="utf-8")
    assert page.count('src="data:image/png') == len(list(done.folder.glob("figures/*.png"))) == 4
    assert "<b>" not in page
    assert "=&lt;b&gt;$x$ after 0" in page
    assert set(pd.read_csv(done.folder / "tables" / "results.csv").mechanism) == {"none", f"'{ODD}"}


def test_a_smaller_grid_leaves_no_stale_figure(done, tmp_path):
    shutil.copytree(done.folder, tmp_path / "out")
    found = sweeps.sweep(WORKING | {"seed": 7}, tmp_path / "out", run=False)
    assert found.progress == "0 of 2 cells finished, 2 waiting"
    assert not list(tmp_path.glob("out/figures/*"))


def test_what_is_damaged_is_made_again(done, tmp_path, in_process):
    shutil.copytree(done.folder, tmp_path / "out")
    cut, altered, swapped = (tmp_path / "out" / name for name in done.cells.folder[:3])
    (cut / "checkpoints").mkdir()
    for name in "result.json", "model.safetensors", "checkpoints/network.safetensors":
        (cut / name).write_bytes((done.folder / done.cells.folder[0] / "model.safetensors").read_bytes()[:900])
    (altered / "result.json").write_text((altered / "result.json").read_text().replace("null, 0.", "null, 0.9", 1))
    for name in "result.json", "model.safetensors":
        shutil.copy(tmp_path / "out" / done.cells.folder[3] / name, swapped)
    again = sweeps.sweep(WORKING, tmp_path / "out")
    assert in_process == [cut, altered, swapped]
    pd.testing.assert_frame_equal(again.results, done.results, atol=1e-3)


def test_more_test_images_need_no_training_and_more_epochs_do(done, tmp_path, in_process, monkeypatch):
    shutil.copytree(done.folder, tmp_path / "out")
    monkeypatch.setattr(sweeps.cell, "train", None)
    grid = WORKING | {"seed": 0, "mechanism": "none"}
    assert sweeps.sweep(grid | {"test_images": 40}, tmp_path / "out").progress == "1 of 1 cells finished"
    assert len(in_process) == 1
    assert sweeps.sweep_status(grid | {"epochs": 2}, tmp_path / "out").cells.status.tolist() == ["waiting"]


def test_a_result_from_a_newer_divnorm_is_refused(tmp_path):
    (job,) = (cell.job for cell in cells(tmp_path, mechanism="none", seed=0))
    job.folder.path.mkdir(parents=True)
    (job.folder.path / "result.json").write_text('{"format": 2}')
    with pytest.raises(RunError, match="Upgrade"):
        job.result()


@pytest.mark.parametrize("study", [name for name in DESIGNS if name != "noise-suppression"])
def test_every_study_is_scored_and_drawn(study, tmp_path, in_process, monkeypatch):
    grid = {**TINY, "study": study, "mechanism": "divisive", "seed": 0, "epoch_size": 2, "test_images": 4}
    found, pages = sweeps.sweep(grid, tmp_path), []
    scores = found.results.query("measure == 'accuracy'")
    assert {"task", "objects in view"} < set(scores.condition)
    assert found.results.query("measure == 'k'").level.tolist() == list(DESIGNS[study].layers)
    monkeypatch.setattr(report, "write_report", lambda *arguments: pages.extend(arguments[-1]))
    report.write_sweep_report(found, cells(tmp_path, **grid), "")
    assert len(pages[1].plates) == 4


@pytest.mark.parametrize("study", [name for name in DESIGNS if name != "noise-suppression"])
def test_a_studys_score_is_the_labs(study):
    network, images, design = dn.load(f"{study}-divisive"), load_dataset("digits").test[:16], DESIGNS[study]
    expected = lab.accuracy(network, TASKS[design.task](images), seed=2).accuracy
    assert next(design.scores(network, images, 2)) == ("task", None, pytest.approx(expected))
    assert expected > 0


def test_the_grid_has_one_baseline_and_no_repeats():
    found = cells(mechanism=["none", "additive"], layers=[0, [1, 0], [0, 1], "all", [0, 1, 2]], seed=np.arange(2))
    assert [cell.layers for cell in found[::2]] == ["none", "0", "0+1", "0+1+2"]
    assert len({cell.job.folder for cell in found}) == 8


@pytest.mark.parametrize("kind", mechanisms.TYPES)
def test_each_mechanism_goes_after_its_layers_and_leaves_the_weights_alone(kind):
    variant = {"type": kind, **({} if kind == "lateral" else {"per_channel": True})}
    plain, adapted = (
        initial_network(cell.job.identity["training"], load_dataset("digits"))
        for cell in cells(mechanism=["none", "own"], mechanisms={"own": variant}, layers=[[0, 2]], seed=3)
    )
    assert [(n, x.channels) for n, x in enumerate(adapted) if isinstance(x, mechanisms.TYPES[kind])] == [
        (1, 32),
        (7, 32),
    ]
    assert digest({name: adapted.state_dict()[name] for name in plain.state_dict()}) == digest(plain.state_dict())


def test_a_file_from_windows_is_read_and_its_paths_start_beside_it(tmp_path):
    text = 'study = "novel-object"\r\ndata = "my data"\r\n[slurm]\r\ntime = 01:30:00\r\n'
    (tmp_path / "grid.toml").write_bytes(text.encode("utf-8-sig"))
    found = read_settings(tmp_path / "grid.toml")
    assert (found["data"], found["slurm"]) == (str(tmp_path / "my data"), {"time": 90})


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("seeds = [1]", "no key 'seeds'. Did you mean 'seed'?"),
        ("mechanisms = ['none']", "Did you mean 'mechanism'?"),
        ("mechanism = 'Divisve'", "Did you mean 'divisive'?"),
        ("[slurm]\npartion = 'a'", "under [slurm]. Did you mean 'partition'?"),
        ("[slurm]\nseed = 1", "belongs at the top"),
        ("[slurm]\ntime = '4:00'", "HH:MM:SS"),
        ("[slurm]\nmem = 8", "with its unit"),
        ('[slurm]\nqos = "a\\nreboot"', "one line of text"),
        ("[slurm]\nadditional_parameters = {job = 'mine'}", "the sweep decides job-name"),
        ("[slurm]\nadditional_parameters = {cpus-per-task = 4}", "would override cpus_per_task"),
        ("[slurm]\nqos = 'a'\nadditional_parameters = {qos = 'b'}", "would override qos"),
        ("[slurm]\nadditional_parameters = {mail-type = 'ALL', mail_type = 'END'}", "mail-type twice"),
        ("[mechanisms.a]\ntype = 'additive'\nalpah = 0.1", "Did you mean 'alpha'?"),
        ("[mechanisms.a]\ntype = 'additive'\nalpha = 2", "alpha must be"),
        ("[mechanisms.a]\ntype = 'additive'\nper_channel = true\nbeta = [1, 2]", "channels=32"),
        ("[mechanisms.a]\ntype = 'divisive'\nroot = 'no'", "true or false"),
        ("[mechanisms.additive]\nbeta = 2", "built-in name"),
        ("layers = [0, 1]", "Write [[0, 1]] for one network"),
        ("layers = 3", "count from 0 to 2"),
        ("seed = []", "from 1 to 10,000 values"),
        ("seed = true", "whole number"),
        ("learning_rate = nan", "above 0"),
        ("seed = 1, 2", "line 3"),
        ("seed =\xa01", r"'seed =\xa01'"),
        pytest.param(f"seed = {list(range(4000))}", "12,000 cells", id="many cells"),
        pytest.param("#" * 1_000_000, "larger than the limit", id="large file"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_folder(lines, message, tmp_path, capsys):
    (tmp_path / "grid.toml").write_text(f"study = 'noise-suppression'\ndataset = 'digits'\n{lines}", "utf-8")
    assert main(["sweep", str(tmp_path / "grid.toml"), "--out", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [["--status", "--gather"], ["--gather", "--processes", "2"], ["--detach"]])
def test_a_flag_that_would_have_no_effect_is_refused(flags, tmp_path, capsys):
    (tmp_path / "grid.toml").write_text(FILE)
    assert main(["sweep", str(tmp_path / "grid.toml"), "--out", str(tmp_path / "out"), *flags]) == 1
    assert "divnorm: " in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_sweep_is_inspected_and_gathered_without_its_data_set(has_folder, tmp_path, monkeypatch, in_process):
    def elsewhere(name, folder, download):
        images = LabelledImages(np.zeros((10_000, 1, 1, 1), np.uint8), np.zeros(10_000, int))
        return Dataset(name, (), images, images)

    monkeypatch.setenv("DIVNORM_DATA", str(tmp_path / "empty"))
    monkeypatch.setattr("pooch.Pooch.fetch", lambda *_, **__: pytest.fail("a download was started"))
    grid, out = {"study": "noise-suppression", "mechanism": "none", "seed": [0, 1]}, tmp_path / "out"
    assert sweeps.sweep_status(grid, out).progress == "0 of 2 cells finished, 2 waiting"
    assert not list(tmp_path.iterdir())
    if has_folder:
        grid["data"] = str(tmp_path / "on the cluster")
        with pytest.raises(DataError, match="is not a folder"):
            sweeps.sweep_status(grid, out)

    with monkeypatch.context() as patch, run_folder(out, {"sweep": 1}):
        patch.setattr("divnorm.sweeps.grid.load_dataset", elsewhere)
        job = cells_of(checked(grid, Path()), out)[0].job
        job.request()
        result = {"scores": [["task", None, 0.25]], "parameters": [], "history": [[], [], []]}
        job.folder.perform(lambda *_: result | {"device": "cpu", "version": "0"}, torch.get_num_threads())
    for found in sweeps.sweep_status(grid, out), sweeps.sweep(grid, out, run=False):
        assert (found.cells.status.tolist(), found.results.value.tolist()) == (["finished", "waiting"], [25])
