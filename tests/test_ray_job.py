import pytest

from metaphor.config.ray_job import get_missing_path_hint
from metaphor.config.sweep import build_sweep
from metaphor.data.card import find_cards
from metaphor.data.instances import load_dataset
from metaphor.errors import UserError
from metaphor.models.hub import resolve_source


@pytest.fixture
def ray_job(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "read_missing_path",
    [
        lambda directory: load_dataset(find_cards(["data/pairs.csv"])[0]),
        lambda directory: find_cards(["data/card.yaml"]),
        lambda directory: build_sweep(directory / "sweep.yaml", {}),
        lambda directory: resolve_source("./checkpoints/final"),
    ],
    ids=["data", "card", "sweep", "model"],
)
def test_missing_path_in_job_names_gitignore(ray_job, read_missing_path):
    with pytest.raises(UserError, match=r"Ray leaves out whatever \.gitignore"):
        read_missing_path(ray_job)


def test_paths_that_are_not_uploaded_do_not_name_gitignore(ray_job):
    assert "head node's disk" in get_missing_path_hint(ray_job.parent / "pairs.csv")
    assert get_missing_path_hint("s3://bucket/pairs.csv") == ""


def test_no_hint_outside_job():
    assert get_missing_path_hint("pairs.csv") == ""
