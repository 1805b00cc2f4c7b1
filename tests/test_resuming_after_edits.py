"""A checkpoint resumes after a harmless edit of the user's code, and after no other."""

import copy

import pandas as pd
import pytest
import torch
from stored.write import task

import divnorm as dn

CELL = '''
from dataclasses import dataclass
from typing import NamedTuple
import torch
from torch import nn
import divnorm as dn
from divnorm.stimuli import Batch

SIGN, OPTIONS, LOG = 1, {"gain": 1.0}, []

def ceiling(x):
    return x.clamp(max=1000)

class Base(dn.Mechanism):
    def shaped(self, x, power=1):
        return ceiling(x) ** power

class Mine(Base):
    floor = 0.0

    class State(NamedTuple):
        trace: torch.Tensor = 0.0

    def __init__(self):
        super().__init__(rate=0.5, strength=0.0)

    def step(self, drive, state, p):
        """One frame."""
        response = self.shaped(drive - SIGN * p.strength * state.trace) + self.floor
        return response, self.State(state.trace + p.rate * response)

class Gain(nn.Module):
    def forward(self, x):
        LOG.append(len(x))
        return OPTIONS["gain"] * x * self.mask

@dataclass
class Task:
    images: object

    def batch(self, which, rng):
        frames, labels = base_task.batch(which, rng)
        return Batch(frames, labels)

gain = Gain()
gain.mask = torch.ones(16)
network = dn.Sequential(nn.Flatten(), nn.Dropout(), gain, nn.BatchNorm1d(16), Mine(), nn.Linear(16, 3))
my_task = Task(base_task.images)
# more
'''


def train(old="", new="", **options):
    """Run the cell, with one edit, and train its network."""
    assert old in CELL
    torch.manual_seed(0)
    exec(CELL.replace(old, new), cell := {"__name__": "__main__", "base_task": task()})
    with dn.reference_loop():
        return dn.train(cell["network"], cell["my_task"], batch_size=6, progress=None, **{"epochs": 2, **options})


@pytest.fixture
def checkpoint(tmp_path):
    train(checkpoint=tmp_path / "checkpoint", epochs=1)
    return tmp_path / "checkpoint"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("drive - SIGN", "drive + SIGN", "code of Mine.step"),
        ("max=1000", "max=2000", "code of ceiling"),  # which no early step would show
        ("** power", "** (2 * power)", "code of Base.shaped"),
        ("x * self.mask", "x / self.mask", "code of Gain.forward"),
        ("rate=0.5", "rate=dn.Fraction(0.5)", "ranges"),
        ("# more", "network[4].shaped = torch.sin", "replaced methods"),
        ("# more", "network[3].eval()", "modules in evaluation mode"),
        ("= 1, {", "= -1, {", "first step"),  # which at first changes only the gradient of strength
        ('"gain": 1.0', '"gain": -1.0', "first step"),
        ("power=1", "power=2", "first step"),
        ("floor = 0.0", "floor = 0.5", "first step"),
        ("Tensor = 0.0", "Tensor = 9.0", "first step"),
        ("torch.ones(16)", "torch.arange(16) % 2", "first step"),
        ("Batch(frames, labels)", "Batch(frames, 2 - labels)", "first step"),
        ("# more", "network[5].register_forward_hook(lambda _, __, y: y / 2)", "first step"),
    ],
)
def test_an_edit_that_changes_the_training_is_refused(old, new, cause, checkpoint):
    before = checkpoint.read_bytes()
    with pytest.raises(dn.errors.RunError, match=cause):
        train(old, new, checkpoint=checkpoint)
    assert checkpoint.read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ('"""One frame."""', '"""A frame."""\n\n        # with a comment'),
        ("1.0}, []", "1.0}, [6, 6]"),
        ("# more", "network[5].register_forward_hook(lambda _, __, y: LOG.append(y))"),
        ("return Batch(frames, labels)", "return Batch(frames=frames, labels=labels)"),
    ],
)
def test_a_harmless_edit_resumes_to_the_same_result(old, new, checkpoint):
    resumed = train(old, new, checkpoint=checkpoint)
    assert resumed.step.tolist() == [2, 4]
    pd.testing.assert_series_equal(resumed.iloc[-1, 4:], train().iloc[-1, 4:], check_exact=True, check_names=False)


