# ruff: noqa  # SHIM
from divnorm.stimuli.displays import Grating as Grating  # noqa: F401  # SHIM
from divnorm.stimuli.displays import display as display  # noqa: F401  # SHIM
