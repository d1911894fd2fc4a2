"""The spellings and first tokens that count as a label word, on every engine."""

from collections.abc import Sequence

_MIN_PREFIX_LENGTH = 3


def get_spellings(word: str) -> set[str]:
    return {word, word.lower(), word.capitalize(), word.upper()}


def is_label_prefix(token_text: str, spelling: str) -> bool:
    """Return whether `token_text` is all of `spelling`, or a prefix of at least `_MIN_PREFIX_LENGTH` characters."""
    return spelling.startswith(token_text) and len(token_text) >= min(_MIN_PREFIX_LENGTH, len(spelling))


def remove_shared_items[Item](groups: Sequence[set[Item]]) -> list[set[Item]]:
    """Remove the items that occur in several `groups`. A spelling that two labels share counts for neither."""
    return [group.difference(*groups[:index], *groups[index + 1 :]) for index, group in enumerate(groups)]
