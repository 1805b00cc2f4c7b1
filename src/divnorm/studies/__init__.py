"""The studies that `divnorm run` offers, each in its own module or folder. Importing this does not load torch."""

from divnorm.studies.running import STUDIES, run_study

__all__ = ["STUDIES", "run_study"]
