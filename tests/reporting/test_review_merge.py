"""Merging `review.csv` files preserves every reviewer's entries."""

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from metaphor.reporting.review_file import FAULT_COLUMNS, load_entries, merge_entries, save_entries
from metaphor.storage.store import Store


def create_review(directory, **cells):
    row = {"key": "k" + "0" * 16} | dict.fromkeys(FAULT_COLUMNS) | cells
    save_entries(store := Store(str(directory)), pl.DataFrame([row], dict.fromkeys(row, pl.String)))
    return store


def test_notes_added_columns_and_opposite_verdicts_are_preserved(tmp_path):
    first = create_review(tmp_path / "a", notes="an idiom", reviewer="Ana", label_shift="Yes", overlap_decrease="1")
    second = create_review(tmp_path / "b", notes="idiom", reviewer="Bo", label_shift="n", overlap_decrease="yes")
    merged = merge_entries([first, second])
    assert merged["label_shift", "reviewer", "notes"].rows() == [
        ("Yes", "Ana\nBo", "an idiom\nAnother reviewer entered label_shift: no\nidiom")
    ]
    save_entries(first, merged)
    assert merge_entries([first, second]).equals(merged)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.text('ab ,"\n', max_size=6).map(str.strip).filter(bool), min_size=2, max_size=4))
def test_every_note_survives_and_repeated_merge_changes_nothing(tmp_path_factory, notes):
    reviews = [create_review(tmp_path_factory.mktemp("review"), notes=note) for note in notes]
    save_entries(reviews[0], merge_entries(reviews))
    merged_note = load_entries(reviews[0])["notes"].item()
    assert all(f"\n{note}\n" in f"\n{merged_note}\n" for note in notes)
    assert merge_entries(reviews)["notes"].item() == merged_note
