"""What torchrun tells each of its processes. This imports nothing heavy."""

import os

VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def is_one_of_several() -> bool:
    """Whether other processes were started to run this same program."""
    return all(name in os.environ for name in VARIABLES) and os.environ["WORLD_SIZE"] != "1"
