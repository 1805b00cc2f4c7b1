"""Reads a table as people, spreadsheets, R and NumPy save it."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pandas as pd

from divnorm.errors import DataError

MOST_BYTES = 100_000_000
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_HEADER_WITHIN = 50  # lines
_SEPARATORS = ",;\t| "
_MAY_BE_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}((,\d{3})+\.\d+|([ '\u2019\u00a0\u202f]\d{3})+(\.\d+)?)")
_COMMA_TO_POINT = str.maketrans(",.", ".,")  # a point beside decimal commas then fails to parse

_Rows = dict[int, list[str]]
"""The cells of each row, by the number of its first line."""


def read_table(
    path: str | PathLike[str], numbers: Sequence[str], texts: Sequence[str], optional: Sequence[str] = ()
) -> pd.DataFrame:
    """The named columns of a CSV file, indexed by line. Missing numbers are NaN, and optional texts empty.

    The separator may be a comma, semicolon, tab, bar or spaces. Titles, comments, empty rows and the header's case
    do not matter.
    """
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MOST_BYTES:
            raise DataError(f"{file} is larger than the limit of {MOST_BYTES:,} bytes.")
        lines = io.StringIO(file.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError as error:
        raise DataError(f"{file} is not CSV in UTF-8 ({error}). Save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}.") from error

    header, start, separator = _header(lines, [*numbers, *texts], file)
    wanted = [*numbers, *texts, *optional]
    if twice := [name for name in wanted if header.count(name) > 1]:
        raise DataError(f"{file} has two columns called {twice[0]}. Rename one.")
    # Between spaces an empty cell leaves no trace, so a short row would shift its columns.
    needed = len(header) if separator == " " else 1 + max(header.index(name) for name in wanted if name in header)
    records = dict(_records(lines, start, separator, needed, file))
    titles = [cell.lower() for cell in records.pop(start + 1)]
    rows = _without_comments({line: row for line, row in records.items() if any(row)}, titles, needed, file)
    if _has_row_names(rows, lines, len(header)):
        rows = {line: row[1:] for line, row in rows.items()}
    for line, row in rows.items():
        if len(row) < needed or any(row[len(header) :]):
            raise DataError(f"Line {line} of {file} has {len(row)} fields, and the header has {len(header)}.")

    cells = {name: [row[header.index(name)] if name in header else "" for row in rows.values()] for name in wanted}
    table = pd.DataFrame(cells, index=list(rows), dtype=object)
    decimal_comma = _has_decimal_comma(table[list(numbers)], separator, file)
    for name in numbers:
        table[name] = [
            _number(cell, decimal_comma, f"{name} on line {line} of {file}") for line, cell in table[name].items()
        ]
    return table


def one_spelling(labels: pd.Series) -> pd.Series:
    """Labels that differ only in letter case, spacing or the encoding of accents are one, spelt as it first was."""
    plain = {label: " ".join(normalize("NFKC", label).lower().split()) for label in labels.unique()}
    return labels.groupby(labels.map(plain)).transform("first")


def _header(lines: list[str], required: list[str], file: Path) -> tuple[list[str], int, str]:
    """Return the columns' names, the index of their line, and the separator of the rows below it."""
    for start, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in _SEPARATORS:
            # A name may go on over a few lines, as in a spreadsheet's cell.
            header = _names(_fields([line.removeprefix("#"), *lines[start + 1 : start + 10]], separator))
            if not set(required) <= set(header):
                continue
            if line.startswith("#"):  # NumPy writes a header as it is given, whatever the rows' separator
                row = next((x for x in lines[start:] if x.strip() and not x.startswith("#")), "")
                fitting = (x for x in (separator, *_SEPARATORS) if len(_fields([row], x)) == len(header))
                separator = next(fitting, separator)
            return header, start, separator
    raise DataError(f"{file} has no header with the columns {', '.join(required)}.")


def _fields(lines: list[str], separator: str) -> list[str]:
    """Return the cells of the first row in some lines, or none if it is no row."""
    try:
        return next(_reader(lines, separator), [])
    except csv.Error:
        return []


def _reader(lines: list[str], separator: str) -> Any:
    padless = (line.strip(" \n") + "\n" for line in lines)
    return csv.reader(padless, delimiter=separator, skipinitialspace=True)


