"""The paths that a report can write, so that a command can detect a name conflict before it does any work."""


def build_report_pattern() -> str:
    """Return a regular expression that matches each of the report's paths, relative to the output directory."""
    # Imported here so that commands that write no report do not import the analysis.
    from metaphor.reporting.tables.registry import TABLE_NAMES

    return (
        rf"report\.html|methods\.(txt|bib)|tables/({'|'.join(TABLE_NAMES)})\.(parquet|csv|md|tex)"
        r"|figures/(models-\w+|\w+-.*-[0-9a-f]{8})\.(png|pdf|svg)"
    )
