"""Compressed files, shards, pandas' JSON layouts and `instances.parquet` load like the plain file."""

import io
import json
import lzma
import tracemalloc
import zipfile
from compression import bz2, gzip, zstd

import pandas as pd
import polars as pl
import pytest

from metaphor.config.sweep import PROBES
from metaphor.data.card import find_cards
from metaphor.data.instances import load_dataset
from metaphor.errors import UserError
from metaphor.pipeline import commands
from tests.data.helpers import load_from_files, load_variants

HEADER = "premise,hypothesis,label\n"
CSV = HEADER + "a,b,yes\nc,d,no\n"
JSONL = "".join(json.dumps(row) + "\n" for row in pl.read_csv(CSV.encode()).to_dicts())
EXPECTED = [("a", "b", "entailment"), ("c", "d", "not_entailment")]


def get_pairs(dataset):
    return dataset.variants["met"]["premise", "hypothesis", "gold"].rows()


def load_path(path):
    [card] = find_cards([str(path)])
    return load_dataset(card)


def make_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda content: lzma.compress(content, preset=0),
    "zst": zstd.compress,
    "zip": lambda content: make_zip({"pairs.csv": content}),
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_file_loads_under_its_stem(suffix, tmp_path):
    dataset = load_from_files(tmp_path, {f"pairs.csv.{suffix}": COMPRESSORS[suffix](CSV.encode())})
    assert (dataset.name, get_pairs(dataset)) == ("pairs", EXPECTED)


def test_concatenated_gzip_members_are_all_read(tmp_path):
    content = b"".join(gzip.compress(line.encode()) for line in JSONL.splitlines(keepends=True))
    assert get_pairs(load_from_files(tmp_path, {"pairs.JSONL.GZ": content})) == EXPECTED


def test_zip_ignores_documentation_and_macos_metadata(tmp_path):
    members = {"v1/": "", "v1/README.txt": "text", "__MACOSX/v1/._dev.jsonl": "\0", "v1/dev.jsonl": JSONL, "a.pdf": ""}
    assert get_pairs(load_from_files(tmp_path, {"pairs.zip": make_zip(members)})) == EXPECTED


@pytest.mark.parametrize(
    ("members", "message"),
    [({"a.csv": CSV, "b.csv": CSV}, r"has 2 \(a.csv, b.csv\)"), ({}, "has 0"), ({"a.csv.gz": ""}, "should end in")],
)
def test_zip_without_exactly_one_table_is_rejected(members, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_from_files(tmp_path, {"pairs.zip": make_zip(members)})


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("is_truncated", [True, False])
def test_truncated_or_uncompressed_content_is_rejected(suffix, is_truncated, tmp_path):
    content = COMPRESSORS[suffix](CSV.encode())[:-6] if is_truncated else CSV
    with pytest.raises(UserError, match=f"pairs.csv.{suffix}: the file is corrupt"):
        load_from_files(tmp_path, {f"pairs.csv.{suffix}": content})


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_oversized_content_is_rejected_in_bounded_memory(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr("metaphor.data.io.download.MAX_BYTES", 10_000_000)
    content = COMPRESSORS[suffix](bytes(10_000_001))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="decompressed size exceeds the limit"):
            load_from_files(tmp_path, {f"pairs.csv.{suffix}": content})
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("row_count", [1, 2, 6])
@pytest.mark.parametrize("orient", ["records", "split", "index", "columns", "table", "values"])
def test_every_pandas_json_orient_loads(orient, row_count, tmp_path):
    rows = [(f"p{index}", f"00{index}", "entailment") for index in range(row_count)]
    content = pd.DataFrame(rows, columns=["premise", "hypothesis", "label"]).to_json(orient=orient)
    card = "files: a.json\nheader: [premise, hypothesis, label]" if orient == "values" else "files: a.json"
    assert get_pairs(load_from_files(tmp_path, {"a.yaml": card, "a.json": content})) == rows


def test_split_json_row_with_a_missing_cell_is_rejected(tmp_path):
    content = json.dumps({"columns": ["premise", "hypothesis", "label"], "data": [["a", "b", "yes"], ["c", "no"]]})
    with pytest.raises(UserError, match=r"row 2: expected 3 cells.*got 2"):
        load_from_files(tmp_path, {"a.json": content})


@pytest.fixture
def shard_directory(tmp_path):
    directory = tmp_path / "corpus"
    directory.mkdir()
    (directory / "test-10.csv.gz").write_bytes(gzip.compress(f"{HEADER}c,d,no\n".encode()))
    files = {"test-2.csv": f"{HEADER}a,b,yes\n", "test-3.csv": HEADER, "README.txt": "text", "_SUCCESS": ""}
    for name, content in (files | {"dataset_info.json": "{}", "._test-2.csv": "\0"}).items():
        (directory / name).write_text(content)
    return directory


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("corpus", "corpus"),
        ("./corpus/", "corpus"),
        ("corpus/*", "corpus"),
        ("corpus/test-*.csv*", "test"),
        ("corpus/**/*.csv*", "corpus"),
        ("file://{root}/corpus", "corpus"),
        ("file://{root}/corpus/test-*", "test"),
    ],
)
def test_shards_load_in_natural_order(path, name, shard_directory, monkeypatch):
    monkeypatch.chdir(shard_directory.parent)
    dataset = load_path(path.format(root=shard_directory.parent))
    assert (dataset.name, get_pairs(dataset)) == (name, EXPECTED)


