"""A model, dataset or prompt that a verdict excludes has no effect on it."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from metaphor.analysis.eligibility import CellStatus, find_candidates
from metaphor.analysis.marks import IS_USABLE
from metaphor.reporting.narrative.summary import build_summary
from tests.simulate import (
    ENTAILMENT,
    NOT_ENTAILMENT,
    build_study,
    inject_unparsed,
    make_predictions,
    simulate_contrasts,
)

FAULTS = {
    "errors": lambda rows: rows.with_columns(error=pl.when(pl.col("group_id") >= 22).then(pl.lit("timeout"))),
    "only_errors": lambda rows: rows.with_columns(error=pl.lit("timeout")),
    "unparsed": lambda rows: inject_unparsed(rows, 0.4),
    "unparsed_small_sample": lambda rows: inject_unparsed(rows, 0.4).filter(pl.col("group_id") < 25),
    "lost_text": lambda rows: rows.with_columns(lost_text=0.2),
}


def make_rows(model, prompt="p", dataset="d", groups=40):
    seed = list(f"{model}{prompt}{dataset}".encode())
    return simulate_contrasts(
        groups, seed, skill={"a": 2.5, "b": 0.5}.get(model, 4), model=model, prompt=prompt, dataset=dataset
    )


def make_grid(models="ab", prompts="pq", datasets="de"):
    return [make_rows(model, prompt, dataset) for model in models for prompt in prompts for dataset in datasets]


def get_verdict(result):
    """Return every value of the accuracy verdict."""
    ranking, headlines = result.rankings[0], result.headlines[0]
    models = ranking.table.filter(IS_USABLE)["model"].implode()
    is_member = pl.col("model").is_in(models)
    differences = ranking.differences.filter(is_member, pl.col("other").is_in(models)).sort("model", "other")
    return headlines.filter(is_member), ranking.by_dataset.filter(is_member), differences


def assert_same_verdict(actual, expected):
    for actual_table, expected_table in zip(get_verdict(actual), get_verdict(expected), strict=True):
        assert_frame_equal(actual_table, expected_table)


@pytest.fixture(scope="module")
def reference():
    return build_study(*make_grid())


def test_failing_model_does_not_reverse_the_verdict():
    def make_model(model, early_rate, late_rate):
        is_correct = np.random.default_rng(ord(model)).random(600) < np.repeat([early_rate, late_rate], [200, 400])
        gold = [(ENTAILMENT, NOT_ENTAILMENT)[index % 2] for index in range(600)]
        rows = (
            ("met", index, gold[index], (ENTAILMENT, NOT_ENTAILMENT)[(index % 2) ^ (not is_correct[index])])
            for index in range(600)
        )
        return make_predictions(*rows, model=model)

    unmarked = make_model("A", 0.6, 0.95), make_model("B", 0.85, 0.55)
    failing = make_model("C", 0.7, 0.7).with_columns(error=pl.when(pl.col("pair_id") >= 200).then(pl.lit("timeout")))
    result = build_study(*unmarked, failing)
    assert "A is significantly best" in build_summary(result)[0].text
    assert "excludes C" in build_summary(result)[0].text
    assert result.rankings[0].table["model", "n"].rows() == [("A", 600), ("B", 600)]
    assert_same_verdict(result, build_study(*unmarked))


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    fault=st.sampled_from(list(FAULTS)),
    prompts=st.sampled_from(["p", "pq", "pr"]),
    datasets=st.sampled_from(["d", "de", "df"]),
    groups=st.sampled_from([30, 40, 60]),
    is_first=st.booleans(),
)
def test_excluded_model_does_not_change_the_verdict(reference, fault, prompts, datasets, groups, is_first):
    flawed, *others = (make_rows("c", prompt, dataset, groups) for prompt in prompts for dataset in datasets)
    added = [FAULTS[fault](flawed), *others]
    assert_same_verdict(build_study(*added, *make_grid()) if is_first else build_study(*make_grid(), *added), reference)


@pytest.mark.parametrize(
    "added",
    [
        pytest.param([make_rows("c", groups=5)], id="small_sample"),
        pytest.param([make_rows("c", prompt="r")], id="other_prompt"),
        pytest.param([make_rows("c", groups=90).filter(pl.col("group_id") >= 40)], id="other_pairs"),
        pytest.param([inject_unparsed(make_rows("a", prompt="r"))], id="unshared_prompt"),
        pytest.param([FAULTS["errors"](make_rows("b", dataset="f"))], id="unshared_dataset"),
        pytest.param(
            [inject_unparsed(make_rows("a", "r", "munch")), make_rows("b", "r", "munch")], id="fallback_dataset"
        ),
        pytest.param([*map(FAULTS["errors"], make_grid(prompts="r"))], id="failed_prompt"),
        pytest.param([*map(FAULTS["lost_text"], make_grid(datasets="f"))], id="lost_text_dataset"),
    ],
)
def test_excluded_data_does_not_change_the_verdict(reference, added):
    assert_same_verdict(build_study(*make_grid(), *added), reference)


def test_small_sample_is_compared_if_only_one_model_has_a_larger_one():
    result = build_study(make_rows("a"), make_rows("b", groups=10))
    assert result.rankings[0].table["model", "n"].rows() == [("a", 20), ("b", 20)]


def test_marked_model_that_lacks_one_pair_is_listed_without_a_rank():
    marked = inject_unparsed(make_rows("c", groups=100), 0.4).slice(1)
    result = build_study(make_rows("a", groups=100), marked)
    assert result.rankings[0].table["model", "rank", "n"].rows() == [("a", 1, 200), ("c", None, 199)]
    assert result.headlines[0]["format_cost"][1] > 0.3


def test_failing_model_does_not_choose_the_contrasts():
    scored = [make_rows(model).with_columns(prediction=None, answer=None) for model in "abc"]
    assert_same_verdict(build_study(*scored[:2], FAULTS["errors"](scored[2])), build_study(*scored[:2]))


def test_marked_cells_do_not_change_the_holm_correction_of_other_cells():
    def add_paraphrase(rows):
        lost = pl.when(pl.col("group_id") < 8).then(pl.lit(NOT_ENTAILMENT)).otherwise("prediction")
        return pl.concat([rows, rows.with_columns(variant=pl.lit("lit"), prediction=lost)])

    unmarked, marked = add_paraphrase(make_rows("a")), add_paraphrase(inject_unparsed(make_rows("a", dataset="e"), 0.4))
    assert_frame_equal(build_study(unmarked, marked).flips.filter(dataset="d"), build_study(unmarked).flips)


@settings(max_examples=200, derandomize=True)
@given(
    st.dictionaries(
        st.sampled_from("abcde"), st.dictionaries(st.sampled_from("wxyz"), st.sampled_from(CellStatus)), min_size=1
    ),
    st.data(),
)
def test_valid_model_set_survives_any_added_models(statuses, data):
    subset = frozenset(data.draw(st.sets(st.sampled_from(sorted(statuses)), min_size=1)))
    candidates = list(find_candidates(statuses, [frozenset(statuses)]))
    assert all(
        statuses[model][cell] is CellStatus.USABLE
        for candidate in candidates
        for model in candidate.models
        for cell in candidate.cells
    )
    for candidate in candidates:
        if candidate.models <= subset:
            assert candidate in find_candidates(statuses, [subset])
