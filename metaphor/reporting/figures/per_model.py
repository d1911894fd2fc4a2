"""One-column figures of a single model. `FIGURES` is their registry."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from metaphor.analysis.accuracy import IS_SCORE_ONLY
from metaphor.analysis.effects import BAND_WIDTH
from metaphor.analysis.intervals import IS_SIGNIFICANT
from metaphor.analysis.label_order import exclude_swapped_prompts
from metaphor.analysis.marks import MERGED_MARKS
from metaphor.analysis.masking import CHANCE
from metaphor.analysis.pairs import exclude_probes
from metaphor.analysis.probes import PROBED_VARIANTS
from metaphor.analysis.study import Study
from metaphor.config.paper import MAIN_PROMPTS
from metaphor.reporting.columns import MEASURE_NAMES, NOT_AVAILABLE
from metaphor.reporting.figures.rendering import (
    COLUMN_WIDTH,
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
from metaphor.schema import ENTAILMENT, NOT_ENTAILMENT
from metaphor.storage.store import to_file_name

_MIN_PAIRS_PER_BAND = 10


def _get_labeled_cells(study: Study) -> pl.DataFrame:
    return exclude_swapped_prompts(study.accuracy.drop_nulls("accuracy"))


def _get_score_only_cells(study: Study) -> pl.DataFrame:
    return study.accuracy.filter(IS_SCORE_ONLY).drop_nulls("choice").with_columns(marks="choice_marks")


@dataclass(frozen=True)
class FigureSpec:
    """A figure that is drawn for each model, from its rows of `select_data` under one prompt."""

    name: str  # The prefix of its files in figures/.
    caption: str
    select_data: Callable[[Study], pl.DataFrame]
    draw_figure: Callable[[pl.DataFrame], Figure]
    select_cells: Callable[[Study], pl.DataFrame] = _get_labeled_cells  # The eligible models and prompts.


def draw_model_figures(study: Study) -> Iterator[RenderedFigure]:
    """Draw each model under the paper's analysis prompt, or else its first. Its best prompt would bias the figure."""
    caveats = list_caveats(study)
    for spec in FIGURES:
        data = spec.select_data(study)
        for (model,), cells in spec.select_cells(study).group_by("model", maintain_order=True):
            prompt = MAIN_PROMPTS[-1] if MAIN_PROMPTS[-1] in cells["prompt"] else cells["prompt"][0]
            if (rows := data.filter(model=model, prompt=prompt)).height:
                name, caption = f"{spec.name}-{to_file_name(model)}", f"{spec.caption} Prompt: {prompt}."
                notes = get_figure_notes(caveats, rows)
                yield render_figure(name, model, caption, partial(spec.draw_figure, rows), notes)


def _add_sentence_length(cells: pl.DataFrame, study: Study) -> pl.DataFrame:
    return exclude_probes(cells).join(study.surface.drop("n"), on=["dataset", "variant"], maintain_order="left")


def _draw_accuracy(cells: pl.DataFrame, measure: str = "accuracy", interval_prefix: str = "ci") -> Figure:
    datasets = cells["dataset"].unique(maintain_order=True).to_list()
    partitions = cells.partition_by("variant", maintain_order=True)
    figure = Figure((COLUMN_WIDTH, 1.0 + len(datasets) * (0.1 + 0.11 * len(partitions))))
    score_axes, length_axes = figure.subplots(1, 2, sharey=True, width_ratios=[5, 2])
    for index, rows in enumerate(partitions):
        rows = _add_y_positions(rows, datasets, index, len(partitions))
        _draw_points(score_axes, rows, measure, interval_prefix, index, rows["variant"][0])
        length_axes.plot(rows["length"], rows["y"], ls="", ms=3.5, **get_series_style(index))
    label_rows(score_axes, [*map(abbreviate_name, datasets)])
    score_axes.set_xlabel(f"{MEASURE_NAMES[measure].capitalize()} (%)")
    length_axes.set(xlabel="Words", xlim=(0, 1.15 * float(cells["length"].to_numpy().max()) + 0.1))
    length_axes.tick_params(left=False)
    _add_legend(figure, score_axes)
    return figure


