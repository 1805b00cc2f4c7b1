"""Maps from models other than the shipped ones, and from previews that fail their check."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import divnorm as dn
from divnorm.cli import main
from divnorm.errors import DataError, RunError
from divnorm.maps import pictures as map_pictures
from divnorm.stimuli import read_image, sample_photographs

ANGLES = [0, 30, 60, 90, 120, 150]


def respond(*arguments, **options):
    return dn.respond(*arguments, progress=None, **options)


def waves(shape, angle, frequency=0.2):
    """Stripes at an angle anticlockwise from vertical, as complex numbers, and each pixel's x and y."""
    y, x = torch.meshgrid(*(torch.arange(side).double() - side // 2 for side in shape), indexing="ij")
    turn = math.radians(angle)
    return torch.exp(2j * math.pi * frequency * (x * math.cos(turn) - y * math.sin(turn))), x, y


def gabors(shape, angles, shift=0, frequency=0.2):
    pairs = []
    for angle in angles:
        carrier, x, y = waves(shape, angle, frequency)
        pair = carrier * (-((x - shift) ** 2 + y**2) / 12).exp()
        pairs += [pair.real, pair.imag]
    return torch.stack(pairs) / pairs[0].norm()


def fitted(kind, *groups, **options):
    filters = dn.Filters(kernels=torch.cat(groups))
    patches = torch.rand(400, *groups[0].shape[1:]) * torch.rand(400, 1, 1)
    return kind([len(group) for group in groups], filters=filters).fit(filters.observe(patches), **options)


@pytest.fixture(scope="module")
def image():
    return read_image(sample_photographs()[2])[100:140, 200:251]


@pytest.mark.parametrize("shape", [(31, 31), (16, 25)])
def test_a_map_has_the_filters_own_size_and_orientations(shape, image):
    model = fitted(dn.MGSM, gabors(shape, ANGLES), *(gabors(shape, [angle], 6) for angle in ANGLES))
    found = respond(image, model, stride=13)
    padded = torch.from_numpy(np.pad(image, [(side // 2,) * 2 for side in shape], "reflect"))
    patches = torch.stack([padded[y:, x:][: shape[0], : shape[1]] for y in found.y.values for x in found.x.values])
    expected = model.estimate(patches, gates=True)
    assert found.orientation.values.tolist() == ANGLES
    assert found.gate.dims == found.response.dims == ("orientation", "y", "x")
    np.testing.assert_allclose(found.response, expected.value.T.reshape(6, 3, 4), rtol=1e-4)
    np.testing.assert_allclose(found.gate, expected.gates.T.reshape(6, 3, 4), atol=1e-5)
    grating = respond(0.5 + 0.4 * waves((41, 41), 120)[0].real, model, stride=41)
    assert grating.response.idxmax("orientation").item() == 120
    with pytest.raises(DataError, match=f"filters need {shape[1]}x{shape[0]}"):
        respond(image[: shape[0] - 1], model)


def test_gates_by_place_and_filters_of_two_scales_are_not_named_for_orientations(image):
    shape = 25, 25
    centre = torch.cat([gabors(shape, [0, 90]), gabors(shape, [0, 90], frequency=0.35)])
    model = fitted(dn.MGSM, centre, *(gabors(shape, [0, 90], shift) for shift in (-8, -4, 4, 8)))
    found = respond(image, model, stride=20)
    assert found.gate.dims == ("group", "y", "x")
    names = [*(f"response-pair-{n}" for n in range(4)), "salience", *(f"gate-group-{n}" for n in range(1, 5))]
    assert [name for name, _ in map_pictures.pictures(found)] == names


def test_a_preview_takes_any_number_of_gates_and_any_filters(image):
    shape = 16, 25
    groups = gabors(shape, ANGLES), gabors(shape, [0], 6), gabors(shape, [0], -6)
    model = fitted(dn.ThirdOrder, *groups, steps=5, symmetric=False)
    encoder = dn.fit_encoder(model, sample_photographs()[2], patches=1500, progress=None)
    preview, exact = respond(image, model, preview=encoder, stride=5), respond(image, model, stride=5)
    assert preview.method == "preview"
    assert (preview.response.shape, preview.gate.shape) == ((6, 8, 10), (2, 8, 10))
    assert float((abs(preview.response - exact.response) / exact.response).median()) < 0.03
    assert float(abs(preview.gate - exact.gate).mean()) < 0.03
    titles = [panel.get_title() for panel in map_pictures.overview(image, preview).axes if panel.get_visible()]
    assert titles[3:] == [*(f"Response, {angle}°" for angle in ANGLES), "Gate, group 1", "Gate, group 2"]
    with pytest.raises(ValueError, match="encoder"):
        respond(image, model, preview=nn.Sequential(nn.Linear(21, 8)))


def test_a_preview_that_fails_its_check_gives_way_to_exact_inference(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray((127.5 + 127 * waves((33, 33), 0, 0.25)[0].real).round().byte().numpy()).save("grating.png")
    found, exact = respond("grating.png", preview=True, stride=3), respond("grating.png", stride=3)
    assert found.equals(exact)
    assert found.method == "exact"
    assert found.attrs["95th_percentile_error"] > 0.1

    command = ["respond", "grating.png", "--preview", "--stride", "3"]
    with monkeypatch.context() as unchecked:
        unchecked.setattr("divnorm.maps.tiling._MOST_ERROR", math.inf)
        assert main(command) == 0
    assert main(command) == main(command) == 0
    said = capsys.readouterr().out.splitlines()
    assert ["Preview at" in said[0], "failed its check" in said[1], "already done" in said[2]] == [True] * 3
    with np.load(Path("maps", "grating-preview", "maps.npz")) as arrays:
        np.testing.assert_array_equal(arrays["response"], exact.response)


@pytest.mark.filterwarnings("ignore:NUTS mixed poorly")
def test_nuts_maps_a_few_locations(image):
    options = {"method": "nuts", "draws": 8, "warmup": 8, "chains": 1, "noise_pairs": 2}
    found = respond(image[:21, :21], stride=21, **options)
    expected = dn.load("third-order-bsds500").respond(image[None, :21, :21], **options)
    np.testing.assert_allclose(found.response[:, 0, 0], expected[0], rtol=1e-5)
    assert found.gate.shape == (4, 1, 1)
    for slow in {}, {"stride": 21, "preview": True}:
        with pytest.raises(RunError, match="NUTS is slow"):
            respond(image, **slow, **options)


def test_every_kind_of_array_gives_the_same_map(image):
    pixels = (255 * image).byte().numpy()
    palette = Image.fromarray(255 - pixels)
    palette.putpalette(np.arange(256, dtype=np.uint8)[::-1].repeat(3).tobytes())
    expected = respond(pixels, "gsm-bsds500", stride=20).response
    for same in palette, pixels[::-1].copy()[::-1], (pixels / 255).astype(">f8"), (pixels / 255).tolist():
        np.testing.assert_allclose(respond(same, "gsm-bsds500", stride=20).response, expected, rtol=1e-4)


def test_a_preview_is_mended_where_a_grating_is_set_into_a_photograph(monkeypatch):
    picture = read_image(sample_photographs()[1])[100:].clone()
    picture[40:70, 200:230] = 0.5 + 0.25 * waves((30, 30), 135, 0.25)[0].real
    monkeypatch.setattr("divnorm.maps.tiling._SUSPECTS", 10)
    mended = respond(picture, preview=True, stride=2)
    monkeypatch.setattr("divnorm.maps.tiling._SUSPECTS", 0)
    plain = respond(picture, preview=True, stride=2)
    assert (plain.method, mended.method) == ("preview", "preview")
    assert mended.mended_locations == (mended.response != plain.response).any("orientation").sum()
    assert "mended" in map_pictures.description(mended)

    model = dn.load("third-order-bsds500")
    patches = picture[40:71, 200:231].unfold(0, 21, 2).unfold(1, 21, 2)
    exact = model.respond(patches.flatten(0, 1)).T.reshape(4, 6, 6).numpy()
    before, after = (
        abs(maps.response.sel(y=slice(50, 60), x=slice(210, 220)) - exact) / exact.clip(0.1 * model.response_scale)
        for maps in (plain, mended)
    )
    assert before.max() > 0.2
    assert after.max() < 0.13
    np.testing.assert_array_equal(mended.salience, mended.response.max("orientation"))


def test_a_pillow_image_of_unknown_or_lost_depth_is_refused():
    with pytest.raises(DataError, match="Give the path of its file"):
        respond(Image.new("RGB", (21, 21), (15, 9, 3)), "gsm-bsds500", bits=12)
    with pytest.raises(DataError, match=r"This image cannot be used.*bits=12"):
        respond(Image.new("I;16", (21, 21), 4000), "gsm-bsds500")