LATE_EDITS = {
    "hook": "network[5].register_forward_hook(lambda _, __, y: y * AMOUNT if LATE else y)",
    "gradient hook": "network[5].weight.register_hook(lambda g: g * (AMOUNT - 2) if LATE else g)",
    "global": "CUT = nn.Threshold(1, AMOUNT); gain.register_forward_hook(lambda _, __, y: CUT(y) if LATE else y)",
    "place": "network[2 + AMOUNT].register_forward_hook(lambda _, __, y: y / 2 if LATE else y)",
}


@pytest.mark.parametrize("edit", LATE_EDITS.values(), ids=LATE_EDITS)
def test_an_edit_that_first_takes_effect_after_the_first_step_is_refused(edit, tmp_path, monkeypatch):
    monkeypatch.setattr("divnorm.training.loop.STEPS_PER_ROW", 1)
    before, after = (edit.replace("LATE", "network[3].num_batches_tracked > 3").replace("AMOUNT", x) for x in "13")
    history = train("# more", before, checkpoint=tmp_path / "checkpoint")
    assert train("# more", after).loc[0].equals(history.loc[0])
    with pytest.raises(dn.errors.RunError, match=r"differs by step [23]"):
        train("# more", after, checkpoint=tmp_path / "checkpoint", epochs=3)


def test_only_a_change_repeats_the_steps_and_a_refusal_leaves_the_model_as_it_was(tmp_path, caplog):
    def trained(network, factor, epochs):
        with dn.lab.rescale(network, "1", factor):
            dn.train(network, task(), epochs=epochs, checkpoint=tmp_path / "checkpoint", progress=None)

    start = dn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 3))
    trained(copy.deepcopy(start), 2, 1)
    trained(copy.deepcopy(start), 2, 2)
    assert not caplog.text
    with pytest.raises(dn.errors.RunError, match="an intervention"):
        trained(refused := copy.deepcopy(start), 3, 3)
    torch.testing.assert_close(refused.state_dict(), start.state_dict(), rtol=0, atol=0)
    for _ in range(2):
        trained(copy.deepcopy(start), 2.0, 2)
    assert caplog.text.count("steps are repeated") == 2  # once for 3, and once for 2.0


def test_under_another_python_the_steps_are_repeated(checkpoint, monkeypatch):
    monkeypatch.setattr("divnorm.training.checkpoint.PYTHON", "cpython 4.0")
    with pytest.raises(dn.errors.RunError, match="first step"):
        train("drive - SIGN", "drive + SIGN", checkpoint=checkpoint)
    assert train(checkpoint=checkpoint).step.tolist() == [2, 4]


def test_a_task_without_a_repr_is_known_by_its_attributes(tmp_path):
    class Dimmed:
        def __init__(self, level):
            self.images, self.level = task().images, level

        def batch(self, which, rng):
            frames, labels = task().batch(which, rng)
            return frames * self.level, labels

    def trained(dimmed, epochs):
        torch.manual_seed(0)
        network = dn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 3))
        return dn.train(network, dimmed, epochs=epochs, checkpoint=tmp_path / "checkpoint", progress=None)

    trained(first := Dimmed(1.0), 1)
    assert trained(Dimmed(1.0), 2).step.tolist() == [1, 2]
    first.level = 0.5
    with pytest.raises(dn.errors.RunError, match="first step"):
        trained(first, 3)


@pytest.mark.parametrize("write", [lambda path: path.write_text("results"), lambda path: dn.save(dn.Additive(), path)])
def test_a_file_that_is_no_checkpoint_is_kept_and_not_to_be_deleted(write, tmp_path):
    write(path := tmp_path / "mine")
    before = path.read_bytes()
    with pytest.raises(dn.errors.RunError, match="another path") as raised:
        train(checkpoint=path)
    assert "delete" not in str(raised.value).replace(str(path), "")
    assert path.read_bytes() == before
