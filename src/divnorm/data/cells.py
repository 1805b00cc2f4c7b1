"""Tuning curves of recorded cells, from a tidy CSV file."""

from os import PathLike

import pandas as pd

from divnorm.data.tables import one_spelling, read_table
from divnorm.errors import DataError

EXPERIMENTS = {
    "diameter_deg": "size",
    "orientation_deg": "surround",
    "centre_contrast_pct": "contrast",
    "test_contrast_pct": "masking",
}
"""What each `x_name` measures."""


def read_cells(path: str | PathLike[str]) -> pd.DataFrame:
    """Columns experiment, dataset, condition, x and y. Repeats are averaged, and incomplete rows left out."""
    table = read_table(path, numbers=("x", "y"), texts=("dataset", "x_name"), optional=("condition",))
    table = table.dropna(subset=["x", "y"])
    names = table.x_name.map(lambda name: "_".join(name.lower().replace("center", "centre").split()))
    for line, name in names[~names.isin(EXPERIMENTS)].items():
        raise DataError(f"x_name on line {line} of {path} is {name!r}. Use one of {', '.join(EXPERIMENTS)}.")
    for line in table.index[table.dataset == ""]:
        raise DataError(f"Line {line} of {path} has no dataset. Name the cell on every row.")
    if table.empty:
        raise DataError(f"{path} has no rows with both x and y.")
    labels = {name: one_spelling(table[name]) for name in ("dataset", "condition")}
    curves = table.assign(experiment=names.map(EXPERIMENTS), **labels)
    return curves.groupby(["experiment", "dataset", "condition", "x"], as_index=False).y.mean()
