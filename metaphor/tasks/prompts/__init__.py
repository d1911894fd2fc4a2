"""Load, validate and render prompt templates."""
