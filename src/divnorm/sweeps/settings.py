from divnorm.sweeps.config import load_config as checked  # noqa: F401  # SHIM
