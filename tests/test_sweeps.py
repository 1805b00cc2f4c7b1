"""Sweeps: the file, the grid, the cells and what is gathered from them."""

import importlib
import json
import pickle
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats

import divnorm as dn
from divnorm import lab, sweeps
from divnorm.cli import main
from divnorm.errors import DataError, RunError
from divnorm.report.folder import run_folder
from divnorm.stimuli import TASKS, Dataset, LabelledImages, NoiseTask, load_dataset
from divnorm.store.files import digest
from divnorm.studies.recipes import RECIPES
from divnorm.sweeps import figures, report
from divnorm.sweeps.cells import cell_recipe, plan_cells
from divnorm.sweeps.config import load_config
from divnorm.temporal.networks import noise_network
from divnorm.temporal.registry import MECHANISMS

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


MECHANISM = """
from typing import NamedTuple
import torch
import divnorm as dn

DECAY = 0.5

def decayed(trace):
    return DECAY * trace

class Fatigue(dn.Mechanism):
    class State(NamedTuple):
        trace: torch.Tensor

    def __init__(self, gain=200.0, **options):
        super().__init__(gain=gain, **options)

    def step(self, drive, state, p):
        response = drive / (1 + p.gain.abs() * state.trace)
        return response, self.State(decayed(state.trace) + response)
"""


def fatigue(old="", new=""):
    """Define the mechanism as a notebook's cell would, with one edit."""
    assert old in MECHANISM
    exec(MECHANISM.replace(old, new), notebook := {"__name__": "__main__"})
    return notebook["Fatigue"]


def cells(folder=Path(), **settings):
    return plan_cells(load_config({"study": "noise-suppression", **TINY, **settings}), folder)


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """Run a real sweep on two processes, in which one cell fails."""
    home = tmp_path_factory.mktemp("sweep")
    (home / "grid.toml").write_text(FILE.replace("[0, 1, 2]", "0"))
    assert main(["sweep", str(home / "grid.toml"), "--out", str(home / "out"), "--processes", "2"]) == 1
    shutil.copytree(home / "out", home / "first")
    with pytest.MonkeyPatch.context() as patch:
        run_in_this_process(patch)
        return dn.sweep(WORKING, home / "out")


def run_in_this_process(patch):
    """Spare sweeps the start of a worker, and return a list that gets the folder of each cell that is run."""
    folders = []

    def run(jobs, *_):
        for job in jobs:
            folders.append(job.folder.path)
            job.write_request()
            yield job, job.run(torch.get_num_threads())

    patch.setattr(sweeps, "run_locally", run)
    patch.setattr("divnorm.sweeps.jobs._redirect_output", lambda _: None)
    return folders


@pytest.fixture
def in_process(monkeypatch):
    """Run cells in this process and draw no figures. The value lists the folders of the cells that are run."""
    monkeypatch.setattr(sweeps, "write_sweep_report", lambda *_: None)
    return run_in_this_process(monkeypatch)


def test_a_failed_cell_is_listed_with_its_cause_and_stops_no_other(done):
    first = done.folder.with_name("first")
    table = pd.read_csv(first / "tables" / "cells.csv")
    assert table.status.tolist() == ["finished", "failed", "finished"]
    assert "the loss is nan, because layer 1" in table.cause[1]
    assert "Traceback" in (first / table.folder[1] / "log.txt").read_text(encoding="utf-8")
    assert "wild after conv 0, seed 0: Training stopped" in (first / "report.html").read_text(encoding="utf-8")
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
    values = done.results.query("mechanism == @ODD and seed == 1").set_index(["measure", "condition", "level"]).value
    assert values["accuracy", "noise shift", 2] == 100 * lab.accuracy(saved, NoiseTask(data.test[:32], shift=2), 1)[0]
    assert values["beta", "layer", 0] == saved[1].beta.item()


