import re

import numpy as np
import polars as pl
import pytest
from hypothesis import strategies as st

from benchmarks.probes import make_synthetic_pairs
from metaphor.config.sweep import INTERVENTIONS, PROBES
from metaphor.data.card import find_cards
from metaphor.data.instances import load_dataset
from metaphor.data.probes import build_probes
from metaphor.data.words import apply_splitmix64
from metaphor.schema import INSTANCES
from tests.data.helpers import load_variants, make_property_test

CARRIER = " The spelling list has these words: "
VOCABULARY = "a I go up it The the sea Sky dog red don't calm wave storm ocean thunder extraordinariness".split()  # noqa: SIM905

SENTENCES = st.lists(st.sampled_from(VOCABULARY), min_size=1, max_size=6).map(" ".join)
PAIR_LISTS = st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=8)


def make_instances(pairs):
    rows = [
        {"dataset": "custom", "pair_id": str(index), "premise": premise, "hypothesis": hypothesis}
        for index, (premise, hypothesis) in enumerate(pairs)
    ]
    return pl.DataFrame([row | {"slices": []} for row in rows], schema=INSTANCES)


def get_word_lists(probes, name):
    """Return the word lists of the probe `name`, by pair index."""
    rows = probes[name]["pair_id", "premise"].rows() if name in probes else []
    return {int(index): premise.rpartition(": ")[2][:-1].split(", ") for index, premise in rows}


def collect_words(*sentences):
    return set(" ".join(sentences).lower().split())


def test_probes_are_built_on_request_and_change_only_the_text():
    [card] = find_cards(["sample"])
    assert list(load_dataset(card).variants) == ["met", "lit"]
    assert list(load_dataset(card, ["decoy", "probes"]).variants) == ["met", "decoy"]
    dataset = load_dataset(card, PROBES)
    assert dataset.available_variants == ["met", "lit", *INTERVENTIONS]
    met, text = dataset.variants["met"], ("variant", "premise", "hypothesis")
    for name in PROBES:
        assert dataset.variants[name].schema == INSTANCES
        assert dataset.variants[name].drop(text).equals(met.drop(text))
    assert [dataset.variants[name].select(text).row(4) for name in PROBES] == [
        ("echo", f"The senator torpedoed the housing bill.{CARRIER}defeated.", met["hypothesis"][4]),
        ("decoy", f"The senator torpedoed the housing bill.{CARRIER}ministry.", met["hypothesis"][4]),
        ("shuffled", "senator the torpedoed The bill. housing", "the The housing defeated bill. senator"),
        ("hypothesis-only", "", "The senator defeated the housing bill."),
        ("premise-only", "The senator torpedoed the housing bill.", ""),
    ]


def test_splitmix64_matches_the_reference_value():
    assert apply_splitmix64(np.zeros(1, np.uint64)).tolist() == [0xE220A8397B1DCDAF]


@make_property_test(PAIR_LISTS)
def test_echo_lists_missing_words_and_decoy_lists_equally_many_others(pairs):
    probes = build_probes(make_instances(pairs))
    echo, decoy = get_word_lists(probes, "echo"), get_word_lists(probes, "decoy")
    vocabulary = collect_words(*(hypothesis for _, hypothesis in pairs))
    missing_words = {
        index: sorted(collect_words(hypothesis) - collect_words(premise))
        for index, (premise, hypothesis) in enumerate(pairs)
    }
    assert echo == {
        index: words
        for index, words in missing_words.items()
        if 0 < len(words) <= len(vocabulary - collect_words(*pairs[index]))
    }
    assert decoy.keys() == echo.keys()
    for index, decoy_words in decoy.items():
        assert decoy_words == sorted(set(decoy_words))
        assert len(decoy_words) == len(echo[index])
        assert set(decoy_words) <= vocabulary - collect_words(*pairs[index])


@make_property_test(PAIR_LISTS)
def test_shuffle_permutes_words_and_changes_the_order_if_possible(pairs):
    probes = build_probes(make_instances(pairs), ["shuffled"])
    expected = [pair for pair in pairs if any(len(set(sentence.split())) > 1 for sentence in pair)]
    actual = probes["shuffled"]["premise", "hypothesis"].rows() if probes else []
    for pair, shuffled in zip(expected, actual, strict=True):
        for before, after in zip(pair, shuffled, strict=True):
            assert sorted(before.split()) == sorted(after.split())
            assert (before != after) == (len(set(before.split())) > 1)


@make_property_test(PAIR_LISTS, st.randoms(), default_examples=10)
def test_probes_are_independent_of_ids_order_and_duplicates(pairs, random):
    def collect_probe_texts(rows):
        return {
            (name, rows[int(index)], premise, hypothesis)
            for name, probe in build_probes(make_instances(rows)).items()
            for index, premise, hypothesis in probe["pair_id", "premise", "hypothesis"].rows()
        }

    assert collect_probe_texts(random.sample(pairs * 2, 2 * len(pairs))) == collect_probe_texts(pairs)


