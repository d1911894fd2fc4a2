"""Renders a study as tables, figures, prose and an HTML page."""
