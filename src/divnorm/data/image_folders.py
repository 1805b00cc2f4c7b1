"""Finds a user's images in folders, apart from the pictures that divnorm itself wrote."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from divnorm.errors import DataError

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm"),
    *(".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
UNREAD_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".dng", ".exr", ".heic", ".heif", ".jxl", ".nef", ".orf", ".pef", ".raf", ".rw2"),
)
"""Photographs that are refused by name, so that a folder's results never lack them unnoticed."""

Images = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""A file or a folder, or several."""

_MAP_PICTURE = re.compile(r"(overview|salience|(response|gate|attention)-((pair|group)-)?[\d.]+)\.png")


def image_files(folder: str | os.PathLike[str]) -> list[Path]:
    """Return the images in and below a folder, by name.

    It passes over hidden files, other types of file, and the pictures in divnorm's maps and reports.
    """
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Give the folder that holds the images.")
    files, visited = [], set()
    for place, folders, names in os.walk(root, onerror=_refuse_folder, followlinks=True):
        visited.add(os.path.realpath(place))
        folders[:] = [x for x in sorted(folders) if x[0] != "." and os.path.realpath(Path(place, x)) not in visited]
        files += _images_among([Path(place, name) for name in names if name[0] != "."])
    if not files:
        raise DataError(f"{root} holds no images. These types are read: {', '.join(SUFFIXES)}.")
    photographs = _without_outputs(files)
    if not photographs:
        raise DataError(f"{root} holds only divnorm's own pictures. Give the folder of the photographs.")
    return sorted(photographs, key=lambda file: (file.with_suffix("").as_posix().lower(), file))


def as_files(images: Images, *, by_number: bool = False) -> list[Path]:
    """Return the files that are named, in order, with each folder replaced by its images.

    Those are sorted by name, or `by_number` as a sequence's frames are, where 2 comes before 10.
    """
    paths = [Path(path).expanduser() for path in ([images] if isinstance(images, str | os.PathLike) else images)]
    if not paths:
        raise DataError("Give at least one image file.")
    groups = [image_files(path) if path.is_dir() else [path] for path in paths]
    return [file for group in groups for file in (sorted(group, key=_with_numbers) if by_number else group)]


def run_configuration(folder: Path) -> dict[str, Any] | None:
    """Return the configuration of the divnorm run that owns a folder, or None if no run does."""
    try:
        manifest = json.loads((folder / "run.json").read_bytes())
        return dict(manifest["configuration"]) if "format" in manifest else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _with_numbers(file: Path) -> list[Any]:
    """Split a path into its text and its numbers, in turn. A point between digits is a decimal one, as in t=0.25."""
    parts = re.split(r"(\d+(?:\.\d+)?)", file.with_suffix("").as_posix().lower())
    return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def _images_among(files: list[Path]) -> list[Path]:
    """Return the images of one folder. A camera's raw file is left out if it has a readable twin."""
    readable = [file for file in files if file.suffix.lower() in SUFFIXES]
    stems = {file.stem.lower() for file in readable}
    return readable + [x for x in files if x.suffix.lower() in UNREAD_SUFFIXES and x.stem.lower() not in stems]


def _without_outputs(files: list[Path]) -> list[Path]:
    def is_output(file: Path) -> bool:
        if _MAP_PICTURE.fullmatch(file.name) and "image" in (run_configuration(file.parent) or {}):
            return True
        folder = file.absolute().parent
        is_figure = folder.name == "figures" and file.suffix == ".png" and file.with_suffix(".pdf").exists()
        return is_figure and run_configuration(folder.parent) is not None

    return [file for file in files if not is_output(file)]


def _refuse_folder(error: OSError) -> None:
    raise DataError(f"The folder {error.filename} cannot be searched for images: {error.strerror}.") from error
