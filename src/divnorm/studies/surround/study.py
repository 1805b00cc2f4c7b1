"""The options and claims of the study of the surround, and the fitting of its models to a user's photographs."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from divnorm.data.images import image_files, random_patches
from divnorm.data.recordings import read_cells
from divnorm.errors import ArgumentError, DataError
from divnorm.fitting.images import PATCHES, RECIPES, fit_images, split_folders
from divnorm.report.page import Claim, Findings
from divnorm.store.models import load, save
from divnorm.studies.running import Study, StudyOptions, check_count
from divnorm.studies.surround import figures, measurements
from divnorm.studies.surround.measurements import MAIN_MODELS, MAX_PARALLEL_RATIO, SUPPRESSION_RANGE, FittedModels

_MIN_IMAGES = 10


@dataclass(frozen=True, kw_only=True)
class SurroundOptions(StudyOptions):
    """The options of the study of the surround.

    Parameters
    ----------
    data : str or path, optional
        A folder of photographs to fit the models to, in place of using the shipped fits.
    recordings : str or path, optional
        A CSV file of V1 cells' tuning curves, to draw beside those of the models.
    bits : int, optional
        How many bits of each sample your photographs use. With 12, white is 4095.
    """

    data: str | Path | None = None
    recordings: str | Path | None = None
    bits: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("bits", self.bits)
        if self.bits is not None and self.data is None:
            raise ArgumentError("`bits` is for your own photographs. Give their folder as `data`, or leave it out.")


class Surround(Study):
    """The study that shows gratings to models of natural images. With `brief`, it draws only the two tuning curves."""

    options_type = SurroundOptions

    def __init__(self, options: SurroundOptions, *, brief: bool = False) -> None:
        super().__init__(options)
        self.brief = brief
        self.cells = None if options.recordings is None else read_cells(options.recordings)
        self.fits = None if options.data is None else FolderFits(options.data, options)

    @property
    def configuration(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "fits": self.fits.configuration if self.fits else "shipped",
            "recordings": None if self.cells is None else _short_hash(self.cells.to_csv().encode()),
        }

    def run(self, folder: Path) -> list[Findings]:
        """Load or fit the models of natural images, show them gratings, and return the report's section."""
        if self.fits:
            models = self.fits.fit_or_load(folder)
            first_seed: dict[str, Any] = {name: models[name, self.seed] for name in MAIN_MODELS}
        else:
            first_seed = {name: load(f"{name}-bsds500") for name in MAIN_MODELS}
            models = {(name, 0): model for name, model in first_seed.items()}

        tables = measurements.tuning_tables(models, self.seed)
        if self.fits:
            tables["likelihood"] = measurements.likelihood_table(models, self.fits.held_out(), self.seed)
        if self.cells is not None:
            tables["recorded-cells"] = self.cells
        tuning = figures.tuning_figure(tables, measurements.posterior_amplitudes(first_seed, self.seed))
        drawn = [tuning]
        if not self.brief:
            third_order = first_seed["third-order"]
            tables["gates"] = measurements.gate_table(third_order, first_seed["mgsm"], self.seed)
            tables["centre-sizes"] = measurements.centre_size_table(third_order, self.seed)
            tables["correlations"] = measurements.correlation_table(third_order)
            drawn = [figures.model_figure(third_order), tuning, *figures.further_figures(third_order, tables)]

        findings = Findings(
            title="Surround suppression in models of natural images",
            summary="Three models are fitted to photographs, and never to gratings. A cell's response is the inferred "
            "amplitude of its Gaussian variables. In the third-order model, continuous gates decide how far each "
            "surround orientation shares its contrast with the centre. The study follows Fei & Pitkow.",
            method=self._method(),
            figures=drawn,
            tables=tables,
            claims=list(_claims(tables)),
        )
        return [findings]

    def _method(self) -> dict[str, str]:
        """Return the report's account of the fits, the stimuli and the limits of the results."""
        shipped = (
            "These are the shipped fits to BSDS500's training images. Given a folder of photographs as its data, the "
            "study fits the models again, and tests their likelihood."
        )
        return {
            "Fits": self.fits.describe() if self.fits else shipped,
            "Gate prior": "The third-order model's prior has two fixed modes and a ceiling on α, which were chosen "
            "with the V1 curves in view. A full run on a folder of photographs also fits the prior that likelihood "
            "alone picks.",
            "Gratings": "The gratings are vertical, with 0.25 cycle/px. Responses are averaged over five phases, and "
            "their Monte Carlo errors are under 1%.",
            "Limits": "In the shipped third-order fit, the preference for a parallel surround holds only for a "
            "cardinal cell and a centre of 10 to 12 px, and is reversed at 6 to 9 px. Its size tuning rises in one "
            "step, as a gate opens.",
        }


