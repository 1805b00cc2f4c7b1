"""`dn.train`: reproducible training with checkpoints, in one process or under torchrun."""
