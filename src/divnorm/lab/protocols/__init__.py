"""The classic experiments of visual physiology, for any model."""
