"""Reads a table as people and spreadsheets save it."""

import csv
import io
import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import pandas as pd

from divnorm.errors import DataError

MOST_BYTES = 100_000_000
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_HEADER_WITHIN = 50  # lines


def read_table(
    path: str | PathLike[str], numbers: Sequence[str], texts: Sequence[str], optional: Sequence[str] = ()
) -> pd.DataFrame:
    """The named columns of a CSV file, indexed by line. Missing numbers are NaN, and optional texts empty.

    The separator may be a comma, semicolon, tab or bar. Titles, empty rows and the header's case do not matter.
    """
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MOST_BYTES:
            raise DataError(f"{file} is larger than the limit of {MOST_BYTES:,} bytes.")
        separator, header, rows = _rows(file.read_text(encoding="utf-8-sig"), [*numbers, *texts], file)
    except (UnicodeDecodeError, csv.Error) as error:
        raise DataError(f"{file} is not CSV in UTF-8 ({error}). Save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}.") from error

    wanted = [*numbers, *texts, *optional]
    if twice := [name for name in wanted if header.count(name) > 1]:
        raise DataError(f"{file} has two columns called {twice[0]}. Rename one.")
    needed = 1 + max(header.index(name) for name in wanted if name in header)
    for line, row in rows.items():
        if len(row) < needed or any(row[len(header) :]):
            raise DataError(f"Line {line} of {file} has {len(row)} fields, and the header has {len(header)}.")
    cells = {name: [row[header.index(name)] if name in header else "" for row in rows.values()] for name in wanted}
    table = pd.DataFrame(cells, index=list(rows), dtype=object)

    written = [cell for name in numbers for cell in cells[name]]
    # A comma is a decimal mark only if no number has a point, and it cannot all be thousands.
    decimal_comma = not any("." in cell for cell in written) and (
        separator == ";" or any("," in cell and len(cell.rpartition(",")[2]) != 3 for cell in written)
    )
    for name in numbers:
        table[name] = [
            _number(cell, decimal_comma, f"{name} on line {line} of {file}") for line, cell in table[name].items()
        ]
    return table


def one_spelling(labels: pd.Series) -> pd.Series:
    """Labels that differ only in letter case or in the encoding of accents are one label, spelt as it first was."""
    return labels.groupby(labels.str.normalize("NFKC").str.lower()).transform("first")


def _rows(text: str, required: list[str], file: Path) -> tuple[str, list[str], dict[int, list[str]]]:
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for first in reader:
            header = _names(first)
            if set(required) <= set(header):
                rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
                return (
                    separator,
                    header,
                    {line: row for line, row in rows if any(row) and _names(row) != header},
                )
            if reader.line_num > _HEADER_WITHIN:
                break
    raise DataError(f"{file} has no header with the columns {', '.join(required)}.")


def _names(row: list[str]) -> list[str]:
    return ["_".join(cell.lower().replace("-", " ").split()) for cell in row]


def _number(cell: str, decimal_comma: bool, place: str) -> float:
    if cell.lower() in _MISSING:
        return math.nan
    try:
        if math.isfinite(number := float((cell.replace(",", ".") if decimal_comma else cell).replace("−", "-"))):
            return number
    except ValueError:
        pass
    raise DataError(f"{place} is {cell!r}. Write a plain number, with one kind of decimal mark and no thousands mark.")
