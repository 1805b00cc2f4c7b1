"""Runs a sweep's cells, on this machine or on SLURM. What a cell computes is the business of `studies`."""
