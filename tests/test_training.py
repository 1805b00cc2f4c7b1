"""Training is repeatable, resumes exactly, and stops well."""

from dataclasses import dataclass
from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import divnorm as dn
from divnorm.report.folder import run_folder
from divnorm.stimuli import NoiseTask, load_dataset
from divnorm.store.files import digest, read_tensors
from divnorm.store.writing import PARTIAL
from divnorm.training import loop


def network(mechanism=dn.Additive, seed=0):
    torch.manual_seed(seed)
    layers = (
        nn.Conv2d(1, 4, 5, 2),
        mechanism(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(144, 10),
    )
    return dn.Sequential(*layers)


@dataclass(repr=False)
class Sabotaged:
    """The noise task, with something done to one of its batches."""

    at: int = -1
    harm: object = None

    def __post_init__(self):
        self.images, self.steps, self.seen = load_dataset("digits").train[:90], count(1), []

    def __repr__(self):
        return "noise task"

    def batch(self, which, rng):
        batch = NoiseTask(self.images).batch(which, rng)
        self.seen += which.tolist()
        if next(self.steps) == self.at:
            self.harm(batch.frames)
        return batch


def train(model, task, **options):
    return dn.train(model, task, **{"epochs": 4, "batch_size": 16, "progress": None, **options})


@pytest.fixture(autouse=True)
def _frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(loop, "STEPS_PER_ROW", 4)
    monkeypatch.setattr(loop, "SECONDS_PER_CHECKPOINT", 0)


def test_each_epoch_shows_every_image_once_and_torchs_generator_is_left_alone():
    model, task = network(), Sabotaged()
    generator = torch.get_rng_state()
    history = train(model, task, epochs=2)
    assert sorted(task.seen[:90]) == sorted(task.seen[90:]) == list(range(90))
    assert task.seen[:90] != task.seen[90:]
    assert history.iloc[-1][["step", "epoch", "1.beta"]].tolist() == [12, 2, model[1].beta.item()]
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("step", [1, 5, 7, 13, 24])
def test_an_interrupted_run_resumes_to_the_same_bits(step, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    whole, resumed, task, path = network(), network(), Sabotaged(), tmp_path / "new" / "checkpoint"
    history = train(whole, Sabotaged())
    with pytest.raises(KeyboardInterrupt):
        train(network(), Sabotaged(step, interrupt), checkpoint=path)
    pd.testing.assert_frame_equal(train(resumed, task, checkpoint=path), history, check_exact=True)
    assert digest(resumed.state_dict()) == digest(whole.state_dict())
    assert next(task.steps) - 1 == 24 - (step - 1) // 4 * 4


def test_the_seed_matters():
    assert not train(network(), Sabotaged()).equals(train(network(), Sabotaged(), seed=1))


@pytest.mark.parametrize(
    ("model", "options", "change"),
    [
        (lambda: network(dn.Divisive), {"seed": 1}, "seed"),
        (lambda: network(dn.Divisive), {"learning_rate": 0.1}, "learning rate"),
        (lambda: network(dn.Divisive, seed=1), {}, "initial weights"),
        (lambda: network(lambda: dn.Divisive(delay=1)), {}, "layers"),
    ],
)
def test_a_checkpoint_of_other_training_is_neither_used_nor_overwritten(model, options, change, tmp_path):
    train(network(dn.Divisive), Sabotaged(), checkpoint=(path := tmp_path / "checkpoint"))
    before = path.read_bytes()
    with pytest.raises(dn.errors.RunError, match=f"{change} was"):
        train(model(), Sabotaged(), checkpoint=path, **options)
    assert path.read_bytes() == before


def test_a_loss_that_is_not_finite_stops_with_its_cause_and_keeps_the_checkpoint(tmp_path):
    with pytest.raises(dn.errors.RunError, match=r"step 10 .* frames that are not finite.* last good checkpoint"):
        train(
            network(),
            Sabotaged(10, lambda frames: frames.fill_(torch.nan)),
            checkpoint=tmp_path / "checkpoint",
        )
    tensors, details = read_tensors(tmp_path / "checkpoint", "checkpoint")
    assert details["history"][-1]["step"] == 8
    assert all(x.isfinite().all() for x in tensors.values())


def test_a_diverging_layer_or_gradient_is_named():
    with pytest.raises(dn.errors.RunError, match=r"layer 1, Additive\(alpha=0.5, beta=-1e\+30\)"):
        train(network(lambda: dn.Additive(beta=-1e30)), Sabotaged())
    model = network()
    model[0].bias.register_hook(lambda gradient: gradient / 0)
    with pytest.raises(dn.errors.RunError, match=r"weights 0\.bias are not finite"):
        train(model, Sabotaged())


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-9],
        lambda content: b"",
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b'step\\": 24', b'step\\": 20'),
    ],
    ids=["cut", "empty", "weights", "history"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, tmp_path, caplog):
    history = train(network(), Sabotaged(), checkpoint=(path := tmp_path / "checkpoint"))
    whole, task = path.read_bytes(), Sabotaged()
    path.write_bytes(damage(whole))
    pd.testing.assert_frame_equal(train(network(), task, checkpoint=path), history, check_exact=True)
    assert (path.read_bytes(), next(task.steps) - 1) == (whole, 4)
    assert (tmp_path / "checkpoint.damaged").read_bytes() == damage(whole)
    assert "is damaged" in caplog.text