def test_intervals_are_students_and_gains_are_paired_by_seed(done):
    scores = done.results.query("measure == 'accuracy' and condition == 'contrast' and level == 1")
    adapting, without = (scores[scores.mechanism == name].value.to_numpy() for name in (ODD, "none"))
    summary = done.summary.query("mechanism == @ODD and level == 1 and condition == 'contrast'").set_index("measure")
    assert (adapting - without).std() > 0
    assert summary.loc["gain", ["low", "high"]].tolist() == pytest.approx(
        stats.ttest_rel(adapting, without).confidence_interval()
    )
    assert summary.loc["accuracy", ["mean", "seeds"]].tolist() == pytest.approx([adapting.mean(), 3])
    assert summary.high["accuracy"] == pytest.approx(stats.ttest_1samp(adapting, 0).confidence_interval().high)


def test_the_report_is_whole_and_a_name_stays_text(done):
    page = (done.folder / "report.html").read_text(encoding="utf-8")
    assert page.count('src="data:image/png') == len(list(done.folder.glob("figures/*.png"))) == 4
    assert "<b>" not in page
    assert "=&lt;b&gt;$x$ after conv 0" in page
    assert set(pd.read_csv(done.folder / "tables" / "results.csv").mechanism) == {"none", f"'{ODD}"}


def test_a_smaller_grid_leaves_no_stale_figure(done, tmp_path):
    shutil.copytree(done.folder, tmp_path / "out")
    result = dn.sweep(WORKING | {"seed": 7}, tmp_path / "out", run=False)
    assert result.progress == "0 of 2 cells finished, 2 waiting"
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
    again = dn.sweep(WORKING, tmp_path / "out")
    assert in_process == [cut, altered, swapped]
    pd.testing.assert_frame_equal(again.results, done.results, atol=1e-3)


def test_more_test_images_need_no_training_and_more_epochs_do(done, tmp_path, in_process, monkeypatch):
    shutil.copytree(done.folder, tmp_path / "out")
    monkeypatch.setattr("divnorm.studies.recipes.train", None)
    grid = WORKING | {"seed": 0, "mechanism": "none"}
    assert dn.sweep(grid | {"test_images": 40}, tmp_path / "out").progress == "1 of 1 cells finished"
    assert len(in_process) == 1
    assert sweeps.sweep_status(grid | {"epochs": 2}, tmp_path / "out").cells.status.tolist() == ["waiting"]


def test_a_result_from_a_newer_divnorm_is_refused(tmp_path):
    (job,) = (cell.job for cell in cells(tmp_path, mechanism="none", seed=0))
    job.folder.path.mkdir(parents=True)
    (job.folder.path / "result.json").write_text('{"format": 2}')
    with pytest.raises(RunError, match="Upgrade"):
        job.result()


@pytest.mark.parametrize("study", [name for name in RECIPES if name != "noise-suppression"])
def test_every_study_is_scored_and_drawn(study, tmp_path, in_process, monkeypatch):
    grid = {**TINY, "study": study, "mechanism": "divisive", "seed": 0, "epoch_size": 2, "test_images": 4}
    result, pages = dn.sweep(grid, tmp_path), []
    scores = result.results.query("measure == 'accuracy'")
    assert {"task", "objects in view"} < set(scores.condition)
    assert result.results.query("measure == 'k'").level.tolist() == list(RECIPES[study].layers)
    monkeypatch.setattr(report, "write_report", lambda *arguments: pages.extend(arguments[-1]))
    report.write_sweep_report(result, cells(tmp_path, **grid), "")
    assert len(pages[0].figures) == 4


@pytest.mark.parametrize("study", [name for name in RECIPES if name != "noise-suppression"])
def test_a_studys_score_is_the_labs(study):
    network, images, recipe = dn.load(f"{study}-divisive"), load_dataset("digits").test[:16], RECIPES[study]
    expected = lab.accuracy(network, TASKS[recipe.task](images), seed=2).accuracy
    assert next(recipe.evaluate(network, images, 2)) == ("task", None, pytest.approx(expected))
    assert expected > 0


def test_the_grid_has_one_baseline_and_no_repeats():
    planned = cells(mechanism=["none", "additive"], layers=[0, [1, 0], [0, 1], "all", [0, 1, 2]], seed=np.arange(2))
    assert [cell.layers for cell in planned[::2]] == ["none", "0", "0+1", "0+1+2"]
    assert len({cell.job.folder for cell in planned}) == 8


