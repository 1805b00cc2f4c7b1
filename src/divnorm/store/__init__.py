"""Saving and loading. Files hold numbers and JSON, and never name code to import."""
