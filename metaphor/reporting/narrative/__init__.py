"""Generated prose: the summary, findings, warnings and methods paragraph."""
