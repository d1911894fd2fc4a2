"""A run directory of each released format opens in every later release. Never regenerate `tests/released/`."""

import shutil
from pathlib import Path

import polars as pl
import pytest

from metaphor.errors import UserError
from metaphor.pipeline import editing
from tests.commands import run_cli
from tests.fakes import fail_if_opened, run_sweep
from tests.tiny_models import SMOLLM_MODEL_ID

RELEASED_RUNS = Path(__file__).parents[1] / "released"
# These formats sampled at 0.3 by default, so resuming them requires that temperature.
SAMPLED_FORMATS = ("format-1", "format-2")


@pytest.mark.parametrize("original", sorted(RELEASED_RUNS.iterdir()), ids=lambda path: path.name)
def test_released_run_resumes_with_no_requests_and_same_results(original, tmp_path):
    out = shutil.copytree(original, tmp_path / "run")
    arguments = ["run", "--model", SMOLLM_MODEL_ID, "--limit", 2, "--out", out]
    if original.name in SAMPLED_FORMATS:
        arguments += ["--temperature", 0.3]
    result = run_cli(*arguments, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert "0 of 20 requests left" in result.stderr
    for pattern in ("predictions.parquet", "audit.parquet", "paraphrases/*", "rewrites/*"):
        for path in original.glob(pattern):
            expected = pl.read_parquet(path)
            assert pl.read_parquet(out / path.relative_to(original)).select(expected.columns).equals(expected)


@pytest.mark.parametrize("scenario", ["resume", "replace", "renamed"])
@pytest.mark.parametrize("format_name", SAMPLED_FORMATS)
def test_sampled_run_is_never_repeated_at_default_temperature(format_name, scenario, tmp_path, skip_report):
    out = shutil.copytree(RELEASED_RUNS / format_name, tmp_path / "run")
    if scenario == "renamed":
        editing.rename_definition(str(out), SMOLLM_MODEL_ID, "renamed")
    expected_files = sorted(out.rglob("*"))
    with pytest.raises(UserError, match=r"--temperature 0\.3"):
        run_sweep(fail_if_opened, replace=scenario == "replace", models=SMOLLM_MODEL_ID, limit=2, out=out)
    assert sorted(out.rglob("*")) == expected_files
