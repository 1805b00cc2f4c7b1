"""Fit models to data.

`images` fits a spatial model to photographs. `recordings` fits mechanisms to recorded time courses: it states each
fit as a `problem`, passes that to the `solver`, and returns the tables and figures of `results`.
"""
