"""What sbatch is told. It lets its environment override a script, whereas a sweep's file must override both."""

import os
from collections.abc import Mapping
from typing import Any

RESERVED = (
    *("array", "job-name", "nodes", "ntasks", "ntasks-per-node", "signal", "time"),
    *("parsable", "quiet", "test-only", "wait", "wrap"),
)
"""The options on which a sweep depends to start its jobs, find them and resume them."""

_ALWAYS_SET = ("job-name", "array", "signal", "output", "error", "open-mode", "wait", "requeue", "cpus-per-task")
_MEMORY = ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU")
_GPUS = ("GPUS", "GPUS_PER_NODE", "GPUS_PER_SOCKET", "GPUS_PER_TASK")
_VARIABLES = {
    "array": ("ARRAY_INX",),
    "cpus-per-task": ("CPUS_PER_GPU",),
    "switches": ("REQ_SWITCH", "WAIT4SWITCH"),
    "time": ("TIMELIMIT",),
    "verbose": ("DEBUG",),
    "oversubscribe": ("OVERSUBSCRIBE", "EXCLUSIVE"),
    "requeue": ("REQUEUE", "NO_REQUEUE"),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), _MEMORY),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"), _GPUS),
}
"""The variables, after SBATCH_, that set an option or exclude it, where that is not just the option's name."""


def flags(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that submitit has no name for. A site may requeue only the jobs that ask for it."""
    found = _additional(settings)
    found.pop("cluster", None)
    if place := clusters(settings):
        found["clusters"] = place
    return found if "no-requeue" in found else {"requeue": True, **found}


def clusters(settings: Mapping[str, Any]) -> str | None:
    """Return the clusters that the jobs go to, or None for this machine's."""
    own = _additional(settings)
    choices = own.get("clusters"), own.get("cluster"), os.getenv("SBATCH_CLUSTERS"), os.getenv("SLURM_CLUSTERS")
    return next(map(str, filter(None, choices)), None)


def site_variables(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the site's or the user's own defaults for sbatch, without those that would override the sweep."""
    options = {*_ALWAYS_SET, "clusters", *(name.replace("_", "-") for name in settings), *_additional(settings)}
    hidden = {name for x in options for name in _VARIABLES.get(x, [x.upper().replace("-", "_")])}
    # GPUs can be asked for as generic resources too.
    if "gpu" in str(settings.get("gres", _additional(settings).get("gres"))):
        hidden.update(_GPUS)
    if hidden.issuperset(_GPUS) and "gpu" in os.getenv("SBATCH_GRES", ""):
        hidden.add("GRES")
    return {
        name: value
        for name, value in os.environ.items()
        if name == "SLURM_CONF" or (name.startswith("SBATCH_") and name.removeprefix("SBATCH_") not in hidden)
    }


def _additional(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name.replace("_", "-"): value for name, value in settings.get("additional_parameters", {}).items()}
