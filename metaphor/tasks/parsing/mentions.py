"""Normalize a response, so that `rules.py` is independent of its markup and of the prompt's label words.

The response is lowercased. A label word that could be an answer becomes the marker `YES` (entailment) or `NO` (the
other label), and a box, tag or JSON field that contains an answer becomes the cue "answer:". For example,
"He has no pity. \\boxed{Yes}" becomes "he has _ pity. answer: YES,". Polars matches every pattern in linear time.
"""

import re
import unicodedata

import polars as pl

from metaphor.models.definitions import PLACEHOLDER, Prompt
from metaphor.tasks.parsing.non_answers import discard_non_answers

LABEL = "(?:YES|NO)"
_DISCARDED = "_"

_MARKUP = r"""[*_`"'“”‘’«»„「」『』$#{ \t\r]+"""
_EXPLANATION_CUE = "expl[ai]|erklär|reason|razon|raison|rationale|analy|think|thought"
_OR = "n?or|vs|versus|o|ou|oder|или|ili|或者?|还是|または"
_NEGATION = "not|non|no|never|cannot|nicht|keine?[nr]?|niet|geen|pas(?: de| d)?|aucune?|não|nessuna?|ninguna?|не|нет"
# These label words are complete answers, regardless of the next word.
_INTERJECTIONS = ("yes", "sí", "sì", "sim", "oui", "nein", "nee", "да", "evet")
# These label words also begin noun phrases, so one may start a truncated phrase if it ends the response directly after
# its pattern.
_DETERMINERS = {"no": r"\b(?:is|was|are|were)", "a": r"[\w,]"}
# These words start a new clause, so a label before one is an answer even without punctuation: "no it does not".
_CLAUSE_STARTS = (
    "because|since|as|although|though|given|based|due|by|rather|instead|here|holds|in this case"
    "|it|they|the|this|these|there|he|she|i|we"
    "|(?:explanation|reason|reasoning|confidence) ?:|porque|parce|car|weil|das|denn|perché|потому"
)


def normalize_text(text: pl.Expr) -> pl.Expr:
    """Lowercase `text` and apply NFKC, which converts full-width punctuation to ASCII."""
    return text.str.normalize("NFKC").str.to_lowercase()


def normalize_word(word: str) -> str:
    """Apply the normalization of `normalize_text` to `word`, and strip it."""
    return unicodedata.normalize("NFKC", word).lower().strip()


def build_label_pattern(prompt: Prompt) -> str:
    """Build a pattern for either label word of `prompt` in normalized text, allowing markup inside the word."""
    return f"(?:{'|'.join(_build_word_pattern(word) for word in _normalize_label_words(prompt).values())})"


def mark_labels(text: pl.Expr, is_truncated: pl.Expr, prompt: Prompt) -> pl.Expr:
    """Replace the label words in normalized `text` with markers. Append a newline if `is_truncated` is false."""
    words = _normalize_label_words(prompt)
    text = text + pl.when(~is_truncated).then(pl.lit("\n")).otherwise(pl.lit(""))
    text = discard_non_answers(text, build_label_pattern(prompt))
    text = _normalize_cues(text, prompt)
    text = _strip_markup(text)
    text = _mark_words(text, words)
    text = _discard_options(text)
    text = _apply_negation(text, words)
    text = _discard_hedges(text)
    return _discard_embedded_labels(text, words)


def _normalize_label_words(prompt: Prompt) -> dict[str, str]:
    words = {"YES": prompt.entailment_word, "NO": prompt.other_word}
    return {marker: re.sub(_MARKUP, " ", normalize_word(word)).strip() for marker, word in words.items()}


def _build_word_pattern(word: str) -> str:
    return r"[\W_]+".join(map(pl.escape_regex, word.split()))


def _normalize_cues(text: pl.Expr, prompt: Prompt) -> pl.Expr:
    """Replace boxes, answer tags, JSON fields, the end of thinking and the layout's final cue with "answer:" cues."""
    label = build_label_pattern(prompt)
    answer_tags = r"\\(?:boxed|fbox)|<(?:final_)?(?:answer|label|verdict)>|<\|begin_of_box\|>"
    cues = [r"(?:答案|结论|結論|答え)[是为為は:]"]
    last_line = normalize_word(re.split(PLACEHOLDER, prompt.layout)[-1]).rpartition("\n")[2]
    if re.search(r"\w", last_line) and not re.search(_EXPLANATION_CUE, last_line):
        cues.append(r"\b{start-half}" + r"[* ]*".join(map(pl.escape_regex, re.findall(r"\w+|\S", last_line))))
    return (
        text.str.replace_all(answer_tags, ", answer: ")
        .str.replace_all("|".join(cues), " answer: ")
        .str.replace_all("\f", "\nanswer: ", literal=True)
        # A field name is kept, because it identifies answers to other questions. Most HTML tags have shorter names.
        .str.replace_all(rf"""["']([\w -]+)["']\s*:\s*["']({label})["']""", "\n$1 answer: $2,")
        .str.replace_all(rf"<([a-z_]{{5,}})>\s*({label})\s*</", "\n$1 answer: $2</")
        .str.replace_all(rf'\bthe ["“]({label})["”] (?:relation|label|category)\w*', "$1")
    )


def _strip_markup(text: pl.Expr) -> pl.Expr:
    """Remove Markdown, HTML, LaTeX and quotes from `text`, and expand contractions."""
    return (
        text.str.replace_all(r"n['’]t\b", " not")
        .str.replace_all(r"['’]s\b", " is")
        .str.replace_all(r"</[a-z_]+>|<br ?/?>|```[a-z]*\n", "\n")
        .str.replace_all("}", ",", literal=True)
        .str.replace_all(rf"(?:<\|?[a-z_]+\|?>|\\[a-z]*|{_MARKUP})+", " ")
    )


