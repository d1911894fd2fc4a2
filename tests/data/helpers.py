"""Helpers that write and load small datasets, and that size property tests."""

import pytest
from hypothesis import given, settings

from metaphor.data.card import find_cards
from metaphor.data.instances import load_dataset


def load_from_files(directory, files, requested=None):
    """Write `files`, a mapping of names to contents, to `directory`, and load the first as a dataset."""
    for name, content in files.items():
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    [card] = find_cards([str(directory / next(iter(files)))])
    return load_dataset(card, requested)


def load_variants(directory, files, requested=None):
    return load_from_files(directory, files, requested).variants


def make_property_test(*strategies, default_examples=20, soak_examples=60):
    """Like Hypothesis's `given`, with a short default run and a full run marked `soak`."""

    def decorate(check_property):
        @pytest.mark.parametrize(
            "max_examples", [default_examples, pytest.param(soak_examples, marks=pytest.mark.soak)]
        )
        def test_property(max_examples):
            settings(max_examples=max_examples)(given(*strategies)(check_property))()

        return test_property

    return decorate
