"""Which images `divnorm respond` maps, where it puts them, and when it calls them done."""

import io
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import divnorm as dn
from divnorm.cli import main
from divnorm.errors import ArgumentError


@pytest.fixture(autouse=True)
def _in_a_folder_and_without_drawing(tmp_path, monkeypatch):
    """An overview takes far longer than these small maps do."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("divnorm.maps.pictures.plot_maps", lambda *_, **__: Figure(figsize=(0.1, 0.1)))


def save(*names):
    """Save a different picture under each name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(list(name.encode())).integers(256, size=(24, 24), dtype="u1")).save(name)


def respond(*arguments):
    return main(["respond", *arguments, "--model", "gsm-bsds500", "--stride", "12"])


def mapped(out="maps"):
    return sorted(file.parent.relative_to(out).as_posix() for file in Path(out).rglob("maps.npz"))


def assert_maps(folder, image, **options):
    with np.load(Path(folder, "maps.npz")) as arrays:
        expected = dn.respond(image, "gsm-bsds500", stride=12, progress=None, **options)
        np.testing.assert_allclose(arrays["response"], expected.response, rtol=1e-4)


def test_a_users_images_are_mapped_wherever_they_lie_and_divnorms_never_are():
    save("session/overview.png", "a.png")
    Path("session/run.json").write_text('{"subject": 2}')
    assert respond(".") == 0
    save("maps/a/mine.png")
    assert respond(".") == 0
    assert mapped() == ["a", "maps/a/mine", "session/overview"]
    assert dn.fit_images(".", "gsm", patches=1000).notes["images"] == 3


def test_maps_may_go_among_the_photographs():
    save("p/a.png", "p/a/b.png")
    assert respond("p", "--out", "p") == respond("p", "--out", "p") == 0
    assert mapped("p") == ["a-png", "a/b"]


@pytest.mark.parametrize(
    ("calls", "folders"),
    [
        ([["a.png"], ["a.png", "a.bmp"]], {"a": "a.png", "a-bmp": "a.bmp"}),
        ([["a.png"], ["a.bmp"], ["a.bmp", "a.png"]], {"a": "a.png", "a-bmp": "a.bmp"}),
        ([["a.png", "a.bmp"], ["a.png"]], {"a-png": "a.png", "a-bmp": "a.bmp"}),
        ([["a.1.png", "a.2.PNG"]], {"a.1": "a.1.png", "a.2": "a.2.PNG"}),
    ],
)
def test_an_image_keeps_its_folder_whatever_comes_with_it(calls, folders, capsys):
    for names in calls:
        save(*names)
        assert respond(*names) == 0
    assert mapped() == sorted(folders)
    assert capsys.readouterr().out.count("Exact inference") == len(folders)
    for folder, image in folders.items():
        assert_maps(Path("maps", folder), image)


def test_names_that_nearly_clash_get_folders_of_their_own(capsys):
    names = ["x/a.png", "y/A.png", "x/a-png.bmp", "x/b.png", "x/b.bmp"]
    save(*names)
    assert respond(*names) == respond(*reversed(names)) == 0
    assert len({folder.lower() for folder in mapped()}) == capsys.readouterr().out.count("already done") == 5
    save("y/b.png")
    assert respond("x/b.png", "y/b.png") == 1
    assert "Give the folder that holds both" in capsys.readouterr().err


def test_copies_of_one_picture_each_get_a_folder():
    save("p/a.png")
    Image.open("p/a.png").save("p/a.bmp")
    assert respond("p") == 0
    assert mapped() == ["a-bmp", "a-png"]


def test_a_changed_image_overwrites_nothing(capsys):
    save("a.png", "b.png")
    respond("a.png")
    shutil.copy("a.png", "old.png")
    shutil.copy("b.png", "a.png")
    assert respond("a.png") == 1
    assert "holds a different run" in capsys.readouterr().err
    assert_maps("maps/a", "old.png")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("maps.npz", None),
        ("response-45.png", None),
        ("overview.png", None),
        ("maps.npz", lambda content: content[:-30]),
        ("maps.npz", lambda content: content[:400] + bytes([content[400] ^ 1]) + content[401:]),
    ],
)
def test_maps_that_are_missing_or_damaged_are_made_again(name, damage, capsys):
    save("a.png")
    respond("a.png")
    file = Path("maps/a", name)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert respond("a.png") == 0
    assert "already done" not in capsys.readouterr().out
    assert file.exists()
    assert_maps("maps/a", "a.png")


def test_maps_of_format_1_are_still_finished_and_right(capsys):
    shutil.copytree(Path(__file__).with_name("stored") / "maps-format-1", "p")
    assert respond("p", "--out", "p") == 0
    assert capsys.readouterr().out == f"{Path('p', 'ramp')}: already done\n"
    assert_maps("p/ramp", "p/ramp.png")


def test_a_name_outside_the_outputs_code_page_stops_nothing(monkeypatch):
    save("p/α.png", "p/β.png")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True))
    assert respond("p") == 0
    assert mapped() == ["α", "β"]
    assert rb"\u03b2: Exact" in written.getvalue()


def test_an_image_that_cannot_be_read_is_named_and_stops_no_other(capsys):
    save("p/z.png")
    Path("p/phone.heic").write_bytes(b"ftyp")
    twelve_bits = np.random.default_rng(0).integers(4096, size=(24, 24), dtype="u2")
    Image.fromarray(twelve_bits).save("p/camera.png")
    assert respond("p") == 1
    assert mapped() == ["z"]
    errors = capsys.readouterr().err
    assert "phone.heic cannot be used" in errors
    assert "--bits 12" in errors
    assert respond("p/camera.png", "--bits", "12") == 0
    assert_maps("maps/camera", twelve_bits / 4095)
    assert dn.fit_images("p/camera.png", "gsm", patches=1000, bits=12).notes["command"].endswith("--bits 12")


def test_a_setting_that_would_be_lost_is_refused(capsys):
    save("a.png")
    with pytest.raises(ArgumentError, match="takes no steps"):
        dn.fit_images(".", "mgsm", steps=5)
    assert main(["respond", "a.png", "--model", "lattice-bsds500", "--cue", "x=3,x=9"]) == 1
    assert "twice" in capsys.readouterr().err


def test_wildcards_that_the_shell_left_are_expanded(capsys):
    save("p/a.png", "p/b.jpg", "p/[a].png")
    assert respond("p/[a].png") == respond("p/*.jpg") == 0
    assert mapped() == ["[a]", "b"]
    assert respond("p/*.tif") == 1
    assert "There is no file" in capsys.readouterr().err