@pytest.mark.parametrize("name", MECHANISMS)
def test_each_mechanism_goes_after_its_layers_and_leaves_the_weights_alone(name):
    variant = {"type": name, **({} if name == "lateral" else {"per_channel": True})}
    plain, adapted = (
        cell_recipe(cell.job.identity["training"]).build(load_dataset("digits").train, cell.swept.factory, 3)
        for cell in cells(mechanism=["none", "own"], mechanisms={"own": variant}, layers=[[0, 2]], seed=3)
    )
    assert [(n, x.channels) for n, x in enumerate(adapted) if isinstance(x, MECHANISMS[name])] == [
        (1, 32),
        (7, 32),
    ]
    assert digest({key: adapted.state_dict()[key] for key in plain.state_dict()}) == digest(plain.state_dict())


def test_cells_have_the_folders_that_release_0_3_gave_them():
    variants = {
        "a": {"type": "divisive", "k": 1, "exponent": 2, "delay": 1, "root": False, "learn": ["sigma", "k", "k"]},
        "b": {"type": "pooled-divisive", "space": "all", "features": 3, "exponent": 2.0, "learn": "k"},
        "c": {"type": "power-law", "alphas": (0.5, 1), "beta": np.float32(0.5)},
        "d": {"type": "power-law", "traces": 3.0, "learn": False, "per_channel": True},
        "e": {"type": "lateral"},
    }
    planned = cells(mechanisms=variants, layers=[[2, 0]], seed=np.int64(4), epoch_size=6e4, learning_rate=1)
    digests = "d7925360cc 908fae94de 55bb878092 f4ca5cac5d 640d990ae1 7b9f3eb9ba d5d99f6e59 e6f3192893"
    assert " ".join(cell.job.folder.path.name[-10:] for cell in planned) == digests


def test_a_grid_has_a_cell_for_each_combination_and_shares_them_with_plain_variants(tmp_path):
    grid = {"type": "additive", "learn": False, "grid": {"beta": np.array([1, 2]), "alpha": [0.25, 0.5]}}
    plain = {"type": "additive", "learn": False, "beta": 2, "alpha": 0.25}
    settings = {"mechanism": ["grid", "plain", dn.Additive], "mechanisms": {"grid": grid, "plain": plain}, "seed": 0}
    planned = cells(**settings)
    built = [cell.swept.factory(32) for cell in planned[:4]]
    assert [(x.beta, x.alpha) for x in built] == [(1, 0.25), (1, 0.5), (2, 0.25), (2, 0.5)]
    assert planned[2].job.folder == planned[4].job.folder
    table = sweeps.sweep_status({"study": "noise-suppression", **TINY, **settings}, tmp_path).cells
    assert table.mechanism.tolist()[3:] == ["grid (beta=2, alpha=0.5)", "plain", "additive"]
    assert table.param_beta.fillna(0).tolist() == [1, 1, 2, 2, 0, 0]


def test_a_users_mechanism_is_trained_by_a_worker_with_the_code_that_the_sweep_saw(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(MECHANISM.replace("DECAY = 0.5", "DECAY = 0.25"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sweeps, "write_sweep_report", lambda *_: None)
    imported, in_notebook = importlib.import_module("my_models").Fatigue, fatigue()
    (tmp_path / "my_models.py").write_text("raise SystemExit('This file was edited after the import.')")
    imported.is_elementwise = in_notebook.is_elementwise = False  # which spares the compiler
    grid = {"study": "noise-suppression", **TINY, "test_images": 2, "seed": [0, 1], "mechanism": [in_notebook, "file"]}
    grid["mechanisms"] = {"file": {"type": imported, "grid": {"gain": [3.0]}}}
    result = dn.sweep(grid, tmp_path / "out", processes=1)
    assert result.cells.mechanism[result.cells.status == "finished"].tolist()[1:3] == ["Fatigue", "file (gain=3.0)"]

    data = load_dataset("digits")
    for index, mechanism in (0, in_notebook()), (2, imported(3.0)):
        torch.manual_seed(0)
        network = noise_network(mechanism, (1, 28, 28))
        dn.train(network, NoiseTask(data.train), epochs=1, epoch_size=64, batch_size=32, progress=None)
        torch.testing.assert_close(result.load_network(index).state_dict(), network.state_dict(), rtol=0, atol=2e-4)
    parameter = result.summary.query("mechanism == 'Fatigue' and condition == 'layer'").iloc[0]
    assert (parameter.measure, parameter.high) == ("gain", pytest.approx(200, abs=0.1))  # not cut off as a score is
    assert dn.sweep(grid, tmp_path / "out", run=False).progress == "4 of 4 cells finished"


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("", "", True),
        ("    def step", "    # A comment changes nothing.\n    def step", True),
        ("1 + p.gain", "2 + p.gain", False),
        ("DECAY * trace", "DECAY * trace * trace", False),
        ("DECAY = 0.5", "DECAY = 0.6", False),
        ("gain=200.0", "gain=100.0", False),
        ("trace: torch.Tensor", "trace: torch.Tensor = 1.0", False),
    ],
)
def test_an_edited_mechanism_gets_new_cells(old, new, is_same):
    for use in (lambda cls: cls), (lambda cls: cls()):
        before, after = (cells(mechanism=use(cls), seed=0)[0].job.folder for cls in (fatigue(), fatigue(old, new)))
        assert (before == after) == is_same


