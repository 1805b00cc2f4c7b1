from divnorm.sweeps.cells import plan_cells as cells_of  # noqa: F401  # SHIM