def _mark_words(text: pl.Expr, words: dict[str, str]) -> pl.Expr:
    """Replace each of `words` with its marker, the longer first because it may contain the other."""
    for marker, word in sorted(words.items(), key=lambda item: -len(item[1])):
        # Chinese, Japanese and Korean attach a particle to a one-word answer.
        text = text.str.replace_all(rf"\b{pl.escape_regex(word)}(?:的|です|입니다)?\b", marker)
    return text


def _discard_options(text: pl.Expr) -> pl.Expr:
    """Discard labels that are listed as options, as in "yes or no", "yes/no" and "a) yes b) no"."""
    alternatives = rf"{LABEL}[ ,)]*(?:\b(?:{_OR})\b|[/|])[ .(]*(?:(?:[a-z]+ )?[a-z]+ ?: )?{LABEL}"
    conjunction = rf"(?m:{LABEL} and {LABEL} ?(?:[^\w ]|$))"
    partial_alternatives = rf"{LABEL}[ ,]*(?:or\b|/)|\b(?:between|n?either|n?or|whether) {LABEL}"
    separator = r"(?:\W|\b(?:\d+|[a-d]|options?)\b)*"
    labels_only = rf"^{separator}(?:YES{separator}NO|NO{separator}YES)(?:{separator}{LABEL})*{separator}$"
    item = r" ?(?:[-•]|\(?\w[.)]) ?"
    label_list = rf"(?m:^{item}(?:YES\W?\n{item}NO|NO\W?\n{item}YES)\W?$)"
    return text.str.replace(labels_only, "").str.replace_all(
        f"{alternatives}|{conjunction}|{partial_alternatives}|{label_list}", _DISCARDED
    )


def _apply_negation(text: pl.Expr, words: dict[str, str]) -> pl.Expr:
    """Invert a negated label, as in "not entailment" and "Entailment: no"."""
    # In "not contradiction but entailment" the label is outside the scope of the negation.
    text = text.str.replace_all(r"\b(?:not(?: \w+){1,3} ?,? but|no doubt) ", "; ")
    text = text.str.replace_all(r"\b(?:so|therefore|thus|hence|(?:this|that|which) means(?: that)?)\b", "; so")
    text = text.str.replace_all(r"\bbut\b|, and\b", ";")
    if set(words.values()) & set(_INTERJECTIONS):
        # "The answer is not yes" rejects one label without stating the other.
        text = text.str.replace_all(rf"\b(?:is|be) not {LABEL}", _DISCARDED)
        return text.str.replace_all(r"\bnot NO", "YES").str.replace_all(r"\bnot YES", "NO")
    return (
        text.str.replace_all(rf"\bnon{pl.escape_regex(words['YES'])}\b", "NO")
        .str.replace_all(r"YES ?[:?] ?(?:NO|no|false|none) ?(?:[.,;!\n]|$)", "answer: NO.")
        .str.replace_all(r"\bnot(?: an?)? NO", "YES")
        .str.replace_all(rf"\b(?:{_NEGATION})(?:(?: [^\WA-Z]+){{1,4}} |[\s-]+)YES", "NO")
    )


def _discard_hedges(text: pl.Expr) -> pl.Expr:
    """Discard a label in a question, a conditional or an attributed claim ("one might say yes")."""
    hedge = (
        r"\b(?:if|unless|otherwise|means|at first|initially|tempt[a-z]+|(?:wrong|incorrect) (?:answer|to)"
        r"|(?:unclear|sure) whether"
        r"|(?:might|may|could|not|cannot) (?:say|think|argue|answer|assume|believe|conclude))\b"
    )
    return text.str.replace_all(
        rf"{hedge}(?:[^.;:!?\nA-Z]*|:? ){LABEL}|{LABEL} ?(?:\?|(?:if|when|only if|means)\b)", _DISCARDED
    )


def _discard_embedded_labels(text: pl.Expr, words: dict[str, str]) -> pl.Expr:
    """Discard a label that is part of a phrase, as in "no compassion", or of a number."""
    text = (
        text.str.replace_all(rf"({LABEL}) is (?:the|my) (?:[a-z]+ )?(?:answer|label)", "answer: $1.")
        .str.replace_all(rf"({LABEL})(?: {LABEL})+", "$1")
        .str.replace_all(rf"({LABEL}) ({_CLAUSE_STARTS})(\W|$)", "$1, $2$3")
    )
    for marker, word in words.items():
        if word in _INTERJECTIONS:
            text = text.str.replace_all(rf"{marker} \b", f"{marker}, ")
        elif word in _DETERMINERS:
            text = text.str.replace(rf"\b(?:(?:answer|label) (?:is|would be)|option) {marker}$", "$0.")
            text = text.str.replace(rf"(?:{_DETERMINERS[word]}) {marker}$", "")
        elif word.isdigit():
            list_number = rf"|(?m:^ ?{marker}[.)] \w)" if word == "1" else ""
            text = text.str.replace_all(rf"{marker}[.,]\d|\d[.,]{marker}|{marker}[.,]{LABEL}{list_number}", _DISCARDED)
        else:
            text = text.str.replace_all(rf"\b(an?|is|of) {marker} (?:relation(?:ship)?|between)\b", f"$1 {marker},")
    return text.str.replace_all(rf"{LABEL}[ -]\b", f"{_DISCARDED} ")
