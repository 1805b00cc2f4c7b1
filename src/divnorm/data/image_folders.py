# ruff: noqa  # SHIM
from divnorm.data.images import ImagePaths as Images  # noqa: F401  # SHIM
from divnorm.data.images import expand_folders as as_files  # noqa: F401  # SHIM
