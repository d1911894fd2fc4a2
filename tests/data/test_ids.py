"""Pair ids and groups for files with duplicate ids."""

import polars as pl
import pytest
from hypothesis import strategies as st

from metaphor.data.ids import assign_ids
from metaphor.errors import UserError
from tests.data.helpers import load_from_files, make_property_test


def make_csv(ids, prefix=""):
    return "id,premise,hypothesis,label\n" + "".join(
        f"{row_id},{prefix}p{index},{prefix}h{index},yes\n" for index, row_id in enumerate(ids)
    )


def get_group_sizes(dataset):
    met = dataset.variants["met"]
    assert met["pair_id"].is_unique().all()
    return met.group_by("group_id", maintain_order=True).len()["len"].to_list()


def test_duplicate_ids_form_one_group_and_are_logged(tmp_path, caplog):
    dataset = load_from_files(tmp_path, {"a.csv": make_csv([14, 14, 15])})
    # The hashes are those of `printf 'p0|h0' | sha256sum` and `printf 'p1|h1' | sha256sum`.
    assert dataset.variants["met"]["pair_id"].to_list() == ["14#16def349", "14#5d63363d", "15"]
    assert get_group_sizes(dataset) == [2, 1]
    assert '2 of 3 pairs share an id, such as "14"' in caplog.text


def test_ids_link_pairs_across_files_and_endings(tmp_path):
    files = {"a.yaml": "files: [a.csv, b.csv]", "a.csv": make_csv([1, 2]), "b.csv": make_csv([2, 3], "b")}
    assert get_group_sizes(load_from_files(tmp_path, files)) == [1, 2, 1]
    files = {
        "a.yaml": "files: a.csv\nendings: [x, y]",
        "a.csv": "id,premise,x,y,label\n1,a,b,c,0\n1,d,e,f,1\n2,g,h,i,0",
    }
    assert get_group_sizes(load_from_files(tmp_path, files)) == [4, 2]
    with pytest.raises(UserError, match="row 4: the id is empty"):
        load_from_files(tmp_path, files | {"a.csv": files["a.csv"].replace("\n2,", "\n,")})


@pytest.mark.parametrize("ids", [["test"] * 40, ["dev", "test"] * 20, [0] * 30 + list(range(10))])
def test_ids_that_leave_too_few_groups_are_rejected_unless_ignored(ids, tmp_path):
    with pytest.raises(UserError, match=r"too few groups.*columns: \{id: null\}"):
        load_from_files(tmp_path, {"a.csv": make_csv(ids)})
    assert len(get_group_sizes(load_from_files(tmp_path, {"a.yaml": "files: a.csv\ncolumns: {id: null}"}))) == 40


@pytest.mark.parametrize(
    ("text", "expected"),
    [(make_csv("ab"), True), (make_csv("aab"), False), ("premise,hypothesis,label\na,b,yes", False)],
)
def test_has_source_ids_requires_unique_ids_in_the_file(text, expected, tmp_path):
    assert load_from_files(tmp_path, {"a.csv": text}).has_source_ids is expected


@make_property_test(
    st.lists(
        st.tuples(*map(st.sampled_from, (["1", "2", "1#0eab8a0a", "1#0eab8a0a#2"], "ac", "bd"))), min_size=1, max_size=8
    ),
    st.randoms(),
)
def test_pair_ids_are_unique_and_independent_of_row_order(rows, random):
    def assign_test_ids(rows):
        frame = pl.DataFrame(rows, ["id", "premise", "hypothesis"], orient="row").with_columns(file=0)
        return assign_ids(frame, "custom")

    original, shuffled = assign_test_ids(rows), assign_test_ids(random.sample(rows, len(rows)))
    assert original["pair_id"].is_unique().all()
    assert original["id", "group_id"].n_unique() == original["id"].n_unique()
    if not any("#" in row[0] for row in rows):
        assert set(original.drop("group_id").rows()) == set(shuffled.drop("group_id").rows())
