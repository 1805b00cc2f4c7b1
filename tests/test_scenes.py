"""The tasks of objects, checked from their pixels."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from divnorm.stimuli import (
    TASKS,
    Augmentation,
    AugmentedTask,
    LabelledImages,
    NovelObjectTask,
    OneObjectProbe,
    QuadrantNoiseTask,
    ReplacementTask,
    TwoObjectProbe,
    batches,
    border_display,
    gabor,
    quadrant_mask,
    random_patches,
    read_frames,
    sample_photographs,
    search_display,
)

STILL = dict.fromkeys(("rotation", "translation", "scaling", "shear", "noise", "brightness", "contrast"), 0)


def random_images(count=40, shape=(1, 6, 8)):
    return LabelledImages(np.random.default_rng(0).integers(64, 192, (count, *shape), np.uint8), np.arange(count))


def quadrants(frames):
    """Split frames into their quadrants, as `[batch, time, 4, ...]`."""
    return torch.stack([x for half in frames.chunk(2, -2) for x in half.chunk(2, -1)], 2)


@pytest.mark.parametrize("name", TASKS)
def test_every_task_is_seeded_and_takes_any_images(name):
    task = TASKS[name](random_images(shape=(3, 5, 7)))
    first, again, other = (next(batches(task, 8, seed)) for seed in (0, 0, 1))
    assert torch.equal(first.frames, again.frames)
    assert not torch.equal(first.frames, other.frames)
    assert first.frames.dtype == torch.float32
    assert 0 <= first.frames.min() <= first.frames.max() <= 1


def test_no_stimulus_depends_on_the_default_dtype():
    def stimuli():
        rng, file = np.random.default_rng(0), sample_photographs()[6]
        return [
            *(next(batches(make(random_images()), 2)).frames for make in TASKS.values()),
            gabor(9, np.arange(3.0)[::-1], 4, 2),
            search_display(30, rng).image,
            border_display(2, 30, rng).image,
            random_patches(file, 2),
            read_frames(file, (3, 8, 8)),
        ]

    expected = stimuli()
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(stimuli(), expected, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_probes_put_their_objects_in_opposite_corners():
    images = random_images()
    frames, labels = next(batches(TwoObjectProbe(images, onset=5, contrasts=(1.0, 0.5))))
    shown = (quadrants(frames) != 0.5).flatten(3).any(-1)
    assert shown[:, :5].eq(torch.tensor([1, 0, 0, 0])).all()
    assert shown[:, 5:].eq(torch.tensor([1, 0, 0, 1])).all()
    second = torch.from_numpy(images.luminance(labels[:, 5].numpy()))
    torch.testing.assert_close(quadrants(frames)[:, 5, 3], 0.5 + 0.5 * (second - second.mean((1, 2, 3), True)))
    alone = next(batches(OneObjectProbe(images, contrast=1.0)))
    assert torch.equal(alone.frames[:, -1], frames[:, 0])
    assert torch.equal(alone.labels[:, -1], labels[:, 4])


@given(st.integers(1, 12), st.integers(0, 8), st.integers(0, 99))
def test_the_replacement_answer_is_the_last_object_to_come_and_is_in_sight(objects, gap, seed):
    images = random_images()
    scene, (frames, labels) = next(ReplacementTask(images, 12, objects=objects, longest_gap=gap).trials(6, seed))
    patterns = torch.from_numpy(images.luminance(np.arange(len(images)))).flatten(1)
    patterns = torch.nn.functional.normalize(patterns - patterns.mean(1, keepdim=True))
    tiles = quadrants(frames).flatten(3) - 0.5
    present, identity = tiles.any(-1), (tiles @ patterns.T).argmax(-1)
    arrives = present & (tiles != torch.cat([0 * tiles[:, :1], tiles[:, :-1]], 1)).any(-1)
    assert arrives.sum((1, 2)).tolist() == [objects] * 6
    assert (present.sum(-1).numpy() == scene.visible().sum(-1)).all()
    for sample, t in np.ndindex(6, 12):
        quadrant = arrives[sample, : t + 1].nonzero()[-1, 1]
        assert present[sample, t, quadrant]
        assert identity[sample, t, quadrant] == labels[sample, t]


def test_places_are_reused_after_every_gap():
    scene, _ = next(ReplacementTask(random_images(200)).trials(200))
    same = np.triu(scene.quadrants[:, :, None] == scene.quadrants[:, None], 1)
    gaps = np.where(same, scene.onsets[:, None] - scene.offsets[..., None], 99).min(-1)
    assert set(gaps[gaps < 99]) == set(range(7))


def test_noise_and_contrast_are_correlated_in_time():
    images = random_images(400)
    clean, noisy, drifting = (
        next(batches(ReplacementTask(images, correlation=0.8, **x), 400)).frames
        for x in ({}, {"noise": 0.03}, {"contrast_drift": 0.2})
    )
    factor = ((drifting - 0.5).norm(dim=(3, 4)) / (clean - 0.5).norm(dim=(3, 4))).log()
    for values, deviation in (noisy - clean, 0.03), (factor, 0.2):
        assert values[:, 0].std() == pytest.approx(deviation, rel=0.1)
        assert values[:, -1].std() == pytest.approx(deviation, rel=0.1)
        assert (values[:, 1:] * values[:, :-1]).mean() / values.square().mean() == pytest.approx(0.8, abs=0.03)


def changed(picture, frames=2000, **amounts):
    augmentation = Augmentation(**STILL | amounts)
    return augmentation.apply(picture[None, None], np.array([frames]), np.random.default_rng(0))[:, 0]


def spot(**amounts):
    """Return where a blob 6 px right of and 4 px below the middle of a 31x41 picture ends up, as x + iy."""
    places = torch.complex(*torch.meshgrid(torch.arange(-20.0, 21), torch.arange(-15.0, 16), indexing="xy"))
    mass = changed(0.5 + 0.4 * (-(places - (6 + 4j)).abs().square() / 4).exp(), **amounts) - 0.5
    return (mass * places).sum((1, 2)) / mass.sum((1, 2))


@pytest.mark.parametrize(
    ("amount", "measure", "limit"),
    [
        ({"rotation": 12}, lambda z: (z / (6 + 4j)).angle().rad2deg(), 12),
        ({"translation": 4}, lambda z: z.real - 6, 4),
        ({"translation": 4}, lambda z: z.imag - 4, 4),
        ({"scaling": 0.1}, lambda z: z.abs() / abs(6 + 4j) - 1, 0.1),
        ({"shear": 5}, lambda z: ((z.real - 6) / 4).atan().rad2deg(), 5),
    ],
)
def test_each_movement_is_uniform_over_the_range_in_the_thesis(amount, measure, limit):
    assert all(getattr(Augmentation(), name) == value for name, value in amount.items())
    quantiles = measure(spot(**amount)).quantile(torch.tensor([0, 0.25, 0.75, 1]))
    assert (quantiles / limit).tolist() == pytest.approx([-1, -0.5, 0.5, 1], abs=0.07)


def test_noise_brightness_and_contrast():
    picture = torch.tensor([[0.3, 0.5], [0.5, 0.3]])
    assert (changed(picture, noise=0.1) - picture).std() == pytest.approx(0.1, rel=0.03)
    ratios = changed(picture, brightness=0.2) / picture
    assert [ratios.min(), ratios.max(), ratios.std((1, 2)).max()] == pytest.approx([0.8, 1.2, 0], abs=0.002)
    stretched = changed(picture, contrast=0.2)
    spans = (stretched[:, 0, 1] - stretched[:, 0, 0]) / 0.2
    assert [spans.min(), spans.max(), stretched.mean((1, 2)).max()] == pytest.approx([0.8, 1.2, 0.4], abs=0.002)


@pytest.mark.parametrize(("cumulative", "growth"), [(False, 1), (True, 3)])
def test_changes_build_up_from_each_onset_only_if_asked(cumulative, growth):
    probe = TwoObjectProbe(random_images(300), 12, onset=3, contrasts=(0.1, 0.1))
    task = AugmentedTask(probe, Augmentation(**STILL | {"noise": 0.02}, cumulative=cumulative))
    spread = quadrants(next(batches(task, 300)).frames - next(batches(probe, 300)).frames).std((0, 3, 4, 5))
    assert (spread[[0, 8, 3, 11], [0, 0, 3, 3]] / 0.02).tolist() == pytest.approx([1, growth] * 2, rel=0.05)
    assert spread[:3, 1:].max() == 0


def test_movements_build_up_as_a_random_walk():
    steps = spot(frames=30, translation=0.3, cumulative=True)
    assert steps.diff().real.abs().max() <= 0.301 < (steps - (6 + 4j)).real.abs().max()


def test_augmentation_of_nothing_changes_nothing():
    task = NovelObjectTask(random_images())
    torch.testing.assert_close(*(next(batches(x)) for x in (AugmentedTask(task, Augmentation(**STILL)), task)))


def test_the_noise_task_fits_in_a_quadrant():
    frames = next(batches(QuadrantNoiseTask(random_images(), (1.0,), variance=0.001))).frames
    assert frames[..., ~quadrant_mask(0, frames.shape)].eq(0.5).all()
    torch.testing.assert_close(
        frames[:, 2] - frames[:, 0] + 0.5, next(batches(OneObjectProbe(random_images(), contrast=1))).frames[:, 0]
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: NovelObjectTask(x, 0), "time must"),
        (lambda x: TwoObjectProbe(x, onset=20), "onset must"),
        (lambda x: OneObjectProbe(x, contrast=2), "contrast must"),
        (lambda x: ReplacementTask(x, 5), "objects must"),
        (lambda x: ReplacementTask(x, correlation=2), "correlation must"),
        (lambda x: Augmentation(scaling=1), "scaling must"),
        (lambda x: ReplacementTask(x, longest_gap=2.5), "longest_gap must"),
        (lambda x: QuadrantNoiseTask(x, shift=0.5), "shift must"),
        (lambda x: QuadrantNoiseTask(x, offset=np.nan), "offset must"),
        (lambda x: batches(NovelObjectTask(x), -1), "size must"),
        (lambda x: batches(NovelObjectTask(x), count=-1), "`count` must"),
        (lambda x: quadrant_mask(4, (8, 8)), "0, 1, 2 or 3"),
        (lambda x: LabelledImages(np.moveaxis(x.pixels, 1, -1), x.labels), "channels last"),
        (lambda x: LabelledImages(np.uint8(x.pixels > 127), x.labels), "only 0 and 1"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make(random_images())


def test_a_task_whose_own_painting_would_be_lost_cannot_be_augmented():
    with pytest.raises(TypeError, match="only once"):
        AugmentedTask(AugmentedTask(ReplacementTask(random_images(), noise=0.1)))
