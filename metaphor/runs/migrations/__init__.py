"""Convert what older formats stored to current records on load. No other package depends on a format version."""