def _draw_probes(probes: pl.DataFrame) -> Figure:
    datasets = probes["dataset"].unique(maintain_order=True).to_list()
    names = [name for name in PROBED_VARIANTS if name in probes["probe"]]
    figure = Figure((COLUMN_WIDTH, 1.1 + len(datasets) * (0.1 + 0.09 * len(names))))
    axes = figure.subplots()
    axes.axvline(0, color="0.5", linewidth=0.7)
    for index, name in enumerate(names):
        rows = _add_y_positions(probes.filter(probe=name), datasets, index, len(names))
        _draw_points(axes, rows, "estimate", "ci", index, name)
    label_rows(axes, [*map(abbreviate_name, datasets)])
    axes.set_xlabel("Effect in points (filled if significant)")
    figure.legend(loc="outside upper center", ncols=3, columnspacing=0.8, handletextpad=0.3, fontsize=7)
    return figure


def _draw_masking(masking: pl.DataFrame) -> Figure:
    rows = masking.with_columns(y=pl.int_range(pl.len()))
    figure = Figure((COLUMN_WIDTH, 1.0 + 0.3 * rows.height))
    score_axes, retained_axes = figure.subplots(1, 2, sharey=True, width_ratios=[4, 3])
    score_axes.axvline(100 * CHANCE, color="0.5", linewidth=0.7)
    for index, name in enumerate(("met", "masked", "control")):
        y_positions = rows["y"] + 0.2 * (index - 1)
        score_axes.plot(100 * rows[name], y_positions, ls="", ms=3.5, label=name, **get_series_style(index))
    draw_marks(score_axes, 100 * rows["met"], rows["y"] - 0.2, rows["marks"])
    for reference in (0, 100):
        retained_axes.axvline(reference, color="0.5", linewidth=0.7)
    if (estimated := rows.drop_nulls("retained").drop("p_holm")).height:
        _draw_points(retained_axes, estimated, "retained", "retained", 1, "retained")
    for y in rows.filter(pl.col("retained").is_null())["y"]:
        retained_axes.text(50, y, NOT_AVAILABLE, ha="center", va="center")
    labels = [
        f"{abbreviate_name(dataset)}\n{MEASURE_NAMES[name]}" for dataset, name in rows["dataset", "measure"].rows()
    ]
    label_rows(score_axes, labels)
    score_axes.set_xlabel("Score (%)")
    retained_axes.set_xlabel("Retained (%)")
    retained_axes.tick_params(left=False)
    _add_legend(figure, score_axes)
    return figure


def _draw_gap(gaps: pl.DataFrame) -> Figure:
    datasets = gaps["dataset"].to_list()
    figure = Figure((COLUMN_WIDTH, 1.0 + 0.32 * len(datasets)))
    axes = figure.subplots()
    axes.axvline(0, color="0.5", linewidth=0.7)
    for index, (column, label) in enumerate({"before": "unadjusted", "after": "adjusted"}.items()):
        if (rows := gaps.drop_nulls(column)).height:
            _draw_points(axes, _add_y_positions(rows, datasets, index, 2), column, column, index, label)
    label_rows(axes, [*map(abbreviate_name, datasets)])
    axes.set_xlabel("Accuracy on lit minus met (points)")
    _add_legend(figure, axes)
    return figure


