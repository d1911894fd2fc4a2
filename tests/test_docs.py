"""Check the documentation against the code: settings, flags, tables, columns, limits, links and examples."""

import inspect
import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

import metaphor
from metaphor import schema
from metaphor.analysis.marks import MARKS
from metaphor.cli import app
from metaphor.config import validation
from metaphor.config.paper import PAPER_MODELS
from metaphor.config.sweep import (
    PROBES,
    ConnectiveEntry,
    ModelEntry,
    ModelOptions,
    ParaphraseEntry,
    PromptEntry,
    Sweep,
    build_sweep,
)
from metaphor.data import pair_readers
from metaphor.data.card import Card, get_built_in_card_paths
from metaphor.data.io import download, sheets
from metaphor.reporting.tables.registry import TABLE_NAMES
from metaphor.runs.manifest import Manifest, Usage
from metaphor.tasks.prompts.catalog import load_built_in_prompts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "datasets" / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
COMMANDS = get_command(app).commands


def read_section(page, heading):
    """Return the text under `heading` in the reference `page`, including subsections."""
    text = (ROOT / "docs" / "reference" / f"{page}.md").read_text()
    level, body = re.search(rf"(?ms)^(#+) {re.escape(heading)}\n(.*)", text).groups()
    return re.split(rf"(?m)^#{{1,{len(level)}}} ", body)[0]


def parse_table_rows(text, first_heading):
    """Return the cells of each row of the tables in `text` whose first column is `first_heading`."""
    tables = re.findall(rf"(?m)^\| {first_heading} \|.*\n\|.*\n((?:\|.*\n)+)", text)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for table in tables for line in table.splitlines()]


def parse_names(text, first_heading="Key"):
    return {
        name for first_cell, *_ in parse_table_rows(text, first_heading) for name in re.findall("`([^`]+)`", first_cell)
    }


def find_code_blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, block in enumerate(re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", page.read_text()))
    ]


def get_field_names(model):
    return {field.serialization_alias or name for name, field in model.model_fields.items()}


@pytest.mark.parametrize(
    ("page", "heading", "expected"),
    [
        ("settings", "The sweep", get_field_names(Sweep) - get_field_names(ModelOptions)),
        ("settings", "Settings for models", get_field_names(ModelOptions)),
        ("settings", "A model's entry", get_field_names(ModelEntry) - get_field_names(ModelOptions) | {"revisions"}),
        ("prompts", "Your own prompts", get_field_names(PromptEntry) | get_field_names(ConnectiveEntry)),
        ("data", "Dataset cards", get_field_names(Card)),
        ("run-folder", "run.json", get_field_names(Manifest)),
    ],
)
def test_documented_keys_match_fields(page, heading, expected):
    assert parse_names(read_section(page, heading)) == expected


@pytest.mark.parametrize(
    ("heading", "model", "command"),
    [
        ("The sweep", Sweep, "run"),
        ("Settings for models", Sweep, "run"),
        ("A paraphrase entry", ParaphraseEntry, "paraphrase"),
    ],
)
def test_documented_flags_and_defaults_match_code(heading, model, command):
    flags = {parameter.name: parameter.opts[0] for parameter in COMMANDS[command].params}
    documented = [
        [cell.strip("`") for cell in row[:2]] + row[2:3]
        for row in parse_table_rows(read_section("settings", heading), "Key")
    ]
    assert documented
    for key, flag, default in documented:
        assert flag == flags.get(key, "") or (command, key) == ("paraphrase", "datasets")
        if default.startswith("`"):
            assert [default.strip("`")] == list(map(str, validation.to_list(model.model_fields[key].default)))


def test_documented_commands_prompts_tables_and_datasets_match_code():
    assert parse_names(read_section("commands", "Commands"), "Command") == {f"metaphor {name}" for name in COMMANDS}
    functions = {call.partition("(")[0]: call for call in parse_names(read_section("commands", "Python"), "Function")}
    assert functions.keys() == set(metaphor.__all__) - {"UserError"}
    for name, call in functions.items():
        assert (
            set(re.findall(r"[( *](\w+)(?=[=,)])", call))
            <= inspect.signature(getattr(metaphor, name)).parameters.keys()
        )
    prompts = {name for name in load_built_in_prompts() if not name.endswith("-swapped")}
    assert parse_names(read_section("prompts", "Built-in prompts"), "Name") == prompts | {"swapped"}
    assert parse_names(read_section("prompts", "Probes"), "Variant") == set(PROBES)
    assert parse_names(read_section("report", "Marks"), "Mark") == {mark.symbol for mark in MARKS}
    assert parse_names(read_section("report", "Tables"), "Table") == set(TABLE_NAMES)
    assert parse_names(read_section("run-folder", "run.json"), "Key under `work`") == get_field_names(Usage)
    assert parse_names((ROOT / "datasets" / "README.md").read_text(), "Name") == get_built_in_card_paths().keys()
    assert all(f"`{name}`" in read_section("settings", "Kinds of model") for name in PAPER_MODELS)


def test_documented_columns_match_schemas():
    documented = [
        columns.strip("`").split(", ")
        for _, _, columns in parse_table_rows(read_section("run-folder", "Files"), "File")
    ]
    tables = "PREDICTIONS_FILE INSTANCES_FILE BASE_INSTANCE REWRITES AUDIT REQUESTS GENERATIONS LOST_TEXT"
    assert documented == [getattr(schema, name).names() for name in tables.split()]


def test_documented_input_limits_match_code():
    text = " ".join(read_section("data", "Files").split())
    for limit in (
        f"{pair_readers.MAX_CELL_CHARACTERS:,} characters",
        f"{sheets.MAX_ROWS:,} rows and {download.MAX_BYTES / 1e9:g} GB",
        f"first {sheets.HEADER_SEARCH_ROWS} rows",
        f"{validation.MAX_YAML_DEPTH} levels",
        f"{validation.MAX_ALIAS_CHARACTERS:,} characters",
    ):
        assert limit in text


@pytest.mark.parametrize(
    "block", [case for case in find_code_blocks("sh") if re.search(r"(?m)^\S*metaphor ", case.values[0])]
)
def test_documented_commands_use_valid_flags_and_paths(block):
    for line in re.findall(r"(?m)^\S*metaphor (.*)", block.replace("\\\n", " ")):
        command, *arguments = shlex.split(line, comments=True)
        COMMANDS[command].make_context(command, list(arguments))
        assert all((ROOT / path).exists() for path in arguments if path.startswith(("ray_jobs/", "datasets/")))


@pytest.mark.parametrize("block", find_code_blocks("yaml"))
def test_documented_sweeps_and_cards_are_valid(block, tmp_path):
    (tmp_path / "example.yaml").write_text(block)
    if "models" in (content := validation.parse_yaml(block, "example", scalars_as_strings=True)):
        assert build_sweep(tmp_path / "example.yaml", {}).get_model_entries()
    else:
        assert Card.model_validate({"name": "example", "files": "pairs.csv"} | content).files


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else ()
        assert not anchor or anchor in {
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        }