def test_mechanisms_that_read_different_objects_of_a_library_get_different_cells():
    classes = (fatigue("DECAY = 0.5", f"DECAY = torch.distributions.Normal({mean}, 1)") for mean in (0, 0, 1))
    first, same, other = (cells(mechanism=cls, seed=0)[0].job.folder for cls in classes)
    assert first == same != other


@pytest.mark.parametrize("reading", ["my_lab.config.DECAY", "getattr(my_lab.config, 'DECAY')", "cached()"])
def test_workers_get_the_values_that_a_script_assigned_in_its_modules(reading, monkeypatch):
    package, config = ModuleType("my_lab"), ModuleType("my_lab.config")
    package.config = config
    vars(config).update(my_lab=package, unread_and_unpicklable=(x for x in []))
    code = f"""import functools, my_lab
cached = functools.cache(lambda: my_lab.config.DECAY)
def decayed(trace):
    return {reading} * trace"""
    monkeypatch.setitem(sys.modules, "my_lab", package)
    planned = {}
    for decay in 0.25, 0.75:
        config.DECAY = decay
        (planned[decay],) = cells(mechanism=fatigue("def decayed(trace):\n    return DECAY * trace", code), seed=0)
    assert planned[0.25].job.folder != planned[0.75].job.folder
    monkeypatch.delitem(sys.modules, "my_lab")
    for decay, cell in planned.items():
        layer = pickle.loads(cell.swept.pickled_factory)(32)
        assert layer.step(torch.zeros(()), layer.State(torch.ones(())), layer)[1].trace == decay


def test_a_value_in_a_module_that_a_mechanism_holds_decides_its_cells_and_reaches_the_workers():
    config = ModuleType("my_config")
    config.UNREAD = 0

    class Held(dn.Additive):
        def __init__(self, source=config):
            super().__init__()
            self.config = source

        def gain(self):
            return self.config.GAIN

    for mechanism in {"type": Held}, {"type": Held()}, {"type": Held, "source": config}:
        planned = []
        for gain in 1, 1, 2:
            config.GAIN = gain
            config.UNREAD += 1
            planned += cells(mechanism="a", mechanisms={"a": mechanism}, seed=0)
        assert planned[0].job.folder == planned[1].job.folder != planned[2].job.folder
        assert [pickle.loads(cell.swept.pickled_factory)(32).gain() for cell in planned] == [1, 1, 2]


def test_values_that_a_constructor_reads_from_a_file_decide_its_cells_and_random_ones_do_not(tmp_path):
    file = tmp_path / "fit.npy"
    folders = []
    for gain in 1.0, 1.0, 2.0:
        np.save(file, gain)
        cls = fatigue("gain=gain", f"gain=__import__('numpy').load({str(file)!r})")
        folders.append(cells(mechanism=cls, seed=0)[0].job.folder)
    assert folders[0] == folders[1] != folders[2]
    drawn = fatigue("gain=gain", "gain=__import__('numpy').random.default_rng().random()")
    assert len({cells(mechanism=drawn, seed=0)[0].job.folder for _ in range(2)}) == 1


