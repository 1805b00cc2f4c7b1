"""The benchmark's rivals compute what divnorm does. Nothing here asserts a time."""

import pandas as pd
import pytest
import torch
from helpers import assert_same, with_gradients

import divnorm as dn
from divnorm._bench import baselines as rivals
from divnorm._bench import layers
from divnorm.cli import main
from divnorm.temporal.networks import noise_network, novel_object_network


@pytest.mark.parametrize("kind", [dn.Additive, dn.Divisive])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("rival", "tuned"), [(rivals.FrameLoop, False), (rivals.FrameLoop, True), (rivals.Folded, True)]
)
def test_rivals_have_the_same_output_and_gradients(kind, last, rival, tuned):
    network, frames = noise_network(kind(), (1, 28, 28)).double().eval(), torch.rand(2, 4, 1, 28, 28).double()
    other = rival(network, last=last, channels_last=tuned).double().eval()
    ours = with_gradients(network(frames)[:, -1 if last else 0 :], *network.parameters())
    assert_same(with_gradients(other(frames), *other.parameters()), ours)


@pytest.mark.parametrize("kind", [dn.Additive, dn.Divisive])
@pytest.mark.parametrize("tuned", [False, True])
def test_the_loop_adapts_in_every_layer_too(kind, tuned):
    network, frames = (
        novel_object_network(kind(), every_layer=True).double().eval(),
        torch.rand(1, 4, 1, 56, 56).double(),
    )
    other = rivals.FrameLoop(network, last=False, channels_last=tuned).double().eval()
    assert_same(
        with_gradients(other(frames), *other.parameters()), with_gradients(network(frames), *network.parameters())
    )


def test_the_command_writes_its_table(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "SHAPES", [(2, 3, 5)])
    assert main(["bench", "layer", "--quick", "--out", str(tmp_path / "times.csv")]) == 0
    table = pd.read_csv(tmp_path / "times.csv")
    assert table.contender.tolist() == ["divnorm", "loop"] * 2
    assert table.ratio[1] == pytest.approx(table.value[1] / table.value[0])
    assert main(["bench", "nothing"]) == 1
