"""Controls, seeds and agreement, against known values."""

import polars as pl
import pytest

from metaphor.analysis.audit import compute_reviewer_agreement
from metaphor.analysis.controls import compare_with_controls
from metaphor.analysis.pairs import build_instance_table, build_pair_table
from metaphor.analysis.surface import add_surface_features
from metaphor.analysis.validation import validate_predictions
from tests.simulate import ENTAILMENT, NOT_ENTAILMENT, build_study, make_predictions


def make_outcomes(variant, outcomes):
    """Build one pair per character of `outcomes`, which is correct where that is `+`."""
    return make_predictions(
        *(
            (variant, pair, ENTAILMENT, ENTAILMENT if outcome == "+" else NOT_ENTAILMENT)
            for pair, outcome in enumerate(outcomes)
        )
    )


def test_gap_decomposition_uses_pairs_common_to_all_variants():
    rows = validate_predictions(
        pl.concat([make_outcomes("met", "+++++"), make_outcomes("lit", "---+-"), make_outcomes("kept", "-+++")]).lazy()
    )
    table = compare_with_controls(
        build_pair_table(rows), add_surface_features(build_instance_table(rows)), {"kept": "keep-metaphor"}
    )
    assert table["variant", "control", "n", "gap", "rewording", "rest"].rows() == [
        ("lit", "kept", 4, -0.75, -0.25, -0.5)
    ]


def test_seed_variation_reports_range_and_flips():
    seeds = [
        make_outcomes("met", outcomes).with_columns(seed=seed)
        for seed, outcomes in enumerate(["++--+", "+-+-", "+++-"])
    ]
    [row] = build_study(*seeds).seed_variation.rows(named=True)
    assert (row["seeds"], row["n"], row["lowest"], row["highest"], row["unstable"]) == (3, 4, 0.5, 0.75, 2)
    assert row["flips"] == pytest.approx((2 + 1 + 1) / 3)
    assert build_study(seeds[0]).seed_variation.height == 0


def test_kappa_matches_reference_value():
    cells = [(1.0, 1.0)] * 20 + [(1.0, 0.0)] * 5 + [(0.0, 1.0)] * 10 + [(0.0, 0.0)] * 15 + [(1.0, None)]
    verdicts = pl.DataFrame(cells, ["person", "flagged"], orient="row").with_row_index("group_id")
    table = compute_reviewer_agreement(
        verdicts.with_columns(dataset=pl.lit("d"), variant=pl.lit("lit"), fault=pl.lit("f"))
    )
    assert table["n", "agreement", "kappa"].row(0) == pytest.approx((50, 0.7, 0.4))