def test_card_filter_can_exclude_some_shards_but_not_all(shard_directory, tmp_path):
    assert get_pairs(load_from_files(tmp_path, {"a.yaml": "files: corpus\nkeep: {premise: c}"})) == EXPECTED[1:]
    with pytest.raises(UserError, match="no row passes"):
        load_from_files(tmp_path, {"a.yaml": "files: corpus\nkeep: {premise: x}"})


def test_shard_errors_name_the_file_and_the_cause(shard_directory):
    with pytest.raises(UserError, match="no data file matches"):
        load_path(shard_directory / "*.parquet")
    (shard_directory / "test-4.csv").write_text(f"{HEADER}e,f,maybe\n")
    with pytest.raises(UserError, match=r"test-4\.csv, row 2"):
        load_path(shard_directory)
    (shard_directory / "test.jsonl").write_text(JSONL)
    with pytest.raises(UserError, match="several formats"):
        load_path(shard_directory)


def test_existing_path_with_wildcard_characters_is_literal(tmp_path):
    (directory := tmp_path / "data[1]").mkdir()
    assert get_pairs(load_from_files(directory, {"a[2].csv": CSV})) == get_pairs(load_path(directory)) == EXPECTED


def test_hub_glob_lists_the_matching_files(monkeypatch):
    paths = ["README.md", "data/test-1.parquet", "data/test-0.parquet", "data/train-0.parquet"]
    monkeypatch.setattr("huggingface_hub.HfApi.list_repo_files", lambda *_, **__: paths)
    [card] = find_cards(["hf://datasets/owner/name@v1/data/test-*.parquet"])
    assert [file.path for file in card.files] == [f"hf://datasets/owner/name@v1/data/test-{n}.parquet" for n in (0, 1)]


def test_instances_parquet_round_trips_with_datasets_variants_and_slices(tmp_path):
    rows = "q1,a,b,yes,la,x;y\nq1,a ,c,neutral,la,x\nq2,d,e,contradiction,,\n"
    (tmp_path / "a.csv").write_text("id,premise,hypothesis,label,literal_premise,tags\n" + rows)
    (tmp_path / "neg.csv").write_text("premise,hypothesis,label,original_hypothesis\na,not b,contradiction,b\n")
    card = "files: a.csv\nslices: {tag: {column: tags, separator: ;}}\nvariants: {negation: neg.csv}"
    (tmp_path / "custom.yaml").write_text(card)
    instances = commands.export_instances([str(tmp_path / "custom.yaml"), "sample"], str(tmp_path / "first"))
    expected = instances.with_columns(pl.col("dataset", "group_id").str.replace("^sample", "sample.parquet"))
    assert commands.export_instances([str(tmp_path / "first/instances.parquet")], str(tmp_path / "second")).equals(
        expected
    )

    combined_variants = load_variants(tmp_path, {"all.yaml": "files: first/instances.parquet"})
    assert {name: pairs.height for name, pairs in combined_variants.items()} == dict(
        instances["variant"].value_counts().rows()
    )
    assert combined_variants["met"]["group_id"].n_unique() == instances["group_id"].n_unique()


def test_stored_probes_are_rebuilt_and_a_missing_original_is_reported(tmp_path):
    variants = load_dataset(find_cards(["sample"])[0], ["lit", *PROBES]).variants
    pl.concat(variants.values()).write_parquet(path := tmp_path / "instances.parquet")
    reloaded = load_dataset(find_cards([str(path)])[0], ["lit", *PROBES]).variants
    assert reloaded.keys() == variants.keys()
    for name, pairs in variants.items():
        assert reloaded[name].drop("dataset", "group_id").equals(pairs.drop("dataset", "group_id"))
    variants["lit"].write_parquet(path)
    with pytest.raises(UserError, match="no original pairs"):
        load_path(path)
    selected_pairs = load_variants(tmp_path, {"a.yaml": "files: instances.parquet\nkeep: {variant: lit}"})["met"]
    assert selected_pairs["premise"].equals(variants["lit"]["premise"])
