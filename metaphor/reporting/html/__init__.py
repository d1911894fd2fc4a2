"""The self-contained report.html and the data embedded in it."""
