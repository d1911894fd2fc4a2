"""Engines process requests. They do not depend on labels, Ray, Polars or the run directory."""