def test_a_cells_seed_decides_what_its_mechanism_draws_from_numpy():
    def draw(channels):
        return dn.Additive(beta=np.random.rand(channels), channels=channels)

    images = load_dataset("digits").train
    first, same, other = (RECIPES["noise-suppression"].build(images, draw, seed)[1].beta.tolist() for seed in (0, 0, 1))
    assert first == same != other


def test_an_edit_to_a_property_of_a_named_tuple_gives_new_cells():
    code = """class Settings(NamedTuple):
    tau: float
    decay = property(lambda self: {} / self.tau)
DECAY = Settings(4.0)"""
    classes = (fatigue("DECAY = 0.5", code.format(numerator)) for numerator in (1, 1, 2))
    first, same, other = (cells(mechanism=cls, seed=0)[0].job.folder for cls in classes)
    assert first == same != other


@dataclass(frozen=True, slots=True)
class Slotted:
    tau: float


class Named(NamedTuple):
    tau: float


def grid_over(values):
    """Return a sweep's settings for a mechanism that keeps each of these values as its attribute `option`."""
    old = "**options):\n        super().__init__(gain=gain, **options)"
    cls = fatigue(old, f"option=None, {old}\n        self.option = option")
    return {"seed": 0, "mechanism": "a", "mechanisms": {"a": {"type": cls, "grid": {"option": values}}}}


def test_each_value_in_a_grid_reaches_the_class_as_it_is_and_has_its_own_cell():
    values = [Slotted(1), Slotted(2), Named(1), (2, 3), [[1, 2], [3]], [[1], [2, 3]]]
    planned = cells(**grid_over(values))
    assert [repr(cell.swept.factory(32).option) for cell in planned] == list(map(repr, values))
    assert len({cell.job.folder for cell in planned}) == len(values)
    assert cells(**grid_over(np.linspace(0.1, 0.5, 5)))[2].mechanism == "a (option=0.3)"
    assert [cell.swept.factory(32).option for cell in cells(**grid_over(torch.arange(2)))] == [0, 1]


def test_a_cell_whose_argument_is_nan_finishes_and_loads(tmp_path, monkeypatch):
    unscored = replace(RECIPES["noise-suppression"], evaluate=lambda *_: [("task", None, 0.5)])
    monkeypatch.setitem(RECIPES, "noise-suppression", unscored)
    settings = grid_over([float("nan"), float("nan")])
    settings["mechanisms"]["a"]["type"].is_elementwise = False  # which spares the compiler
    (cell,) = cells(tmp_path, **settings, epoch_size=2)
    cell.job.write_request()
    result = cell.job.function(cell.job.folder.path, cell.job.folder.read("request"))
    cell.job.folder.write("result", {"identity": cell.job.identity, **result})
    assert cell.job.result()["scores"] == result["scores"]
    assert np.isnan(cell.load_network()[1].option)


def test_each_layer_gets_its_own_copy_of_an_instance_and_each_instance_its_own_cells():
    instances = [dn.Additive(beta=2), dn.Additive(beta=3)]
    planned = cells(mechanism=instances, seed=0)
    assert [cell.mechanism for cell in planned] == [repr(x) for x in instances]
    copies = [planned[0].swept.factory(32) for _ in range(2)]
    assert len({id(x.raw_beta) for x in [*copies, instances[0]]}) == 3
    others = dn.Additive(beta=2, learn=False), dn.Additive(beta=2 + 1e-6), dn.Additive(beta=2).requires_grad_(False)
    assert len({cells(mechanism=x, seed=0)[0].job.folder for x in (*instances, *others)}) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"mechanism": [fatigue(), fatigue("0.5", "0.6")]}, "both called Fatigue"),
        (lambda: {"mechanism": torch.nn.ReLU}, "subclass or an instance of dn.Mechanism"),
        (lambda: {"mechanisms": {"a": {"type": fatigue(), "channel": 2}}}, "a cannot be built"),
        (lambda: {"mechanisms": {"a": {"type": dn.Additive(), "beta": 2}}}, "must be a class"),
        (lambda: {"mechanism": fatigue("DECAY = 0.5", "DECAY = (x for x in [])")}, "cannot be sent to the workers"),
        (lambda: grid_over([stats.gamma(2), stats.gamma(3)]), "cannot tell"),
        (lambda: {"seed": range(10**12)}, "from 1 to 10,000 values"),
    ],
)
def test_a_mistake_in_a_dict_is_a_value_error(settings, message):
    with pytest.raises(ValueError, match=message):
        cells(**settings())


