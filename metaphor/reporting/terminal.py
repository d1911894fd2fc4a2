"""Prints tables in the terminal. Text from users and models is never parsed as markup."""

from collections.abc import Iterable, Sequence

import polars as pl
from rich import box
from rich.console import Console
from rich.table import Table

from metaphor.analysis.probes import PROBED_VARIANTS
from metaphor.analysis.study import Study
from metaphor.reporting.columns import (
    MEASURE_NAMES,
    Column,
    Row,
    build_count_column,
    build_decimal_column,
    build_estimate_column,
    build_text_column,
    format_interval,
    format_number,
    is_significant,
    strip_marks,
)
from metaphor.reporting.narrative.phrases import describe_constant_predictors
from metaphor.reporting.narrative.summary import build_summary, describe_scope
from metaphor.reporting.tables.rankings import build_headline_table
from metaphor.runtime.logging import make_text
from metaphor.schema import CLASSIFIER, COMPUTED_FLAGS, JUDGE_FLAGS, MET

_CONSOLE_WIDTH = 100
_UNLIMITED_WIDTH = 10_000
_KEY_COLUMNS = (build_text_column("dataset"), build_text_column("variant"))


def print_table(title: str, table: pl.DataFrame) -> None:
    """Print `table` with text left-aligned and numbers right-aligned. It is never wrapped or truncated."""
    rows = [[_format_value(value) for value in row] for row in table.rows()]
    _print_rows(title, table.columns, [dtype != pl.String for dtype in table.dtypes], rows, _UNLIMITED_WIDTH)


def print_accuracy(accuracy: pl.DataFrame, probes: pl.DataFrame | None = None) -> None:
    """Print the three measures of each model and prompt. `probes` replaces the rows of the variants that it covers."""
    for sentence in describe_constant_predictors(accuracy):
        Console(width=_CONSOLE_WIDTH).print(make_text(f"\n{sentence}", style="bold"))
    for (model, prompt), cells in accuracy.group_by("model", "prompt", maintain_order=True):
        title = model if prompt == CLASSIFIER else f"{model}, {prompt}"
        probe_rows = pl.DataFrame() if probes is None else probes.filter(model=model, prompt=prompt)
        if probe_rows.height:
            probed_variants = probe_rows.select("dataset", variant=pl.col("probe").replace_strict(PROBED_VARIANTS))
            cells = cells.join(probed_variants, on=["dataset", "variant"], how="anti")
        if cells.height:
            _print_measures(title, cells.sort("dataset", pl.col("variant") != MET, "variant"))
        if probe_rows.height:
            _print_probes(title, probe_rows.sort("dataset"))


def print_masking(masking: pl.DataFrame) -> None:
    columns = [
        *(build_text_column("dataset"), build_text_column("measure"), strip_marks(build_count_column("n"))),
        *map(build_decimal_column, ("met", "masked", "control")),
        *(build_estimate_column("retained"), build_estimate_column("estimate", "masked − control")),
    ]
    for (model, prompt), rows in masking.group_by("model", "prompt", maintain_order=True):
        title = model if prompt == CLASSIFIER else f"{model}, {prompt}"
        _print_columns(f"{title}: masking the metaphor (%)", rows, columns)


def print_option_order(order_effects: pl.DataFrame) -> None:
    columns = [build_text_column("prompt"), *_KEY_COLUMNS, build_estimate_column("changed")]
    for (model,), cells in order_effects.group_by("model", maintain_order=True):
        _print_columns(f"{model}: labels that change when the options are swapped (%)", cells, columns)


