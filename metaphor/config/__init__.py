"""User settings and their validation."""