def test_two_damaged_checkpoints_are_not_used_and_a_deleted_one_starts_afresh(tmp_path):
    train(network(), Sabotaged(), checkpoint=(path := tmp_path / "checkpoint"))
    previous, task = tmp_path / ".checkpoint.previous", Sabotaged()
    before = previous.read_bytes()
    for file in path, previous:
        file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(dn.errors.RunError, match="delete that file"):
        train(network(), Sabotaged(), checkpoint=path)
    path.unlink()
    previous.write_bytes(before)
    train(network(), task, checkpoint=path)
    assert next(task.steps) - 1 == 24


def test_a_folder_has_one_configuration_and_one_writer(tmp_path):
    with run_folder(tmp_path, {"seed": 0}):
        (tmp_path / f".left{PARTIAL}").touch()
        with pytest.raises(dn.errors.RunError, match="Another run"), run_folder(tmp_path, {"seed": 0}):
            pass
    with pytest.raises(dn.errors.RunError, match="seed was 0 and is now 1"), run_folder(tmp_path, {"seed": 1}):
        pass
    with run_folder(tmp_path, {"seed": 0}):
        assert not list(tmp_path.glob(f"*{PARTIAL}"))


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(dn.errors.RunError, match="not from a divnorm run"), run_folder(tmp_path, {}):
        pass
    assert [file.name for file in tmp_path.iterdir()] == ["report.html"]


def test_a_checkpoint_knows_the_attributes_of_a_users_mechanism_and_takes_numpy_numbers(tmp_path):
    class Powered(dn.Additive):
        def __init__(self, power):
            super().__init__()
            self.power = power

    options = {"checkpoint": tmp_path / "checkpoint", "seed": np.int64(1), "learning_rate": np.float32(0.01)}
    train(network(lambda: Powered(1)), Sabotaged(), **options)
    with pytest.raises(dn.errors.RunError, match="'power': 1"):
        train(network(lambda: Powered(5)), Sabotaged(), **options)


def test_a_channels_last_model_resumes_to_the_same_bits(tmp_path):
    def trained(epochs, **options):
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 3, 5, 3), dn.Additive(), nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 10)
        model = dn.Sequential(*layers).to(memory_format=torch.channels_last)
        dn.train(model, NoiseTask(load_dataset("digits").train[:64]), epochs=epochs, progress=None, **options)
        return digest(model.state_dict())

    trained(1, checkpoint=tmp_path / "checkpoint")
    assert trained(3, checkpoint=tmp_path / "checkpoint") == trained(3)


def test_labels_beyond_the_models_outputs_are_named():
    model, task = dn.Sequential(nn.Flatten(), nn.Linear(784, 9)), NoiseTask(load_dataset("digits").train[:64])
    with pytest.raises(ValueError, match="gives 9 logits, and this batch has labels from 0 to 9"):
        dn.train(model, task, epochs=1, progress=None)


def test_a_checkpoint_can_be_trained_further(tmp_path):
    task = NoiseTask(load_dataset("digits").train[:100])

    def trained(epochs, file):
        model = network()
        dn.train(model, task, epochs=epochs, checkpoint=tmp_path / file, progress=None)
        return model.state_dict()

    trained(1, "extended")
    torch.testing.assert_close(trained(3, "extended"), trained(3, "whole"), rtol=0, atol=0)
    with pytest.raises(dn.errors.RunError, match="already past 2 epochs"):
        trained(2, "whole")


def test_a_data_set_for_a_task_and_a_model_without_time_are_explained():
    images = load_dataset("digits").train[:8]
    with pytest.raises(TypeError, match="NoiseTask"):
        dn.train(network(), images, epochs=1)
    for model in nn.Sequential(nn.Flatten(), nn.Linear(3 * 784, 10)), dn.Sequential(nn.Conv2d(1, 10, 5)):
        with pytest.raises(ValueError, match=r"logits \[batch, time, classes\]"):
            dn.train(model, NoiseTask(images), epochs=1, progress=None)
