"""The run directory: an append-only log of plans and responses, and the files derived from it."""