def _records(lines: list[str], start: int, separator: str, needed: int, file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with its first line's number. A quoted cell may span lines, but not those of other rows."""
    reader = _reader(lines[start:], separator)
    first = start
    try:
        for row in reader:
            end = start + reader.line_num
            if end - first > 1 and _swallows_rows(lines[first:end], separator, needed):
                raise csv.Error("a quoted cell holds other rows")
            yield first + 1, [cell.strip() for cell in row]
            first = end
    except csv.Error as error:
        raise DataError(
            f"Line {first + 1} of {file} opens a quotation mark that is not closed there, so the rows below it would "
            "be lost. Close or delete that mark."
        ) from error


def _swallows_rows(lines: list[str], separator: str, needed: int) -> bool:
    """Return whether several lines of one row would each be a row of numbers, but for their quotation marks."""
    rows = [line.replace('"', "").split(None if separator == " " else separator) for line in lines]
    is_row = [len(row) >= needed and any(re.fullmatch(r"[-+−\d.,eE]*\d", cell.strip()) for cell in row) for row in rows]
    return any(is_row[1:]) and (len(rows[0]) >= needed or sum(is_row) > 1)


def _without_comments(rows: _Rows, titles: list[str], needed: int, file: Path) -> _Rows:
    """Drop repeats of the header, and lines of text that begin with #. A label may begin so too, as in #1."""
    labels = {row[0] for row in rows.values()}
    kept = {}
    for line, row in rows.items():
        is_marked = row[0].startswith("#") and row[0].lower() not in _MISSING
        if is_marked and len(row) >= needed and row[0].lstrip("# ") in labels:
            raise DataError(f"Line {line} of {file} looks like a row that was commented out. Delete it, or its #.")
        is_comment = is_marked and (row[0] == "#" or len(row) < needed)
        if not is_comment and [cell.lower() for cell in row] != titles:
            kept[line] = row
    return kept


def _has_row_names(rows: _Rows, lines: list[str], columns: int) -> bool:
    """Return whether each row begins with a name that has no heading, as from R's write.table."""
    if any(len(row) != columns + 1 for row in rows.values()):
        return False
    names = [row[0] for row in rows.values()]
    are_quoted = all(lines[line - 1].startswith('"') for line in rows)
    return len(set(names)) == len(names) and (are_quoted or names == [str(n + 1) for n in range(len(names))])


def _names(row: list[str]) -> list[str]:
    return ["_".join(re.sub(r"[-.()\[\]]", " ", cell.lower()).split()) for cell in row]


def _has_decimal_comma(numbers: pd.DataFrame, separator: str, file: Path) -> bool:
    """Decide the decimal mark. One number such as 0.5 or 1,25 settles it for those such as 1.250."""
    marked = [cell for name in numbers for cell in numbers[name] if "." in cell or "," in cell]
    if settling := next((cell for cell in marked if not _MAY_BE_THOUSANDS.fullmatch(cell)), None):
        return settling.rfind(",") > settling.rfind(".")
    # Without one, the mark that goes with the separator is trusted. A semicolon's is not, beside whole numbers.
    usual = {",": ".", " ": ".", ";": ","}.get(separator)
    for name in numbers:
        has_whole = separator == ";" and any(cell.lstrip("-+−").isdigit() for cell in numbers[name])
        for line, cell in numbers[name].items():
            if _MAY_BE_THOUSANDS.fullmatch(cell) and (cell[-4] != usual or has_whole):
                raise DataError(
                    f"{name} on line {line} of {file} is {cell!r}, where the mark may stand for decimals or for "
                    f"thousands. Write {cell}0 for the first, or {re.sub('[.,]', '', cell)} for the second."
                )
    return usual == ","


def _number(cell: str, decimal_comma: bool, place: str) -> float:
    if cell.lower() in _MISSING:
        return math.nan
    try:
        written = cell.translate(_COMMA_TO_POINT) if decimal_comma else cell
        if _GROUPED.fullmatch(written):  # as in 1,250.5 or 1 250, which can be read in one way only
            written = re.sub(r"[^-+−.\d]", "", written)
        if math.isfinite(number := float(written.replace("−", "-"))):
            return number
    except ValueError:
        pass
    raise DataError(f"{place} is {cell!r}. Write a plain number, with one kind of decimal mark and no thousands mark.")
