"""HTML reports, claims, run folders, progress bars and the style of plots."""
