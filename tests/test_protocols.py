"""The grating protocols and their indices, on models whose answers are known."""

import math

import numpy as np
import pytest
import torch
import xarray as xr

from divnorm import lab
from divnorm.stimuli import Grating, display


def amplitude(images, orientation, diameter=math.inf, hole=0):
    """The contrast of the best-matching grating in a region."""
    pair = [Grating(images.shape[1], orientation=orientation, phase=x) for x in (0, 90)]
    inside = Grating(images.shape[1], frequency=0, diameter=diameter, hole=hole).modulation().flatten() == 1
    templates = torch.stack([x.modulation().flatten() * inside for x in pair], 1)
    return torch.linalg.lstsq(templates, 2 * images.double().flatten(1).T - 1).solution.norm(dim=0)


def test_a_grating_has_its_orientation_contrast_and_area():
    vertical = display(Grating(contrast=0.4))
    assert vertical[3, 10:15].tolist() == pytest.approx([0.7, 0.5, 0.3, 0.5, 0.7])
    torch.testing.assert_close(display(Grating(contrast=0.4, orientation=90)), vertical.T)
    assert display(Grating(orientation=45)).diagonal().tolist() == pytest.approx([1] * 21)
    ring = Grating(frequency=0, diameter=15, hole=7).modulation()
    assert ring.sum().item() == pytest.approx(math.pi * (15**2 - 7**2) / 4, rel=0.02)
    with pytest.raises(ValueError, match="range of the display"):
        display(Grating(), Grating(orientation=90))


def test_size_tuning_of_a_ratio_of_two_pools():
    def cell(images):
        return (amplitude(images, 0, 9) / (1 + amplitude(images, 0, 20, hole=12))).numpy()

    responses = lab.size_tuning(cell, contrasts=[1, 0.25])
    assert responses.dims == ("contrast", "diameter")
    assert lab.suppression_index(responses).values == pytest.approx([1 - 1 / 2, 1 - 1 / 1.25], abs=0.02)
    assert lab.summation_field(responses).values == pytest.approx([9, 9], abs=0.5)


def test_surround_orientation_is_relative_to_the_centre_and_units_can_be_chosen():
    def cells(images):
        return torch.stack([images.mean((1, 2)), 1 - amplitude(images, 30, 30, hole=14)], 1)

    responses = lab.surround_orientation(cells, Grating(31, orientation=30, contrast=0.5, diameter=11), unit=1)
    assert responses.idxmin().item() == 0
    evoked = np.array([responses.min(), responses.sel(orientation=90), responses.centre_alone])
    assert evoked + responses.blank == pytest.approx([0.5, 1, 1], abs=0.03)


def test_a_simple_cell_of_any_phase_sees_the_centre():
    odd = Grating(phase=90, diameter=9).modulation().flatten().float()
    responses = lab.surround_orientation(lambda images: ((images - 0.5).flatten(1) @ odd).relu())
    assert responses.values == pytest.approx(responses.centre_alone)
    assert responses.centre_alone > 1


def test_c50_and_masking_of_the_normalization_equation():
    def cell(images):
        test, mask = amplitude(images, 0) ** 2, amplitude(images, 90) ** 2
        return test / (0.03**2 + test + mask)

    full, contrasts = Grating(size=20), [0, *np.geomspace(0.003, 0.9, 40)]
    assert lab.c50(lab.contrast_response(cell, full, contrasts=contrasts)).item() == pytest.approx(0.03, rel=0.01)
    masked = lab.cross_orientation(cell, full, contrasts=contrasts, masks=[0, 0.04])
    assert lab.c50(masked).values == pytest.approx([0.03, 0.05], rel=0.01)


def test_indices_of_a_silent_unit_are_undefined_and_order_does_not_matter():
    curves = xr.DataArray([[0, 0, 0], [6, 4, 8]], {"diameter": [9, 1, 3]}, ["cell", "diameter"])
    np.testing.assert_equal(lab.suppression_index(curves).values, [np.nan, 0.25])
    np.testing.assert_equal(lab.summation_field(curves).values, [np.nan, 3])
    with pytest.raises(ValueError, match="by contrast"):
        lab.c50(curves)
    with pytest.raises(ValueError, match=r"\[n, units\]"):
        lab.contrast_response(lambda images: images)


def test_default_diameters_resolve_a_small_field_in_a_large_image():
    def cell(images):
        energy = (images - 0.5).square()
        return energy[:, 62:65, 62:65].sum((1, 2)) / (0.1 + energy[:, 59:68, 59:68].sum((1, 2)))

    grating = Grating(127, 0.2)
    default = lab.size_tuning(cell, grating, contrasts=[1])
    fine = lab.size_tuning(cell, grating, diameters=[*np.arange(1, 6, 0.25), 127], contrasts=[1])
    assert default.diameter[-1] == 127
    assert lab.suppression_index(default).item() == pytest.approx(lab.suppression_index(fine).item(), abs=0.01)
    assert lab.summation_field(default).item() == pytest.approx(lab.summation_field(fine).item(), abs=0.3)
