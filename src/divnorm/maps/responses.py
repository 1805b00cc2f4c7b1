# ruff: noqa  # SHIM
from divnorm.maps.respond import DEFAULT_MODEL as DEFAULT_MODEL  # noqa: F401  # SHIM
from divnorm.maps.respond import respond as respond  # noqa: F401  # SHIM
from divnorm.maps.respond import fit_encoder as fit_encoder  # noqa: F401  # SHIM
