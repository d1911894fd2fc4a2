"""Resolve a sweep to a plan, which defines each name and selects the pairs to evaluate."""
