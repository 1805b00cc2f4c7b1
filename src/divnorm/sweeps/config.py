"""The keys of a sweep's file or dict. Pydantic checks them, and its errors are reworded for someone who edits TOML."""

import datetime
import difflib
import math
import re
import reprlib
import tomllib
from collections.abc import Collection, Mapping
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from divnorm.errors import ArgumentError, RunError
from divnorm.stimuli import DATASETS
from divnorm.studies.recipes import RECIPES
from divnorm.sweeps.slurm import RESERVED_OPTIONS

MAX_CELLS = 10_000
MAX_CHARACTERS = 1_000_000
MAX_PROCESSES = 1024
_LEAST_MINUTES = 3  # A job is warned a minute or two before its time limit.
_MINUTES_IN_YEAR = 525_600


class ConfigTable(BaseModel):
    """A table of a sweep's file. Each field's `description` completes the sentence "This key must be ..."."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @field_validator("*", mode="before")
    @classmethod
    def _accept_python_values(cls, value: Any) -> Any:
        return as_toml_value(value)

    @classmethod
    def parse(cls, values: Mapping[str, Any], name: str = "") -> Self:
        """Check the values of the table called `name`, or raise an `ArgumentError` that names a key and its fix."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            # A misspelt key is the likeliest cause of any other problem, such as a missing key.
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise ArgumentError(cls._explain(problem, problem["loc"], name)) from None

    @classmethod
    def _explain(cls, problem: Any, location: tuple[Any, ...], name: str) -> str:
        """Reword one of pydantic's validation errors as a message that names the key at fault and says what it must be.

        `location` is the path of keys from this TOML table to the error, and `name` is the table's own name.
        """
        key, *rest = location
        if key not in cls.model_fields:
            unknown = f"There is no key {key!r} under [{name}]." if name else f"There is no key {key!r}."
            if key in _KEY_HOMES:
                return f"{unknown} It belongs {_KEY_HOMES[key]}."
            return f"{unknown}{_suggest(key, cls.model_fields, 0.6)} The keys are {', '.join(cls.model_fields)}."
        field = cls.model_fields[key]
        path = f"{name}.{key}" if name else key
        if rest and isinstance(field.default, ConfigTable):
            return field.default._explain(problem, tuple(rest), path)
        if problem["type"] == "missing":
            return f"The key {path} is missing. It must be {field.description}."
        if problem["type"] == "value_error":
            return f"{path} {problem['ctx']['error']}"
        return f"{path} must be {field.description}, not {reprlib.repr(problem['input'])}."


def as_toml_value(value: Any) -> Any:
    """Return the plain number, text or list that stands for a Python value such as a range, an array or a path."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [as_toml_value(item) for item in value[: MAX_CELLS + 1]]  # Any longer list is refused anyway.
    if isinstance(value, datetime.time):
        return str(value)
    return fspath(value) if isinstance(value, PathLike) else value


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]


def check_choice(value: object, choices: Collection[str]) -> str:
    """Return a value that is one of the choices, or raise a `ValueError` whose message can follow the key's name."""
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"cannot be {value!r}.{_suggest(value, choices, 0.4)} Choose from {', '.join(choices)}.")
    return value


def count_field(most: int, default: int | None = None) -> Any:
    """Return a field for a whole number from 1 to `most`."""
    return Field(default, ge=1, le=most, description=f"a whole number from 1 to {most:,}")


def _suggest(word: object, choices: Collection[str], least_similarity: float) -> str:
    """Return a question that offers the choice nearest to a word, or an empty string if none is near enough."""
    nearest = difflib.get_close_matches(str(word).strip().lower(), choices, 1, least_similarity)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def _drop_decimal_point(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_line(text: str) -> str:
    """Refuse text that is empty or has control characters, which could add lines to a job's script."""
    if not (text.strip() and text.isprintable()):
        raise ValueError(f"must be one line of text, not {text!r}. Put a path with backslashes in single quotes.")
    return text


def _as_minutes(value: Any) -> Any:
    """Convert "HH:MM:SS" or "D-HH:MM:SS" to minutes, and return anything else unchanged for pydantic to check.

    Pydantic then refuses "4:00", which SLURM and people read differently.
    """
    match = re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]\d):([0-5]\d)", value) if isinstance(value, str) else None
    if not match:
        return value
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return math.ceil((days * 24 + hours) * 60 + minutes + seconds / 60)


