"""Detect a Ray job, whose working directory is a filtered copy of the directory that was submitted."""

import os
from pathlib import Path


def is_in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def get_missing_path_hint(path: str | Path) -> str:
    """Return sentences to append to a "not found" error in a Ray job, or an empty string anywhere else."""
    if not is_in_ray_job() or "://" in str(path):
        return ""
    if not Path(os.path.expanduser(path)).resolve().is_relative_to(Path.cwd()):  # noqa: PTH111
        return " In a Ray job, a path outside --working-dir refers to the head node's disk."
    return (
        " A Ray job has only the files that --working-dir uploaded, and Ray leaves out whatever .gitignore or "
        ".rayignore matches. Give an absolute path on the head node, or remove the pattern that matches this path."
    )
