"""Train networks reproducibly, with checkpoints, in one process or several."""