def _axis_field(values: str, **default: Any) -> Any:
    """Return a pydantic field for a list of values to sweep over, such as seeds. `values` describes one in words."""
    description = f"{values}, or a list of from 1 to {MAX_CELLS:,} values like that"
    return Field(min_length=1, max_length=MAX_CELLS, description=description, **default)


WholeNumber = Annotated[int, BeforeValidator(_drop_decimal_point)]
"""This integer may also be written as a float, such as 6e4."""
_Line = Annotated[str, AfterValidator(_check_line)]
_OptionalLine = Annotated[_Line | None, Field(description="one line of text in quotes")]
_Memory = Annotated[
    str | None,
    Field(pattern=r"(?i)^[0-9]+[KMGT]B?$", description='a whole number with its unit, such as "8G" or "1500M"'),
]
_Layers = Annotated[list[Annotated[WholeNumber, Field(ge=0, le=99)]], Field(min_length=1, max_length=100)]


class LocalSettings(ConfigTable):
    """The table [local], which says how cells share this machine."""

    processes: WholeNumber | None = count_field(MAX_PROCESSES)
    threads: WholeNumber = count_field(1024, default=1)


class SlurmSettings(ConfigTable):
    """The table [slurm], whose keys are those of submitit. A key that is left out is None."""

    time: Annotated[WholeNumber | None, BeforeValidator(_as_minutes)] = Field(
        default=None,
        ge=_LEAST_MINUTES,
        le=_MINUTES_IN_YEAR,
        description=f'from {_LEAST_MINUTES} minutes to a year, as a number of minutes, "HH:MM:SS" or "D-HH:MM:SS"',
    )
    cpus_per_task: WholeNumber | None = count_field(1024)
    gpus_per_node: WholeNumber | None = Field(default=None, ge=1, le=1, description="1, since a cell trains on one GPU")
    array_parallelism: WholeNumber | None = count_field(MAX_CELLS)
    mem: _Memory = None
    mem_per_cpu: _Memory = None
    mem_per_gpu: _Memory = None
    partition: _OptionalLine = None
    account: _OptionalLine = None
    qos: _OptionalLine = None
    gres: _OptionalLine = None
    constraint: _OptionalLine = None
    exclude: _OptionalLine = None
    nodelist: _OptionalLine = None
    setup: Annotated[list[str], BeforeValidator(as_list)] | None = Field(
        default=None, description="a list of commands in quotes"
    )
    additional_parameters: (
        dict[Annotated[str, Field(pattern="^[a-z][a-z_-]*$")], _Line | int | float | Literal[True]] | None
    ) = Field(default=None, description='a table of sbatch\'s options without dashes in front, such as {nice = "10"}')

    @field_validator("additional_parameters")
    @classmethod
    def _check_options(cls, options: dict[str, Any] | None, info: ValidationInfo) -> dict[str, Any] | None:
        """Refuse an option of sbatch that the sweep sets itself, or that would be set twice."""
        names = [name.replace("_", "-") for name in options or ()]
        for name in names:
            key = name.replace("-", "_")
            # sbatch accepts the start of an option for the whole option.
            if clashes := [option for option in RESERVED_OPTIONS if option.startswith(name)]:
                raise ValueError(f"cannot hold {name}: the sweep decides {clashes[0]} itself. Leave it out.")
            if names.count(name) > 1:
                raise ValueError(f"has {name} twice, with dashes and with underscores. Keep one.")
            if info.data.get(key) is not None or key == "cpus_per_task":
                raise ValueError(f"would override {key}. Set it only under [slurm] itself.")
        return options


