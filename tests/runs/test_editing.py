"""Merging, dropping and renaming."""

import shutil
from pathlib import Path

import polars as pl
import pytest

import metaphor
from metaphor.errors import UserError
from tests.commands import run_cli
from tests.tiny_models import SMOLLM_MODEL_ID

RELEASED_RUNS = Path(__file__).parents[1] / "released"


def count_answers_by_model(out):
    return dict(metaphor.load(out).group_by("model").agg(pl.col("answer").count()).rows())


def test_merge_rename_and_drop_write_report_and_preserve_review(project, tmp_path):
    project.run("a", limit=4)
    project.run("b", limit=4, out=(other_out := tmp_path / "other"))
    metaphor.report(other_out)
    pl.read_csv(other_out / "review.csv", infer_schema=False).with_columns(label_shift=pl.lit("yes")).write_csv(
        other_out / "review.csv"
    )
    result = run_cli("merge", project.out, other_out, "--out", merged := tmp_path / "both")
    assert result.returncode == 0, result.stderr
    assert metaphor.load(merged, "review")["n"].to_list() == [4]
    assert set(metaphor.rename(merged, "b", "better")["model"]) == {"a", "better"}
    assert (
        set(metaphor.drop(merged, models="a")["model"]) == set(metaphor.load(merged, "accuracy")["model"]) == {"better"}
    )
    assert metaphor.drop(merged, datasets="pairs").height == 0
    assert not [*merged.glob("*.html"), *merged.glob("tables/*"), *merged.glob("predictions.parquet")]


@pytest.mark.usefixtures("skip_report")
class TestWithoutReport:
    def test_merge_preserves_samples_and_leaves_no_pending_requests(self, project, tmp_path):
        rows, project.rows = project.rows, project.rows[:100]
        predictions_a = project.run("a", limit=20)
        project.rows = rows
        project.run("a", limit=20)
        predictions_b = project.run("b", limit=30, out=tmp_path / "other")
        metaphor.merge(tmp_path / "other", out=project.out)
        for name, limit, expected in (("a", 20, predictions_a), ("b", 30, predictions_b)):
            merged = project.run(name, limit=limit).filter(model=name)
            assert (project.sent_requests, sorted(merged["request_id"])) == ([], sorted(expected["request_id"]))
        assert set(predictions_a["premise"]) - set(predictions_b["premise"])

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"temperature": 1}, "temperature was 0.0, and is now 1.0"),
            ({"parser": "authors"}, "parser was 'default'"),
            ({}, "has a new hypothesis"),
        ],
    )
    def test_merge_conflict_is_described_and_writes_nothing(self, project, tmp_path, change, message):
        index = project.find_row_index(project.run(limit=None))
        if not change:
            project.rows[index][1] += "!"
        project.run(out=tmp_path / "other", limit=None, **change)
        with pytest.raises(UserError, match=message):
            metaphor.merge([project.out, tmp_path / "other"], out=tmp_path / "both")
        assert not (tmp_path / "both").exists()

    def test_merge_accepts_released_formats_without_modifying_them(self, project, tmp_path):
        sources = [shutil.copytree(RELEASED_RUNS / name, tmp_path / name) for name in ("format-1", "format-2")]
        metaphor.merge(sources, out=project.out)
        assert count_answers_by_model(project.out) == {SMOLLM_MODEL_ID: metaphor.load(sources[1]).height}
        assert metaphor.load(project.out, "audit").equals(metaphor.load(sources[1], "audit"))
        assert not list(tmp_path.glob("format-*/records"))

    def test_drop_matches_all_filters_persists_and_preserves_responses(self, project):
        for name in "ab":
            project.run(name, prompts=["cot", "qa-zero"])
        metaphor.drop(project.out, models="a", prompts="cot")
        project.run("c")
        assert count_answers_by_model(project.out) == {"a": 100, "b": 200, "c": 100}
        project.run("a", prompts="cot")
        assert (count_answers_by_model(project.out)["a"], project.sent_requests) == (200, [])

    @pytest.mark.parametrize(("old", "column"), [("a", "model"), ("qa-zero", "prompt"), ("pairs", "dataset")])
    def test_command_with_previous_name_resumes_under_new_name(self, project, old, column):
        project.run()
        metaphor.rename(project.out, old, "first")
        metaphor.rename(project.out, "first", "second")
        assert project.run(limit=60)[column].to_list() == ["second"] * 120
        assert len(project.sent_requests) == 20

    def test_previous_name_can_be_redefined(self, project):
        project.run()
        metaphor.rename(project.out, "a", "greedy")
        project.run(temperature=1)
        assert count_answers_by_model(project.out) == {"greedy": 100, "a": 100}

    @pytest.mark.parametrize(
        ("edit", "message"),
        [
            (lambda out: metaphor.drop(out), "Specify what to drop"),
            (lambda out: metaphor.drop(out, models="aa"), 'Did you mean "a"'),
            (lambda out: metaphor.rename(out, "a", "b"), "already has a model"),
            (lambda out: metaphor.rename(out, "pairs", "flute"), "built in"),
            (lambda out: metaphor.rename(out, "nothing", "c"), "There is no model"),
            (lambda out: metaphor.merge(out / "absent", out=out), "not a run directory"),
        ],
    )
    def test_invalid_edit_raises_and_changes_nothing(self, project, edit, message):
        project.run("a")
        project.run("b")
        with pytest.raises(UserError, match=message):
            edit(project.out)
        assert count_answers_by_model(project.out) == {"a": 100, "b": 100}


