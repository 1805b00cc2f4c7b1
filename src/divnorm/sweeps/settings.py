"""Reads and checks a sweep's file."""

import re
import tomllib
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from divnorm.errors import RunError
from divnorm.stimuli import DATASETS
from divnorm.sweeps import fields, mechanisms
from divnorm.sweeps.designs import DESIGNS
from divnorm.sweeps.mechanisms import NONE, TYPES

MOST_CELLS, MOST_CHARACTERS = 10_000, 1_000_000
ALL = "all"
_MOST_TRACES = 16
_CHANNELS = 32  # of every study's first convolution

_LOCAL = {"processes": fields.whole(1, 1024), "threads": fields.whole(1, 1024)}
_SLURM: dict[str, fields.Check] = {
    "time": fields.minutes,
    "cpus_per_task": fields.whole(1, 1024),
    "gpus_per_node": fields.whole(1, 1),
    "array_parallelism": fields.whole(1, MOST_CELLS),
    **dict.fromkeys(("mem", "mem_per_cpu", "mem_per_gpu"), fields.memory),
    **dict.fromkeys(("partition", "account", "qos", "gres", "constraint", "exclude", "nodelist"), fields.line),
    "setup": fields.lines,
    "additional_parameters": fields.flags,
}
_BUDGET = {
    "dataset": fields.choice(DATASETS),
    "data": fields.line,
    "epochs": fields.whole(1, 10_000),
    "epoch_size": fields.whole(1, 100_000_000),
    "batch_size": fields.whole(1, 65_536),
    "learning_rate": fields.positive,
    "test_images": fields.whole(1, 100_000_000),
}
_PLACES = {
    **dict.fromkeys(("study", "mechanism", "layers", "seed", *_BUDGET), "at the top, before the first [table]"),
    **dict.fromkeys(_LOCAL, "under [local]"),
    **dict.fromkeys(_SLURM, "under [slurm]"),
}


def read_settings(file: Path) -> dict[str, Any]:
    """A relative `data` starts from the file's folder."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MOST_CHARACTERS + 1)
        if len(text) > MOST_CHARACTERS:
            raise RunError(f"It is larger than the limit of {MOST_CHARACTERS:,} characters.")
        return checked(tomllib.loads(text), file.parent)
    except OSError as error:
        raise RunError(f"{file} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise RunError(f"{file} is not text in UTF-8. Save it as that.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        number = re.search(r"at line (\d+)", str(error))
        shown = text.split("\n")[int(number[1]) - 1][:100] if number else None  # its repr shows what is invisible
        example = 'A line is like seed = [0, 1] or study = "novel-object", with plain quotes.'
        raise RunError(f"{file} is not TOML: {error}{f': {shown!r}' if shown else ''}. {example}") from error
    except RunError as error:
        raise RunError(f"{file}: {error}") from error


def checked(given: Mapping[str, Any], home: Path) -> dict[str, Any]:
    """With every axis a list, and under `mechanisms` the description of each that can be named."""
    known = {NONE: {"type": NONE}, **{kind: {"type": kind} for kind in TYPES}}
    known |= _variants(given.get("mechanisms", {}))
    checks = {
        "study": fields.one_or_more(fields.choice(DESIGNS), MOST_CELLS),
        "mechanism": fields.one_or_more(fields.choice(known), MOST_CELLS),
        "layers": _layer_sets,
        "seed": fields.one_or_more(fields.whole(0, (1 << 32) - 1), MOST_CELLS),
        **_BUDGET,
        "mechanisms": lambda value, _: value,
        "local": fields.table(_LOCAL, _PLACES),
        "slurm": fields.table(_SLURM, _PLACES),
    }
    found = fields.table(checks, _PLACES)(given, "")
    if "study" not in found:
        raise RunError(f'Name a study, as in study = "novel-object". Choose from {", ".join(DESIGNS)}.')
    for flag in found.get("slurm", {}).get("additional_parameters", ()):
        if (name := flag.replace("-", "_")) in found["slurm"] or name == "cpus_per_task":
            raise RunError(f"slurm.additional_parameters would override {name}. Set it only under [slurm] itself.")
    if "data" in found:
        found["data"] = str((home / Path(found["data"]).expanduser()).resolve())
    usual = list(dict.fromkeys([NONE, "additive", "divisive", *found.get("mechanisms", ())]))
    return {"mechanism": usual, "seed": [0, 1, 2], "local": {}, "slurm": {}, **found, "mechanisms": known}


def _variants(given: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(given, Mapping):
        raise RunError("There is no list called 'mechanisms'. Did you mean 'mechanism'?")
    found = {}
    for name, arguments in given.items():
        key = f"mechanisms.{fields.line(name, 'The name of a mechanism')}"
        if name in (NONE, *TYPES):
            raise RunError(f'[{key}] takes a built-in name. Choose another, and write type = "{name}" under it.')
        if not isinstance(arguments, Mapping) or "type" not in arguments:
            raise RunError(f'[{key}] must be a table with a type, such as type = "additive".')
        kind = fields.choice(TYPES)(arguments["type"], f"{key}.type")
        checks = {argument: fields.like(default) for argument, default in mechanisms.arguments_of(kind).items()}
        checks |= {"type": fields.line, "learn": _learned}
        checks |= {"traces": fields.whole(1, _MOST_TRACES)} if "traces" in checks else {}
        found[name] = fields.table(checks, _PLACES)(arguments, key)
        try:
            mechanisms.build(found[name], channels=_CHANNELS)
        except (ValueError, TypeError) as error:
            raise RunError(f"Under [{key}], {error}") from error
    return found


def _learned(value: Any, key: str) -> bool | list[str]:
    return value if isinstance(value, bool) else sorted(fields.one_or_more(fields.line, _MOST_TRACES + 1)(value, key))


def _layer_sets(value: Any, key: str) -> list[Any]:
    if fields.is_list(value) and len(value) > 1 and all(isinstance(x, Integral) for x in value):
        raise RunError(
            f"layers = {list(value)} could mean two things. Write {[list(value)]} for one network that adapts after "
            f"all of them, or {[[x] for x in value]} for a network for each."
        )

    def one_set(layers: Any, _: str) -> Any:
        if isinstance(layers, str):
            if layers != ALL:
                raise RunError(f'layers cannot be {layers!r}. Give lists of numbers from 0, or "all": [[0], "all"].')
            return ALL
        return tuple(sorted(fields.one_or_more(fields.whole(0, 99), 100)(layers, "Each list of layers")))

    return fields.one_or_more(one_set, MOST_CELLS)(value, key)
