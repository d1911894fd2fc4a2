"""The variants `masked` and `masked-control`, from each source of metaphorical words."""

import json
import re

import polars as pl
import pytest
from hypothesis import strategies as st

from metaphor.config.sweep import MASKS, Sweep
from metaphor.data.card import find_cards
from metaphor.data.instances import load_dataset
from metaphor.data.masks import build_masks
from metaphor.data.metaphor_words import extract_markup
from metaphor.errors import UserError
from tests.data.helpers import load_variants, make_property_test

HEADER = "premise\thypothesis\tlabel\tmetaphor_words\tmetaphor_in\n"


def load_masks(directory, *rows, card=None, header=HEADER):
    files = {"card.yaml": f"files: a.tsv\n{card}"} if card else {}
    return load_variants(directory, files | {"a.tsv": header + "".join("\t".join(row) + "\n" for row in rows)}, MASKS)


def get_sentences(pairs):
    return pairs["premise", "hypothesis"].rows()


@pytest.mark.parametrize("name", MASKS)
def test_either_mask_expands_to_met_and_both(name):
    assert Sweep(variants=["lit", name]).variants == ("lit", "met", *MASKS)


@pytest.mark.parametrize(
    ("premise", "words", "expected"),
    [
        ("“Traffic  CRAWLED,” she said!", "crawled", "“Traffic  ___,” she said!"),
        ("The city rents went through the roof today.", "through the roof", "The city rents went ___ ___ ___ today."),
        ("Tomas bottled his anger up.", "bottled up", "Tomas ___ his anger ___."),
        ("A wave, a real wave of anger, hit town.", "wave; hit", "A ___, a real ___ of anger, ___ town."),
        ("The senator made an empty promise.", "empty", "The senator made an ___ promise."),
        ("The lion’s share went north.", "lion's", "The ___ share went north."),
        ("उसका दिल पत्थर है।", "पत्थर", "उसका दिल ___ है।"),
    ],
)
def test_listed_words_are_masked_and_other_text_is_preserved(tmp_path, premise, words, expected):
    variants = load_masks(tmp_path, [premise, "It happened.", "yes", words, ""])
    assert get_sentences(variants["masked"]) == [(expected, "It happened.")]


def test_pairs_of_a_contrast_share_the_union_of_their_masks(tmp_path):
    premise = "Debt chained Ingrid to a crushing job."
    rows = [[premise, "She stayed.", "yes", "chained", ""], [premise, "She left.", "no", "crushing", ""]]
    variants = load_masks(tmp_path, *rows, [premise.replace(" to", "  to"), "She flew.", "no", "", ""])
    masked, control = (variants[name]["premise"].str.replace("  ", " ").unique().item() for name in MASKS)
    assert masked == "Debt ___ Ingrid to a ___ job."
    assert re.fullmatch(r"\w+ chained \w+ to a crushing \w+\.", control)
    assert control.count("___") == 2


@pytest.mark.parametrize(
    ("side", "expected"),
    [
        ("premise", ("Time ___.", "The hour flies.")),
        ("hypothesis", ("Time flies.", "The hour ___.")),
        ("both", ("Time ___.", "The hour ___.")),
        ("", ("Time flies.", "The hour ___.")),  # The other pair shows that the hypotheses are the figurative side.
    ],
)
def test_only_the_figurative_side_is_masked(tmp_path, side, expected):
    rows = [["Time flies.", "The hour flies.", "yes", "flies", side], ["He is calm.", "Tom is ice.", "yes", "ice", ""]]
    assert get_sentences(load_masks(tmp_path, *rows)["masked"]) == [expected, ("He is calm.", "Tom is ___.")]


def test_excluded_pairs_are_counted_by_reason(tmp_path, caplog):
    variants = load_masks(
        tmp_path,
        ["Traffic crawled.", "It was slow.", "yes", "crawled", ""],
        ["Prices soared.", "They rose.", "yes", "soar", ""],
        ["Rain fell.", "It rained.", "yes", "fell", "neither"],
        ["Snow fell.", "It snowed.", "yes", "-", ""],
        ["He exploded.", "He was angry.", "yes", "exploded", ""],
        ["他是一块石头", "他很冷漠", "yes", "石头", ""],
    )
    assert [variants[name]["premise"].item() for name in MASKS] == ["Traffic ___.", "___ crawled."]
    assert 'metaphor_words is ignored in 2 of 6 pairs, such as pair 2 ("soar")' in caplog.text
    assert re.search(
        "5 of 6 pairs are excluded from masked: 1 are in a script.*; 3 have no ann.*; 1 have too", caplog.text
    )


@pytest.mark.parametrize(("words", "message"), [(["flies"], "a list or an object"), ("flies " * 21, "at most 20")])
def test_unusable_cell_is_reported_and_does_not_block_other_variants(tmp_path, caplog, words, message):
    row = {"premise": "Time flies.", "hypothesis": "It is quick.", "label": "yes", "metaphor_words": words}
    assert list(load_variants(tmp_path, {"a.jsonl": json.dumps(row)}, MASKS)) == ["met"]
    assert message in caplog.text


