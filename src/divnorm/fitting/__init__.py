"""Fit models to recordings and to images."""
