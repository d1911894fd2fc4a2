"""Decode and validate the tokens that a server lists, and compute the log probabilities of label words from them."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from metaphor.models.spelling import get_spellings, is_label_prefix

# Byte-level BPE writes a printable Latin-1 byte as itself, and the other bytes as the code points from 256 on.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BPE_BYTES = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)))
}
# Servers round log probabilities, so comparisons and sums allow this much error.
_TOLERANCE = 1e-3


class TokenLogprob(NamedTuple):
    token: str
    logprob: float


def decode_token(token: str) -> str:
    """Return the text of a token, which some servers list as its vocabulary entry: `Ġyes`, `▁yes` or `<0x0A>`."""
    if match := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
        return bytes.fromhex(match[1]).decode(errors="replace")
    if token.startswith("bytes:\\x"):
        return "\ufffd"
    if not token.isascii():
        with suppress(KeyError, UnicodeDecodeError):  # The token is decoded already, or is part of a character.
            text = bytes(_BPE_BYTES[character] for character in token).decode()
            if not re.search(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", text):  # "ć" is a letter, and not the byte 7.
                return text
    return token.replace("▁", " ")


def is_consistent(text: str, first_token: TokenLogprob, top_tokens: Sequence[TokenLogprob], *, is_greedy: bool) -> bool:
    """Return whether `top_tokens` can be the distribution from which the first token of `text` was drawn."""
    if not top_tokens or any(logprob > _TOLERANCE for _, logprob in top_tokens):
        return False
    is_listed = first_token.token in dict(top_tokens)
    is_sampled_from_tail = not is_greedy and first_token.logprob <= min(dict(top_tokens).values()) + _TOLERANCE
    start, piece = text.strip().casefold(), first_token.token.strip().casefold()
    # An end token has no text, and a token can be part of a multi-byte character.
    begins_text = start.startswith(piece) or not start or not start[: len(piece)].isascii()
    return (is_listed or is_sampled_from_tail) and begins_text


def is_temperature_scaled(
    top_tokens: Sequence[TokenLogprob], unscaled_tokens: Sequence[TokenLogprob], temperature: float
) -> bool:
    """Compare the lists of one prompt at `temperature` and at 1. Return True unless they show the same logit gaps."""
    logprobs, unscaled = dict(reversed(top_tokens)), dict(reversed(unscaled_tokens))
    pairs = [(logprobs[token], unscaled[token]) for token in logprobs.keys() & unscaled.keys()]
    if len(pairs) < 2:
        return True
    spread, unscaled_spread = np.std(pairs, axis=0)
    return bool(abs(spread - unscaled_spread / temperature) < abs(spread - unscaled_spread))


def compute_word_logprobs(
    top_tokens: Sequence[TokenLogprob], first_token: TokenLogprob | None, words: Sequence[str]
) -> tuple[tuple[float, ...] | None, bool]:
    """Return each word's log probability, and whether one is an upper bound because the word is not listed.

    A word's probability is the sum over the tokens that begin it and no other word. The result is None if no word is
    listed, or if a bound is too loose to show which word is more probable.
    """
    tokens = [token for token, _ in top_tokens]
    prefixes = {word: _find_longest_prefixes(tokens, word) for word in words}
    matches: dict[str, list[float]] = {}
    for token, logprob in top_tokens:
        if len(matching_words := [word for word in words if token in prefixes[word]]) == 1:
            matches.setdefault(matching_words[0], []).append(logprob)
    if not matches:
        return None, False
    totals = {word: float(np.logaddexp.reduce(logprobs)) for word, logprobs in matches.items()}
    bounds = {word: _compute_upper_bound(top_tokens, first_token, word) for word in words if word not in totals}
    if any(bound >= max(totals.values()) for bound in bounds.values()):
        return None, False
    return tuple((totals | bounds)[word] for word in words), bool(bounds)


def is_exact_echo(tokens: Sequence[str], text: str) -> bool:
    """Return whether echoed tokens spell `text` and add nothing after it. A start token may come before it."""
    echoed, expected = (unicodedata.normalize("NFKC", part) for part in ("".join(map(decode_token, tokens)), text))
    # Some servers drop the space that begins a token, so only trailing whitespace counts.
    if len(echoed) - len(echoed.rstrip()) > len(expected) - len(expected.rstrip()):
        return False
    if tokens[-1:] == [""] and text[-1:].isascii():  # An appended end token has no text.
        return False
    # A character that is split over several tokens is lost when each is decoded alone.
    lost_characters = Counter(expected) - Counter(echoed)
    ignored = r"\s" if "".join(lost_characters).isascii() else r"[^!-~]"
    _, match, suffix = re.sub(ignored, "", echoed).partition(re.sub(ignored, "", expected) or "\0")
    return not suffix and bool(match or not re.sub(ignored, "", expected))


def _compute_upper_bound(top_tokens: Sequence[TokenLogprob], first_token: TokenLogprob | None, word: str) -> float:
    """Each spelling, with and without a leading space, is at most as likely as the least likely listed token."""
    # A sampled token may be listed even if it is not among the top tokens.
    ranked = [logprob for token, logprob in top_tokens if not first_token or token != first_token.token]
    bound = min(ranked, default=0.0) + math.log(2 * len(get_spellings(word)))
    unlisted_mass = 1 + _TOLERANCE - sum(math.exp(logprob) for _, logprob in top_tokens)
    return min(bound, math.log(max(unlisted_mass, _TOLERANCE))) if unlisted_mass > 0 else bound


def _find_longest_prefixes(tokens: Sequence[str], word: str) -> set[str]:
    """Approximate the first token of each spelling of `word` by its longest prefix in `tokens`."""
    candidates = [token for token in tokens if word.lower().startswith(token.lstrip(" ").lower())]
    return {
        max(
            (token for token in candidates if text.startswith(token) and is_label_prefix(token.strip(), spelling)),
            key=len,
            default="",
        )
        for spelling in get_spellings(word)
        for text in (spelling, f" {spelling}")
    } - {""}
