"""Training changes the weights that are learned, and nothing else of the user's."""

import copy
import random

import numpy as np
import pytest
import torch
from stored.write import task
from torch import nn

import divnorm as dn
from divnorm.stimuli import Batch


def train(model, other_task=None, **options):
    return dn.train(model, other_task or task(), **{"epochs": 1, "batch_size": 4, "progress": None, **options})


def layers(affine=True):
    return nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2, affine=affine), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(8, 3)


def modes_seen(module):
    seen = set()
    module.register_forward_pre_hook(lambda layer, _: seen.add(layer.training))
    return seen


@pytest.mark.parametrize("mode", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_a_frozen_backbone_is_the_same_function_after_its_mechanisms_are_trained(mode, affine):
    backbone, frames = nn.Sequential(*layers(affine)).train(mode).requires_grad_(False), torch.rand(2, 3, 1, 4, 4)
    backbone[0].bias.fill_(1)  # so that the mechanism has some drive
    network = dn.adapt(backbone, dn.Additive(), example=frames)
    dropout = modes_seen(network.model[3])
    train(network)
    assert dropout == {mode}
    torch.testing.assert_close(network.model.state_dict(), backbone.state_dict(), rtol=0, atol=0)
    (mechanism,) = network.mechanisms.values()
    assert mechanism.beta != dn.Additive().beta
    mechanism.beta = 0
    torch.testing.assert_close(network(frames)[:, 2], backbone.eval()(frames[:, 2]))


@pytest.mark.parametrize("affine", [False, True])
def test_frozen_layers_below_a_learned_head_keep_their_statistics(affine):
    network = dn.Sequential(*layers(affine)).eval()
    network[:2].requires_grad_(False)
    before, head = copy.deepcopy(network[:2].state_dict()), network[-1].weight.clone()
    train(network)
    torch.testing.assert_close(network[:2].state_dict(), before, rtol=0, atol=0)
    assert not torch.equal(network[-1].weight, head)


def test_a_layer_in_evaluation_mode_stays_there_through_several_calls():
    network = dn.Sequential(*layers())
    network[1].eval()
    dropout = modes_seen(network[3])
    for _ in range(2):
        train(network)
    assert (network[1].num_batches_tracked, dropout) == (0, {True})
    train(network.train())
    assert network[1].num_batches_tracked == 9  # three steps of three frames


def test_a_whole_model_in_evaluation_mode_is_trained_in_training_mode():
    train(network := dn.Sequential(*layers()).eval())
    assert network[1].num_batches_tracked == 9
    assert not any(module.training for module in network.modules())


@pytest.mark.parametrize("source", ["trained", "loaded", "copied", "nested"])
def test_reused_layers_train_as_if_the_new_network_had_been_put_in_training_mode(source, tmp_path):
    def rebuilt():
        torch.manual_seed(0)
        train(old := dn.Sequential(nn.Dropout(0.1), *layers()))
        dn.save(old, tmp_path / "old")
        body = {"loaded": dn.load(tmp_path / "old"), "copied": copy.deepcopy(old)}.get(source, old)[:-1]
        return dn.Sequential(*([nn.Sequential(*body).eval()] if source == "nested" else body), nn.Linear(8, 3))

    network, expected = rebuilt(), rebuilt().train()
    assert train(network).equals(train(expected))
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_reused_layers_that_are_frozen_stay_in_evaluation_mode_below_a_head_that_trains():
    train(old := dn.Sequential(*layers()))
    head = nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)
    network = dn.Sequential(*old[:-1].requires_grad_(False), *head)
    dropouts = modes_seen(network[3]), modes_seen(head[1])
    train(network)
    assert dropouts == ({False}, {True})
    assert (network[1].num_batches_tracked, head[0].num_batches_tracked) == (9, 9)


def test_a_new_layer_in_evaluation_mode_stays_there_above_reused_layers():
    train(old := dn.Sequential(*layers()))
    network = dn.Sequential(*old[:-1], nn.Linear(8, 3), nn.BatchNorm1d(3).eval())
    train(network)
    assert (network[1].num_batches_tracked, network[-1].num_batches_tracked) == (18, 0)


class Careless:
    """A task that draws from every global generator."""

    images = task().images

    def batch(self, which, rng):
        frames, labels = task().batch(which, rng)
        return Batch(frames * (random.random() + np.random.rand() + torch.rand(())), labels)


def test_a_task_that_draws_from_global_generators_is_repeatable_and_leaves_them_alone():
    def draws(seed, work):
        network = copy.deepcopy(start)
        for generator in random.seed, np.random.seed, torch.manual_seed:
            generator(seed)
        return work(network), (random.random(), np.random.randn(), float(torch.rand(())))

    start = dn.Sequential(*layers())
    first, second = (draws(seed, lambda network: train(network, Careless())) for seed in (1, 2))
    assert first[0].equals(second[0])
    assert first[1] == draws(1, id)[1]


def test_an_error_restores_the_modes():
    network = dn.Sequential(*layers(), dn.Additive(beta=-1e30))
    network[0].eval()
    with pytest.raises(dn.errors.RunError, match="Training stopped"):
        train(network)
    assert [layer.training for layer in network] == [False, *[True] * 6]


def test_statistics_that_overflow_stop_the_training():
    network = dn.Sequential(*layers())
    network[1].running_var.fill_(torch.inf)
    with pytest.raises(dn.errors.RunError, match=r"statistics 1\.running_var are not finite"):
        train(network)


def test_a_model_with_nothing_to_learn_is_refused():
    with pytest.raises(ValueError, match="no weights to learn"):
        train(dn.Sequential(*layers()).requires_grad_(False))
