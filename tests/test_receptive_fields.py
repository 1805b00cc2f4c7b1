"""The centres of receptive fields, against the arithmetic of strides and padding."""

import numpy as np
import pytest
import torch
from test_axes import Apply
from torch import nn

import divnorm as dn
from divnorm import lab

BRANCHES = Apply(
    lambda x, *convolutions: torch.cat([convolution(x) for convolution in convolutions], 1),
    *(nn.Conv2d(1, 1, width, padding=width // 2) for width in (1, 3, 11)),
)
# Each has the image's size, and the stride and the offset of its units' centres.
MAPS = {
    "wider than the image": ([nn.Conv2d(1, 2, 27, padding=13)], 20, 1, 0),
    "strided and wider": ([nn.Conv2d(1, 2, 7, 2, 3), nn.Conv2d(2, 2, 11, padding=5)], 20, 2, 0),
    "an unseen last pixel": ([nn.MaxPool2d(3), nn.Conv2d(1, 2, 5, padding=2)], 20, 3, 1),
    "channels of several widths": ([BRANCHES], 20, 1, 0),
}


@pytest.mark.parametrize("name", MAPS)
def test_fields_that_reach_into_the_padding_keep_their_centres(name):
    layers, size, stride, offset = MAPS[name]
    net, pixels = dn.Sequential(*layers, dn.Additive()), [1, 4, 16, 18]
    regions = {f"{x}": np.s_[..., x : x + 1] for x in pixels}
    (fields,) = lab.receptive_fields(net, torch.zeros(1, 1, 1, size, size), regions).values()
    for pixel, units in zip(pixels, fields.values(), strict=True):
        top_row = units[:, 0]
        expected = offset + stride * torch.arange(units.shape[-1]) == pixel
        assert torch.equal(top_row, expected.expand_as(top_row))


def test_tokens_have_the_centres_of_their_patches():
    net = dn.Sequential(nn.Conv2d(1, 2, 4, 4), Apply(lambda x: x.flatten(2).mT), dn.Additive())
    units = lab.receptive_fields(net, torch.zeros(1, 1, 1, 12, 12), {"it": np.s_[4:, :4]})["2"]["it"]
    assert units[:, 0].nonzero().flatten().tolist() == [3, 6]


def test_a_layer_that_drops_nan_is_an_error_whose_advice_works():
    def fields(spike):
        net = dn.Sequential(nn.Conv2d(1, 1, 1), Apply(spike), dn.Additive())
        return lab.receptive_fields(net, torch.zeros(1, 1, 1, 6, 6), {"it": np.s_[:2, :3]})

    with pytest.raises(ValueError, match="none reached the layer 2"):
        fields(lambda x: (x > 0).float())
    assert fields(lambda x: (x > 0).float() + 0 * x)["2"]["it"].sum() == 6


def test_colours_are_not_taken_for_the_width():
    net = dn.Sequential(Apply(lambda x: x.movedim(-1, 1)), nn.Conv2d(3, 2, 1), dn.Additive())
    with pytest.raises(ValueError, match="colours"):
        lab.receptive_fields(net, torch.zeros(1, 1, 8, 8, 3), {"top": np.s_[:4, :]})