def print_summary(study: Study) -> None:
    for ranking, headlines in zip(study.rankings, study.headlines, strict=True):
        if (table := build_headline_table("headlines", [ranking], [headlines], study.manifest.models)).rows:
            rows = [[f"{value.text}\n{value.detail}".strip() for value in row] for row in table.rows]
            headings = [heading.replace(" ", "\n", 1).replace(" (", "\n(") for heading in table.headings]
            title = f"Ranking by {MEASURE_NAMES[ranking.measure]}, and effects in points"
            _print_rows(title, headings, table.is_numeric, rows)
    console = Console(width=_CONSOLE_WIDTH)
    for item in build_summary(study):
        console.print(make_text(f"\n{item.question}", style="bold"))
        console.print(make_text(f"{item.text} {item.evidence}"))
    console.print(make_text("\n" + " ".join(map(describe_scope, study.rankings))))


def print_rewrites(variant: str, rewrites: pl.DataFrame) -> None:
    outcome = pl.col("error").str.head(120).fill_null("paraphrased").alias("outcome")
    counts = rewrites.group_by("dataset", outcome).len("sentences")
    print_table(f"Variant {variant}", counts.sort("dataset", "sentences", "outcome", descending=[False, True, False]))


def print_flags(audit: pl.DataFrame) -> None:
    flags = pl.col(*JUDGE_FLAGS, *COMPUTED_FLAGS, "passes")
    counts = audit.group_by("judge", "dataset", "variant", maintain_order=True).agg(
        pl.len().alias("pairs"), flags.sum(), undecided=pl.col("passes").null_count()
    )
    print_table(f"Pairs flagged ({' and '.join(JUDGE_FLAGS)} are model-labelled)", counts)


def _print_measures(title: str, cells: pl.DataFrame) -> None:
    measures = [measure for measure in ("accuracy", "likelier") if cells[measure].count()]
    columns = [build_estimate_column(measure) for measure in measures]
    if cells["choice"].count() or cells.filter(pl.col("contrasts") > 0)["likelier"].count():
        columns += [build_estimate_column("choice"), strip_marks(build_count_column("contrasts"))]
    key_columns = [*_KEY_COLUMNS, strip_marks(build_count_column("n", "pairs"))]
    _print_columns(f"{title}: accuracy (%)", cells, key_columns + (columns or [build_estimate_column("accuracy")]))


def _print_probes(title: str, probes: pl.DataFrame) -> None:
    def format_effect(row: Row) -> str:
        suffix = row["marks"] or ("*" if is_significant(row["p_holm"]) else "")
        return f"{format_number(row['estimate'])}{suffix}\n{format_interval(row['ci_low'], row['ci_high'])}"

    names = [name for name in PROBED_VARIANTS if name in probes["probe"]]
    rows = []
    for (dataset,), dataset_rows in probes.group_by("dataset", maintain_order=True):
        effects = {row["probe"]: format_effect(row) for row in dataset_rows.iter_rows(named=True)}
        rows.append([dataset, *(effects.get(name, "") for name in names)])
    _print_rows(f"{title}: probes (points; * is significant)", ["dataset", *names], [False] + [True] * len(names), rows)


def _print_columns(title: str, data: pl.DataFrame, columns: Sequence[Column]) -> None:
    values = ([column.format_cell(row) for column in columns] for row in data.iter_rows(named=True))
    rows = [[f"{value.text} {value.detail}".strip() for value in row] for row in values]
    _print_rows(title, [column.heading for column in columns], [column.is_numeric for column in columns], rows)


def _format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else str(value)


def _print_rows(
    title: str,
    headings: Sequence[str],
    is_numeric: Sequence[bool],
    rows: Iterable[Sequence[str]],
    width: int = _CONSOLE_WIDTH,
) -> None:
    """Print a table, wrapping its text columns so that it fits in `width` characters."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, is_number in zip(headings, is_numeric, strict=True):
        table.add_column(
            make_text(heading), justify="right" if is_number else "left", no_wrap=is_number, overflow="fold"
        )
    for row in rows:
        table.add_row(*map(make_text, row))
    console = Console(width=width)
    console.print(make_text(f"\n{title}", style="bold"), soft_wrap=True)
    console.print(table)
