"""The balanced subset, its files, and the per-pair surface features."""

import shutil
from pathlib import Path

import polars as pl
import pytest
from huggingface_hub import DatasetCard
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

import metaphor
from metaphor.analysis import balancing
from metaphor.cli import app
from metaphor.pipeline import views
from metaphor.runs.run_directory import RunDirectory
from tests.confounded import plant_surface_models, simulate_confounded_pairs
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT


def write_dataset(directory, pairs):
    pairs.select("pair_id", "group_id", "premise", "hypothesis", "gold").write_csv(path := directory / "pairs.csv")
    return path


@pytest.mark.parametrize("block_size", [5000, 700])
def test_surface_models_score_chance_on_the_balanced_subset(block_size, tmp_path, monkeypatch):
    monkeypatch.setattr(balancing, "_MAX_BLOCK_SIZE", block_size)
    pairs = simulate_confounded_pairs(500)
    subset = metaphor.load_data(write_dataset(tmp_path, pairs), balanced=True)
    rows = plant_surface_models(pairs).join(subset, on="pair_id", how="semi")
    accuracy = dict(rows.group_by("model").agg((pl.col("prediction") == pl.col("gold")).mean()).rows())
    assert accuracy == pytest.approx(
        {"overlap": 0.5, "length": 0.5, "both": 0.5, "informed": 0.85, "oracle": 1}, abs=0.03
    )
    assert 2 * subset.filter(gold=ENTAILMENT).height == subset.height > 0.45 * pairs.height


def test_balanced_subset_does_not_depend_on_row_order(tmp_path):
    pairs = simulate_confounded_pairs(60)
    forward, backward = (
        metaphor.load_data(write_dataset(tmp_path, rows), balanced=True) for rows in (pairs, pairs.reverse())
    )
    assert forward["pair_id"].equals(backward["pair_id"].reverse())


def test_balanced_directory_has_a_hub_card_and_reads_back_as_a_dataset(tmp_path):
    write_dataset(tmp_path, simulate_confounded_pairs(60))
    card_path, out = tmp_path / "mine.yaml", tmp_path / "out"
    card_path.write_text("files: pairs.csv\ncredit: A | <b>B</b>\nlicence: CC0\n")
    result = CliRunner().invoke(app, ["data", "--dataset", str(card_path), "--balanced", "--out", str(out)])
    assert result.exit_code == 0, result.output
    card = DatasetCard.load(out / "README.md")
    written = pl.read_parquet(out / card.data["configs"][0]["data_files"][0]["path"])
    assert f"| mine-balanced | {written.height} | " in card.text
    assert r"| A \| \<b\>B\</b\> | CC0 |" in card.text
    columns = pl.exclude("sample_rank", "group_id"), pl.first("pair_id").over("group_id").alias("group")
    assert_frame_equal(metaphor.load_data(out).select(columns), written.select(columns))
    metaphor.load_data(card_path, out=out)
    assert not (out / "README.md").exists()


def test_a_foreign_readme_is_preserved(tmp_path):
    path, readme = write_dataset(tmp_path, simulate_confounded_pairs(60)), tmp_path / "README.md"
    readme.write_text("notes")
    with pytest.raises(metaphor.UserError, match=r"README\.md"):
        metaphor.load_data(path, balanced=True, out=tmp_path)
    assert not (tmp_path / "instances.parquet").exists()
    metaphor.load_data(path, out=tmp_path)
    assert readme.read_text() == "notes"


@pytest.mark.parametrize(
    ("group_count", "is_entailed"),
    [(10, pl.col("gold") == ENTAILMENT), (100, pl.lit(True)), (500, pl.col("overlap_effect") > 0)],
    ids=["few groups", "one label", "separated"],
)
def test_a_dataset_that_cannot_be_balanced_is_rejected(group_count, is_entailed, tmp_path):
    gold = pl.when(is_entailed).then(pl.lit(ENTAILMENT)).otherwise(pl.lit(NOT_ENTAILMENT))
    path = write_dataset(tmp_path, simulate_confounded_pairs(group_count).with_columns(gold=gold))
    with pytest.raises(metaphor.UserError, match='"pairs" cannot be balanced'):
        metaphor.load_data(path, balanced=True)


def test_instances_have_overlap_and_length(tmp_path):
    (path := tmp_path / "pairs.csv").write_text("premise,hypothesis,gold\nab cd efgh,ab cd,yes\n")
    assert metaphor.load_data(path)["overlap", "length"].rows() == [(0.5, 2.5)]


@pytest.mark.parametrize("format_name", ["format-1", "format-3"])
def test_views_of_a_released_run_gain_overlap_and_length(format_name, tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "released" / format_name, tmp_path / "run")
    views.read_views(RunDirectory(str(out)))
    predictions, instances = (
        metaphor.load(out, name)["premise", "hypothesis", "overlap", "length"] for name in ("predictions", "instances")
    )
    assert predictions.equals(predictions.drop_nulls())
    assert set(predictions.rows()) <= set(instances.rows())
