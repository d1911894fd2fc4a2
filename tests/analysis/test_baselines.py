import polars as pl
import pytest

from metaphor.analysis.baselines import compute_baselines
from metaphor.analysis.pairs import build_instance_table, build_pair_table
from metaphor.analysis.pairwise import find_shared_sentences
from metaphor.analysis.surface import add_surface_features
from metaphor.analysis.validation import validate_predictions
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT, simulate_predictions

ROWS = simulate_predictions().filter(variant="met")


def compute_tables(*parts):
    rows = validate_predictions(pl.concat(parts).lazy())
    instances = add_surface_features(build_instance_table(rows))
    return compute_baselines(build_pair_table(rows), instances, find_shared_sentences(instances))[:2]


def compute_accuracies(rows):
    return dict(compute_tables(rows)[0]["floor", "accuracy"].rows())


def select_by_gold(entailed, other):
    return pl.when(gold=ENTAILMENT).then(pl.lit(entailed)).otherwise(pl.lit(other))


def test_surface_baseline_beats_chance_only_with_a_cue():
    assert list(compute_accuracies(ROWS).values()) == pytest.approx([0.5] * 4, abs=0.06)
    assert (
        compute_accuracies(
            ROWS.with_columns(hypothesis=pl.when(gold=ENTAILMENT).then("premise").otherwise(pl.lit("c")))
        )["surface"]
        == 1
    )


@pytest.mark.parametrize(("side", "other"), [("hypothesis", "premise"), ("premise", "hypothesis")])
@pytest.mark.parametrize("words", [("he is Glad ", "he is sad "), ("他很高兴", "他很难过"), ("เขาดีใจ", "เขาเสียใจ")])
def test_label_leak_raises_word_baseline_in_any_script(side, other, words):
    # The pair id makes each unspaced sentence unique, so that it cannot be memorized.
    rows = ROWS.with_columns((select_by_gold(*words) + pl.col("pair_id")).alias(side))
    table, best = compute_tables(rows)
    accuracies = dict(table["floor", "accuracy"].rows())
    assert accuracies[f"{side}-words"] == best["floor"].item() == 1
    assert accuracies[f"{other}-words"] < 0.6


def test_group_specific_words_do_not_leak_across_folds():
    gold = pl.when(pl.col("group_id").cast(int) % 2 == 0).then(pl.lit(ENTAILMENT)).otherwise(pl.lit(NOT_ENTAILMENT))
    assert compute_accuracies(ROWS.with_columns(gold=gold, hypothesis="group_id"))["hypothesis-words"] < 0.6


def test_baselines_ignore_row_order():
    assert compute_accuracies(ROWS.sample(fraction=1, shuffle=True, seed=0)) == compute_accuracies(ROWS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("rows", "expected_count"),
    [
        (ROWS.head(1), 1),
        (ROWS.filter(gold=ENTAILMENT), 1),
        (ROWS.with_columns(premise=pl.lit(""), hypothesis=pl.lit("?")), 4),
        (ROWS.with_columns(gold=pl.when(pair_id="0").then(pl.lit(ENTAILMENT)).otherwise(pl.lit(NOT_ENTAILMENT))), 4),
    ],
    ids=["one pair", "one label", "no words", "one entailed pair"],
)
def test_degenerate_sample_has_only_fittable_baselines(rows, expected_count):
    accuracies = compute_accuracies(rows)
    assert len(accuracies) == expected_count
    assert max(accuracies.values()) == pytest.approx(accuracies["majority"], abs=0.02)


def test_baselines_depend_only_on_the_models_sample():
    subset = simulate_predictions(model="few").filter(pl.col("pair_id").cast(int) < 150)
    (subset_baselines, subset_cells), (all_baselines, all_cells) = (
        compute_tables(subset),
        compute_tables(simulate_predictions(model="all"), subset),
    )
    assert all_cells.filter(model="few").sort("variant").equals(subset_cells.sort("variant"))
    assert all_baselines.filter(n=150).equals(subset_baselines)
    assert all_baselines.height == 2 * subset_baselines.height


def test_paper_baselines_match_reference_values(paper_datasets):
    pairs = pl.concat(variants["met"] for variants in paper_datasets.values())
    table, _ = compute_tables(pairs.with_columns(model=pl.lit("m"), prompt=pl.lit("p"), prediction="gold"))
    assert table.filter(floor="majority")["accuracy"].round(2).to_list() == [0.67, 0.5, 0.5, 0.5, 0.58]
    surface = table.filter(floor="surface")["accuracy"].to_list()
    assert surface == pytest.approx([0.68, 0.49, 0.55, 0.59, 0.62], abs=0.06)
    assert table.filter(floor="hypothesis-words", dataset="impli")["accuracy"].item() == pytest.approx(0.67, abs=0.03)
