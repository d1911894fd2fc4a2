"""Figures that compare models: a panel per dataset, a row per model and a point per prompt.

`OVERVIEWS` is their registry.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from metaphor.analysis.controls import rename_to_lit
from metaphor.analysis.intervals import IS_SIGNIFICANT
from metaphor.analysis.label_order import exclude_swapped_prompts
from metaphor.analysis.probes import SHARED_WORDS
from metaphor.analysis.study import Study
from metaphor.reporting.columns import NOT_AVAILABLE
from metaphor.reporting.figures.rendering import (
    PAGE_WIDTH,
    RenderedFigure,
    abbreviate_name,
    create_panels,
    draw_marks,
    get_series_style,
    label_rows,
    render_figure,
)
from metaphor.reporting.narrative.caveats import list_caveats
from metaphor.reporting.narrative.notes import get_figure_notes
from metaphor.reporting.narrative.phrases import get_main_variant
from metaphor.schema import LIT

_MAX_MODELS = 10
_MAX_COLUMNS = 5
_BASELINE_LEGEND = (
    "The line is the best baseline, and the band is its margin of error.\n"
    "Filled points are unmarked, with a confidence interval above the band."
)
_TEST_LEGEND = "\nFilled points are unmarked and significant (Holm-corrected)."


@dataclass(frozen=True)
class OverviewSpec:
    name: str  # Its files are figures/models-NAME.
    caption: str
    x_label: str  # `{variant}` is replaced by the main variant.
    select_points: Callable[[Study, pl.DataFrame], pl.DataFrame]  # Takes the study, and the main variant's scores.


OVERVIEWS = (
    OverviewSpec(
        "accuracy",
        "Accuracy of each model.",
        "Accuracy on {variant} (%). " + _BASELINE_LEGEND,
        lambda _, scores: _compare_with_baseline(scores),
    ),
    OverviewSpec(
        "choice",
        "Pairwise accuracy of each model.",
        "Pairwise accuracy on {variant} (%). " + _BASELINE_LEGEND,
        lambda _, scores: _compare_with_baseline(_select_pairwise_accuracy(scores)),
    ),
    OverviewSpec(
        "probes",
        "The causal effect of shared words on “entailed” answers.",
        "Increase in “entailed” answers from shared words: echo minus decoy (points)." + _TEST_LEGEND,
        lambda study, _: _compare_with_zero(study.probes.filter(probe=SHARED_WORDS), "estimate"),
    ),
    OverviewSpec(
        "gap",
        "The effect of paraphrasing on accuracy.",
        "Accuracy on lit minus met (points)." + _TEST_LEGEND,
        lambda study, _: _compare_with_zero(
            rename_to_lit(study.flips, study.lit_substitutes).filter(variant=LIT), "difference"
        ),
    ),
    OverviewSpec(
        "leaning",
        "The association between Levenshtein overlap and the predicted label.",
        "Overlap bias toward “entailed” (log odds)." + _TEST_LEGEND,
        lambda study, _: _compare_with_zero(study.overlap_bias, "estimate", scale=1),
    ),
)


def draw_overview(study: Study) -> Iterator[RenderedFigure]:
    """Draw each of `OVERVIEWS` that has data, if at least two models have scores."""
    has_score = pl.coalesce("accuracy", "choice").is_not_null()
    cells = exclude_swapped_prompts(study.accuracy_with_baselines.filter(has_score))
    models = cells["model"].unique(maintain_order=True).to_list()
    if len(models) < 2:
        return
    variant = get_main_variant(cells)
    scores = cells.filter(variant=variant)
    labels = _build_model_labels(scores.filter(pl.col("model").is_in(models[:_MAX_MODELS])), study.surface)
    prompts = cells["prompt"].unique(maintain_order=True).to_list()
    limit_note = f" Only the first {_MAX_MODELS} models are shown." if len(models) > _MAX_MODELS else ""
    caveats = list_caveats(study)
    for spec in OVERVIEWS:
        points = spec.select_points(study, scores)
        points = points.filter(pl.col("model").is_in(list(labels)), pl.col("prompt").is_in(prompts))
        if points["value"].count():
            caption = f"{spec.caption} Bars are 95% confidence intervals.{limit_note}"
            draw_figure = partial(_draw_figure, points, labels, prompts, spec.x_label.format(variant=variant))
            yield render_figure(f"models-{spec.name}", None, caption, draw_figure, get_figure_notes(caveats, points))


def _select_pairwise_accuracy(scores: pl.DataFrame) -> pl.DataFrame:
    return scores.with_columns(
        accuracy="choice",
        ci_low="choice_low",
        ci_high="choice_high",
        marks="choice_marks",
        floor=pl.col("choice_floor").clip(0.5),
        floor_high=pl.col("choice_floor_high").clip(0.5),
    )


def _compare_with_baseline(scores: pl.DataFrame) -> pl.DataFrame:
    points = scores.drop_nulls("accuracy").with_columns(reference="floor", reference_high="floor_high")
    return _build_points(points, "accuracy", pl.col("ci_low") > pl.col("floor_high"), scale=100)


def _compare_with_zero(tests: pl.DataFrame, column: str, scale: int = 100) -> pl.DataFrame:
    points = exclude_swapped_prompts(tests).with_columns(reference=0.0, reference_high=0.0)
    return _build_points(points, column, IS_SIGNIFICANT.fill_null(False), scale)


def _build_points(rows: pl.DataFrame, column: str, is_finding: pl.Expr, scale: int) -> pl.DataFrame:
    return rows.rename({column: "value"}).with_columns(
        pl.col("value", "ci_low", "ci_high", "reference", "reference_high") * scale,
        is_filled=is_finding & (pl.col("marks") == ""),
    )


def _build_model_labels(cells: pl.DataFrame, surface: pl.DataFrame) -> dict[str, str]:
    """Map each model to the shortest unique label, with its sample size if it did not run on all pairs."""
    models = cells["model"].unique(maintain_order=True).to_list()
    base_names = [model.rstrip("/").rpartition("/")[2] for model in models]
    candidates = (
        [abbreviate_name(name, 26) for name in base_names],
        [abbreviate_name(model, 40) for model in models],
        [f"{number}. {abbreviate_name(name, 24)}" for number, name in enumerate(base_names, start=1)],
    )
    labels = dict(zip(models, next(names for names in candidates if len(set(names)) == len(models)), strict=True))
    cells = cells.join(surface.select("dataset", "variant", total="n"), on=["dataset", "variant"])
    partial_cells = cells.filter(pl.col("n") + pl.col("errors") < pl.col("total"))
    for model, pair_count in partial_cells.group_by("model").agg(pl.max("n")).rows():
        labels[model] += f"\nn = {pair_count}"
    return labels


def _draw_figure(points: pl.DataFrame, labels: dict[str, str], prompts: list[str], x_label: str) -> Figure:
    # A model's prompts share its row, and each has the same offset in every panel.
    prompt_index = pl.col("prompt").replace_strict(prompts, range(len(prompts)))
    positions = points.select("model", "prompt").unique().sort(prompt_index)
    max_prompt_count = int(positions["model"].value_counts()["count"].sort()[-1])
    row = pl.col("model").replace_strict(list(labels), range(len(labels)))
    offset = (pl.int_range(pl.len()) - (pl.len() - 1) / 2).over("model")
    positions = positions.with_columns(row=row, y=row + 0.8 * offset / max_prompt_count)
    partitions = points.partition_by("dataset", maintain_order=True)
    panel_height = 0.3 + len(labels) * (0.2 + 0.05 * min(max_prompt_count, 10))
    figure, panels = create_panels(len(partitions), _MAX_COLUMNS, PAGE_WIDTH, panel_height)
    bounds = (
        points.select("ci_low", "ci_high", "reference", "reference_high").unpivot()["value"].drop_nulls().to_numpy()
    )
    margin = 0.05 * (bounds.max() - bounds.min()) + 0.01
    for axes, dataset_points in zip(panels, partitions, strict=True):
        _draw_panel(axes, dataset_points.join(positions, on=["model", "prompt"], maintain_order="left"), prompts)
        label_rows(axes, list(labels.values()))
        for row_index in range(1, len(labels)):
            axes.axhline(row_index - 0.5, color="0.9", linewidth=0.6)
        axes.set_xlim(bounds.min() - margin, bounds.max() + margin)
    figure.supxlabel(x_label)
    plotted_prompts = [prompt for prompt in prompts if prompt in points["prompt"]]
    handles = [Line2D([], [], ls="", ms=3.5, **get_series_style(prompts.index(prompt))) for prompt in plotted_prompts]
    figure.legend(handles, [*map(abbreviate_name, plotted_prompts)], loc="outside upper center", ncols=6)
    return figure


def _draw_panel(axes: Axes, points: pl.DataFrame, prompts: list[str]) -> None:
    axes.set_title(abbreviate_name(points["dataset"][0]))
    axes.tick_params(left=False, labelsize=7)
    axes.locator_params("x", nbins=5, steps=[1, 2, 2.5, 5, 10])
    bands = points.select("row", "reference", width=pl.col("reference_high") - pl.col("reference"))
    bands = bands.filter(pl.col("width") > 0).unique(maintain_order=True)
    axes.barh(bands["row"], bands["width"], 1, bands["reference"], color="0.9", lw=0, zorder=0)
    axes.vlines(points["reference"], points["row"] - 0.5, points["row"] + 0.5, color="0.4", lw=0.7)
    for prompt, y in points.filter(pl.col("value").is_null())["prompt", "y"].rows():
        color = get_series_style(prompts.index(prompt))["color"]
        axes.text(0.02, y, NOT_AVAILABLE, color=color, size=5, va="center", transform=axes.get_yaxis_transform())
    for (prompt,), rows in points.drop_nulls("value").group_by("prompt", maintain_order=True):
        style = get_series_style(prompts.index(prompt))
        axes.hlines(rows["y"], rows["ci_low"], rows["ci_high"], color=style["color"], lw=0.7)
        face_colors = [style["color"] if is_filled else "white" for is_filled in rows["is_filled"]]
        outline = {"marker": style["marker"], "edgecolors": style["color"], "lw": 0.6, "zorder": 3}
        axes.scatter(rows["value"], rows["y"], s=9, c=face_colors, **outline)
        draw_marks(axes, rows["ci_high"], rows["y"], rows["marks"])
