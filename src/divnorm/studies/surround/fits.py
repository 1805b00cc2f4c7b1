"""The models that the study compares: shipped, or fitted to a folder of images."""

import hashlib
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from divnorm.data.photographs import image_files, random_patches
from divnorm.errors import DataError
from divnorm.fitting.images import PATCHES, RECIPES, fit_images, split_folders
from divnorm.store.models import load, save

MAIN = ("third-order", "mgsm", "gsm")
Models = dict[tuple[str, int], Any]
"""By recipe and seed."""


def shipped() -> Models:
    return {(name, 0): load(f"{name}-bsds500") for name in MAIN}


@dataclass
class Fitting:
    """The main models are fitted with every seed, and the other recipes with the first."""

    splits: dict[str, list[Path]]
    seeds: list[int]
    recipes: list[str]
    patches: int = PATCHES
    held_out_patches: int = 10_000
    steps: int | None = None
    bits: int | None = None

    @staticmethod
    def of(folder: str | PathLike[str], seed: int, quick: bool, bits: int | None = None) -> "Fitting":
        """Without folders called train and test, every fifth image is held out."""
        folders = split_folders(folder)
        splits = {name: image_files(path) for name, path in folders.items()} or {"train": image_files(folder)}
        if "test" not in splits:
            if len(files := splits["train"]) < 10:
                raise DataError(f"{folder} has {len(files)} images, and holding some out takes at least 10.")
            splits |= {"train": [file for i, file in enumerate(files) if i % 5], "test": files[::5]}
        # A refusal must come before the run's folder is claimed, since its remedy changes the configuration.
        for files in splits.values():
            random_patches(files, len(files), bits=bits)
        if quick:
            return Fitting(splits, [seed], [*MAIN, "constant-gates"], 20_000, 2_000, steps=600, bits=bits)
        return Fitting(splits, [seed, seed + 1, seed + 2], list(RECIPES), bits=bits)

    @property
    def configuration(self) -> dict[str, Any]:
        images = {}
        for name, files in self.splits.items():
            checksums = b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)
            images[name] = hashlib.sha256(checksums).hexdigest()[:16]
        return {**images, "seeds": self.seeds, "patches": self.patches, "steps": self.steps, "bits": self.bits}

    @property
    def description(self) -> str:
        return (
            f"{self.patches:,} patches of {len(self.splits['train'])} images (the paper: {PATCHES:,}), "
            f"with seeds {', '.join(map(str, self.seeds))}. Tested on {len(self.splits['test'])} other images."
        )

    def models(self, folder: Path) -> Models:
        """Each fit is saved as it finishes, so a stopped run repeats one at most."""
        models = {}
        for seed in self.seeds:
            for name in self.recipes if seed == self.seeds[0] else MAIN:
                if not (path := folder / "models" / f"{name}-seed-{seed}.safetensors").exists():
                    steps = self.steps if RECIPES[name].objective else None
                    files = self.splits["train"]
                    save(fit_images(files, name, patches=self.patches, seed=seed, steps=steps, bits=self.bits), path)
                models[name, seed] = load(path)
        return models

    def held_out(self) -> dict[str, Tensor]:
        """[images, patches of each, 21, 21] for each split but the training one."""
        return {
            name: torch.stack(
                [
                    random_patches([file], max(1, self.held_out_patches // len(files)), seed=i, bits=self.bits)
                    for i, file in enumerate(files)
                ]
            )
            for name, files in self.splits.items()
            if name != "train"
        }
