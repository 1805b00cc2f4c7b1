"""Image files whose samples are easily misread, and the folders that hold them."""

import json
import os
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from divnorm.data.images import image_files
from divnorm.errors import ArgumentError, DataError
from divnorm.stimuli import random_patches, read_frames, read_image

RNG = np.random.default_rng(0)
SHADES = np.concatenate([np.zeros((1, 25, 3)), RNG.uniform(size=(31, 25, 3)), np.ones((1, 25, 3))])
ALPHA = RNG.integers(3, size=(33, 25, 1)) / 2


def stored(values, bits):
    return np.round(values * (2**bits - 1)).astype(np.uint8 if bits <= 8 else np.uint16)


def assert_reads_as(path, expected, bits=16):
    """Assert that each sample of a file is read to within half a level."""
    image = read_image(path, colour=True).permute(1, 2, 0)
    np.testing.assert_allclose(image, np.broadcast_to(np.atleast_3d(expected), image.shape), atol=0.51 / (2**bits - 1))
    assert image.shape[:2] == expected.shape[:2]


def png(values, bits, **chunks):
    """Return a grey or RGB PNG file, written from the specification."""
    bit_rows = np.unpackbits(values.astype(">u2").view(np.uint8).reshape(len(values), -1, 2), axis=2)[..., -bits:]
    rows = b"".join(b"\0" + np.packbits(row).tobytes() for row in bit_rows)
    header = struct.pack(">2I5B", values.shape[1], len(values), bits, 2 * (values.ndim == 3), 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    bodies = [name.encode() + body for name, body in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies
    )


@pytest.mark.parametrize(("bits", "channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
@pytest.mark.parametrize("row", [0, 5, -1])
def test_a_transparent_colour_is_mid_grey_at_every_depth(bits, channels, row, tmp_path):
    values = stored(SHADES if channels == 3 else SHADES[..., 0], bits)
    clear = values[row, 0]
    (tmp_path / "a.png").write_bytes(png(values, bits, tRNS=np.array(clear, ">u2").tobytes()))
    pixels = np.atleast_3d(values)
    assert_reads_as(tmp_path / "a.png", np.where((pixels == clear).all(2, keepdims=True), 0.5, pixels / (2**bits - 1)))


@pytest.mark.parametrize("bits", [4, 8, 10, 12, 16])
@pytest.mark.parametrize("shades", [SHADES, SHADES[..., 0]])
@pytest.mark.parametrize("container", ["jp2", "j2k"])
def test_jpeg_2000_of_any_depth(bits, shades, container, tmp_path):
    content = imagecodecs.jpeg2k_encode(stored(shades, bits), 0, codecformat=container, bitspersample=bits)
    (tmp_path / f"a.{container}").write_bytes(content)
    assert_reads_as(tmp_path / f"a.{container}", shades, bits)


@pytest.mark.parametrize("bits", [4, 8, 12, 16])
@pytest.mark.parametrize("variant", [2, 3, 5, 6])
def test_netpbm_keeps_all_its_bits(bits, variant, tmp_path):
    shades = SHADES if variant in (3, 6) else SHADES[..., 0]
    values = stored(shades, bits)
    body = " ".join(map(str, values.flat)).encode() if variant < 5 else values.byteswap().tobytes()
    (tmp_path / "a.pnm").write_bytes(f"P{variant}\n# 7 by 7\n25 33\n{2**bits - 1}\n".encode() + body)
    assert_reads_as(tmp_path / "a.pnm", shades, bits)


def largest_value(value):
    return {"extratags": [(281, "H", 1, value, False)]}


TWELVE_BITS = {
    "tagged.tif": lambda path, x: tifffile.imwrite(path, stored(x, 12), **largest_value(4095)),
    "tagged-and-scaled.tif": lambda path, x: tifffile.imwrite(path, stored(x, 16), **largest_value(4095)),
    "a.ome.tif": lambda path, x: tifffile.imwrite(path, stored(x, 12), metadata={"SignificantBits": 12}),
    "unscaled.png": lambda path, x: path.write_bytes(png(stored(x, 12), 16, sBIT=b"\x0c")),
    "scaled.png": lambda path, x: path.write_bytes(png(stored(x, 16), 16, sBIT=b"\x0c")),
}


@pytest.mark.parametrize("name", TWELVE_BITS)
def test_a_stated_depth_decides_white(name, tmp_path):
    TWELVE_BITS[name](tmp_path / name, SHADES[..., 0])
    assert_reads_as(tmp_path / name, SHADES[..., 0], 12)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("opaque", [False, True])
def test_an_unstated_depth_is_asked_for(bits, opaque, tmp_path):
    values = stored(0.9 * SHADES, bits).astype(np.uint16)
    channels = np.dstack([values, np.full_like(values[..., 0], 65535)]) if opaque else values
    (file := tmp_path / "a.png").write_bytes(imagecodecs.png_encode(channels))
    with pytest.raises(DataError, match=f"`bits={bits}`.* `bits=16`"):
        read_image(file)
    np.testing.assert_allclose(
        read_image(file, colour=True, bits=bits).permute(1, 2, 0), values / (2**bits - 1), 0, 1e-7
    )
    np.testing.assert_allclose(read_frames(file, (3, 33, 25), bits=16)[0].permute(1, 2, 0), values / 65535, 0, 1e-7)
    assert random_patches(file, 3, bits=bits).mean() > 0.4
    with pytest.raises(DataError, match=f"not from 0 to {2 ** (bits - 1) - 1}"):
        read_image(file, bits=bits - 1)


def test_a_dark_image_that_was_scaled_up_is_read(tmp_path):
    values = stored(0.2 * SHADES, 8)
    tifffile.imwrite(tmp_path / "a.tif", values * np.uint16(257))
    assert_reads_as(tmp_path / "a.tif", values / 255)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("premultiplied", [False, True])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
def test_a_tiff_with_alpha_lies_over_grey(bits, premultiplied, planar, photometric, tmp_path):
    shades = SHADES if photometric == "rgb" else SHADES[..., :1]
    values = stored(np.dstack([shades * ALPHA if premultiplied else shades, ALPHA]), bits)
    tifffile.imwrite(
        tmp_path / "a.tif",
        np.moveaxis(values, 2, 0) if planar else values,
        photometric=photometric,
        planarconfig="separate" if planar else "contig",
        extrasamples=["assocalpha" if premultiplied else "unassalpha"],
    )
    assert_reads_as(tmp_path / "a.tif", ALPHA * shades + (1 - ALPHA) / 2, bits - 1)


def pages(path, *pages):
    with tifffile.TiffWriter(path) as file:
        for values, options in pages:
            file.write(values, **options)


GREY = stored(SHADES[..., 0], 8)
THUMBNAIL = GREY[:8, :8]
PALETTE = np.tile(np.arange(256, dtype=np.uint16)[::-1] * 257, (3, 1))
FORMS = {
    "below.tif": lambda path: pages(path, (THUMBNAIL, {"subfiletype": 1, "subifds": 1}), (GREY, {})),
    "below-unmarked.tif": lambda path: pages(path, (THUMBNAIL, {"subifds": 1}), (GREY, {})),
    "second.tif": lambda path: pages(path, (THUMBNAIL, {"subfiletype": 1}), (GREY, {}), (255 - GREY, {})),
    "second-palette.tif": lambda path: pages(
        path, (THUMBNAIL, {"subfiletype": 1}), (255 - GREY, {"colormap": PALETTE})
    ),
    "old-palette.tif": lambda path: tifffile.imwrite(path, 255 - GREY, colormap=PALETTE >> 8),
    "pyramid.tif": lambda path: pages(path, (GREY, {"subifds": 1}), (THUMBNAIL, {"subfiletype": 1})),
    "movie.tif": lambda path: tifffile.imwrite(path, np.stack([GREY, ~GREY]), imagej=True, metadata={"axes": "TYX"}),
    "big-tiled.tif": lambda path: tifffile.imwrite(path, GREY, bigtiff=True, tile=(16, 16), compression="zlib"),
    "inverted.tif": lambda path: tifffile.imwrite(path, 255 - GREY, photometric="miniswhite"),
    "half.tif": lambda path: tifffile.imwrite(path, np.float16(GREY / 255)),
    "cmyk.tif": lambda path: tifffile.imwrite(path, np.dstack([0 * GREY] * 3 + [~GREY]), photometric="separated"),
    "bad-orientation.tif": lambda path: tifffile.imwrite(path, GREY, extratags=[(274, "H", 1, 9, True)]),
    "really-png.jpg": lambda path: Image.fromarray(GREY).save(path, "png"),
    "a.tga": lambda path: Image.fromarray(GREY).save(path),
    **dict.fromkeys(
        ["moving.gif", "moving.png", "moving.webp"],
        lambda path: Image.fromarray(GREY).save(
            path, save_all=True, append_images=[Image.fromarray(255 - GREY)], lossless=True
        ),
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_main_image_is_found(name, tmp_path):
    FORMS[name](tmp_path / name)
    assert_reads_as(tmp_path / name, GREY / 255, 10)


MOVIE = np.stack([GREY, 0 * GREY, ~GREY, GREY // 200, GREY[::-1]])


def save_movie(path, mode="L"):
    first, *others = (Image.fromarray(frame).convert(mode) for frame in MOVIE)
    first.save(path, save_all=True, append_images=others, lossless=True)


STACKS = {
    **dict.fromkeys(["a.gif", "a.png", "a.webp", "pillow.tif"], save_movie),
    "palette.tif": lambda path: save_movie(path, "P"),
    "imagej.tif": lambda path: tifffile.imwrite(path, MOVIE, imagej=True, metadata={"axes": "TYX"}),
    "thumbnail.tif": lambda path: pages(path, (THUMBNAIL, {"subfiletype": 1}), (MOVIE, {})),
    "dark-frame.tif": lambda path: tifffile.imwrite(path, MOVIE * np.uint16(256)),
    "12.ome.tif": lambda path: tifffile.imwrite(
        path, stored(MOVIE / 255, 12), metadata={"axes": "TYX", "SignificantBits": 12}
    ),
}


@pytest.mark.parametrize("name", STACKS)
def test_every_frame_of_a_stack_is_read_at_one_depth(name, tmp_path):
    STACKS[name](tmp_path / name)
    rgb = np.dstack([GREY] * 3)
    tifffile.imwrite(tmp_path / "z.tif", rgb, photometric="rgb", metadata={"axes": "YXC"})
    frames = read_frames(tmp_path, (1, *GREY.shape))[:, 0]
    np.testing.assert_allclose(frames, np.concatenate([MOVIE, GREY[None]]) / 255, rtol=0.004, atol=2e-4)


def cut_between_pages(path):
    pages(path, *((frame, {"metadata": None}) for frame in MOVIE))
    with tifffile.TiffFile(path) as file:
        end = file.pages[3].offset - 1
    path.write_bytes(path.read_bytes()[:end])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: tifffile.imwrite(path, np.stack([MOVIE] * 2), metadata={"axes": "TZYX"}), "not one sequence"),
        (lambda path: tifffile.imwrite(path, MOVIE, truncate=True), "only 1 of its 5 frames"),
        (cut_between_pages, "truncated"),
    ],
)
def test_a_stack_that_would_lose_or_mix_frames_is_refused(write, message, tmp_path):
    write(tmp_path / "a.tif")
    with pytest.raises(DataError, match=message):
        read_frames(tmp_path / "a.tif", (1, 8, 8))


@pytest.mark.parametrize("name", ["a.png", "16.png", "a.tif", "16.tif", "palette.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_undone(name, orientation, tmp_path):
    # Each entry puts the top row and the left column where the EXIF standard says that they are stored.
    turned = [GREY, GREY[:, ::-1], GREY[::-1, ::-1], GREY[::-1], GREY.T, GREY.T[::-1], GREY.T[::-1, ::-1], GREY[::-1].T]
    values, exif = turned[orientation - 1], Image.Exif()
    exif[274] = orientation
    image = Image.fromarray(values * np.uint16(257) if name.startswith("16") else values)
    image.convert("P" if name == "palette.tif" else image.mode).save(tmp_path / name, exif=exif, lossless=True)
    assert_reads_as(tmp_path / name, GREY / 255)


RGB = stored(SHADES, 8)
REFUSED = {
    "int8.tif": (lambda path: tifffile.imwrite(path, GREY.view(np.int8)), "int8, from -"),
    "int16.tif": (lambda path: tifffile.imwrite(path, np.int16(GREY) * 100), "int16, from 0 to 25500"),
    "uint32.tif": (lambda path: tifffile.imwrite(path, np.uint32(GREY)), "uint32"),
    "signed.jp2": (lambda path: path.write_bytes(imagecodecs.jpeg2k_encode(GREY.view(np.int8), 0)), "int8"),
    "holes.tif": (lambda path: tifffile.imwrite(path, np.where(GREY > 9, 0.5, np.nan)), "NaN"),
    "mask.png": (lambda path: Image.fromarray(GREY // 128).save(path), "bits=1"),
    "own-maximum.tif": (lambda path: tifffile.imwrite(path, GREY * np.uint16(9), **largest_value(2295)), "bits=12"),
    "shifted.tif": (lambda path: tifffile.imwrite(path, np.uint16(GREY) << 4), "bits=12"),
    "mosaic.tif": (lambda path: tifffile.imwrite(path, GREY * np.uint16(257), photometric="cfa"), "CFA"),
    "bands.tif": (lambda path: tifffile.imwrite(path, RGB, photometric="minisblack", planarconfig="contig"), "3 chan"),
    "composite.tif": (
        lambda path: tifffile.imwrite(path, np.moveaxis(RGB, 2, 0), imagej=True, metadata={"axes": "CYX"}),
        "3 channels as pages",
    ),
    "axes.tif": (lambda path: tifffile.imwrite(path, np.stack([GREY] * 2), metadata={"axes": "CYX"}), "2 channels"),
    "other.png": (lambda path: Image.fromarray(RGB).save(path, "sgi"), "format SGI"),
    "phone.HEIC": (lambda path: path.write_bytes(b"ftyp"), "Export it"),
    "empty.png": (lambda path: path.touch(), "not an image"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_right_is_refused_by_cause(name, tmp_path):
    write, cause = REFUSED[name]
    write(tmp_path / name)
    with pytest.raises(DataError, match=rf"{name}.*{cause}") as error:
        read_frames(tmp_path, (1, 8, 8))
    assert "remove" not in str(error.value).lower()


@pytest.mark.parametrize("suffix", ["bmp", "gif", "jp2", "jpg", "pgm", "png", "tif", "webp"])
@pytest.mark.parametrize("deep", [False, True])
def test_a_truncated_file_is_refused(suffix, deep, tmp_path):
    values = stored(SHADES[..., 0], 16) if deep and suffix in ("jp2", "pgm", "png", "tif") else GREY
    Image.fromarray(values).save(file := tmp_path / f"a.{suffix}")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(DataError, match="cannot be used"):
        read_image(file)


def test_frames_come_from_a_file_a_folder_or_several(tmp_path):
    for name, values in ("cat.png", GREY), ("dog.png", 255 - GREY):
        Image.fromarray(values).save(tmp_path / name)
    middle = torch.tensor(GREY[None, None, 4:29] / 255).float()
    torch.testing.assert_close(read_frames(str(tmp_path / "cat.png"), (1, 25, 25)), middle)
    for several in tmp_path, [tmp_path], iter(sorted(tmp_path.iterdir())):
        torch.testing.assert_close(read_frames(several, np.array([1, 25, 25])), torch.cat([middle, 1 - middle]))
    for files, shape, error, message in [
        ([], (1, 8, 8), ArgumentError, "at least one"),
        (tmp_path / "cow.png", (1, 8, 8), DataError, "no file at .*cow.png"),
        (tmp_path, (8, 8, 3), ArgumentError, "channels, height, width"),
        (tmp_path, (8, 8), ArgumentError, "channels, height, width"),
    ]:
        with pytest.raises(error, match=message):
            read_frames(files, shape)


def test_a_shape_may_bring_its_own_crop(tmp_path):
    class Corner(tuple):
        def fit(self, image):
            return image[:, :4, :5]

    Image.fromarray(RGB).save(tmp_path / "a.png")
    np.testing.assert_allclose(read_frames(tmp_path, Corner((3, 4, 5)))[0].permute(1, 2, 0), RGB[:4, :5] / 255, 1e-6)


def test_only_divnorms_own_pictures_are_passed_over(tmp_path):
    ours = ["map/overview.png", "map/gate-45.png", "map/gate-group-2.png", "study/figures/a.png"]
    theirs = ["map/mine.png", "study/figures/mine.png", "session/overview.png", "paper/figures/a.png", "raw.JPG"]
    for name in *ours, *theirs, "study/figures/a.pdf", "paper/figures/a.pdf", "raw.NEF":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    manifests = {"map": {"image": "0"}, "study": {"study": "tour"}}
    for folder, configuration in manifests.items():
        (tmp_path / folder / "run.json").write_text(json.dumps({"format": 1, "configuration": configuration}))
    (tmp_path / "session" / "run.json").write_text('{"image": "face", "format": 1}')
    (tmp_path / "paper" / "run.json").write_text("[1, 2")
    assert set(image_files(tmp_path)) == {tmp_path / name for name in theirs}
    (tmp_path / "map" / "mine.png").unlink()
    with pytest.raises(DataError, match="only divnorm's own"):
        image_files(tmp_path / "map")


def test_a_folder_that_cannot_be_listed_is_not_passed_over(tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir()
    (tmp_path / "a.png").touch()
    scan = os.scandir

    def guarded(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scan(path)

    monkeypatch.setattr(os, "scandir", guarded)
    with pytest.raises(DataError, match=r"locked.*Permission denied"):
        image_files(tmp_path)


def test_a_depth_leaves_shallower_files_in_the_folder_their_own_white(tmp_path):
    shades = SHADES[..., 0]
    tifffile.imwrite(tmp_path / "bytes.tif", stored(shades, 8))
    tifffile.imwrite(tmp_path / "camera.tif", stored(shades, 14))
    tifffile.imwrite(tmp_path / "floats.tif", shades)
    tifffile.imwrite(tmp_path / "stated.tif", stored(shades, 10), **largest_value(1023))
    frames = read_frames(tmp_path, (1, 33, 25), bits=14)
    np.testing.assert_allclose(frames, np.broadcast_to(shades, (4, 1, 33, 25)), atol=0.51 / 255)
    with pytest.raises(ArgumentError, match="from 1 to 32"):
        read_image(tmp_path / "floats.tif", bits=0)


@pytest.mark.parametrize(
    "names",
    [
        ["f1", "F2", "f10", "f11b"],
        ["t=0.125", "t=0.25", "t=0.5", "t=1"],
        ["frame", "frame-1", "frame-2", "frame-10"],
        ["2024-01-09", "2024-01-10", "2024-02-01", "2025-01-01"],
        ["t-200ms", "t-100ms", "t0ms", "t100ms"],
        ["t-0.5", "t-0.25", "t+0", "t+0.25"],
        ["t--200", "t--100", "t-0", "t-100"],
        ["t_-40", "t_-30", "t_-20", "t_-10"],
        ["-40", "-30", "-20", "-10"],
        ["run-1_t-5", "run-1_t0", "run-2_t-10", "run-2_t-5"],
    ],
)
def test_a_folder_of_frames_is_read_in_the_order_of_their_numbers(names, tmp_path):
    for level, name in enumerate(names, start=2):
        Image.new("L", (4, 4), level).save(tmp_path / f"{name}.png")
    assert (255 * read_frames(tmp_path, (1, 1, 1))).flatten().round().tolist() == [2, 3, 4, 5]


def test_a_folder_for_an_image_and_a_float_for_a_count_are_named(tmp_path):
    with pytest.raises(DataError, match="is a folder"):
        read_image(tmp_path)
    with pytest.raises(ValueError, match="both integers"):
        random_patches(tmp_path, 1e3)
