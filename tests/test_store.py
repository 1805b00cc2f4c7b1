"""Models come back whole, and a file never runs code."""

import json
from collections import OrderedDict
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import divnorm as dn
from divnorm.errors import ModelFileError
from divnorm.store import architecture, files


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "model.safetensors"


def edit_header(path, change):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["divnorm"])
    change(header)
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), {"divnorm": json.dumps(header)}))


def test_a_network_comes_back_whole(path):
    front = dn.Sequential(nn.Conv2d(1, 4, 3, padding="same", bias=False), nn.BatchNorm2d(4), dn.Additive(learn="beta"))
    layers = {
        "front": front,
        "gain": dn.Divisive(channels=4, exponent=2, delay=1, root=False),
        "drop": nn.Dropout(0.2),
    }
    network = dn.Sequential(OrderedDict(layers)).double().to(memory_format=torch.channels_last)
    frames = torch.rand(2, 3, 1, 5, 5, dtype=torch.float64)
    network(frames)
    front[0].requires_grad_(False)
    dn.save(network.eval(), path)
    generator = torch.get_rng_state()
    loaded = dn.load(str(path))
    assert torch.equal(generator, torch.get_rng_state())
    assert repr(loaded) == repr(network)
    torch.testing.assert_close(loaded(frames), network(frames), rtol=0, atol=1e-12)
    learned = [[(name, x.requires_grad) for name, x in model.named_parameters()] for model in (loaded, network)]
    assert learned[0] == learned[1]


ARGUMENTS = {
    "Conv": (2, 4, 3, 2),
    "Linear": (2, 3, False),
    "Unflatten": (1, (2, 3)),
    "GroupNorm": (2, 4, 1e-3, False),
    "Dropout": (0.1,),
    **dict.fromkeys(["Lateral", "Pool", "Norm", "Pad", "Upsample", "Softmax", "LeakyReLU", "Softplus"], (2,)),
}


@pytest.mark.parametrize("name", [name for name, kind in architecture._KINDS.items() if not hasattr(kind, "fit")])
def test_every_listed_layer_is_rebuilt(name, path):
    layer = architecture._KINDS[name](*next((given for part, given in ARGUMENTS.items() if part in name), ()))
    dn.save(dn.Sequential(layer), path)
    assert repr(dn.load(path)[0]) == repr(layer)


class Own(dn.Additive):
    pass


def shared():
    layer = nn.Linear(3, 3)
    return dn.Sequential(layer, dn.Additive(), layer)


@pytest.mark.parametrize("make", [lambda: dn.Sequential(nn.Linear(3, 3), Own()), shared])
def test_anything_else_needs_into(make, path):
    model, blank, frames = make(), make(), torch.rand(2, 4, 3)
    dn.save(model, path)
    with pytest.raises(ModelFileError, match="into=model"):
        dn.load(path)
    assert dn.load(path, into=blank) is blank
    assert torch.equal(blank(frames), model(frames))


@pytest.mark.parametrize("other", [dn.Divisive(delay=1), dn.Divisive(channels=2), dn.Additive()])
def test_a_model_that_does_not_fit_is_left_unchanged(other, path):
    dn.save(dn.Divisive(alpha=0.9), path)
    before = files.digest(other.state_dict())
    with pytest.raises(ModelFileError, match="does not fit"):
        dn.load(path, into=other)
    assert files.digest(other.state_dict()) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "no file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-2]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x01"), "checksum"),
        (lambda path: torch.save(dn.Additive(), path), "does not read pickles"),
        (lambda path: safetensors.torch.save_file({"x": torch.ones(1)}, path), "not written by divnorm"),
        (lambda path: edit_header(path, lambda header: header.update(format=99)), "Upgrade divnorm"),
        (
            lambda path: edit_header(path, lambda header: header["architecture"].update(type="os.system")),
            "cannot build",
        ),
    ],
)
def test_a_bad_file_is_named(damage, message, path):
    dn.save(dn.Additive(), path)
    damage(path)
    with pytest.raises(ModelFileError, match=message):
        dn.load(path)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    dn.save(dn.Additive(beta=2), path)
    monkeypatch.setattr(files.os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        dn.save(dn.Additive(beta=3), path)
    assert dn.load(path).beta == 2
    assert list(path.parent.iterdir()) == [path]


def test_format_1_still_opens():
    network = dn.load(Path(__file__).parent / "stored" / "model-format-1.safetensors")
    assert network(torch.ones(1, 3, 1)).flatten().tolist() == [2, 1, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from torch's compiler
def test_a_compiled_model_is_saved_as_itself(path):
    dn.save(torch.compile(dn.Additive(beta=2), backend="eager"), path)
    assert dn.load(path).beta == dn.load(path, into=torch.compile(dn.Additive(), backend="eager")).beta == 2
