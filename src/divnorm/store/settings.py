# ruff: noqa  # SHIM
from divnorm.store.architecture import layer_differences as layer_differences  # noqa: F401  # SHIM
from divnorm.store.architecture import layer_settings as layer_settings  # noqa: F401  # SHIM
from divnorm.store.architecture import mechanism_settings as mechanism_settings  # noqa: F401  # SHIM