def test_the_result_says_what_it_is_and_plots_into_given_axes(done):
    assert repr(done) == f"<SweepResult in {done.folder}: 6 of 6 cells finished>"
    axes = Figure().subplots()
    assert done.plot(axes) is axes.figure
    assert [label.get_text() for label in axes.get_yticklabels()] == [f"{ODD} after conv 0", "No adaptation"]
    means = done.summary.query("measure == 'accuracy' and condition == 'task'")["mean"]
    assert [line.get_xdata()[0] for line in axes.lines[1::2]] == means.tolist()


def test_models_with_the_same_parameters_share_their_panels():
    models = {"slow": ["tau", "power"], "additive": ["alpha"], "fast": ["tau", "power"]}
    table = pd.DataFrame([{"model": model, "measure": name} for model, names in models.items() for name in names])
    table = table.assign(condition="layer", layers="0", level=0, value=1.0, mean=1.0, low=0.5, high=1.5)
    panels = figures.plot_parameters(table, table, figures.model_styles(list(models))).axes
    assert [axes.get_title() or axes.get_title("left") for axes in panels] == ["tau", "power", "alpha"]
    assert [label.get_text() for label in panels[0].get_yticklabels()] == ["slow", "fast"]


def test_a_file_from_windows_is_read_and_its_paths_start_beside_it(tmp_path):
    text = 'study = "novel-object"\r\ndata = "my data"\r\n[slurm]\r\ntime = 01:30:00\r\n'
    (tmp_path / "grid.toml").write_bytes(text.encode("utf-8-sig"))
    config = load_config(tmp_path / "grid.toml")
    assert (config.data, config.slurm.model_dump(exclude_none=True)) == (str(tmp_path / "my data"), {"time": 90})


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("seeds = [1]", "no key 'seeds'. Did you mean 'seed'?"),
        ("mechanisms = ['none']", "Did you mean 'mechanism'?"),
        ("[mechanism.a]\ntype = 'additive'", "Did you mean 'mechanisms'?"),
        ("lr = 0.1", "no key 'lr'. The keys are"),
        ("[grid]\nbeta = [1]", "It belongs under a variant"),
        ("[mechanisms.a]\ntype = 'additive'\nbeta = [1, 2]", "together with per_channel = true"),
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
        ("[mechanisms.a]\ntype = 'additive'\nbeta = [1, 2]", "write grid = {beta = [...]}"),
        ("[mechanisms.a]\ntype = 'additive'\ngird = {beta = [1]}", "Did you mean 'grid'?"),
        ("[mechanisms.a]\ntype = 'additive'\ngrid = {bta = [1]}", "Did you mean 'beta'?"),
        ("[mechanisms.a]\ntype = 'additive'\ngrid = {alpha = [0.5, 2]}", "alpha must be"),
        ("[mechanisms.a]\ntype = 'additive'\ngrid = {beta = []}", "combinations of values, not 0"),
        ("[mechanisms.a]\ntype = 'additive'\nbeta = 1\ngrid = {beta = [2]}", "both in its grid and outside"),
        ("[mechanisms.a]\ntype = 'os.system'", "Choose from additive"),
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
        patch.setattr("divnorm.sweeps.cells.load_dataset", elsewhere)
        job = plan_cells(load_config(grid), out)[0].job
        job.write_request()
        scores = {"scores": [["task", None, 0.25]], "parameters": [], "history": [[], [], []]}
        job._replace(function=lambda *_: scores | {"device": "cpu", "version": "0"}).run(torch.get_num_threads())
    for result in sweeps.sweep_status(grid, out), dn.sweep(grid, out, run=False):
        assert (result.cells.status.tolist(), result.results.value.tolist()) == (["finished", "waiting"], [25])
