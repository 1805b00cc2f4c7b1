"""Fits a spatial model to a folder of pictures."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from divnorm.data.image_folders import Images, as_files
from divnorm.data.photographs import random_patches
from divnorm.devices import default_device
from divnorm.errors import DataError, RunError
from divnorm.report.progress import share_done
from divnorm.spatial import GSM, MGSM, Filters, Lattice, SpatialModel, ThirdOrder
from divnorm.spatial.filters import SIZE
from divnorm.spatial.lattice.sites import SITE

PATCHES = 100_000  # as in Fei & Pitkow
FEWEST_PATCHES, MOST_PATCHES = 1_000, 2_000_000
_PIECE = 10  # sites along each side of what a lattice is fitted to. Each site counts as a patch.


@dataclass(frozen=True)
class SpatialRecipe:
    label: str
    model_class: type[SpatialModel]
    settings: dict[str, Any]
    objective: str | None = None
    symmetric: bool = True
    kind = property(lambda self: self.model_class)  # SHIM


RECIPES = {
    "gsm": SpatialRecipe("GSM", GSM, {}),
    "mgsm": SpatialRecipe("MGSM", MGSM, {}),
    "third-order": SpatialRecipe("Third-order", ThirdOrder, {}, "likelihood"),
    "learned-gates": SpatialRecipe("Gate prior learned", ThirdOrder, {"gates": "learned"}, "likelihood"),
    "constant-gates": SpatialRecipe("Constant gates", ThirdOrder, {"gates": "constant"}, "likelihood"),
    "variance-terms": SpatialRecipe("With variance terms", ThirdOrder, {"preserve_variance": True}, "likelihood"),
    "untied": SpatialRecipe("Without symmetry", ThirdOrder, {}, "likelihood", symmetric=False),
    "log-normal": SpatialRecipe("Log-normal gates", ThirdOrder, {"gates": "log-normal"}, "likelihood"),
    "paper": SpatialRecipe("As in the paper", ThirdOrder, {"gates": "log-normal"}, "elbo", symmetric=False),
}


def split_folders(folder: str | PathLike[str]) -> dict[str, Path]:
    """The subfolders called train, val and test, in any letter case, if there is one called train."""
    root = Path(folder).expanduser()
    found = {entry.name.lower(): entry for entry in root.glob("*") if entry.is_dir()}
    return {name: found[name] for name in ("train", "val", "test") if name in found and "train" in found}


def fit_images(
    images: Images,
    model: str = "third-order",
    *,
    patches: int = PATCHES,
    seed: int = 0,
    steps: int | None = None,
    bits: int | None = None,
) -> Any:
    """Fit a "lattice" or one of the `RECIPES` to some files, or to a folder, or to its `train` folder.

    The fit runs on a GPU if there is one. The model comes back on the CPU, as from `dn.load`. For `bits`, see
    `read_image`.
    """
    if model not in (*RECIPES, "lattice"):
        raise RunError(f"There is no model called {model!r}. Choose from {', '.join(RECIPES)} and lattice.")
    if not FEWEST_PATCHES <= patches <= MOST_PATCHES or seed < 0 or (steps is not None and steps < 1):
        raise RunError(f"A fit takes {FEWEST_PATCHES:,} to {MOST_PATCHES:,} patches, a seed from 0 and steps from 1.")
    recipe = RECIPES.get(model)
    if steps is not None and recipe and not recipe.objective:
        raise RunError(f"The fit of the {recipe.label} runs until it converges, so it takes no steps. Leave them out.")
    files = as_files(split_folders(images).get("train", images) if isinstance(images, str | PathLike) else images)
    with share_done(f"{recipe.label if recipe else 'Lattice'}, seed {seed}") as report:
        options: dict[str, Any] = {"steps": steps, "seed": seed, "progress": report}
        if recipe is None:
            pieces = _patches(files, patches // _PIECE**2, _PIECE * SITE, seed, bits)
            fitted: Any = Lattice().to(default_device()).fit(pieces, **options)
        else:
            pixels, filters = _patches(files, patches, SIZE, seed, bits), Filters()
            options |= {"objective": recipe.objective, "symmetric": recipe.symmetric}
            fitted = recipe.model_class(filters=filters, **recipe.settings).to(default_device())
            fitted.fit(filters.observe(pixels, seed), **(options if recipe.objective else {}))
        report(1)
    fitted.notes |= {
        "images": len(files),
        "command": f"divnorm fit images DIR --model {model} --patches {patches} --seed {seed}"
        + "".join(f" --{name} {value}" for name, value in (("steps", steps), ("bits", bits)) if value),
    }
    return fitted.cpu()


def _patches(files: list[Path], count: int, size: int, seed: int, bits: int | None) -> Tensor:
    pixels = random_patches(files, count, size, seed, bits=bits)
    if (pixels.amax((1, 2)) == pixels.amin((1, 2))).all():
        raise DataError("Every patch of these images is blank. Give pictures with some contrast.")
    return pixels
