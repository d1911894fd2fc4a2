"""No command destroys the last copy of a result when files are missing, truncated or copied twice."""

import shutil
from pathlib import Path

import polars as pl
import pytest

import metaphor
from metaphor.errors import UserError
from metaphor.pipeline import commands, editing, views
from metaphor.runs.run_directory import RunDirectory
from tests.fakes import make_fake_opener, run_sweep

RELEASED_RUNS = Path(__file__).parents[1] / "released"
RESULT_PATTERNS = ("predictions.parquet", "audit.parquet", "paraphrases/*", "rewrites/*")
SETTINGS = {"models": "cohere/model", "prompts": "qa-zero", "limit": 4}
PARAPHRASES = [{"name": "mine", "model": "cohere/writer"}]

pytestmark = pytest.mark.usefixtures("skip_report")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-20])


def read_results(run_directory):
    paths = (path for pattern in RESULT_PATTERNS for path in run_directory.glob(pattern))
    return {path.relative_to(run_directory): path.read_bytes() for path in paths}


def read_report_views(run_directory):
    return views.read_views(RunDirectory(str(run_directory)))


@pytest.fixture(scope="module")
def original(api_key, tmp_path_factory):
    """A run with one file in `generations/` for each of the paraphraser, the evaluated model and the judge."""
    out = tmp_path_factory.mktemp("original")
    run_sweep(
        make_fake_opener(), paraphrases=PARAPHRASES, variants=["met", "mine"], judge="cohere/judge", out=out, **SETTINGS
    )
    assert (len(list(out.glob("generations/*"))), len(read_results(out))) == (3, 4)
    return out


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize("damage_file", [Path.unlink, truncate_file])
@pytest.mark.parametrize("index", range(3))
def test_editing_commands_raise_with_file_name(copy, project, index, damage_file):
    project.run(limit=2)
    expected_results, expected_records = read_results(copy), sorted(copy.glob("records/*.json"))
    damage_file(path := sorted(copy.glob("generations/*"))[index])
    for run_command in (
        lambda: editing.rename_definition(str(copy), "cohere/model", "new"),
        lambda: editing.drop_results(str(copy), [], [], ["sample"]),
        lambda: editing.merge_runs([str(project.out)], str(copy)),
        lambda: commands.generate_report(str(copy)),
    ):
        with pytest.raises(UserError, match=f"{path.name}.*predictions.parquet.*Restore"):
            run_command()
    assert (read_results(copy), sorted(copy.glob("records/*.json"))) == (expected_results, expected_records)


@pytest.mark.parametrize("name", ["audit.parquet", "paraphrases/mine.parquet", "rewrites/mine.parquet"])
def test_each_table_is_protected_without_the_others(copy, name):
    shutil.rmtree(copy / "generations")
    for other_name in read_results(copy).keys() - {Path(name)}:
        (copy / other_name).unlink()
    with pytest.raises(UserError, match=f"may be in {name}"):
        commands.generate_report(str(copy))


@pytest.mark.parametrize(
    "options",
    [{}, {"replace": True, "temperature": 1}, {"command": "paraphrase", "paraphrases": PARAPHRASES}],
    ids=["run", "replace", "paraphrase"],
)
@pytest.mark.parametrize("missing_patterns", [["generations/*"], ["generations/*", "records/0*"]])
def test_run_backs_up_last_copies(copy, options, missing_patterns, caplog):
    expected_results = read_results(copy)
    for path in [path for pattern in missing_patterns for path in copy.glob(pattern)]:
        path.unlink()
    run_sweep(make_fake_opener(), out=copy, **SETTINGS, **options)
    [backup_directory] = copy.glob("backups/*")
    assert read_results(backup_directory) == expected_results
    assert "missing or damaged files (generations/" in caplog.text
    assert str(backup_directory) in caplog.text
    editing.rename_definition(str(copy), "sample", "renamed")
    assert list(copy.glob("backups/*")) == [backup_directory]


def test_intact_directory_gets_no_backup(copy, caplog):
    run_sweep(make_fake_opener(), out=copy, replace=True, temperature=1, **SETTINGS)
    editing.drop_results(str(copy), [], [], ["sample"])
    assert (list(copy.glob("backups/*")), "missing" in caplog.text) == ([], False)


