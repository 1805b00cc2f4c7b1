"""The brain's gain control for PyTorch models of vision."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

if TYPE_CHECKING:
    from divnorm.lab import audit as audit
    from divnorm.lab import record as record
    from divnorm.runs.image_fits import fit_images as fit_images
    from divnorm.runs.image_maps import fit_encoder as fit_encoder
    from divnorm.runs.image_maps import respond as respond
    from divnorm.runs.recording_fits import fit_recordings as fit_recordings
    from divnorm.runs.training import train as train
    from divnorm.scan import reference_loop as reference_loop
    from divnorm.spatial import GSM as GSM
    from divnorm.spatial import MGSM as MGSM
    from divnorm.spatial import BaseMeasure as BaseMeasure
    from divnorm.spatial import Cue as Cue
    from divnorm.spatial import Filters as Filters
    from divnorm.spatial import Graph as Graph
    from divnorm.spatial import Lattice as Lattice
    from divnorm.spatial import Normalization as Normalization
    from divnorm.spatial import ReynoldsHeeger as ReynoldsHeeger
    from divnorm.spatial import ThirdOrder as ThirdOrder
    from divnorm.store.models import load as load
    from divnorm.store.models import save as save
    from divnorm.studies.sweeps import sweep as sweep
    from divnorm.temporal import Additive as Additive
    from divnorm.temporal import DelayedNormalization as DelayedNormalization
    from divnorm.temporal import Divisive as Divisive
    from divnorm.temporal import Fraction as Fraction
    from divnorm.temporal import Lateral as Lateral
    from divnorm.temporal import Mechanism as Mechanism
    from divnorm.temporal import PooledDivisive as PooledDivisive
    from divnorm.temporal import Positive as Positive
    from divnorm.temporal import PowerLaw as PowerLaw
    from divnorm.temporal import Sequential as Sequential
    from divnorm.temporal import adapt as adapt
    from divnorm.temporal import detach as detach

# Names are imported on first use, so that the command can start without torch.
_HOMES = {
    **dict.fromkeys(
        ("Additive", "DelayedNormalization", "Divisive", "Lateral", "PooledDivisive", "PowerLaw"), "temporal"
    ),
    **dict.fromkeys(("Fraction", "Mechanism", "Positive", "Sequential", "adapt", "detach"), "temporal"),
    **dict.fromkeys(("Filters", "GSM", "MGSM", "Normalization", "ThirdOrder"), "spatial"),
    **dict.fromkeys(("BaseMeasure", "Cue", "Graph", "Lattice", "ReynoldsHeeger"), "spatial"),
    **dict.fromkeys(("audit", "record"), "lab"),
    "fit_recordings": "runs.recording_fits",
    "fit_images": "runs.image_fits",
    **dict.fromkeys(("fit_encoder", "respond"), "runs.image_maps"),
    "load": "store.models",
    "save": "store.models",
    "reference_loop": "scan",
    "sweep": "studies.sweeps",
    "train": "runs.training",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'divnorm' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"divnorm.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
