"""The tasks are those of the thesis's section 2.2, and the lab measures them rightly."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import divnorm as dn
from divnorm import lab
from divnorm.stimuli import LabelledImages, NoiseTask, NovelObjectTask, batches

IMAGES = LabelledImages(np.random.default_rng(0).integers(100, 156, (50, 3, 9, 9), np.uint8), np.arange(50) % 10)
PIXELS = torch.from_numpy(IMAGES.pixels / 255).float()
MEAN = PIXELS.mean((1, 2, 3), keepdim=True)


def noise_and_test(contrast, **options):
    frames = next(batches(NoiseTask(IMAGES, (contrast,), **options))).frames
    torch.testing.assert_close(frames[:, 1], MEAN.expand_as(PIXELS))
    return frames[:, 0] - MEAN, frames[:, 2] - (MEAN + contrast * (PIXELS - MEAN))


@pytest.mark.parametrize("contrast", [0.2, 1])
@pytest.mark.parametrize("shift", [0, 2])
def test_contrast_scales_the_image_and_the_noise_recurs(contrast, shift):
    adapter, test = noise_and_test(contrast, variance=0.002, shift=shift)
    torch.testing.assert_close(test, adapter.roll((shift, shift), (2, 3)))


def test_noise_has_the_stated_distribution():
    uniform, gaussian = noise_and_test(1)[0], noise_and_test(1, variance=0.004, offset=0.1)[0]
    assert stats.kstest(uniform[uniform.abs() < 0.45], stats.uniform(-0.45, 0.9).cdf).pvalue > 0.01
    assert (uniform.abs() < 0.25).float().mean().item() == pytest.approx(0.5, abs=0.02)
    assert stats.kstest(gaussian.flatten(), stats.norm(0.1, 0.004**0.5).cdf).pvalue > 0.01


def test_fresh_noise_is_unrelated_and_frames_are_clamped():
    assert abs(np.corrcoef(*(x.flatten().numpy() for x in noise_and_test(1, fresh=True)))[0, 1]) < 0.03
    frames = next(batches(NoiseTask(IMAGES, variance=1))).frames
    assert (frames.min(), frames.max()) == (0, 1)


def test_the_novel_object_label_is_the_newest_and_then_the_strongest():
    # Each class is a single bright pixel in its own place, so the frames tell class and contrast.
    images = LabelledImages(
        np.tile(np.eye(10, dtype=np.uint8), (20, 1)).reshape(200, 1, 2, 5) * 100, np.arange(200) % 10
    )
    frames, labels = next(batches(NovelObjectTask(images), 200))
    quadrants = frames.view(200, 20, 2, 2, 2, 5).transpose(3, 4).reshape(200, 20, 4, 10) - 0.5
    for sequence, answers in zip(quadrants, labels, strict=True):
        change = sequence.diff(dim=0, prepend=torch.zeros(1, 4, 10)).flatten(1)
        assert change[0].any()
        assert sequence[-1].any(1).all()
        for t in range(20):
            assert answers[t] == (change[t].argmax() % 10 if change[t].any() else answers[t - 1])


@pytest.mark.parametrize(("correct", "total"), [(0, 10), (7, 10), (10, 10), (4821, 10_000)])
def test_the_interval_is_wilsons(correct, total):
    expected = stats.binomtest(correct, total).proportion_ci(method="wilson")
    assert lab.Accuracy.of(correct, total)[1:3] == pytest.approx(tuple(expected))


def test_accuracy_counts_every_image_once_with_dropout_off():
    always_three = dn.Sequential(nn.Flatten(), nn.Linear(243, 10), nn.Dropout(0.9))
    nn.init.zeros_(always_three[1].weight)
    always_three[1].bias.data = torch.eye(10)[3]
    assert lab.accuracy(always_three, NoiseTask(IMAGES[:44])) == lab.Accuracy.of(5, 44)
    assert always_three[2].training


@pytest.mark.parametrize(("alpha", "beta"), [(0.43, 4.14), (0.8, 1.0), (0.5, 0.0)])
def test_the_measured_subtraction_weight_is_the_closed_form_after_a_silent_blank(alpha, beta):
    frames = torch.rand(8, 3, 100) * torch.tensor([1.0, 0, 1])[:, None]
    weight = lab.subtraction_weight(dn.Additive(alpha, beta), frames)
    assert weight == pytest.approx(alpha * (1 - alpha) * beta, abs=1e-5)


def test_labels_count_from_zero():
    with pytest.raises(ValueError, match="from 0 up"):
        LabelledImages(IMAGES.pixels[:2], np.array([-1, 1]))


@pytest.mark.parametrize("task", [NoiseTask, NovelObjectTask, dn.stimuli.ReplacementTask, dn.stimuli.TwoObjectProbe])
def test_a_task_refuses_a_whole_dataset(task):
    with pytest.raises(TypeError, match=r"`\.train` or its `\.test`"):
        task(dn.stimuli.Dataset("mine", (), IMAGES, IMAGES))
