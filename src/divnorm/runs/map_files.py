"""`divnorm respond`: a folder of maps for each image."""

import io
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor

from divnorm.errors import DataError, DivnormError, RunError
from divnorm.lab import plots
from divnorm.runs import image_maps, map_pictures
from divnorm.runs.folder import run_folder
from divnorm.stimuli.photographs import image_files
from divnorm.store.files import digest, write_atomically

FORMAT = 1


def write_maps(images: Sequence[Path], out: Path, model: str, tell: Callable[[str], None], **options: Any) -> None:
    """Folders among the `images` are searched. Finished images are skipped, and a bad one does not stop the rest."""
    attends, failures = "cue" in options or "relevance" in options, []
    loaded = image_maps.checked_model(model, preview=options["preview"], stride=options["stride"], attends=attends)
    settings = {"model": image_maps.identity(loaded), **{name: str(x) for name, x in options.items()}}
    named = _named(images)
    out.mkdir(parents=True, exist_ok=True)
    for name, file in named.items():
        folder = out / (f"{name}-preview" if options["preview"] else name)
        try:
            pixels = image_maps.checked_image(file)
            configuration = {"image": digest({"pixels": pixels}), **settings}
            if folder.exists():
                with run_folder(folder, configuration):  # it refuses another run's
                    if (folder / "overview.png").exists():
                        tell(f"{folder}: already done")
                        continue
            # The folder is claimed last, so that a run which fails or is stopped leaves its name free.
            maps = image_maps.respond(pixels, loaded, progress=file.name, **options)
            with run_folder(folder, configuration):
                _write(folder, pixels, maps)
            tell(f"{folder}: {map_pictures.description(maps)}")
        except DivnormError as error:
            failures.append(str(error) if str(file) in str(error) else f"{file}: {error}")
    if failures:
        raise RunError("\n".join(failures))


def _named(images: Sequence[Path]) -> dict[str, Path]:
    """By the name of each one's folder: its stem, after its path within a folder that was given."""
    if not images:
        raise RunError("Give at least one image, as in: divnorm respond photo.jpg")
    named = {}
    for given in images:
        if not given.exists():
            raise DataError(f"There is no file at {given}.")
        if not given.is_dir():
            named[given.resolve()] = Path(given.name), given
            continue
        files = [file for file in image_files(given) if not (file.parent / "run.json").exists()]
        if not files:
            raise DataError(f"{given} holds only divnorm's own maps. Give the photographs.")
        named |= {file.resolve(): (file.relative_to(given), file) for file in files}
    stems = Counter(str(name.with_suffix("")).lower() for name, _ in named.values())
    folders: dict[str, tuple[str, Path]] = {}
    for name, file in named.values():
        stem = str(name.with_suffix(""))
        label = stem if stems[stem.lower()] == 1 else f"{stem}-{name.suffix[1:]}"
        if label.lower() in folders:
            raise RunError(f"{folders[label.lower()][1]} and {file} have one name. Give the folder that holds both.")
        folders[label.lower()] = label, file
    return dict(folders.values())


def _write(folder: Path, pixels: Tensor, maps: xr.Dataset) -> None:
    """The overview comes last, and marks the folder as finished."""
    arrays: dict[str, Any] = {str(name): x.values for name, x in maps.variables.items()}
    np.savez(file := io.BytesIO(), format=FORMAT, **arrays, **maps.attrs)
    write_atomically(folder / "maps.npz", file.getbuffer())
    del file
    for name, content in map_pictures.pictures(maps):
        write_atomically(folder / f"{name}.png", content)
    with plots.style():
        map_pictures.overview(pixels, maps).savefig(file := io.BytesIO(), format="png", dpi=150)
    write_atomically(folder / "overview.png", file.getvalue())