class FolderFits:
    """The models that the study of the surround fits to a user's folder of photographs.

    The third-order model, the MGSM and the GSM are fitted with each seed, and their variants only with the first.
    """

    def __init__(self, folder: str | Path, options: SurroundOptions) -> None:
        self.splits = _split_images(folder)
        self.bits = options.bits
        # An image must be refused before the run's folder is made, because the remedy changes the configuration.
        for files in self.splits.values():
            random_patches(files, len(files), bits=self.bits)
        self.seeds = [options.seed] if options.quick else [options.seed, options.seed + 1, options.seed + 2]
        self.recipes = [*MAIN_MODELS, "constant-gates"] if options.quick else list(RECIPES)
        self.patches = 20_000 if options.quick else PATCHES
        self.held_out_patches = 2_000 if options.quick else 10_000
        self.steps = 600 if options.quick else None

    @property
    def configuration(self) -> dict[str, Any]:
        """This is everything that decides the fits, with a hash of the images in each split."""
        hashes = {
            split: _short_hash(b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files))
            for split, files in self.splits.items()
        }
        return {**hashes, "seeds": self.seeds, "patches": self.patches, "steps": self.steps, "bits": self.bits}

    def describe(self) -> str:
        """Say what the models are fitted to and tested on."""
        return (
            f"The models were fitted to {self.patches:,} patches (the paper: {PATCHES:,}) of "
            f"{len(self.splits['train'])} images, with seeds {', '.join(map(str, self.seeds))}. They were tested on "
            f"{len(self.splits['test'])} other images."
        )

    def fit_or_load(self, folder: Path) -> FittedModels:
        """Return all the fits. Each is saved in the folder as it finishes, so a resumed run repeats one at most."""
        models = {}
        for seed in self.seeds:
            for name in self.recipes if seed == self.seeds[0] else MAIN_MODELS:
                path = folder / "models" / f"{name}-seed-{seed}.safetensors"
                if not path.exists():
                    steps = self.steps if RECIPES[name].objective else None
                    files = self.splits["train"]
                    save(fit_images(files, name, patches=self.patches, seed=seed, steps=steps, bits=self.bits), path)
                models[name, seed] = load(path)
        return models

    def held_out(self) -> dict[str, Tensor]:
        """Return patches from each split other than the training one, as `[images, patches, 21, 21]`."""
        patches = {}
        for split, files in self.splits.items():
            if split != "train":
                count = max(1, self.held_out_patches // len(files))
                by_image = [random_patches([file], count, seed=i, bits=self.bits) for i, file in enumerate(files)]
                patches[split] = torch.stack(by_image)
        return patches


def _split_images(folder: str | Path) -> dict[str, list[Path]]:
    """Return a folder's image files under the name of their split, such as "train" and "test".

    Unless the folder has subfolders train and test, every fifth image is held out for the test.
    """
    splits = {split: image_files(path) for split, path in split_folders(folder).items()}
    if "test" in splits:
        return splits
    files = splits["train"] if splits else image_files(folder)
    if len(files) < _MIN_IMAGES:
        raise DataError(f"{folder} has {len(files)} images, and holding some out takes at least {_MIN_IMAGES}.")
    return splits | {"train": [file for i, file in enumerate(files) if i % 5 != 0], "test": files[::5]}


def _short_hash(content: bytes) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 hash of some bytes."""
    return hashlib.sha256(content).hexdigest()[:16]


def _claims(tables: dict[str, pd.DataFrame]) -> Iterator[Claim]:
    """Yield the claims that the models are tuned like V1 and explain new images, as far as `tables` can test them.

    Each claim about the third-order model uses the worst of its fits with different seeds.
    """
    indices = tables["indices"].query("model == 'third-order'")
    statement = "A large grating suppresses the response, as in V1."
    suppression = indices.suppression_index.to_numpy()
    worst = suppression[np.abs(suppression - np.mean(SUPPRESSION_RANGE)).argmax()]
    yield Claim("size-tuning", statement, "Suppression index at full contrast", worst, *SUPPRESSION_RANGE)

    statement = "The summation field is larger at low contrast."
    growth = (indices.field_low - indices.field_high).min(skipna=False)
    yield Claim("summation-field", statement, "Field at 10% contrast less that at 100%, px", growth, low=0.5)

    statement = "For the vertical cell and an 11 px centre, a nearly parallel surround suppresses most."
    angle = indices.deepest_orientation.abs().max(skipna=False)
    yield Claim("deepest-suppression", statement, "Degrees from parallel", angle, high=30)

    statement = "For that cell and centre, a parallel surround suppresses more than an orthogonal one."
    quantity = "Parallel over orthogonal, 11 px centre at 30% contrast"
    ratio = indices.parallel_over_orthogonal.max(skipna=False)
    yield Claim("orientation-tuning", statement, quantity, ratio, high=MAX_PARALLEL_RATIO)

    if "likelihood" in tables:
        gains = tables["likelihood"].query("split == 'test'").set_index("model").over_mgsm
        gain = gains[["third-order"]].min()
        statement = "The third-order model explains new images better than the MGSM does."
        yield Claim("likelihood", statement, "Nats a patch", gain, low=2)
        statement = "The third-order model's gates explain more than constant gates do."
        yield Claim("gates-add", statement, "Nats a patch", gain - gains["constant-gates"], low=0)

    if "gates" in tables:
        shared = tables["gates"].query("model == 'mgsm' and protocol == 'size'").groupby("level").share.sum()
        statement = (
            "In the MGSM, a 7 px grating recruits the surround and a 5 px one does not (Coen-Cagli et al. 2012)."
        )
        quantity = "The smaller of P(shared | 7 px) and P(independent | 5 px)"
        yield Claim("mgsm-recruitment", statement, quantity, min(shared[7], 1 - shared[5]), low=0.5)