def test_edit_changes_only_decoys_that_involve_the_edited_words():
    pairs = make_synthetic_pairs(500)["premise", "hypothesis"].rows()
    edited_pairs = [(pairs[0][0], "the walrus sang"), *pairs[1:]]
    before, after = (
        get_word_lists(build_probes(make_instances(rows), ["decoy"]), "decoy") for rows in (pairs, edited_pairs)
    )
    edited_words = collect_words(pairs[0][1].rstrip("."), edited_pairs[0][1])
    changed_indices = [index for index in before if index and before[index] != after[index]]
    assert len(changed_indices) < 15
    assert all(edited_words & {*before[index], *after[index]} for index in changed_indices)


@pytest.mark.parametrize(
    ("premise", "hypothesis", "expected"),
    [
        ("दोस्ती एक वृक्ष है।", "दोस्ती मददगार होती है।", ["मददगार", "होती"]),
        ("ಆ ಸ್ಥಳವು ಶುಚಿಯಾಗಿದೆ.", "ಆ ಸ್ಥಳವು ಶುಚಿಯಾಗಿಲ್ಲ", ["ಶುಚಿಯಾಗಿಲ್ಲ"]),
        ("ọmọ náà jẹ", "Ọmọ na\u0301a\u0300 jẹ púpọ̀", ["púpọ̀"]),
        ("John’s dog, 'Rex'", "JOHN'S Rex isn't 3.5", ["3.5", "isn't"]),
        ("DIE STRASSE", "die Straße Öl öl", ["öl"]),
    ],
)
def test_tokenization_handles_scripts_case_and_normal_forms(premise, hypothesis, expected):
    met = make_instances([(premise, hypothesis), ("x", "y z w")])
    assert get_word_lists(build_probes(met, ["echo"], pl.Series(["List: {words}."] * 2)), "echo")[0] == expected


def test_each_file_has_a_separate_carrier_and_decoy_vocabulary(tmp_path, caplog):
    card = """header: [premise, hypothesis]
gold: entailment
files:
  - {path: en.csv, language: en}
  - {path: hi.csv, language: hi, echo: "ये शब्द हैं: {words}।"}
  - {path: su.csv, language: su}
"""
    files = {"en.csv": "Ice,cold\nFire!,warm\n", "hi.csv": "आग,गरम\nबर्फ़।,ठंडा\n", "su.csv": "seuneu,panas\n"}
    decoy = load_variants(tmp_path, {"card.yaml": card} | files, PROBES)["decoy"]
    assert decoy["premise"].to_list() == [
        f"Ice.{CARRIER}warm.",
        f"Fire!{CARRIER}cold.",
        "आग। ये शब्द हैं: ठंडा।",
        "बर्फ़। ये शब्द हैं: गरम।",
    ]
    assert re.search("1 of 5 pairs are excluded from echo and decoy: 1 are not in English.*`echo:`", caplog.text)
    assert "5 of 5 pairs are excluded from shuffled" in caplog.text


def test_english_carrier_is_not_used_for_declared_or_detected_other_languages(tmp_path):
    rows = "premise,hypothesis,label,lang\nsol,luz,yes,es\nmar,agua,yes,es\n"
    assert list(load_variants(tmp_path, {"a.csv": rows}, PROBES)) == ["met", "hypothesis-only", "premise-only"]
    multilingual_pairs = [
        ("The café was a zoo.", "It was busy."),
        ("Mi jefa es un lince.", "Mi jefa es muy astuta."),
        ("Время — вор.", "Время уходит."),
        ("The exam was a breeze.", "It was easy."),
        ("His words were daggers to her.", "They were hurtful to her."),
    ]
    assert list(get_word_lists(build_probes(make_instances(multilingual_pairs)), "echo")) == [0, 3, 4]


def test_unspaced_script_gets_only_probes_that_need_no_tokenization(caplog):
    met = make_instances(
        [("时间是小偷。", "时间 过得很快。"), ("เวลาคือขโมย", "เวลา ผ่านไปเร็ว"), ("The word 幸福 is a door", "It opens")]
    )
    probes = build_probes(met, PROBES, pl.Series(["{words}"] * 3))
    assert {name: pairs.height for name, pairs in probes.items()} == {
        "shuffled": 1,
        "hypothesis-only": 3,
        "premise-only": 3,
    }
    assert "2 of 3 pairs are excluded from shuffled: 2 are in a script without spaces" in caplog.text


def test_pairs_without_words_are_excluded():
    assert list(build_probes(make_instances([("🔥", "!!")]))) == ["hypothesis-only", "premise-only"]


def test_probes_are_independent_of_batch_size(monkeypatch):
    pairs = make_synthetic_pairs(50)
    expected = build_probes(pairs)
    for module in ("words", "word_lists", "probes"):
        monkeypatch.setattr(f"metaphor.data.{module}.BATCH_SIZE", 7)
    assert all(probe.equals(expected[name]) for name, probe in build_probes(pairs).items())
