"""Select one of the labels that `mentions.py` marked in a response. These are the default parser's rules."""

import polars as pl

from metaphor.tasks.parsing.mentions import LABEL

_MAX_SHORT_WORD_COUNT = 12
# A truncated response counts as short only if `max_tokens` was too small for an explanation.
_MAX_TRUNCATED_WORD_COUNT = 6

ANSWER_NOUN = (
    "answer|conclusion|verdict|label|result|decision|prediction|output|response|classification|judge?ment|choice"
    "|relation(?:ship)?|entail(?:ment|ed|s)|respuesta|conclusión|réponse|antwort|fazit|ergebnis|risposta|resposta"
    "|antwoord|odpowiedź|cevap|erantzuna|ответ|вывод|відповідь|答案|回答|结论|結論|答え|정답|답변|답|उत्तर|الإجابة|الجواب"
)
COPULA = "is|(?:would|should|must|will|has to) be|remains|es|est|ist|lautet|è|é"
_MODIFIER = r"(?:an?|one of|(?:case|example) of|clear|definite|resounding|simple|firm|textual|logical|option)"
FILLER = rf"(?:\W|\b(?:[a-z]+ly|so|still|then|also|indeed|(?:it|this|there) is|{_MODIFIER})\b)*"
_HEADING = rf"\b(?:{ANSWER_NOUN})(?: ?\([^()\nA-Z]*\))? ?(?:[:=\n—–→]|- )|\bfinal answer(?: (?:{COPULA})\b)?"
_CONCLUSION_CUES = (
    rf"\b(?:answer|conclusion|verdict|label|relation(?:ship)?)\b[^.;:!?\nA-Z]* (?:{COPULA})\b",
    rf"\b(?:{ANSWER_NOUN})(?: \w+)?[ ;]*(?:so )?\b(?:{COPULA})\b",
    # The sentences that are quoted after "between" contain periods.
    rf"\brelation(?:ship)? between\b[^\nA-Z]* (?:{COPULA})\b",
    r"\b(?:i|we)(?: would| will| d| ll)? (?:say|answer|choose|conclude|go with)\b",
    r"\b(?:classif|label|categori[sz])[a-z]*(?: it| this)? as\b",
)
_CONNECTIVE = r"\b(?:so|overall|in (?:conclusion|short|summary)|actually|wait|i mean|on second thoughts?|correction)\b"
# These words signal that the response revises its answer.
REVISION = (
    r"\b(?:actually|wait|i mean|however|correct(?:ion|ed)|revis|updat|reconsider|rethink|reflection|second thought"
    r"|closer|after all|mistake|i was wrong)"
)
_STATING_VERB = (
    rf"\b(?:{COPULA}|are|does|do|say|think|believe|guess|answer|shows?|indicates?|suggests?|impl(?:y|ies)"
    r"|que|denke|sage)\b"
)


def select_label(text: pl.Expr, is_truncated: pl.Expr) -> pl.Expr:
    """Apply the first rule that matches `text`: true is entailment, false the other label, and null no answer."""
    last_line = _extract_last_line_label(text, is_truncated)
    match = pl.coalesce(
        last_line,
        _extract_cued_label(text, is_truncated),
        _extract_leading_label(text),
        _extract_inline_cued_label(text),
        _extract_short_response_label(text, is_truncated),
        _extract_last_sentence_label(text, is_truncated),
    )
    return pl.when(last_line.is_null() | ~_has_conflicting_last_label(text)).then(
        match.str.contains("YES", literal=True)
    )


def _has_conflicting_last_label(text: pl.Expr) -> pl.Expr:
    """Return whether the last label is the opposite of an explicit answer before it, with no word of revision."""
    text = text.str.replace_all(rf"{REVISION}|;|\b(?:{ANSWER_NOUN}|so)\W*\n\W*({LABEL}\W*$)", "R $1")
    return text.str.contains(
        "|".join(
            rf"(?:(?:{_HEADING}){FILLER}{first}|^\W*{first} ?[.\n])[^A-Z]*{last}\W*$"
            for first, last in (("YES", "NO"), ("NO", "YES"))
        )
    )