@pytest.mark.parametrize("dropped", [{"models": "a"}, {"datasets": "pairs"}])
def test_dropped_work_item_keeps_sample_after_dataset_grows(project, skip_report, dropped):
    project.rows, appended_rows = project.rows[:100], project.rows[100:]
    project.run(limit=10)
    project.rows += appended_rows
    before = project.run(limit=10)
    metaphor.drop(project.out, **dropped)
    assert (project.run(limit=10).equals(before), project.sent_requests) == (True, [])


def test_dropped_pair_can_be_edited_without_replace(project, skip_report):
    index = project.find_row_index(project.run(limit=10))
    metaphor.drop(project.out, models="a")
    project.rows[index][1] += " Indeed."
    project.run(limit=10)
    assert len(project.sent_requests) == 2


def test_merge_preserves_sample_of_each_prompt(project, skip_report):
    rows, other_out = project.rows, project.directory / "other"
    project.rows = rows[:100]
    project.run(limit=10)
    project.rows = rows
    before = project.run(limit=10)
    project.run(limit=10, prompts="qa-few", out=other_out)
    metaphor.merge([other_out], out=project.out)
    for prompt in ("qa-zero", "qa-few"):
        after = project.run(limit=10, prompts=prompt)
        assert (after.height, project.sent_requests) == (2 * before.height, [])


def test_merge_rejects_different_decoys(project, skip_report):
    rows, other_out = project.rows, project.directory / "other"
    project.rows = rows[:40]
    project.run(variants="probes", limit=40)
    project.rows = rows[:200]
    project.run(variants="probes", limit=40)
    project.run("b", variants="probes", limit=200, out=other_out)
    with pytest.raises(UserError, match="other decoys"):
        metaphor.merge([other_out], out=project.out)


def test_dataset_rename_follows_content_not_path(project, skip_report):
    project.run(limit=10)
    metaphor.rename(project.out, "pairs", "idioms")
    project.path = project.directory / "moved" / "pairs.csv"
    project.path.parent.mkdir()
    assert (set(project.run(limit=10)["dataset"]), project.sent_requests) == ({"idioms"}, [])
    project.rows = [
        [f"Not so: {premise}", f"No, {hypothesis}", *fields] for premise, hypothesis, *fields in project.rows
    ]
    assert set(project.run(limit=10)["dataset"]) == {"idioms", "pairs"}


def test_generated_variant_does_not_affect_provided_variant_with_same_name(project, skip_report):
    lines = (f"{literal},{hypothesis},{label},{premise}" for premise, hypothesis, label, literal in project.rows)
    (project.directory / "v.csv").write_text("\n".join(["premise,hypothesis,label,original_premise", *lines]))
    (card := project.directory / "c.yaml").write_text("files: pairs.csv\nvariants: {mine: v.csv}")
    project.run(datasets=card, variants="mine", limit=4)
    for paraphraser in ("cohere/one", "cohere/two"):
        predictions = project.run(
            paraphrases=[{"name": "mine", "model": paraphraser, "limit": 4}], limit=4, replace=True
        )
        assert predictions.filter(dataset="c", variant="mine").height == 4
    metaphor.rename(project.out, "mine", "gen")
    assert metaphor.load(project.out).filter(dataset="c", variant="mine").height == 4
