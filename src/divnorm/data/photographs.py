# ruff: noqa  # SHIM
from divnorm.data.images import image_files as image_files  # noqa: F401  # SHIM
from divnorm.data.images import random_patches as random_patches  # noqa: F401  # SHIM
from divnorm.data.images import sample_photographs as sample_photographs  # noqa: F401  # SHIM