def _extract_last_line_label(text: pl.Expr, is_truncated: pl.Expr) -> pl.Expr:
    """Extract a label that is alone on the last line, unless it may be the start of a truncated sentence."""
    ends_mid_sentence = is_truncated.fill_null(False) & text.str.contains(r"[\w,] ?$")
    return pl.when(~ends_mid_sentence).then(text.str.extract(rf"\n[^\w\n]*{LABEL}\W*$", 0))


def _extract_cued_label(text: pl.Expr, is_truncated: pl.Expr) -> pl.Expr:
    """Extract the last label after a heading such as "Answer:", after a clause-initial cue, or in "So, yes"."""
    prefix = rf"(?:^|[.;!?\n])\W*(?:(?:{_CONNECTIVE}|however|on reflection)\W+)*(?:(?:the|my|our) (?:\w+ )?)?"
    cue_pattern = rf"(?:{_HEADING}|{prefix}(?:{'|'.join(_CONCLUSION_CUES)})){FILLER}{LABEL}"
    conclusion_pattern = rf"{_CONNECTIVE}(?:[ .,:—–-]*(?:(?:it|this) is (?:an? )?)?{LABEL} ?[.!\n]|, YES$)"
    # A truncated explanation may contain the answer to an intermediate question.
    without_intermediate_answers = text.str.replace_all(rf"\? ?answer ?: ?{LABEL}\W+(\w+\W+\w+\W+\w)", "? $1")
    text = pl.when(is_truncated.fill_null(False)).then(without_intermediate_answers).otherwise(text)
    return text.str.extract_all(f"{cue_pattern}|{conclusion_pattern}").list.last()


def _extract_inline_cued_label(text: pl.Expr) -> pl.Expr:
    """Extract the last label after a cue inside a sentence. Such a cue may be part of the explanation."""
    return text.str.extract_all(rf"(?:{'|'.join(_CONCLUSION_CUES)}){FILLER}{LABEL}").list.last()


def _extract_leading_label(text: pl.Expr) -> pl.Expr:
    """Extract a label at the start of `text`, as in "No, they differ" or "(b) Well, no"."""
    prefix = r"[a-d1-4] ?[.):]|well|hmm+|ok(?:ay)?|sure|so|this is|[a-z]+ly"
    return text.str.extract(rf"^\W*(?:(?:{prefix})\W+)?(?:{_MODIFIER} )*{LABEL}", 0)


def _extract_short_response_label(text: pl.Expr, is_truncated: pl.Expr) -> pl.Expr:
    """Extract the only label of a short response, if it is a clause or is asserted, as in "It is entailment"."""
    is_incomplete = is_truncated.fill_null(text.str.contains(r"[\w,] ?$"))
    max_word_count = pl.when(is_incomplete).then(_MAX_TRUNCATED_WORD_COUNT).otherwise(_MAX_SHORT_WORD_COUNT)
    is_short = text.str.count_matches(r"\w+") <= max_word_count
    has_both_labels = text.str.contains("YES", literal=True) & text.str.contains("NO", literal=True)
    # In "Is it literal? No. It means ..." the label answers an intermediate question.
    clause = rf"(?:[^\w :?]|^\W*\w+(?: \w+)? ?:) ?{LABEL}|\? ?{LABEL}\W*$"
    statement = text.str.extract(rf"{_STATING_VERB}{FILLER}{LABEL}|{clause}", 0)
    ends_mid_sentence = is_incomplete & text.str.contains(r"\w \w+ \w+[,;] NO$")
    return pl.when(is_short & ~has_both_labels & ~ends_mid_sentence).then(statement)


def _extract_last_sentence_label(text: pl.Expr, is_truncated: pl.Expr) -> pl.Expr:
    """Extract a label that starts the last sentence of a complete response, as in "So yes, it follows"."""
    sentence = rf"[.!\n][ ;]*(?:{_CONNECTIVE}[ ,]*)?(?:this is (?:an? )?)?{LABEL}(?: ?,[^.!?\nA-Z]*)? ?[.!]\W*$"
    # A label that follows a question answers that question, which is rarely the one in the prompt.
    return pl.when(~is_truncated.fill_null(False)).then(text.str.replace_all(r"\?\s+", "? ").str.extract(sentence, 0))
