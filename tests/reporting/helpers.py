"""Helpers shared by the reporting tests."""

from metaphor.analysis.examples import build_paraphrase_table
from metaphor.pipeline import commands
from metaphor.reporting.review import build_review
from metaphor.reporting.review_file import parse_entries
from metaphor.reporting.tables.registry import SECTIONS, build_tables


def build_tables_by_name(study):
    review = build_review(build_paraphrase_table(study.instances, study.pairs), parse_entries(None), study.audit)
    return {table.name: table for tables in build_tables(study, review).values() for table in tables}


def build_single_table(study, name):
    """Build only the table `name`, without caveats, so that the study computes no other table."""
    [spec] = [spec for specs in SECTIONS.values() for spec in specs if spec.name == name]
    return spec.build_table(study, None)


def generate_report(predictions, directory):
    predictions.write_parquet(directory / "predictions.parquet")
    return commands.generate_report(str(directory))
