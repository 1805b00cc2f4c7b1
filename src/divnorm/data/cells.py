# ruff: noqa  # SHIM
from divnorm.data.recordings import read_cells as read_cells  # noqa: F401  # SHIM
