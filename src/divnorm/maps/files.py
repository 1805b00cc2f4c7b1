# ruff: noqa  # SHIM
from divnorm.maps.folders import write_maps as write_maps  # noqa: F401  # SHIM