class SweepConfig(ConfigTable):
    """A sweep's whole file. A key that is None takes its value from each study's recipe."""

    study: list[Annotated[str, BeforeValidator(partial(check_choice, choices=RECIPES))]] = _axis_field(
        f"one of {', '.join(RECIPES)}"
    )
    mechanism: list[Any] | None = _axis_field("a mechanism's name", default=None)
    layers: list[_Layers | Literal["all"]] | None = _axis_field('"all" or a list of numbers from 0', default=None)
    seed: list[Annotated[WholeNumber, Field(ge=0, lt=1 << 32)]] = _axis_field(
        f"a whole number from 0 to {(1 << 32) - 1:,}", default=[0, 1, 2]
    )
    dataset: Annotated[str, BeforeValidator(partial(check_choice, choices=DATASETS))] | None = None
    data: _OptionalLine = None
    epochs: WholeNumber | None = count_field(10_000)
    epoch_size: WholeNumber | None = count_field(100_000_000)
    batch_size: WholeNumber | None = count_field(65_536)
    learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False, description="a number above 0")
    test_images: WholeNumber | None = count_field(100_000_000)
    mechanisms: dict[_Line, Any] = Field({}, description="a table of variants, each with a name")
    local: LocalSettings = Field(LocalSettings(), description="a table, which starts with the line [local]")
    slurm: SlurmSettings = Field(SlurmSettings(), description="a table, which starts with the line [slurm]")

    @field_validator("study", "mechanism", "seed", mode="before")
    @classmethod
    def _accept_one_value(cls, value: Any) -> list[Any]:
        return as_list(as_toml_value(value))

    # Pydantic runs the later of two such validators first, so this one sees the value as it was written.
    @field_validator("mechanism", mode="before")
    @classmethod
    def _check_not_table(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            raise ValueError("lists the mechanisms to run, and is not a table. Did you mean 'mechanisms'?")
        return value

    @field_validator("layers", mode="before")
    @classmethod
    def _as_layer_sets(cls, value: Any) -> list[Any]:
        """Return the key `layers` as a list with one entry for each network: its adapting layers' numbers, or "all".

        A flat list of several numbers is refused, since it could mean one network or several.
        """
        sets = as_list(as_toml_value(value))
        if len(sets) > 1 and all(isinstance(layer, int) for layer in sets):
            raise ValueError(
                f"= {sets} could mean two things. Write {[sets]} for one network that adapts after all of them, "
                f"or {[[layer] for layer in sets]} for a network for each."
            )
        return [layers if isinstance(layers, str) else as_list(layers) for layers in sets]

    @field_validator("mechanisms", mode="before")
    @classmethod
    def _check_not_misspelt(cls, value: Any) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise ValueError("holds tables of variants, and is not a list. Did you mean 'mechanism'?")
        return dict(value)


_KEY_HOMES = {
    **dict.fromkeys(SweepConfig.model_fields, "at the top, before the first [table]"),
    **dict.fromkeys(LocalSettings.model_fields, "under [local]"),
    **dict.fromkeys(SlurmSettings.model_fields, "under [slurm]"),
    **dict.fromkeys(["type", "grid", "learn"], "under a variant, such as [mechanisms.mine]"),
}
"""This says where each key belongs, for the message about one that was put in another table."""


def load_config(grid: str | PathLike[str] | Mapping[str, Any]) -> SweepConfig:
    """Check a grid that is a dict or a TOML file. A file's mistakes are a `RunError` that names the file."""
    if isinstance(grid, Mapping):
        return _parse_config(grid, Path())
    file = Path(grid).expanduser()
    try:
        return _parse_config(_read_toml(file), file.parent)
    except ArgumentError as error:
        raise RunError(f"{file}: {error}") from None


def _parse_config(values: Mapping[str, Any], home: Path) -> SweepConfig:
    """Check a grid's values. A relative path in `data` starts from the folder `home`."""
    config = SweepConfig.parse(values)
    if config.data is not None:
        config.data = str((home / Path(config.data).expanduser()).resolve())
    return config


def _read_toml(file: Path) -> dict[str, Any]:
    """Read a TOML file, which may have the byte order mark that editors on Windows add."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise RunError(f"{file} is larger than the limit of {MAX_CHARACTERS:,} characters.")
        return tomllib.loads(text)
    except OSError as error:
        raise RunError(f"{file} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise RunError(f"{file} is not text in UTF-8. Save it as that.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        problem = str(error)
        if number := re.search(r"at line (\d+)", problem):
            line = text.split("\n")[int(number[1]) - 1]
            problem += f": {line[:100]!r}"  # The repr shows characters that are invisible.
        example = 'A line is like seed = [0, 1] or study = "novel-object", with plain quotes.'
        raise RunError(f"{file} is not TOML: {problem}. {example}") from error
