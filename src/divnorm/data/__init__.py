"""Readers of data sets, images and tables."""
