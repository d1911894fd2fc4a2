"""Entry points and sweep files for `ray job submit`."""
