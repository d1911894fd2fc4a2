"""Checkpoint series and model families."""

import json
import shutil

import pytest

from metaphor.config.series import expand_series
from metaphor.config.sweep import build_sweep
from metaphor.errors import UserError
from metaphor.pipeline.runner import Runner
from metaphor.reporting.figures.series import compute_series_positions, draw_series
from metaphor.runs.manifest import Manifest
from tests.fakes import make_fake_opener
from tests.simulate import build_study, simulate_predictions
from tests.tiny_models import make_local_model


def test_revisions_expand_from_one_entry_selectable_by_flag(tmp_path):
    series = {"model": "a/b", "name": "b", "revisions": ["step0", "stage1-step1000-tokens5B", "step-20k", "main"]}
    (tmp_path / "sweep.yaml").write_text(json.dumps({"models": [series, "c/d"]}))
    entries = build_sweep(tmp_path / "sweep.yaml", {"models": "b", "dtype": "float32"}).get_model_entries()
    assert [(entry.name, entry.revision) for entry in entries] == [
        (f"b@{revision}", revision) for revision in series["revisions"]
    ]
    assert [(entry.series, entry.step) for entry in entries] == [("b", 0), ("b", 1000), ("b", 20_000), ("b", None)]
    with pytest.raises(UserError, match="`revisions` should list"):
        build_sweep(None, {"models": {"model": "a/b", "revisions": []}})


@pytest.mark.slow
def test_checkpoint_glob_runs_in_step_order_and_is_plotted(tiny_model_path, tmp_path):
    for name in ("checkpoint-1000", "checkpoint-200", "checkpoint-last"):
        shutil.copytree(tiny_model_path, tmp_path / name)
    (tmp_path / "checkpoint-last" / "trainer_state.json").write_text('{"global_step": 1234}')
    settings = {"models": f"{tmp_path}/checkpoint-*", "prompts": "qa-zero", "limit": 4, "out": tmp_path / "run"}
    runner = Runner(build_sweep(None, settings | {"variants": "met", "device": "cpu"}), open_engine=make_fake_opener())
    runner.run()
    assert [model.step for model in runner.run_directory.plan.manifest.models.values()] == [200, 1000, 1234]
    assert len(list(tmp_path.glob("run/figures/step-*.png"))) == 1


def test_models_differing_only_in_size_form_a_family():
    sizes = {"o/Q2.5-0.5B-Chat": 5e8, "o/Q2.5-72B-Chat": 72e9, "o/Q2.5-7B": 7e9, "o/Q3-7B-Chat": 7e9}
    models = {name: make_local_model(size) for name, size in sizes.items()}
    models |= {name: make_local_model(size, series="t5") for name, size in {"small": 6e7, "base": 2e8}.items()}
    assert compute_series_positions(models) == {
        ("o/Q2.5-*-Chat", "size"): {"o/Q2.5-0.5B-Chat": 5e8, "o/Q2.5-72B-Chat": 72e9},
        ("t5", "size"): {"small": 6e7, "base": 2e8},
    }
    study = build_study(
        *(simulate_predictions(10, model=name) for name in list(sizes)[:3]), manifest=Manifest(models=models)
    )
    [figure] = draw_series(study)
    assert "against parameters" in figure.caption


def test_step_is_parsed_from_revision_name():
    names = ["2027-01-04_step500", "01-checkpoint-500", "step_1_000", "500", "2k", "2027-01-04"]
    [*entries] = expand_series({"model": "a/b", "revisions": names})
    assert [entry["step"] for entry in entries] == [500, 500, 1000, 500, 2000, None]
