# ruff: noqa  # SHIM
from divnorm.store.writing import exclusively as exclusively  # noqa: F401  # SHIM
