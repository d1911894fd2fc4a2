"""Only owned files are replaced or deleted, and a damaged one is rebuilt or reported."""

import re
import shutil
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import metaphor
from metaphor.errors import UserError
from metaphor.pipeline import commands
from metaphor.reporting.report_paths import build_report_pattern
from metaphor.runs.responses import ResponseStore
from metaphor.schema import GENERATIONS
from metaphor.storage.store import Store

RELEASED_RUNS = Path(__file__).parents[1] / "released"
OUTPUT_NAMES = [
    "predictions.parquet",
    "instances.parquet",
    "run.json",
    "report.html",
    "tables/table2.tex",
    "figures/models-accuracy.pdf",
]


def write_user_file(directory, name):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (directory / name).write_text("mine")
    return directory / name


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_foreign_file_at_output_path_is_rejected_before_inference(project, name):
    path = write_user_file(project.out, name)
    with pytest.raises(UserError, match=f"no record of writing.*{name}"):
        project.run(replace=True)
    assert (project.sent_requests, list(filter(Path.is_file, project.out.rglob("*")))) == ([], [path])
    assert path.read_text() == "mine"


def test_user_files_in_run_directory_are_preserved(project):
    project.run()
    metaphor.report(project.out)
    written_names = [path.relative_to(project.out).as_posix() for path in project.out.glob("[tf]*/*")]
    assert [name for name in written_names if not re.fullmatch(build_report_pattern(), name)] == []
    user_files = [
        write_user_file(project.out, f"tables/ablation.{suffix}") for suffix in ("parquet", "csv", "md", "tex")
    ]
    user_files += [
        write_user_file(project.out, name)
        for name in ("figures/mine.png", "paraphrases/notes.parquet", "records/notes.json")
    ]
    project.run(temperature=1, replace=True)
    assert sorted(project.out.glob("[tf]*/*")) == sorted(user_files[:5])
    user_files.append(write_user_file(project.out, "figures/models-gap.pdf"))
    with pytest.raises(UserError, match=r"figures/models-gap\.pdf"):
        metaphor.report(project.out)
    assert {path.read_text() for path in user_files} == {"mine"}


def test_foreign_predictions_are_reported_but_never_replaced(project, tmp_path):
    project.run(limit=4)
    (foreign_out := tmp_path / "foreign").mkdir()
    copied_path = shutil.copy(project.out / "predictions.parquet", foreign_out)
    assert metaphor.report(foreign_out).equals(metaphor.report(foreign_out))
    with pytest.raises(UserError, match=r"no record of writing.*predictions\.parquet"):
        project.run(out=foreign_out)
    assert Path(copied_path).read_bytes() == (project.out / "predictions.parquet").read_bytes()


def test_input_dataset_is_never_overwritten_even_if_owned(project):
    project.save_dataset()
    commands.export_instances([str(project.path)], str(project.out))
    path = project.out / "instances.parquet"
    pl.read_parquet(path).filter(variant="met").select("premise", "hypothesis", "gold").write_parquet(path)
    for run_command in (
        lambda: project.run(datasets=path),
        lambda: commands.export_instances([str(path)], str(project.out)),
    ):
        with pytest.raises(UserError, match="is an input dataset and would be overwritten"):
            run_command()
    project.run()


@pytest.mark.parametrize("name", ["run.json", "instances.parquet", "predictions.parquet"])
@pytest.mark.parametrize("apply_damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_missing_or_damaged_view_is_rebuilt(project, name, apply_damage):
    project.run("a")
    before = project.run("b")
    apply_damage(project.out / name)
    assert project.run("a").equals(before)
    assert metaphor.load(project.out, "instances").height == 100


def test_report_includes_responses_of_killed_run(project):
    project.run("a")
    stale = (project.out / "predictions.parquet").read_bytes()
    project.run("b")
    (project.out / "predictions.parquet").write_bytes(stale)
    assert set(metaphor.report(project.out)["model"]) == {"a", "b"}


@pytest.mark.parametrize("pattern", ["records/*.json", "records/tables/*"])
def test_damaged_record_raises_with_fix(project, pattern):
    project.run()
    path = next(project.out.glob(pattern))
    path.write_bytes(path.read_bytes().replace(b"a", b"b", 1))
    with pytest.raises(UserError, match=f"{path.name} is damaged.*Restore it"):
        project.run()


@pytest.mark.parametrize(
    ("apply_damage", "message"),
    [
        (lambda out: (out / "run.json").unlink(), "no record of writing"),
        (lambda out: (out / "run.json").write_text("{"), "is damaged.*Restore it"),
        (lambda out: (out / "run.json").write_text('{"format_version": 99}'), "format version 99.*Upgrade"),
        (lambda out: (out / "instances.parquet").write_text("PAR1"), "Restore it"),
        (
            lambda out: metaphor.load(out, "instances").filter(sample_rank=1).write_parquet(out / "instances.parquet"),
            "lacks",
        ),
    ],
)
def test_damaged_legacy_directory_is_rejected_and_unchanged(project, apply_damage, message):
    apply_damage(shutil.copytree(RELEASED_RUNS / "format-2", project.out))
    with pytest.raises(UserError, match=message):
        project.run()
    assert not (project.out / "records").exists()


@settings(max_examples=40)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7))
def test_any_bit_flip_in_response_file_is_detected(tmp_path_factory, position, bit):
    directory = tmp_path_factory.mktemp("flipped")
    ResponseStore(Store(str(directory))).add_responses(
        pl.DataFrame([{"request_id": "1", "answer": "yes"}], GENERATIONS)
    )
    [path] = directory.glob("generations/*")
    content = bytearray(path.read_bytes())
    content[int(position * len(content))] ^= 1 << bit
    path.write_bytes(content)
    assert ResponseStore(Store(str(directory))).load_responses().height == 0


def test_macos_metadata_files_are_ignored(project, caplog):
    before = project.run()
    for path in list(project.out.rglob("*.*")):
        path.with_name(f"._{path.name}").write_text("finder")
    assert (project.run().equals(before), "damaged" in caplog.text) == (True, False)


def test_deleted_file_is_no_longer_owned(project):
    project.run()
    metaphor.drop(project.out, models="a")
    path = write_user_file(project.out, "predictions.parquet")
    with pytest.raises(UserError, match="no record of writing"):
        project.run()
    path.unlink()
    assert project.run().height == 100


def test_report_title_alone_does_not_adopt_tables(project):
    write_user_file(project.out, "tables/table2.tex")
    (project.out / "report.html").write_text("<title>Metaphor interpretation: report</title>")
    with pytest.raises(UserError, match=r"table2\.tex"):
        project.run()


@pytest.mark.parametrize("pattern", ["records/000001-*", "records/000003-*", "records/tables/*"])
def test_missing_record_raises_with_fix(project, pattern):
    project.run("a")
    project.run("b")
    next(project.out.glob(pattern)).unlink()
    with pytest.raises(UserError, match=r"missing from.*Restore it"):
        project.run("b")
