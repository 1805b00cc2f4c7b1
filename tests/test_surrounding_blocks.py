"""Training and measuring give the right result inside the caller's autocast, inference mode or intervention."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from stored.write import task
from torch import nn

import divnorm as dn
from divnorm import lab

BLOCKS = {
    "none": lambda _: nullcontext(),
    "autocast": lambda _: torch.autocast("cpu"),
    "freeze": lab.freeze,
    "ablate": partial(lab.ablate, layer="2", channels=[0, 1, 2]),
}


@pytest.fixture(autouse=True)
def without_kernels():
    with dn.reference_loop():
        yield


def network():
    torch.manual_seed(0)
    return dn.Sequential(nn.Flatten(), nn.Linear(16, 8), dn.Additive(), nn.Linear(8, 3))


def train(model, epochs=3, **options):
    dn.train(model, task(), epochs=epochs, batch_size=6, learning_rate=0.05, progress=None, **options)
    return model


def test_under_autocast_each_step_and_later_calls_use_the_newest_weights():
    frames = torch.rand(2, 3, 1, 4, 4)
    with torch.autocast("cpu", cache_enabled=False):
        expected = train(network())(frames)
    with torch.autocast("cpu"):
        assert torch.equal(train(network())(frames), expected)


def test_float16_weights_must_be_frozen():
    model = network().half()
    with pytest.raises(ValueError, match="float16"):
        train(model)
    model[1::2].requires_grad_(False)
    assert train(model)[2].beta != 1


def test_training_works_in_inference_mode():
    model = network()
    with torch.inference_mode():
        train(model)
    torch.testing.assert_close(model.state_dict(), train(network()).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("first", BLOCKS)
def test_a_checkpoint_resumes_only_within_the_same_block(first, tmp_path):
    def trained(block, epochs, checkpoint=tmp_path / "checkpoint"):
        with BLOCKS[block](model := network()):
            return train(model, epochs, checkpoint=checkpoint).state_dict()

    trained(first, 1)
    for other in BLOCKS.keys() - {first}:
        with pytest.raises(dn.errors.RunError, match="first step"):
            trained(other, 2)
    torch.testing.assert_close(trained(first, 2), trained(first, 2, None), rtol=0, atol=0)


def test_a_half_precision_network_that_starts_with_a_mechanism_is_scored():
    model = dn.Sequential(dn.Additive(), nn.Flatten(), nn.Linear(16, 3)).bfloat16()
    with torch.no_grad():
        model[2].bias[0] = 100
    assert lab.accuracy(model, task()).accuracy == pytest.approx(1 / 3)


def test_regions_are_averaged_in_full_precision_under_autocast():
    model, frames = dn.Sequential(nn.Conv2d(1, 2, 1), dn.Additive()), torch.rand(2, 3, 1, 6, 6)
    with torch.autocast("cpu"):
        maps = dn.record(model, frames, "0")["0"].values
        means = dn.record(model, frames, "0", regions={"left": np.s_[:, :3]})["0"].values
    np.testing.assert_allclose(means[..., 0], maps[..., :3].mean((2, 3, 4)), atol=1e-6)


def test_a_unit_is_found_in_inference_mode():
    torch.manual_seed(0)
    model, images = dn.Sequential(nn.Conv2d(1, 2, 3), dn.Additive()), torch.rand(3, 9, 9)
    nn.init.constant_(model[0].weight, 0.5)
    expected = lab.Unit(model, "1", 0, (1, 9, 9)).activity(images)
    with torch.inference_mode():
        assert torch.equal(lab.Unit(model, "1", 0, (1, 9, 9)).activity(images), expected)
