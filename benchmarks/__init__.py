"""Timing surveys for divnorm's maintainers. They are not installed with the package."""
