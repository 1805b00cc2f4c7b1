"""What every feature uses to show its results: HTML reports, run folders, progress bars and the style of plots."""
