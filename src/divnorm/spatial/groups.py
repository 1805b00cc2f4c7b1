"""How coefficients divide into a centre and its surround groups."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from numbers import Integral
from typing import Any

MOST_COEFFICIENTS = 4096

Groups = Sequence[int] | Sequence[Sequence[int]]
"""The centre first: either the sizes of consecutive groups, or each group's columns."""


def columns(groups: Any) -> list[list[int]]:
    """Each group's columns, checked."""
    groups = [group.tolist() if hasattr(group, "tolist") else group for group in groups]
    by_size = all(isinstance(group, Integral) for group in groups)
    if sum(groups if by_size else map(len, groups)) > MOST_COEFFICIENTS:
        raise ValueError(f"A model takes at most {MOST_COEFFICIENTS:,} coefficients. Reduce them first, as by PCA.")
    if by_size:
        groups = [range(end - size, end) for size, end in zip(groups, accumulate(groups), strict=True)]
    listed = [[operator.index(column) for column in group] for group in groups]
    every = sorted(column for group in listed for column in group)
    if not (listed and all(listed)) or every != list(range(len(every))):
        raise ValueError("groups must be positive sizes, or lists that name each column from 0 up exactly once.")
    return listed
