"""Figures of scores against training step for a checkpoint series, and against size for a model family."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from metaphor.analysis.study import Study
from metaphor.models.definitions import Model
from metaphor.reporting.figures.rendering import (
    PAGE_WIDTH,
    RenderedFigure,
    abbreviate_name,
    create_panels,
    draw_marks,
    get_series_style,
    render_figure,
)
from metaphor.reporting.narrative.caveats import list_caveats
from metaphor.reporting.narrative.notes import get_figure_notes
from metaphor.schema import MET
from metaphor.storage.store import to_file_name

_MODEL_SIZE_PATTERN = re.compile(r"(?i)(?<![a-z\d.])\d+(\.\d+)?[mb](?![a-z\d])")
_AXIS_LABELS = {"step": "Training step", "size": "Parameters"}
_PAIRWISE_COLUMNS = {"accuracy": "choice", "ci_low": "choice_low", "ci_high": "choice_high", "marks": "choice_marks"}
_MAX_COLUMNS = 5
# Above this ratio of the largest to the smallest positive x value, the axis is logarithmic.
_MAX_LINEAR_RATIO = 20


def compute_series_positions(models: Mapping[str, Model]) -> dict[tuple[str, str], dict[str, int]]:
    """Map each (series, axis) on which `models` differ to the step or parameter count of each model.

    Models without a `series` form a family if their names differ only in a size such as `7B`.
    """
    positions: dict[tuple[str, str], dict[str, int]] = {}
    for name, model in models.items():
        series = model.series or _MODEL_SIZE_PATTERN.sub("*", name)
        if model.step is not None:
            positions.setdefault((series, "step"), {})[name] = model.step
        elif model.is_local:
            positions.setdefault((series, "size"), {})[name] = model.config.parameters
    return {key: x_by_model for key, x_by_model in positions.items() if len(set(x_by_model.values())) > 1}


def draw_series(study: Study) -> Iterator[RenderedFigure]:
    is_score_only = pl.col("accuracy").is_null()  # A prompt that yields no label is plotted by pairwise accuracy.
    cells = study.accuracy.filter(variant=MET).with_columns(
        **{name: pl.when(is_score_only).then(source).otherwise(name) for name, source in _PAIRWISE_COLUMNS.items()},
        prompt=pl.when(is_score_only).then(pl.col("prompt") + " (pairwise)").otherwise("prompt"),
    )
    for (series, axis), x_by_model in compute_series_positions(study.manifest.models).items():
        points = cells.with_columns(x=pl.col("model").replace_strict(x_by_model, default=None))
        points = points.drop_nulls(["x", "accuracy"])
        if points["x"].n_unique() > 1:
            caption = f"{series}: scores on met against {_AXIS_LABELS[axis].lower()}, with 95% confidence intervals."
            draw_figure = partial(_draw_curves, points, _AXIS_LABELS[axis])
            notes = get_figure_notes(list_caveats(study), points)
            yield render_figure(f"{axis}-{to_file_name(series)}", None, caption, draw_figure, notes)


def _draw_curves(points: pl.DataFrame, x_label: str) -> Figure:
    partitions = points.partition_by("dataset", maintain_order=True)
    figure, panels = create_panels(len(partitions), _MAX_COLUMNS, PAGE_WIDTH, 1.6)
    x_values = sorted(set(points["x"]))
    min_positive, maximum = x_values[0] or x_values[1], x_values[-1]
    lines = {}
    for axes, dataset_points in zip(panels, partitions, strict=True):
        for index, prompt in enumerate(points["prompt"].unique(maintain_order=True)):
            curve, style = dataset_points.filter(prompt=prompt).sort("x"), get_series_style(index)
            [lines[prompt]] = axes.plot(curve["x"], 100 * curve["accuracy"], ms=3, lw=0.9, **style)
            low, high = 100 * curve["ci_low"], 100 * curve["ci_high"]
            axes.fill_between(curve["x"], low, high, color=style["color"], alpha=0.1, lw=0)
            draw_marks(axes, curve["x"], 100 * curve["accuracy"], curve["marks"])
        if maximum > _MAX_LINEAR_RATIO * min_positive:
            axes.set_xscale("symlog", linthresh=min_positive)  # Unlike a log scale, symlog can show step 0.
            ticks = [10**power for power in range(13) if min_positive <= 10**power <= maximum]
            axes.set_xticks([0, *ticks] if 0 in x_values else ticks)
        axes.xaxis.set(major_formatter=_format_tick, minor_formatter=NullFormatter())
        axes.set_title(abbreviate_name(dataset_points["dataset"][0]))
    x_limits = [limit for axes in panels for limit in axes.get_xlim()]
    y_limits = [limit for axes in panels for limit in axes.get_ylim()]
    for axes in panels:
        axes.set(xlim=(min(x_limits), max(x_limits)), ylim=(min(y_limits), max(y_limits)))
    figure.supxlabel(x_label)
    figure.supylabel("Accuracy (%)")
    figure.legend(lines.values(), [abbreviate_name(name, 24) for name in lines], loc="outside upper center", ncols=6)
    return figure


def _format_tick(value: float, _position: int) -> str:
    return EngFormatter(sep="").format_eng(value).replace("G", "B")
