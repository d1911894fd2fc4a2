"""Reports on a selection, and the methods paragraph."""

import polars as pl
import pytest

import metaphor
from metaphor.analysis.study import Study
from metaphor.data.card import find_cards
from metaphor.models.definitions import LocalModel
from metaphor.reporting.narrative.methods import build_bibtex, build_methods_paragraph
from metaphor.runs.manifest import Manifest
from tests.simulate import ENTAILMENT, make_predictions, simulate_predictions


@pytest.fixture
def run_directory(tmp_path):
    cases = [(model, prompt, dataset) for model in "abc" for prompt in "pq" for dataset in ("flute", "impli", "custom")]
    parts = [
        make_predictions(("met", 1, ENTAILMENT, ENTAILMENT), model=model, prompt=prompt, dataset=dataset)
        for model, prompt, dataset in cases
    ]
    (tmp_path / "run").mkdir()
    pl.concat(parts).remove(model="b", dataset="custom").write_parquet(tmp_path / "run" / "predictions.parquet")
    return tmp_path / "run"


def test_selection_is_reported_in_order_and_run_is_unchanged(run_directory, tmp_path):
    output_directory = tmp_path / "paper"
    accuracy = metaphor.report(
        run_directory, models=["c", "a"], prompts="q", datasets=["custom", "flute"], out=output_directory
    )
    assert accuracy["model", "prompt", "dataset"].rows() == [
        (model, "q", dataset) for model in "ca" for dataset in ("custom", "flute")
    ]
    main_table = metaphor.load(output_directory, "main")
    assert (main_table["model"].to_list(), main_table.columns[3:6]) == (
        ["c", "a", "(floor)"],
        ["custom", "flute", "(average)"],
    )
    bibtex = (output_directory / "methods.bib").read_text()
    assert (bibtex.count("@"), "FLUTE" in bibtex) == (2, True)
    assert [path.name for path in run_directory.iterdir()] == ["predictions.parquet"]


def test_invalid_selection_or_output_directory_is_rejected(run_directory, tmp_path):
    (tmp_path / "report.html").write_text("custom")
    for options, message in [
        ({"models": "z"}, 'no model in this run named "z"'),
        ({"models": ["a", "b"], "datasets": "custom"}, '"b" has no predictions'),
        ({"models": "a", "out": run_directory}, "whose own report would be lost"),
        ({"out": tmp_path}, "no record of writing"),
    ]:
        with pytest.raises(metaphor.UserError, match=message):
            metaphor.report(run_directory, **options)
    assert (tmp_path / "report.html").read_text() == "custom"


def test_methods_state_model_settings_and_cite_datasets():
    shape = {"model_type": "x", "parameters": 1, "attention_heads": 1, "key_value_heads": 1, "context_length": 9}
    model = LocalModel(
        **{"source": "org/m", "engine": "vllm", "temperature": 0.3, "max_tokens": 5, "parser": "default"},
        **{"is_folder": False, "revision": "abc123", "asked_revision": None, "dtype": "bfloat16", "format": "chat"},
        template_options={},
        shape=shape,
    )
    cards = find_cards(["paper"])
    study = Study(
        pl.concat(simulate_predictions(3, dataset=card.name) for card in cards).lazy(), Manifest(models={"m": model})
    )
    for phrase in ("org/m, revision abc123", "bfloat16", "chat format", "temperature 0.3", "default parser"):
        assert phrase in build_methods_paragraph(study)
    assert build_bibtex(study).count("@") == len(cards) + 1
    assert all(f"author = {{{card.credit.split()[0]}," in build_bibtex(study) for card in cards)