def test_dataset_without_annotations_has_no_masks(tmp_path, caplog):
    assert list(
        load_masks(tmp_path, ["Time flies.", "It is quick.", "yes"], header="premise\thypothesis\tlabel\n")
    ) == ["met"]
    assert "add a column metaphor_words" in caplog.text


def test_markup_selects_an_occurrence_and_is_removed(tmp_path):
    card = "metaphor_markup: ['*', '*']\nstrip: [<i>]\nendings: [a, b]\nmetaphor_in: premise"
    row = ["<i>A wave of 1,000 people met a *wave* of un*rest*, 2*3.", "*Much* unrest.", "Little unrest.", "a"]
    variants = load_masks(tmp_path, row, card=card, header="premise\ta\tb\tlabel\n")
    assert get_sentences(variants["met"])[0] == ("A wave of 1,000 people met a wave of unrest, 2*3.", "Much unrest.")
    assert variants["masked"]["premise"].to_list() == ["A wave of 1,000 people met a ___ of ___, 2*3."] * 2


def test_substitution_masks_the_words_that_every_partner_replaces(tmp_path, caplog):
    rows = [
        ["The old moon swims up the sky.", "The new moon rises up the sky.", "yes", "", ""],
        ["The old moon swims up the sky.", "The old moon sinks down the sky.", "no", "", ""],
        ["The lone wind howled.", "The lone wind blew.", "yes", "", ""],
        ["Four whole words differ in this long test case.", "In this long test case.", "yes", "", ""],
        ["Four whole words differ in this long test case.", "Not in this long test case.", "no", "", ""],
        ["Her anger boiled.", "Her anger grew.", "yes", "anger", ""],
        ["Her anger boiled.", "Her anger faded.", "no", "", ""],
    ]
    variants = load_masks(tmp_path, *rows, card="substitution: true\nmetaphor_in: premise")
    assert variants["masked"]["premise"].to_list() == ["The old moon ___ up the sky."] * 2 + ["Her ___ boiled."] * 2
    assert "3 have no shared sentence with 1 to 3 words" in caplog.text
    assert list(load_masks(tmp_path, *rows[:2], card="metaphor_in: premise")) == ["met"]
    assert list(load_masks(tmp_path, *rows[:2], card="substitution: true")) == ["met"]
    assert "(set `metaphor_in`)" in caplog.text


@pytest.mark.parametrize("card", ["variants: {masked: a.tsv}", "metaphor_markup: [<b>]", "metaphor_markup: ['', '']"])
def test_invalid_card_is_rejected(tmp_path, card):
    with pytest.raises(UserError, match=r"reserved|metaphor_markup"):
        load_masks(tmp_path, ["Time flies.", "It is quick.", "yes", "", ""], card=card)


def test_instance_table_keeps_its_masks(tmp_path):
    variants = load_dataset(find_cards(["sample"])[0], MASKS).variants
    pl.concat(variants.values()).write_parquet(path := tmp_path / "instances.parquet")
    [card] = find_cards([str(path)])
    assert list(load_dataset(card).variants) == ["met"]
    reloaded = load_dataset(card, MASKS).variants
    assert all(get_sentences(reloaded[name]) == get_sentences(variants[name]) for name in MASKS)


TOKENS = st.tuples(
    st.sampled_from(["the", "of", "river", "Stone", "café", "isn't", "3.5", "पत्थर", "cloud", "ab1"]),
    st.sampled_from([" ", ", ", " – ", "\n", "” (", "\x00"]),
    st.booleans(),
)


@make_property_test(st.lists(st.lists(TOKENS, min_size=1, max_size=9), min_size=4, max_size=12), default_examples=6)
def test_masks_replace_only_words_and_ignore_other_rows(sentences):
    def build_variants(indices):
        texts = [
            f"item{index} "
            + "".join((f"<{word}>" if is_marked else word) + gap for word, gap, is_marked in sentences[index])
            for index in indices
        ]
        rows = pl.DataFrame({"premise": texts, "hypothesis": "So.", "pair_id": indices})
        rows = extract_markup(rows, pl.col("premise", "hypothesis"), ("<", ">"))
        met = rows.with_columns(dataset=pl.lit("d"), metaphor_in=pl.lit("premise"))
        variants = build_masks(met, rows.select("^marked_.*$"))
        return {name: dict(pairs["pair_id", "premise"].rows()) for name, pairs in variants.items()}

    variants = build_variants(list(range(len(sentences))))
    for index, masked in variants.get("masked", {}).items():
        tokens, control = sentences[index], variants["masked-control"][index]
        assert masked == f"item{index} " + "".join(
            ("___" if is_marked else word) + gap for word, gap, is_marked in tokens
        )
        pattern = "".join(
            f"(?:{re.escape(word)}{'' if is_marked else '|___'}){re.escape(gap)}" for word, gap, is_marked in tokens
        )
        assert re.fullmatch(f"(?:item{index}|___) {pattern}", control)
        assert control.count("___") == masked.count("___")
    if 0 in variants.get("masked", {}):
        assert build_variants([0])["masked-control"] == {0: variants["masked-control"][0]}