def _draw_bands(bands: pl.DataFrame) -> Figure:
    partitions = bands.partition_by("dataset", maintain_order=True)
    figure, panels = create_panels(len(partitions), 3, COLUMN_WIDTH, 1.05)
    for axes, dataset_bands in zip(panels, partitions, strict=True):
        for index, (gold, line_style) in enumerate(((ENTAILMENT, "-"), (NOT_ENTAILMENT, "--"))):
            rows = dataset_bands.filter(gold=gold)
            centers = rows["band"].to_numpy() + BAND_WIDTH / 2 + (index - 0.5) * 0.03
            style: dict[str, Any] = get_series_style(index) | {"ls": line_style, "label": gold.replace("_", " ")}
            error_bars = _compute_error_bars(rows, "accuracy", "ci")
            axes.errorbar(centers, 100 * rows["accuracy"], error_bars, ms=3, lw=0.9, **style)
        # The points are too dense to mark individually.
        draw_marks(axes, [0], [90], dataset_bands.select(MERGED_MARKS)["marks"])
        axes.set(title=abbreviate_name(dataset_bands["dataset"][0]), xlim=(0, 1), ylim=(-3, 103), yticks=[0, 50, 100])
        axes.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
    figure.supxlabel("Overlap of premise and hypothesis")
    figure.supylabel("Accuracy (%)")
    _add_legend(figure, panels[0])
    return figure


def _add_y_positions(rows: pl.DataFrame, datasets: list[str], series_index: int, series_count: int) -> pl.DataFrame:
    offset = 0.6 * (series_index - (series_count - 1) / 2) / series_count
    return rows.with_columns(y=pl.Series([datasets.index(dataset) + offset for dataset in rows["dataset"]]))


def _draw_points(
    axes: Axes, rows: pl.DataFrame, column: str, interval_prefix: str, series_index: int, label: str
) -> None:
    error_bars = _compute_error_bars(rows, column, interval_prefix)
    style: dict[str, Any] = get_series_style(series_index) | {"ls": "", "ms": 3.5}
    axes.errorbar(100 * rows[column], rows["y"], xerr=error_bars, lw=0.9, label=abbreviate_name(label), **style)
    if "p_holm" in rows.columns:
        findings = rows.filter(IS_SIGNIFICANT, marks="")
        axes.plot(100 * findings[column], findings["y"], mfc=style["color"], zorder=3, **style)
    draw_marks(axes, 100 * rows[f"{interval_prefix}_high"], rows["y"], rows["marks"])


def _compute_error_bars(rows: pl.DataFrame, column: str, interval_prefix: str) -> Any:
    return 100 * np.abs([(rows[column] - rows[f"{interval_prefix}_{bound}"]).to_numpy() for bound in ("low", "high")])


def _add_legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)


FIGURES = (
    FigureSpec(
        "accuracy",
        "Accuracy and sentence length (Figure 2).",
        lambda study: _add_sentence_length(_get_labeled_cells(study), study),
        _draw_accuracy,
    ),
    FigureSpec(
        "masking",
        "Scores with the metaphor (met), without it (masked) and without other words (control), and the share of the "
        "score above chance that is retained without it, with its 95% confidence interval.",
        lambda study: study.masking,
        _draw_masking,
        select_cells=lambda study: study.masking,
    ),
    FigureSpec(
        "probes",
        "Probes. shared-words is the increase in “entailed” answers, length and word-order are changes in accuracy, "
        "and the others are balanced accuracy above chance.",
        lambda study: study.probes,
        _draw_probes,
    ),
    FigureSpec("gap", "The gap, unadjusted and adjusted for overlap and length.", lambda study: study.gap, _draw_gap),
    FigureSpec(
        "bands",
        f"Accuracy by overlap and gold label, in bands of at least {_MIN_PAIRS_PER_BAND} pairs.",
        lambda study: study.bands.filter(pl.col("n") >= _MIN_PAIRS_PER_BAND),
        _draw_bands,
    ),
    FigureSpec(
        "choice",
        "Pairwise accuracy, where chance is 50%.",
        lambda study: _add_sentence_length(_get_score_only_cells(study), study),
        partial(_draw_accuracy, measure="choice", interval_prefix="choice"),
        select_cells=_get_score_only_cells,
    ),
)
