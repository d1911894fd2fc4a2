import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metaphor.analysis.surface import add_surface_features, summarize_surface_features
from metaphor.data.card import Card, DataFile, find_cards
from metaphor.data.groups import compute_connected_groups
from metaphor.data.instances import load_dataset
from metaphor.data.normalization import compute_sentence_keys
from metaphor.data.sampling import add_sample_order
from metaphor.errors import UserError

# Pairs, entailed pairs, groups; then Levenshtein distance and length for met and lit.
PAPER_STATISTICS = {
    "meta4xnli": (598, 198, 500, 101.44, 108.42, 16.02, 16.73),
    "fig-qa": (2188, 1094, 539, 27.31, 36.32, 7.01, 7.58),
    "figurative-nli": (613, 307, 155, 6.07, 24.22, 7.33, 8.07),
    "flute": (248, 124, 125, 23.60, 37.20, 8.74, 9.93),
    "impli": (668, 387, 275, 12.37, 35.21, 9.10, 9.66),
}


@pytest.fixture(scope="module")
def sample_pairs():
    return load_dataset(find_cards(["sample"])[0], []).variants["met"]


@pytest.mark.parametrize("name", PAPER_STATISTICS)
def test_paper_datasets_match_published_counts_and_table_3(paper_datasets, name):
    met, lit = paper_datasets[name]["met"], paper_datasets[name]["lit"]
    table = summarize_surface_features(add_surface_features(pl.concat([met, lit])))
    counts = (met.height, (met["gold"] == "entailment").sum(), met["group_id"].n_unique())
    assert (*counts, *table["levenshtein"].round(2), *table["length"].round(2)) == PAPER_STATISTICS[name]
    assert met["pair_id"].is_unique().all()
    assert lit["pair_id", "group_id", "gold"].equals(met["pair_id", "group_id", "gold"])


def test_pairs_without_a_paraphrase_are_excluded_and_logged(paper_datasets, caplog):
    impli = load_dataset(find_cards(["impli"])[0], ["lit-mistral"]).variants
    assert impli["lit-mistral"].height == 663
    assert "5 of 668" in caplog.text
    # The file lacks the first pair, so matching by position would shift every row.
    joined_pairs = impli["lit-mistral"].join(impli["met"], on="pair_id")
    assert joined_pairs["hypothesis"].equals(joined_pairs["hypothesis_right"])


def test_impli_sample_has_both_labels(paper_datasets):
    assert paper_datasets["impli"]["met"].filter(pl.col("sample_rank") <= 20)["gold"].n_unique() == 2


def test_sample_dataset_is_balanced_and_fully_paraphrased():
    sample = load_dataset(find_cards(["sample"])[0], ["lit"]).variants
    assert sample["met"]["gold"].value_counts()["count"].to_list() == [30, 30]
    assert (sample["lit"]["premise"] != sample["met"]["premise"]).sum() == 60


def test_sample_order_matches_golden_values(sample_pairs):
    assert sample_pairs.sort("sample_rank")["pair_id"].head(4).to_list() == ["49", "50", "40", "39"]


@given(order=st.permutations(range(60)))
def test_sample_order_is_independent_of_row_order(sample_pairs, order):
    shuffled = sample_pairs[list(order)]
    assert (
        add_sample_order(shuffled, compute_sentence_keys(shuffled))
        .sort("sample_rank")
        .equals(sample_pairs.sort("sample_rank"))
    )


def test_fig_qa_sample_splits_at_most_one_premise(paper_datasets):
    for limit in (1, 59, 60, 333):
        sample = paper_datasets["fig-qa"]["met"].filter(pl.col("sample_rank") <= limit)
        assert (sample.height, (sample["premise"].unique_counts() % 2).sum()) == (limit, limit % 2)


def test_duplicate_pairs_get_separate_paraphrases_and_text_is_verbatim(tmp_path):
    (tmp_path / "met.tsv").write_text('NA\t007\n"null\t {x} \nNA\t007\n')
    (tmp_path / "lit.tsv").write_text(
        'premise\thypothesis\toriginal_premise\nb\t {x} \t"null\na1\t007\tNA\na2\t007\tNA\n'
    )
    met = DataFile(path=str(tmp_path / "met.tsv"), quoted=False, header=("premise", "hypothesis"), gold="entailment")
    lit = DataFile(path=str(tmp_path / "lit.tsv"), quoted=False)
    card = Card(name="custom", metaphor_in="premise", files=(met,), variants={"lit": lit})
    variants = load_dataset(card, ["lit"]).variants
    assert variants["met"]["premise", "hypothesis"].rows() == [("NA", "007"), ('"null', " {x} "), ("NA", "007")]
    assert variants["lit"]["premise"].to_list() == ["a1", "b", "a2"]


@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.sampled_from("abcdefgh")), min_size=1, max_size=8))
def test_groups_are_the_connected_components_of_shared_sentences(pairs):
    groups = compute_connected_groups(*(pl.Series(side) for side in zip(*pairs, strict=True)))
    reachable_sentences = set(pairs[0])
    for _ in pairs:
        reachable_sentences.update(*(pair for pair in pairs if reachable_sentences.intersection(pair)))
    assert (groups == groups[0]).to_list() == [pair[0] in reachable_sentences for pair in pairs]


def test_unknown_name_suggests_the_closest_match():
    with pytest.raises(UserError, match='Did you mean "fig-qa"'):
        find_cards(["FigQA"])
