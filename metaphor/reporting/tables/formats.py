"""Serializes a table as Markdown or LaTeX, with its text escaped."""

import re
from functools import cache

from metaphor.reporting.columns import FormattedValue
from metaphor.reporting.tables.table import Table

_MAX_UNWRAPPED_CELL_LENGTH = 45
_MAX_UNWRAPPED_NOTE_LENGTH = 80

_LATEX_ESCAPES = {ord(character): "\\" + character for character in "&%$#_{}"} | str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "−": "$-$",
        "≤": r"$\leq$",
        "†": r"\dag{}",
        # After a line break command, LaTeX would parse these as its options.
        "[": "{[}",
        "*": "{*}",
    }
)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", _collapse_whitespace(text))


def to_markdown(table: Table) -> bytes:
    escape_text = cache(escape_markdown)

    def format_cell(value: FormattedValue) -> str:
        text = f"**{escape_text(value.text)}**" if value.is_bold else escape_text(value.text)
        return f"{text} {escape_text(value.detail)}".strip()

    rows = [
        [escape_text(heading) for heading in table.headings],
        ["---:" if is_numeric else "---" for is_numeric in table.is_numeric],
        *([format_cell(value) for value in row] for row in table.rows),
    ]
    body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    notes = "".join(f"\n{escape_text(note)}\n" for note in table.get_notes())
    return f"**{escape_text(table.title)}.** {escape_text(table.caption)}\n\n{body}{notes}".encode()


def to_latex(table: Table) -> bytes:
    """Serialize `table` as a `tabular` environment, which requires only the booktabs package."""
    return "".join(f"{line}\n" for part in build_latex_parts(table) for line in part).encode()


def build_latex_parts(table: Table) -> tuple[list[str], list[str], list[str]]:
    """Return the header lines, one line per row, and the footer lines."""

    @cache
    def escape_text(text: str) -> str:
        return _collapse_whitespace(text).translate(_LATEX_ESCAPES)

    def format_cell(value: FormattedValue) -> str:
        text = rf"\textbf{{{escape_text(value.text)}}}" if value.is_bold else escape_text(value.text)
        return rf"{text} {{\scriptsize {escape_text(value.detail)}}}" if value.detail else text

    def get_alignment(column_index: int) -> str:
        if table.is_numeric[column_index]:
            return "r"
        should_wrap = any(len(row[column_index].text) > _MAX_UNWRAPPED_CELL_LENGTH for row in table.rows)
        return r"p{0.2\textwidth}" if should_wrap else "l"

    def format_note(note: str) -> str:
        alignment = "l" if len(note) <= _MAX_UNWRAPPED_NOTE_LENGTH else r"p{0.9\linewidth}"
        return rf"\multicolumn{{{len(table.headings)}}}{{{alignment}}}{{\scriptsize {escape_text(note)}}} \\"

    header = [
        f"% {_collapse_whitespace(table.title)}. {_collapse_whitespace(table.caption)}",
        rf"\begin{{tabular}}{{{''.join(map(get_alignment, range(len(table.headings))))}}}",
        r"\toprule",
        " & ".join(map(escape_text, table.headings)) + r" \\",
        r"\midrule",
    ]
    footer = [r"\bottomrule", *map(format_note, table.get_notes()), r"\end{tabular}"]
    return header, [" & ".join(map(format_cell, row)) + r" \\" for row in table.rows], footer


def _collapse_whitespace(text: str) -> str:
    """Replace each run of whitespace and control characters in `text` with one space."""
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)
