"""Renders report.html, a single file that opens offline."""

import base64
import json
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain

from jinja2 import Environment, PackageLoader, Template

from metaphor.analysis.study import Study
from metaphor.reporting.figures.rendering import RenderedFigure
from metaphor.reporting.html.prediction_data import MAX_PREDICTIONS, compress_json, pack_predictions
from metaphor.reporting.html.table_data import TablePacker
from metaphor.reporting.narrative.findings import build_findings
from metaphor.reporting.narrative.methods import get_package_version
from metaphor.reporting.narrative.summary import GLOSSARY, build_summary, describe_scope
from metaphor.reporting.narrative.warnings import list_page_warnings
from metaphor.reporting.tables.registry import SUMMARY_SECTION
from metaphor.reporting.tables.table import Table

MAX_BYTES = 8_000_000
# The predictions get the bytes that remain after the tables and figures. The other output files are never limited.
_MAX_TABLE_ROWS = 20_000
_MAX_FIGURE_BYTES = 1_500_000
_MIN_PREDICTION_BYTES = 100_000
_OMISSION_NOTICE_BYTES = 2000


def render_page(
    study: Study,
    sections: Mapping[str, Sequence[Table]],
    figures: Sequence[RenderedFigure],
    errors: Sequence[str],
    *,
    run_name: str,
    methods: str,
    bibtex: str,
) -> bytes:
    """Render the page within `MAX_BYTES`, omitting the largest tables and the last figures if necessary."""
    packer, packed_tables, row_count = TablePacker(study), {}, 0
    for table in sorted(chain.from_iterable(sections.values()), key=lambda table: len(table.rows)):
        if 0 < len(table.rows) <= _MAX_TABLE_ROWS - row_count:
            packed_tables[table.name] = packer.pack_table(table)
            row_count += len(table.rows)
    embedded_figures, figure_bytes = [], 0
    for figure in figures:
        svg = base64.b64encode(figure.contents["svg"]).decode()
        if (figure_bytes := figure_bytes + len(svg)) <= _MAX_FIGURE_BYTES:
            embedded_figures.append((figure, svg))
    context = {
        "run_name": run_name,
        "methods": methods,
        "bibtex": bibtex,
        "version": get_package_version(),
        "date": max((invocation.started[:10] for invocation in study.manifest.invocations.values()), default=None),
        "glossary": GLOSSARY,
        "summary": build_summary(study),
        "scopes": [*map(describe_scope, study.rankings)],
        "warnings": [*errors, *list_page_warnings(study)],
        "findings": build_findings(study),
        "sections": sections,
        "summary_section": SUMMARY_SECTION,
        "packed_tables": packed_tables,
        "table_data": compress_json(json.dumps(packed_tables, separators=(",", ":"))),
        "figures": embedded_figures,
        "omitted_figure_count": len(figures) - len(embedded_figures),
        "filters": {
            name: study.accuracy[name].unique(maintain_order=True).to_list()
            for name in ("model", "prompt", "dataset", "variant")
        },
        "limits": f"{MAX_BYTES // 10**6} MB and {MAX_PREDICTIONS:,} predictions",
    }
    remaining_bytes = MAX_BYTES - len(_load_template().render(context).encode()) - _OMISSION_NOTICE_BYTES
    predictions = pack_predictions(study, max(remaining_bytes, _MIN_PREDICTION_BYTES))
    return _load_template().render(context, predictions=predictions).encode()


@cache
def _load_template() -> Template:
    loader = PackageLoader("metaphor.reporting.html", "assets")
    return Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template("page.html")
