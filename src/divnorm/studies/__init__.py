"""The studies that `divnorm run` offers. Listing them imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from divnorm.errors import RunError

if TYPE_CHECKING:
    from divnorm.report.page import Findings


@dataclass(frozen=True)
class Options:
    """What a user may ask of a study. `divnorm run --help` explains each."""

    quick: bool = False
    seed: int = 0
    data: str | PathLike[str] | None = None
    dataset: str | None = None
    epochs: int | None = None
    variants: bool = False
    recordings: str | PathLike[str] | None = None
    retrain: bool = False
    cumulative: bool = False
    model: Any = None
    """An id, a path, or from Python a torch module for images from 0 to 1."""
    images: str | PathLike[str] | None = None
    after: Sequence[Any] | None = None
    size: int | None = None
    bits: int | None = None


class Study(Protocol):
    """Each study's module has a function `prepare(options)` that reads the data and returns one of these."""

    @property
    def configuration(self) -> dict[str, Any]:
        """All that decides the results."""
        ...

    def run(self, folder: Path) -> list["Findings"]: ...


class Listing(NamedTuple):
    summary: str
    options: tuple[str, ...] = ()
    """Those that it takes besides `quick` and `seed`."""


_TRAINING = ("data", "dataset", "epochs", "retrain")
STUDIES = {
    "tour": Listing("Dynamics, noise suppression and the surround in a few minutes, offline"),
    "dynamics": Listing("One divisive unit under steps of input (Lange 2023, Figures 1.1 and 1.2)"),
    "noise-suppression": Listing(
        "Networks that learn to cancel recurring noise (Lange 2023, Figure 3.1 and section 3.2)",
        ("data", "dataset", "epochs", "variants"),
    ),
    "novel-object": Listing("Adaptation makes new objects salient (Lange 2023, Figures 3.2 and 3.3)", _TRAINING),
    "adaptation-depth": Listing(
        "Adaptation in every layer, for objects that move (Lange 2023, Figure 3.4)", (*_TRAINING, "cumulative")
    ),
    "resensitization": Listing("Recovery and aftereffects, when objects are replaced", _TRAINING),
    "pretrained": Listing(
        "The temporal protocols on a pretrained network, by layer",
        ("data", "model", "images", "after", "size", "bits"),
    ),
    "transistor": Listing("One variable gates the correlation of two others (Fei & Pitkow, Figure 1A and B)"),
    "surround": Listing(
        "V1's surround from the statistics of natural images (Fei & Pitkow, Figure 1C to E)",
        ("data", "recordings", "bits"),
    ),
    "attention": Listing("Pop-out, grouping and cueing in a lattice of gates (after Fei & Pitkow, section 4)"),
}


def run_study(name: str, out: str | PathLike[str], **options: Any) -> list["Findings"]:
    """Run or resume a study in the folder `out`, with any of the `Options`, and write its report there.

    Under torchrun, rank 0 runs it. The other ranks share its training, and return no findings.
    """
    if name not in STUDIES:
        raise RunError(f"There is no study called {name!r}. Choose from {', '.join(STUDIES)}.")
    chosen = Options(**options)
    for option in fields(Options):
        if getattr(chosen, option.name) != option.default and option.name not in (
            "quick",
            "seed",
            *STUDIES[name].options,
        ):
            takers = ", ".join(other for other, study in STUDIES.items() if option.name in study.options)
            raise RunError(f"The study {name} has no use for --{option.name}, which is for {takers}.")
    if not 0 <= chosen.seed < 1 << 32:
        raise RunError(f"--seed must be from 0 to {(1 << 32) - 1}, not {chosen.seed}.")
    for flag, count in ("epochs", chosen.epochs), ("size", chosen.size), ("bits", chosen.bits):
        if count is not None and count < 1:
            raise RunError(f"--{flag} must be at least 1, not {count}.")
    photographs = "images" if "images" in STUDIES[name].options else "data"
    if chosen.bits is not None and getattr(chosen, photographs) is None:
        raise RunError(f"--bits is for your own photographs. Give their folder as --{photographs}, or leave it out.")

    from divnorm.training.ranks import current_ranks

    return current_ranks().lead(lambda: _run(name, Path(out).expanduser(), chosen)) or []


def _run(name: str, folder: Path, chosen: Options) -> list["Findings"]:
    from divnorm.report.folder import run_folder
    from divnorm.report.page import write_report
    from divnorm.report.plots import style

    study: Study = import_module(f"divnorm.studies.{name.replace('-', '_')}").prepare(chosen)
    with run_folder(folder, {"study": name, **study.configuration}), style():
        findings = study.run(folder)
        write_report(folder, findings[0].title if len(findings) == 1 else f"divnorm: {name}", findings)
    return findings
