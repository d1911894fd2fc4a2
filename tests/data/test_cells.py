"""Spreadsheet errors, placeholders and isolated cells."""

import io
import zipfile

import pytest
import xlsxwriter

from metaphor.errors import UserError
from tests.data.helpers import load_variants

ROW = {"id": "1", "Group": "g", "premise": "a", "hypothesis": "b", "label": "yes", "Literal premise": "c"}
ERRORS = ["#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", " #NV ", "#¿NOMBRE?", "#ЗНАЧ!", "#Н/Д", "#N/D", "Err:502"]
PLACEHOLDERS = ["-", "—", " ? ", "...", "n/a", "N.A.", "NA", "null", "(none)", "TBD"]


def make_csv_files(overrides):
    return {"a.csv": ",".join(ROW) + "\n" + ",".join((ROW | overrides).values())}


@pytest.mark.parametrize(
    ("heading", "values", "cause"),
    [
        *((heading, ERRORS, "spreadsheet error") for heading in ROW),
        *((heading, PLACEHOLDERS, "placeholder") for heading in ("id", "Group", "Literal premise")),
        ("hypothesis", PLACEHOLDERS[:4], "placeholder"),
    ],
)
def test_errors_and_placeholders_are_rejected_with_row_and_column(heading, values, cause, tmp_path):
    for value in values:
        with pytest.raises(UserError) as exc_info:
            load_variants(tmp_path, make_csv_files({heading: value}))
        assert f'row 2: the column "{heading}" contains "{value.strip()}", which is a {cause}' in str(exc_info.value)


@pytest.mark.parametrize("text", ["NA", "null", "007", "#MeToo", "#1", "#Winning!", "#N/A is what it said", "Why?"])
def test_text_resembling_an_error_or_placeholder_is_kept(text, tmp_path):
    variants = load_variants(tmp_path, make_csv_files({"premise": text, "Literal premise": text}))
    assert [pairs["premise"].item() for pairs in variants.values()] == [text, text]


def test_placeholder_in_variant_file_is_rejected(tmp_path):
    files = {"a.yaml": "files: a.csv\nvariants: {new: b.csv}", "b.csv": "original_premise,premise,hypothesis\na,n/a,b"}
    with pytest.raises(UserError, match=r'b\.csv, row 2: the column "premise" contains "n/a"'):
        load_variants(tmp_path, files | make_csv_files({}))


def make_xlsx_files(reference, value, formula=None):
    with xlsxwriter.Workbook(content := io.BytesIO()) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("A1", ROW)
        sheet.write_row("A2", ROW.values())
        if formula:
            sheet.write_formula(reference, formula, None, value)
        else:
            sheet.write(reference, value, workbook.add_format({"bold": True}))
    return {"a.xlsx": content.getvalue()}


def make_ods_files(rows):
    def render_cell(text):
        return f'<table:table-cell office:value-type="string"><text:p>{text}</text:p></table:table-cell>'

    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    table = "".join(
        f"<table:table-row>{''.join(map(render_cell, row))}</table:table-row>" for row in (ROW, ROW.values())
    )
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="S">{table}'
            f"{rows.format(render_cell('x'))}</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return {"a.ods": content.getvalue()}


EMPTY_CELLS = '<table:table-cell table:number-columns-repeated="16383"/>'
EMPTY_ROWS = f'<table:table-row table:number-rows-repeated="1048573">{EMPTY_CELLS}</table:table-row>'


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!"])
def test_workbook_error_cell_is_rejected_only_in_used_columns(error, tmp_path):
    with pytest.raises(UserError, match=f'row 2: the column "Literal premise" contains "{error}"'):
        load_variants(tmp_path, make_xlsx_files("F2", error, "=1/0"))
    assert load_variants(tmp_path, make_xlsx_files("G2", error, "=1/0"))["lit"]["premise"].item() == "c"


@pytest.mark.parametrize(
    ("files", "reference"),
    [
        *((make_xlsx_files(reference, "x"), reference) for reference in ("XFD1", "XFD2000", "XFD1048576", "A1048576")),
        (make_ods_files(f"{EMPTY_ROWS}<table:table-row>{EMPTY_CELLS}{{}}</table:table-row>"), "XFD1048576"),
    ],
)
def test_isolated_distant_cell_is_rejected_with_its_reference(files, reference, tmp_path):
    with pytest.raises(UserError, match=f"isolated cell at {reference},"):
        load_variants(tmp_path, files)


@pytest.mark.parametrize(
    "files", [make_xlsx_files("XFD1048576", None), make_xlsx_files("AZ2", "a note"), make_ods_files(EMPTY_ROWS)]
)
def test_distant_formatting_and_nearby_notes_are_ignored(files, tmp_path):
    assert load_variants(tmp_path, files)["met"]["premise"].to_list() == ["a"]
