"""The `divnorm` command: its arguments, messages and exit codes. Torch is imported only once there is work for it."""

from divnorm.cli import bench, models, studies, sweeps  # noqa: F401, since importing them registers their commands
from divnorm.cli.app import main

__all__ = ["main"]
