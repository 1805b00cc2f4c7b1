"""Read what torchrun tells each of its processes. The command imports this module before it imports torch."""

import os

VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
"""The environment variables that torchrun sets in each process."""


def is_one_of_several() -> bool:
    """Return whether torchrun started other processes to run this same program."""
    return all(name in os.environ for name in VARIABLES) and os.environ["WORLD_SIZE"] != "1"
