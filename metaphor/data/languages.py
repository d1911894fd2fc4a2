"""Detect unspaced scripts, languages other than English, and content words, for the rule-based variants."""

import numpy as np
import polars as pl

from metaphor.data.words import BoolArray, WordIndex
from metaphor.schema import LANGUAGE_SLICE_NAMES, UNSPACED_SCRIPTS

_ENGLISH_CODE_PATTERN = r"^(?:en|eng|english)(?:$|[-_ ])"

# Common English words that are rare in other languages, and the reverse.
_ENGLISH_WORDS = """the and of is was are were be been it that this with for from his her him she they their them you
your my we our not had have would could very like at by but what who there when it's don't didn't"""
_NON_ENGLISH_WORDS = """el la los las del una es que por para muy su sus se mi de en un le les des du est et il elle je
ne pas dans qui sont au sur der das ein eine ist und nicht sie er ich mit sehr wie sind zu sich di che della sono molto
gli uma um os com ele ela muito foi het een niet zijn hij ik och det att inte som ett ikke og jest nie jak je bir bu
ve gibi ei oli ovat kuin az egy nem este sunt eta da ez dira zen yang dan itu ini dia tidak sangat seperti dengan adalah
bagai bagaikan kaya koyo iku kuwi ora banget kawas siga jiga teu pisan ni na ya wa kwa kama yeye sana alikuwa ang
ng mga ay siya"""
_OTHER_FUNCTION_WORDS = """about above across after again against all along also although among another any around
because before behind being below beside between beyond both can cannot did does doing down during each either even ever
every few has having here hers herself himself how however into its itself just many may might mine more most much must
myself neither never none nor now off once one only onto other ours ourselves out over own same shall should since some
still such than theirs themselves then these those though through throughout too toward towards under unless until upon
where whether which while whom whose why will within without yet yours yourself"""

# A corpus is classified as non-English only if more than this fraction of its words are non-English.
_MIN_NON_ENGLISH_FRACTION = 0.03


def is_unspaced_script(sentences: pl.Series) -> BoolArray:
    """Test whether each sentence has more characters of a script such as Chinese or Thai than words of others."""
    mask = sentences.str.contains(f"[{UNSPACED_SCRIPTS}]").to_numpy().copy()
    candidates = sentences.filter(mask)
    spaced_word_counts = candidates.str.count_matches(rf"[\p{{L}}\p{{M}}--[{UNSPACED_SCRIPTS}ー]]+")
    mask[mask] = (candidates.str.count_matches(f"[{UNSPACED_SCRIPTS}]") > spaced_word_counts).to_numpy()
    return mask


def is_content_word(words: pl.Series) -> BoolArray:
    """Test whether each lowercase word has a letter, and is no known function word, contraction or very short word."""
    function_words = f"{_ENGLISH_WORDS} {_OTHER_FUNCTION_WORDS} {_NON_ENGLISH_WORDS}".split()
    stems = words.str.replace(r"'(?:s|d|m|re|ve|ll)$", "")
    is_minor = stems.is_in(function_words) | stems.str.contains(r"^\p{Cased}{1,2}$|n't$")
    return (words.str.contains(r"\p{L}") & ~is_minor).to_numpy()


def get_declared_languages(slices: pl.Series) -> pl.Series:
    """Return the lowercase language in each pair's `slices`, or null if there is none."""
    is_language = pl.element().struct["slice"].str.to_lowercase().is_in(LANGUAGE_SLICE_NAMES)
    return slices.list.eval(pl.element().struct["value"].filter(is_language)).list.first().str.to_lowercase()


def is_non_english(languages: pl.Series, words: WordIndex) -> BoolArray:
    """Classify each pair by `languages`, or where that is null by `words`, which indexes premises then hypotheses.

    A word is non-English if it has a letter outside A to Z, or is common in another language. A pair needs two more
    such words than common English ones, or only as many if the undeclared pairs are non-English as a corpus.
    """
    is_undeclared = languages.is_null().to_numpy()
    has_non_ascii_letter = words.spellings.str.contains(r"[\p{L}\p{M}--[a-zʼ]]")
    non_english_counts, english_counts, word_counts = (
        sentence_counts.reshape(2, -1).sum(axis=0)
        for sentence_counts in (
            words.count_matches(words.spellings.is_in(_NON_ENGLISH_WORDS.split()) | has_non_ascii_letter),
            words.count_matches(words.spellings.is_in(_ENGLISH_WORDS.split())),
            np.diff(words.offsets),
        )
    )
    threshold = max(english_counts[is_undeclared].sum(), _MIN_NON_ENGLISH_FRACTION * word_counts[is_undeclared].sum())
    min_margin = 0 if non_english_counts[is_undeclared].sum() > threshold else 2
    is_declared_english = languages.str.contains(_ENGLISH_CODE_PATTERN).fill_null(True).to_numpy()
    return np.where(is_undeclared, non_english_counts - english_counts >= min_margin, ~is_declared_english)
