"""The built-in datasets match the counts that their sources publish."""

import os
from collections import Counter

import polars as pl
import pytest

from metaphor.data.card import COLLECTIONS, find_cards, get_built_in_card_paths
from metaphor.data.duplicates import count_duplicates
from metaphor.data.instances import load_dataset
from metaphor.data.probes import build_probes
from metaphor.errors import UserError
from metaphor.schema import INSTANCES

# The counts of pairs, entailed pairs, duplicate pairs, and pairs with both labels.
EXPECTED_COUNTS = {
    "munch": (1790, 773, 0, 1),
    "miqa": (450, 300, 0, 0),
    "impli-idioms": (1157, 528, 0, 1),
    "flute-idioms": (250, 125, 0, 0),
    "flute-similes": (250, 125, 0, 0),
    "figurative-nli-similes": (598, 298, 0, 1),
    "mabl": (12732, 6366, 517, 29),
    "impli": (668, 387, 16, 0),
}

# Run directories record these hashes of the ids, groups, sentences and labels. A change would prevent resuming them.
EXPECTED_HASHES = {
    "meta4xnli": ["1adbc03ac0440312", "28a4bfdf2c8b60a7", "1dd52a11f139db2f"],
    "fig-qa": ["78c11aa75c88a814", "567aa68c694ecc42", "a6fc4fa1ab48cbd2"],
    "figurative-nli": ["2b44be25b4ae76c0", "5bfd95159bc4bd5f", "3f409168e5cc625a"],
    "flute": ["99aa805d9e65b178", "b27c98e4a5782ebe", "0ce132d9ecba6357"],
    "impli": ["c7f84e6d7391f8c6", "1e72da438fa92f74", "aa06e00581280341"],
    "meta4xnli-es": ["c921b081fd1fb31a"],
    "meta4xnli-nomet": ["b38328652e279b16"],
    "sample": ["9aa7e85b0bd2024f", "a86baf065cf6a2f5"],
}


@pytest.fixture(scope="module")
def datasets():
    try:
        return {card.name: load_dataset(card) for card in find_cards(get_built_in_card_paths())}
    except UserError as error:
        if os.environ.get("METAPHOR_DATA_MIRROR"):
            raise
        pytest.skip(f"the built-in datasets are unavailable: {error}")


def count_slice_values(dataset, name):
    entries = dataset.variants["met"]["slices"].explode().drop_nulls()
    return Counter(entry["value"] for entry in entries if entry["slice"] == name)


def test_suite_cards_are_pinned_and_credited():
    cards = find_cards(["suite", "paper"])
    assert {card.name for card in cards} == {*COLLECTIONS["paper"], *EXPECTED_COUNTS}
    for card in cards:
        assert card.credit and card.licence and card.url
        for file in [*card.files, *(file.join for file in card.files if file.join)]:
            assert (len(file.sha256), len(file.path.split("/")[5])) == (64, 40)


@pytest.mark.parametrize("name", EXPECTED_COUNTS)
def test_dataset_matches_published_counts(datasets, name):
    met = datasets[name].variants["met"]
    duplicates = count_duplicates(met)
    assert (
        met.height,
        (met["gold"] == "entailment").sum(),
        duplicates.duplicate_count,
        duplicates.contradictory_count,
    ) == EXPECTED_COUNTS[name]
    assert met.schema == INSTANCES
    assert met["pair_id"].is_unique().all()


@pytest.mark.parametrize("name", EXPECTED_HASHES)
def test_content_hashes_match_golden_values(datasets, name):
    assert [
        datasets[name].describe_variant(variant).content_sha256[:16] for variant in datasets[name].variants
    ] == EXPECTED_HASHES[name]


def test_miqa_literal_premise_is_a_separate_pair(datasets):
    assert list(datasets["miqa"].variants) == ["met"]
    counts = Counter(datasets["miqa"].variants["met"]["metaphor_in", "gold"].rows())
    assert counts == {
        ("premise", "entailment"): 150,
        ("premise", "not_entailment"): 150,
        ("neither", "entailment"): 150,
    }
    assert count_slice_values(datasets["miqa"], "figure") == {"metaphor": 300, "none": 150}


def test_munch_has_no_markup_and_every_pair_has_genre_and_novelty(datasets):
    munch = datasets["munch"]
    assert not munch.variants["met"].select(pl.concat_str("premise", "hypothesis").str.contains("</?b>").any()).item()
    assert count_slice_values(munch, "genre") == {"academic": 747, "fiction": 293, "news": 750}
    assert count_slice_values(munch, "novelty") == {"under 0": 640, "0 to under 0.25": 798, "0.25 or more": 352}


def test_slices_match_published_counts(datasets):
    knowledge = {"objects": 792, "visual": 136, "social": 206, "cultural": 183}
    assert count_slice_values(datasets["fig-qa"], "knowledge") == {kind: 2 * rows for kind, rows in knowledge.items()}
    languages = {"hi": 1000, "id": 1140, "jv": 600, "kn": 1198, "su": 600, "sw": 1098, "yo": 730}
    assert count_slice_values(datasets["mabl"], "language") == {
        language: 2 * rows for language, rows in languages.items()
    }
    assert count_slice_values(datasets["impli-idioms"], "negative") == {"manual": 254, "antonym": 375}
    assert datasets["fig-qa"].variants["lit"]["slices"].equals(datasets["fig-qa"].variants["met"]["slices"])


def test_english_is_detected_without_a_declared_language(datasets):
    def count_echo_pairs(met):
        return len(build_probes(met, ["echo"]).get("echo", []))

    empty_slices = pl.lit([], INSTANCES["slices"])
    for name in ("meta4xnli", "impli-idioms", "miqa"):
        met = datasets[name].variants["met"]
        assert count_echo_pairs(met.with_columns(slices=empty_slices)) == count_echo_pairs(met)
    non_english_pairs = pl.concat(datasets[name].variants["met"] for name in ("mabl", "meta4xnli-es"))
    for _, met in non_english_pairs.group_by(language=pl.col("slices").list.first().struct["value"]):
        assert count_echo_pairs(met.with_columns(slices=empty_slices)) == 0
