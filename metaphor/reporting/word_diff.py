"""Word-level diff of a sentence and its paraphrase."""

import string

from rapidfuzz.distance import Indel


def diff_words(before: str, after: str) -> tuple[list[str], list[str]]:
    """Split `before` and `after` into runs of words: unchanged runs at even indices, changed runs at odd indices."""
    words = before.split(), after.split()
    normalized_words = [[word.strip(string.punctuation).lower() for word in sentence] for sentence in words]
    runs = [""], [""]
    offsets = [0, 0]
    for block in Indel.editops(*normalized_words).as_matching_blocks():
        for side, start in enumerate((block.a, block.b)):
            end = start + block.size
            runs[side].extend([" ".join(words[side][offsets[side] : start]), " ".join(words[side][start:end])])
            offsets[side] = end
    return runs
