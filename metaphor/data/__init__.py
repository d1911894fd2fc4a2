"""Find, download and load datasets."""
