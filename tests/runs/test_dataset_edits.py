"""Resuming a run after its dataset file is edited."""

import polars as pl
import pytest

import metaphor
from metaphor.errors import UserError


def get_sorted_rows(predictions, **filters):
    return sorted(predictions.filter(**filters)["variant", "premise", "hypothesis", "answer"].rows(), key=str)


def find_unsampled_row_index(project, predictions):
    sampled_pairs = set(predictions["premise", "hypothesis"].rows())
    return next(index for index, row in enumerate(project.rows) if tuple(row[:2]) not in sampled_pairs)


@pytest.mark.parametrize("edit", ["sort", "remove", "add", "retype"])
def test_edit_outside_sample_preserves_sample_without_replace(project, edit):
    project.run("a")
    before = project.run("b")
    index = find_unsampled_row_index(project, before)
    if edit == "sort":
        project.rows.sort(reverse=True)
    elif edit == "remove":
        del project.rows[index]
    elif edit == "add":
        project.rows[:0] = [[f"New {number}.", f"Newer {number}.", "yes", "Plain."] for number in range(300)]
    else:
        project.rows[index][1] = "Something else."
    after = project.run("a")
    assert (project.sent_requests, get_sorted_rows(after, model="a"), get_sorted_rows(after, model="b")) == (
        [],
        *[get_sorted_rows(before, model="a")] * 2,
    )
    assert all(project.rows[int(pair_id) - 1][1] == text for pair_id, text in after["pair_id", "hypothesis"].rows())


def test_edited_pair_is_reported_and_only_its_requests_are_resent(project):
    project.run("a")
    index = project.find_row_index(before := project.run("b"))
    project.rows[index][1] = project.rows[index][1].replace("weighs", "wieghs")
    project.rows.append(project.rows.pop(index))
    with pytest.raises(UserError, match=r"pair 500 has a new hypothesis \(its premise was 'Item(.|\n)*--replace"):
        project.run("a")
    assert metaphor.load(project.out).equals(before)
    after = project.run("a", replace=True)
    assert ["wieghs" in request.text for request in project.sent_requests] == [True, True]
    assert after.filter(model="a")["answer"].count() == 100
    assert after.filter(model="b").drop_nulls("error")["pair_id", "error"].rows() == [("500", "not run yet")] * 2
    assert (project.run("b")["answer"].count(), len(project.sent_requests)) == (200, 2)


@pytest.mark.parametrize(
    ("column", "value", "message", "request_count", "row_count"),
    [
        (2, None, "has a new gold", 0, 100),
        (3, "Other.", "in lit has a new premise", 1, 100),
        (3, "", "in lit was removed", 0, 99),
    ],
)
def test_changed_label_or_paraphrase_is_reported(project, column, value, message, request_count, row_count):
    row = project.rows[project.find_row_index(project.run())]
    row[column] = {"yes": "no", "no": "yes"}[row[2]] if value is None else value
    with pytest.raises(UserError, match=message):
        project.run()
    assert (project.run(replace=True).height, len(project.sent_requests)) == (row_count, request_count)


def test_removed_pair_is_dropped_for_all_models_and_sample_is_refilled(project):
    project.run("a")
    del project.rows[project.find_row_index(project.run("b"))]
    with pytest.raises(UserError, match="was removed"):
        project.run("a")
    after = project.run("a", replace=True)
    assert dict(after.group_by("model").agg(pl.col("answer").count()).rows()) == {"a": 100, "b": 98}
    assert after["error"].count() == 0


def test_edit_applies_to_variant_that_is_not_requested(project):
    index = project.find_row_index(project.run("a"))
    project.rows[index][1] += "!"
    after = project.run("b", variants="met", replace=True)
    assert after.filter(model="a", error="not run yet")["variant"].to_list() == ["met", "lit"]


def test_edit_outside_sample_preserves_decoy_words(project):
    project.rows = [
        [f"It is a {word}.", f"They hold {word}s and {word}ing.", "yes", "Plain."]
        for word in map("".join, zip("abcdefghijklmnopqrst", "bcdefghijklmnopqrstu", strict=True))
    ]
    before = project.run(variants=["echo", "decoy"], limit=8)
    sampled_hypotheses = set(before["hypothesis"])
    project.rows = [
        row if row[1] in sampled_hypotheses else [row[0], row[1].replace("ing", "ers"), *row[2:]]
        for row in project.rows
    ]
    assert (project.run(variants=["echo", "decoy"], limit=8).equals(before), project.sent_requests) == (True, [])


def test_review_labels_survive_sorting_larger_sample_and_typo(project):
    project.run(limit=60)
    metaphor.report(project.out)
    review = pl.read_csv(project.out / "review.csv", infer_schema=False).filter(random_sample="yes")
    review.with_columns(label_shift=pl.lit("no")).write_csv(project.out / "review.csv")
    index = [row[:2] for row in project.rows].index(list(review["premise", "hypothesis"].row(0)))
    project.rows[index][1] = project.rows[index][1].replace("weighs", "wieghs")
    project.rows.reverse()
    project.run(limit=200, replace=True)
    metaphor.report(project.out)
    assert metaphor.load(project.out, "review").filter(pairs="random sample")["n"].to_list() == [50]


def test_restored_pair_does_not_rejoin_refilled_sample(project):
    index = project.find_row_index(project.run(limit=10))
    row = project.rows.pop(index)
    project.run(limit=10, replace=True)
    project.rows.insert(index, row)
    assert project.run("b", limit=None).filter(model="a", variant="met").height == 10


def test_large_dataset_keeps_sample_after_column_edit_and_sort(project, monkeypatch):
    monkeypatch.setattr("metaphor.planning.edits._MAX_COMPARISONS", 100)
    before = project.run(variants="met")
    project.rows = [[premise, f"{hypothesis} So.", *fields] for premise, hypothesis, *fields in reversed(project.rows)]
    assert sorted(project.run(variants="met", replace=True)["premise"]) == sorted(before["premise"])


def test_edited_dataset_logs_each_warning_once(project, caplog):
    project.run(variants=["met", "lit"])
    project.rows.append(project.rows[0])
    caplog.clear()
    project.run(variants="met")
    assert caplog.text.count("an earlier pair") == 1
