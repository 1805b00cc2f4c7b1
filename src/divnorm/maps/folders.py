"""`divnorm respond`: a folder of maps for each image."""

import glob
import io
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor

from divnorm.data.images import SUFFIXES, image_files, run_configuration
from divnorm.errors import DataError, DivnormError, RunError
from divnorm.maps import pictures, respond
from divnorm.maps.tiling import is_close
from divnorm.report import plots
from divnorm.report.folder import run_folder
from divnorm.store.files import digest, json_digest
from divnorm.store.writing import write_atomically

FORMAT = 1


def write_maps(
    images: Sequence[Path], out: Path, model: str, tell: Callable[[str], None], bits: int | None = None, **options: Any
) -> None:
    """Folders among the `images` are searched. Finished images are skipped, and a bad one does not stop the rest."""
    attends, failures = "cue" in options or "relevance" in options, []
    loaded = respond.checked_model(model, preview=options["preview"], stride=options["stride"], attends=attends)
    settings = {"model": respond.identity(loaded), **{name: str(x) for name, x in options.items()}}
    names = _folder_names(_found(images))
    out, ending = out.expanduser(), "-preview" if options["preview"] else ""
    if out.is_file():
        raise RunError(f"{out} is a file. Give --out a folder.")
    out.mkdir(parents=True, exist_ok=True)
    used: set[Path] = set()
    for file, (possible, unique) in names.items():
        try:
            pixels = respond.checked_image(file, bits)
            configuration = {"image": digest({"pixels": pixels}), **settings}
            mapped = [x for name in possible if _image_in(x := out / f"{name}{ending}") == configuration["image"]]
            folder = next((x for x in reversed(mapped) if x not in used), None)
            folder = folder or _new_folder(file, [out / f"{name}{ending}" for name in unique])
            used.add(folder)
            if folder.exists():
                with run_folder(folder, configuration):  # it refuses another run's
                    if _is_finished(folder):
                        tell(f"{folder}: already done")
                        continue
            # The folder is claimed last, so that a run which fails or is stopped leaves its name free.
            maps = respond.respond(pixels, loaded, progress=file.name, **options)
            with run_folder(folder, configuration):
                _write(folder, pixels, maps)
            tell(f"{folder}: {pictures.describe_maps(maps)}")
        except DivnormError as error:
            failures.append(str(error) if str(file) in str(error) else f"{file}: {error}")
    if failures:
        raise RunError("\n".join(failures))


def _found(images: Sequence[Path]) -> dict[Path, Path]:
    """Return each image file once, with its name: its path within a folder that was given, or else its own."""
    if not images:
        raise RunError("Give at least one image, as in: divnorm respond photo.jpg")
    found = {}
    for given in (match for path in images for match in _matches(path.expanduser())):
        for file in image_files(given) if given.is_dir() else [given]:
            # Two links to one file are two images, as in a data set that git-annex keeps.
            found[file.parent.resolve() / file.name] = file, file.relative_to(given if given.is_dir() else given.parent)
    owners: dict[Path, Path] = {}
    for file, name in found.values():
        if owners.setdefault(name, file) != file:
            raise RunError(f"{owners[name]} and {file} have one name. Give the folder that holds both.")
    return dict(found.values())


def _matches(path: Path) -> list[Path]:
    """Return a path that exists, or else those that its wildcards match. Windows's shells leave that to programs."""
    if matches := [path] if path.exists() else sorted(map(Path, glob.glob(str(path)))):  # noqa: PTH207
        return matches
    raise DataError(f"There is no file at {path}.")


def _folder_names(found: dict[Path, Path]) -> dict[Path, tuple[list[str], list[str]]]:
    """Return the names that each image's folder may have, from the shortest, and those that no other image's may.

    They are its stem, that with its suffix, and that with a checksum, for names that differ only in letter case.
    """
    possible = {}
    for file, name in found.items():
        stem = name.with_suffix("").as_posix()
        with_suffix = f"{stem}-{name.suffix[1:]}"
        possible[file] = [stem, with_suffix, f"{with_suffix}-{json_digest(name.as_posix())[:6]}"]
    counts = Counter(_folded(name) for names in possible.values() for name in names)
    return {file: (names, [x for x in names if counts[_folded(x)] == 1]) for file, names in possible.items()}


def _folded(name: str) -> str:
    """Return a name as the file systems of Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).lower()


def _new_folder(file: Path, choices: list[Path]) -> Path:
    """Return the first choice that holds nothing else.

    Another image's maps are stepped around only if they may be those of a namesake. Otherwise this image has changed,
    and `run_folder` says so.
    """
    for folder in choices[:-1]:
        if _image_in(folder) is not None:
            namesakes = [x for x in file.parent.iterdir() if _folded(x.stem) == _folded(file.stem)]
            if not any(x.name != file.name and x.suffix.lower() in SUFFIXES for x in namesakes):
                return folder
        elif not folder.exists() or (folder.is_dir() and all(x.name.startswith(".") for x in folder.iterdir())):
            return folder
    return choices[-1]


def _image_in(folder: Path) -> str | None:
    """Return the checksum of the image whose maps a folder holds, if it holds any."""
    return (run_configuration(folder) or {}).get("image")


def _is_finished(folder: Path) -> bool:
    """Return whether the arrays are whole and can be relied on, and all their pictures are there."""
    try:
        with zipfile.ZipFile(folder / "maps.npz") as archive:
            if archive.testzip() is not None:
                return False
        with np.load(folder / "maps.npz") as arrays:
            names = ["overview", *pictures.picture_names(arrays)]
            is_reliable = arrays["method"] != "preview" or is_close(arrays)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile):
        return False
    return is_reliable and all((folder / f"{name}.png").is_file() for name in names)


def _write(folder: Path, pixels: Tensor, maps: xr.Dataset) -> None:
    """The overview comes last, and marks the folder as finished."""
    (folder / "overview.png").unlink(missing_ok=True)
    arrays: dict[str, Any] = {str(name): x.values for name, x in maps.variables.items()}
    np.savez(file := io.BytesIO(), format=FORMAT, **arrays, **maps.attrs)
    write_atomically(folder / "maps.npz", file.getbuffer())
    del file
    for name, content in pictures.pictures(maps):
        write_atomically(folder / f"{name}.png", content)
    with plots.style():
        pictures.overview(pixels, maps).savefig(file := io.BytesIO(), format="png", dpi=150)
    write_atomically(folder / "overview.png", file.getvalue())
