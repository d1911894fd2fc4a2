"""`python -m ray_jobs.paraphrase` takes the arguments of `metaphor paraphrase`."""

from metaphor.cli import main

if __name__ == "__main__":
    main("paraphrase")
