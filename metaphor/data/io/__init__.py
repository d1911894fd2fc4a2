"""Fetch data files and parse them into sheets of text cells."""
