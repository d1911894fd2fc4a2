"""Test the public Python functions and the built package."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import polars as pl
import pytest
import ray

import metaphor

ROOT = Path(__file__).parents[1]
EXAMPLE_DIRECTORY = ROOT / "datasets" / "example"


def run_python(code, cwd):
    return subprocess.check_output([sys.executable, "-c", code], cwd=cwd, text=True).strip()


@pytest.mark.slow
def test_custom_dataset_and_prompt_run_on_caller_ray(tiny_model_path, shared_ray, tmp_path):
    settings = {
        "models": tiny_model_path,
        "datasets": EXAMPLE_DIRECTORY / "refranes.yaml",
        "prompts": EXAMPLE_DIRECTORY / "pregunta.yaml",
        "out": tmp_path,
    }
    with pytest.raises(metaphor.UserError, match=r'needs \d tokens to generate "sí".*--max-tokens'):
        metaphor.run(**settings, max_tokens=1)
    predictions = metaphor.run(**settings, seeds=range(2))
    assert ray.is_initialized()
    assert (predictions.height, predictions["error"].count()) == (16, 0)
    assert predictions.equals(metaphor.load(tmp_path))
    assert metaphor.report(tmp_path)["prompt", "dataset", "n"].rows() == [("pregunta", "refranes", 8)]
    assert metaphor.load(tmp_path, "seeds")["seeds"].to_list() == [2]
    assert pl.read_parquet(tmp_path / "generations" / "*.parquet")["input"].str.contains("Hipótesis: Ana").all()
    with pytest.raises(metaphor.UserError, match='Did you mean "flips"'):
        metaphor.load(tmp_path, "flip")


def test_invalid_arguments_raise_user_error(tmp_path):
    with pytest.raises(metaphor.UserError, match='Did you mean "models"'):
        metaphor.run(model="a/b")
    with pytest.raises(metaphor.UserError, match="not a run directory"):
        metaphor.load(tmp_path)


def test_datasets_directory_does_not_shadow_hugging_face_package(tmp_path):
    code = "import metaphor, importlib.util; print(importlib.util.find_spec('datasets'))"
    if not Path(sysconfig.get_path("purelib"), "datasets").exists():
        assert run_python(code, ROOT) == "None"
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets" / "__init__.py").touch()
    spec = run_python(f"import sys; sys.path.append({str(tmp_path)!r}); {code}", ROOT)
    assert str(tmp_path / "datasets" / "__init__.py") in spec


def test_wheel_contains_exactly_the_package_files(tmp_path):
    shutil.copytree(ROOT / "metaphor", tmp_path / "metaphor", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("metaphor/**/*") if path.is_file()}
    run_python("from setuptools import build_meta; build_meta.build_wheel('dist')", tmp_path)
    [wheel] = tmp_path.glob("dist/*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == files
