"""The study of how adaptation makes new objects salient (Lange 2023, Figures 3.2 and 3.3)."""
