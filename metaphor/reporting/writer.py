"""Analyzes a run's predictions, and writes review.csv, the tables, the figures and, last, the page."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePosixPath

import polars as pl

from metaphor.analysis.examples import build_paraphrase_table
from metaphor.analysis.selection import Selection
from metaphor.analysis.study import Study
from metaphor.errors import UserError
from metaphor.reporting import review_file
from metaphor.reporting.csv_format import to_csv
from metaphor.reporting.figures.overview import draw_overview
from metaphor.reporting.figures.per_model import draw_model_figures
from metaphor.reporting.figures.series import draw_series
from metaphor.reporting.html.page import render_page
from metaphor.reporting.narrative.methods import build_bibtex, build_methods_paragraph
from metaphor.reporting.review import build_review
from metaphor.reporting.tables.formats import to_latex, to_markdown
from metaphor.reporting.tables.registry import build_tables
from metaphor.reporting.tables.table import Table
from metaphor.runs import paths
from metaphor.runs.run_directory import RunDirectory
from metaphor.storage.store import to_parquet


@dataclass(frozen=True)
class Report:
    uri: str
    study: Study
    errors: list[str]  # Errors in review.csv, which do not prevent the other files from being written.

    def raise_for_errors(self) -> None:
        if self.errors:
            raise UserError(" ".join(self.errors))


def write_report(
    run_directory: RunDirectory,
    predictions: pl.LazyFrame,
    audit: pl.DataFrame,
    selection: Selection | None,
    output_directory: RunDirectory,
) -> Report:
    """Write the report's files, and delete stale tables and figures.

    Args:
        run_directory: Provides the manifest and review.csv.
        predictions: The rows of `predictions.parquet`.
        audit: The rows of `audit.parquet`.
        selection: The models, prompts and datasets to report on, or None for all.
        output_directory: Receives the files. Unless it is `run_directory`, review.csv is not rewritten.

    Returns:
        The study, and any errors in review.csv.

    Raises:
        UserError: If `predictions` or `selection` is invalid, or a user's file would be overwritten.
    """
    study, errors = Study(predictions, run_directory.plan.manifest, audit, selection), []
    try:
        entries = review_file.load_entries(run_directory.store)
    except UserError as error:
        errors.append(f"{error} {review_file.REVIEW_FILE} was not counted, and is unchanged.")
        entries = review_file.parse_entries(None)
    paraphrases = build_paraphrase_table(study.comparable_instances, study.comparable_pairs)
    review = build_review(paraphrases, entries, study.audit, run_directory.replay.get_previous_texts())
    if not errors and output_directory is run_directory:
        review_file.save_entries(run_directory.store, review.rows)

    # Polars releases the GIL, so the tables are computed while Matplotlib draws.
    with ThreadPoolExecutor(1) as pool:
        sections_future = pool.submit(build_tables, study, review)
        figures = [*draw_overview(study), *draw_series(study), *draw_model_figures(study)]
    sections = sections_future.result()
    files = dict(_serialize_tables(chain.from_iterable(sections.values())))
    for figure in figures:
        files |= {f"figures/{figure.name}.{suffix}": content for suffix, content in figure.contents.items()}
    run_name = PurePosixPath(run_directory.uri).name
    if selection and selection.get_selected_names():
        run_name += " (a selection)"
    methods, bibtex = build_methods_paragraph(study), build_bibtex(study)
    files |= {"methods.txt": f"{methods}\n".encode(), "methods.bib": bibtex.encode()}
    files[paths.REPORT] = render_page(
        study, sections, figures, errors, run_name=run_name, methods=methods, bibtex=bibtex
    )
    output_directory.outputs.replace_files(files, "(tables|figures)/.*")
    return Report(output_directory.uri, study, errors)


def _serialize_tables(tables: Iterable[Table]) -> Iterator[tuple[str, bytes]]:
    for table in tables:
        data = table.to_frame()
        yield f"tables/{table.name}.parquet", to_parquet(data.schema, [data])
        yield f"tables/{table.name}.csv", to_csv(data)
        yield f"tables/{table.name}.md", to_markdown(table)
        yield f"tables/{table.name}.tex", to_latex(table)
