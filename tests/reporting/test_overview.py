"""The figures that compare models."""

import numpy as np
import polars as pl
import pytest

from metaphor.reporting.figures import overview
from metaphor.reporting.figures.rendering import render_figure
from tests.simulate import (
    ENTAILMENT,
    NOT_ENTAILMENT,
    build_study,
    inject_unparsed,
    simulate_contrasts,
    simulate_predictions,
)


@pytest.fixture
def draw_figures(monkeypatch):
    """A function from predictions to the unrendered Matplotlib figures, keyed by name."""
    monkeypatch.setattr(
        overview, "render_figure", lambda name, _model, _caption, draw_figure, _notes: (name, draw_figure())
    )
    return lambda *parts: dict(overview.draw_overview(build_study(*parts)))


def test_points_match_estimates_and_only_significant_ones_are_filled(draw_figures):
    parts = (
        simulate_predictions(400, literal=-2, model="owner/affected"),
        simulate_predictions(400, model="owner/unaffected", prompt="qa-few"),
    )
    [panel] = draw_figures(*parts)["models-gap"].axes
    assert [label.get_text() for label in panel.get_yticklabels()] == ["affected", "unaffected"]
    points = panel.collections[2::2]
    for row, (part, point) in enumerate(zip(parts, points, strict=True)):
        accuracies = part.group_by("variant").agg((pl.col("gold") == pl.col("prediction")).mean())
        score = dict(accuracies.rows())
        assert point.get_offsets().tolist() == [[pytest.approx(100 * (score["lit"] - score["met"])), row]]
    assert [bool(np.all(point.get_facecolor() == 1)) for point in points] == [False, True]


@pytest.mark.parametrize("names", [("a/m", "b/m"), [f"{'long-' * 9}{size}{'-name' * 9}" for size in (8, 70)]])
def test_row_labels_are_unique_and_single_model_has_no_overview(draw_figures, names):
    parts = [simulate_predictions(30, model=name).filter(variant="lit") for name in names]
    [(name, figure)] = draw_figures(*parts).items()
    assert (name, len({label.get_text() for label in figure.axes[0].get_yticklabels()})) == ("models-accuracy", 2)
    assert draw_figures(parts[0]) == {}


def test_small_sample_unparsed_responses_and_missing_estimates_are_annotated(draw_figures):
    small_sample = (
        simulate_predictions(model="few")
        .filter(pl.col("pair_id").cast(int) < 12)
        .with_columns(prediction=pl.lit("unk"))
    )
    figures = draw_figures(simulate_predictions(model="all", intercept=2), small_sample)
    [accuracy_axes], [bias_axes] = figures["models-accuracy"].axes, figures["models-leaning"].axes
    assert [label.get_text() for label in accuracy_axes.get_yticklabels()] == ["all", "few\nn = 12"]
    assert np.all(accuracy_axes.collections[-1].get_facecolor() == 1, axis=1).tolist() == [False, True]
    assert [(text.get_text(), text.get_position()[1]) for text in bias_axes.texts] == [("n/a", 1)]
    assert [(text.get_text(), text.xy[1]) for text in accuracy_axes.texts] == [("?", 1)]


def test_ticks_axis_label_and_footer_do_not_overlap(draw_figures):
    rows = simulate_predictions(30, model="marked").filter(variant="met")
    [figure] = draw_figures(rows.with_columns(model=pl.lit("unmarked")), inject_unparsed(rows)).values()
    render_figure("name", None, "", lambda: figure, [])
    label, note = figure.texts
    assert note.get_text().startswith("? Over 10% of the responses")
    assert note.get_window_extent().y1 < label.get_window_extent().y0
    assert label.get_window_extent().y1 < figure.axes[0].get_tightbbox().y0


def test_pairwise_accuracy_is_drawn_for_unparsed_and_score_only_models(draw_figures):
    score_only_rows = simulate_contrasts(skill=0, model="score-only", prompt="continuation").with_columns(
        prediction=pl.lit(None, pl.String)
    )
    [panel] = draw_figures(inject_unparsed(simulate_contrasts(skill=3, model="skilled")), score_only_rows)[
        "models-choice"
    ].axes
    skilled_points, chance_points = panel.collections[2::2]
    assert [skilled_points.get_offsets()[0, 0], chance_points.get_offsets()[0, 0]] == pytest.approx([98, 50], abs=6)
    assert [bool(np.all(point.get_facecolor() == 1)) for point in (skilled_points, chance_points)] == [False, True]
    assert not panel.texts


def test_shared_words_effect_is_drawn_for_each_model(draw_figures):
    rows = simulate_contrasts(60)
    parts = (
        rows.with_columns(
            model=pl.lit(model),
            variant=pl.lit(variant),
            prediction=pl.lit(ENTAILMENT if predicts_entailment else NOT_ENTAILMENT),
        )
        for model, is_biased in (("biased", True), ("unbiased", False))
        for variant, predicts_entailment in (("met", False), ("echo", is_biased), ("decoy", False))
    )
    [panel] = draw_figures(*parts)["models-probes"].axes
    assert panel.collections[-1].get_offsets().tolist() == [[100, 0], [0, 1]]
    assert np.all(panel.collections[-1].get_facecolor() == 1, axis=1).tolist() == [False, True]


def test_baseline_band_spans_best_score_to_highest_upper_bound(draw_figures):
    parts = [simulate_predictions(model=name).filter(variant="met") for name in "ab"]
    [panel], baselines = draw_figures(*parts)["models-accuracy"].axes, build_study(*parts).baselines
    bounds = [(band.get_x(), band.get_x() + band.get_width()) for band in panel.patches]
    assert bounds == [pytest.approx((100 * baselines["accuracy"].max(), 100 * baselines["ci_high"].max()))] * 2
