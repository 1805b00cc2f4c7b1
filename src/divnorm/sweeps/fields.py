"""Checks of a sweep's keys and values. Each takes a value and its key, and returns the value or names the fix."""

import datetime
import difflib
import math
import re
from collections.abc import Callable, Collection, Mapping
from os import PathLike, fspath
from typing import Any

import numpy as np

from divnorm.errors import RunError
from divnorm.sweeps.sbatch import RESERVED

Check = Callable[[Any, str], Any]
_TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]\d):([0-5]\d)")
_LEAST_MINUTES = 3  # a job is warned a minute or two before its limit


def _suggestion(word: object, choices: Collection[str], likeness: float = 0) -> str:
    nearest = difflib.get_close_matches(str(word).strip().lower(), choices, 1, likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def table(checks: Mapping[str, Check], elsewhere: Mapping[str, str] | None = None) -> Check:
    """`elsewhere` says where the keys of other tables belong."""

    def check(value: Any, key: str) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise RunError(f"{key} must be a table, which starts with the line [{key}].")
        for name in (name for name in value if name not in checks):
            problem = f"There is no key {name!r}{f' under [{key}]' if key else ''}."
            if elsewhere and name in elsewhere:
                raise RunError(f"{problem} It belongs {elsewhere[name]}.")
            raise RunError(f"{problem}{_suggestion(name, checks)} The keys are {', '.join(checks)}.")
        return {name: checks[name](x, f"{key}.{name}" if key else name) for name, x in value.items()}

    return check


def choice(choices: Collection[str]) -> Check:
    def check(value: Any, key: str) -> str:
        if not isinstance(value, str) or value not in choices:
            guess = _suggestion(value, choices, 0.4)
            raise RunError(f"{key} cannot be {value!r}.{guess} Choose from {', '.join(choices)}.")
        return value

    return check


def whole(least: int, most: int) -> Check:
    def check(value: Any, key: str) -> int:
        if not (_is_number(value) and least <= value <= most and value == int(value)):
            raise RunError(f"{key} must be a whole number from {least:,} to {most:,}, not {value!r}.")
        return int(value)

    return check


def one_or_more(each: Check, most: int) -> Check:
    """A list without repeats, of which a lone value is the shortest."""

    def check(value: Any, key: str) -> list[Any]:
        values = value if is_list(value) else [value]
        if not 0 < len(values) <= most:
            raise RunError(f"{key} must have from 1 to {most:,} values, not {len(values):,}.")
        return list(dict.fromkeys(each(x, key) for x in values))

    return check


def positive(value: Any, key: str) -> float:
    if not (_is_number(value) and 0 < value < 1e300):
        raise RunError(f"{key} must be a number above 0, not {value!r}.")
    return float(value)


def line(value: Any, key: str) -> str:
    value = fspath(value) if isinstance(value, PathLike) else value
    if not (isinstance(value, str) and value.strip() and value.isprintable()):
        hint = " Put a path with backslashes in single quotes." if isinstance(value, str) else ""
        raise RunError(f"{key} must be one line of text in quotes, not {value!r}.{hint}")
    return value


def lines(value: Any, key: str) -> list[str]:
    found = list(value) if is_list(value) else [value]
    if not all(isinstance(x, str) for x in found):
        raise RunError(f"{key} must be a list of commands in quotes, not {value!r}.")
    return found


def flags(value: Any, key: str) -> dict[str, Any]:
    """Any of sbatch's options, each with text, a number or true."""
    if not (isinstance(value, Mapping) and all(re.fullmatch(r"[a-z][a-z_-]*", str(name)) for name in value)):
        raise RunError(f'{key} must be a table of sbatch\'s options without dashes in front, such as {{nice = "10"}}.')
    names = [name.replace("_", "-") for name in value]
    for name in names:
        # sbatch takes the start of an option for the option.
        if clashes := [option for option in RESERVED if option.startswith(name)]:
            raise RunError(f"{key} cannot hold {name}: the sweep decides {clashes[0]} itself. Leave it out.")
        if names.count(name) > 1:
            raise RunError(f"{key} has {name} twice, with dashes and with underscores. Keep one.")
    return {name: x if x is True or _is_number(x) else line(x, f"{key}.{name}") for name, x in value.items()}


def minutes(value: Any, key: str) -> int:
    """SLURM reads 4:00 as four minutes and people as four hours, so that form is refused."""
    found = _TIME.fullmatch(str(value)) if isinstance(value, str | datetime.time) else None
    if found:
        days, hours, own, seconds = (int(part or 0) for part in found.groups())
        value = math.ceil((days * 24 + hours) * 60 + own + seconds / 60)
    if not _is_number(value):
        raise RunError(f'{key} must be a number of minutes, "HH:MM:SS" or "D-HH:MM:SS", not {value!r}.')
    return whole(_LEAST_MINUTES, 525_600)(value, f"{key}, in minutes,")


def memory(value: Any, key: str) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"\d+[KMGT]B?", value, re.IGNORECASE)):
        raise RunError(f'{key} must be a whole number with its unit, such as "8G" or "1500M", not {value!r}.')
    return value


def like(default: Any) -> Check:
    """An argument of a mechanism, whose constructor checks the range."""

    def check(value: Any, key: str) -> Any:
        if isinstance(default, bool):
            if not isinstance(value, bool):
                raise RunError(f"{key} must be true or false, not {value!r}.")
            return value
        if is_list(value) and all(map(_is_number, value)):
            return [float(x) for x in value]
        if not (_is_number(value) or value == "all"):
            raise RunError(f"{key} must be a number, not {value!r}.")
        return float(value) if isinstance(default, float) and _is_number(value) else np.asarray(value).item()

    return check


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