@pytest.mark.parametrize("damage_file", [Path.unlink, truncate_file])
@pytest.mark.parametrize(
    ("format_name", "index"),
    # The last file of format-3 has only a judge's unparsed answers, which are in no table.
    [("format-1", 0), ("format-2", 0), ("format-2", 1), ("format-2", 2), ("format-3", 0), ("format-3", 1)],
)
def test_released_formats_are_protected(format_name, index, damage_file, tmp_path):
    copy = shutil.copytree(RELEASED_RUNS / format_name, tmp_path / format_name)
    damage_file(sorted(copy.glob("generations/*"))[index])
    with pytest.raises(UserError, match="last copy"):
        editing.rename_definition(str(copy), "sample", "renamed")
    assert read_results(copy) == read_results(RELEASED_RUNS / format_name)


@pytest.mark.parametrize("format_name", ["format-1", "format-2", "format-3"])
def test_upgrade_backs_up_tables_once(format_name, tmp_path):
    copy = shutil.copytree(RELEASED_RUNS / format_name, tmp_path / "copy")
    editing.rename_definition(str(copy), "sample", "first")
    editing.rename_definition(str(copy), "first", "second")
    assert [read_results(path) for path in copy.glob("backups/*")] == [read_results(RELEASED_RUNS / format_name)]


def test_report_includes_answers_of_restored_file(original, copy):
    truncate_file(sorted(copy.glob("generations/*"))[1])
    run_sweep(make_fake_opener(), out=copy, **SETTINGS | {"models": "cohere/other"})
    shutil.copytree(original / "generations", copy / "generations", dirs_exist_ok=True)
    assert pl.read_parquet(read_report_views(copy).predictions)["answer"].null_count() == 0


@pytest.mark.parametrize("index", range(3))
def test_merge_skips_damaged_file_until_it_is_restored(original, copy, tmp_path, index, caplog):
    truncate_file(path := sorted(copy.glob("generations/*"))[index])
    editing.merge_runs([str(copy)], str(merged := tmp_path / "merged"))
    assert path.name in caplog.text
    assert not (merged / "generations" / path.name).exists()
    shutil.copytree(original, copy, dirs_exist_ok=True)
    editing.merge_runs([str(copy)], str(merged))
    for table in ("predictions", "audit", "paraphrases/mine"):
        assert metaphor.load(merged, table).equals(metaphor.load(original, table))


@pytest.mark.parametrize("damage_file", [truncate_file, lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_merge_replaces_damaged_file_with_intact_one(original, copy, tmp_path, damage_file):
    damage_file(path := min(copy.glob("generations/*")))
    damaged_source = shutil.copytree(copy, tmp_path / "damaged")
    editing.merge_runs([str(damaged_source), str(original), str(damaged_source)], str(copy))
    assert path.read_bytes() == (original / "generations" / path.name).read_bytes()
    assert metaphor.load(copy).equals(metaphor.load(original))


@pytest.mark.parametrize("source_name", ["current", "format-3"])
def test_recopied_directory_opens_after_drop(original, tmp_path, source_name):
    source = shutil.copytree(original if source_name == "current" else RELEASED_RUNS / source_name, tmp_path / "source")
    mirror = shutil.copytree(source, tmp_path / "mirror")
    if source_name == "current":  # The mirror then has older versions of the files than those that are deleted.
        run_sweep(make_fake_opener(), out=source, **SETTINGS | {"limit": 6})
    editing.drop_results(str(source), [], [], ["sample"])
    shutil.copytree(source, mirror, dirs_exist_ok=True)
    _, predictions = run_sweep(make_fake_opener(), out=mirror, **SETTINGS | {"models": "cohere/other"})
    assert (set(predictions["model"]), list(read_results(mirror))) == ({"cohere/other"}, [Path("predictions.parquet")])


def test_damaged_list_of_written_files_is_named_and_can_be_deleted(copy):
    (path := min(copy.glob("records/written/*"))).write_bytes(b"")
    with pytest.raises(UserError, match=f"{path.name} is damaged.*delete it"):
        editing.rename_definition(str(copy), "cohere/model", "new")
    path.unlink()
    editing.rename_definition(str(copy), "cohere/model", "new")
    assert set(metaphor.load(copy)["model"]) == {"new"}
