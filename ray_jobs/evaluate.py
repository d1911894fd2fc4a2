"""`python -m ray_jobs.evaluate` takes the arguments of `metaphor run`."""

from metaphor.cli import main

if __name__ == "__main__":
    main("run")
