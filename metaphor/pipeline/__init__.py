"""The steps of a run, and the commands that read or edit its results."""
