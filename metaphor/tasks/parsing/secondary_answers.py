"""Separate the answer to the prompt from a response's answers to other questions, as in "Literal answer: no".

A label belongs to the field name or the question directly before it, which is of one of three kinds:

- The task's question, such as "Final answer:" or "Does it follow?". The label is kept.
- Another topic, such as "Metaphorical:" or "Is it literal?". The label is discarded.
- Anything else, such as "Long answer:". The label is secondary: it counts only if the response has no other answer.
"""

import polars as pl

from metaphor.tasks.parsing.mentions import LABEL
from metaphor.tasks.parsing.rules import ANSWER_NOUN, COPULA, FILLER, REVISION

# Polars has no lookbehind, so a marker before a classified label keeps the later patterns from matching it.
_PRIMARY, _SECONDARY = "P", "Q"

_OTHER_TOPIC = (
    "literal|metaph|metáf|métaph|idiom|simile|sarcas|irony|ironic|confiden|certain|you sure|ambigu|contradict|neutral"
    "|grammat|offensive|revers|convers|opposite|vice versa|other (?:way|direction)|backward|alternat|counter|wrong"
    "|incorrect|naive|previous|initial|earlier|wörtlich|(?:is|it) ?figurativ|figurative language"
)
_QUALIFIER = (
    "the|my|our|your|a|final|short|brief|quick|simple|direct|one[ -]word|correct|right|true|real|actual|best|overall"
    "|definitive|predicted|most|likely|so|in|here is|strong|nli|textual|_|la|el|die|meine|mi|ma|finale?|correcta"
)
_TASK_VERB = "entail(?:s|ed|ment)?|follows?|impl(?:y|ies|ied|ica)|inferred"
_TASK_OBJECT = "the|from|by|it|one|hypothesis|premise|sentence|statement|first|second|then|here|[12_]"

_START = r"(?:^|[.,;!?\n])[^\w\n]*(?:\d[.)] )?"
_SEPARATOR = r" ?(?:[:=—–→|]|- )"
_PHRASE = r"[^.,;:!?\nA-Z]"
_SENTENCE = r"[^.!?\nA-Z]"
_CUE = rf"(?:{ANSWER_NOUN}|a)\b(?: (?:{COPULA})\b)?"
# Matches the text between a question or a field name and its label.
_LINK = rf"\W*(?:(?:so\W+)?(?:(?:the )?(?:{_CUE}\W*)+|i (?:would |d )?(?:say|think|believe)))?{FILLER}"


def classify_labels(text: pl.Expr) -> pl.Expr:
    """Discard the labels that answer another topic, and mark the secondary ones. `text` is from `mark_labels`."""
    text = _mark_later_sections(text)
    text = text.str.replace_all(rf"\b{LABEL}([ ,(]+(?:(?:if|when) )?(?:read |taken )?literally ?[).\n])", "_$1")
    text = _classify_task_questions(text)
    text = _discard_other_topics(text)
    text = _mark_labels_after(
        text, rf"\?{_LINK}", _SECONDARY
    )  # Even a plain "Answer:" belongs to a question directly before it.
    text = _mark_task_fields(text)
    return _mark_other_fields(text).str.replace_all(_PRIMARY + f"({LABEL})", "$1")


def select_primary_labels(text: pl.Expr) -> pl.Expr:
    """Return the output of `classify_labels` without its secondary labels."""
    return text.str.replace_all(_SECONDARY + LABEL, "_")


def select_secondary_labels(text: pl.Expr) -> pl.Expr:
    """Return the output of `classify_labels` with its secondary labels, or null if it has none or they disagree."""
    is_unanimous = text.str.contains(f"{_SECONDARY}YES") != text.str.contains(f"{_SECONDARY}NO")
    return pl.when(is_unanimous).then(text.str.replace_all(f"{_SECONDARY}({LABEL})", "$1"))


def _mark_labels_after(text: pl.Expr, context: str, marker: str) -> pl.Expr:
    return text.str.replace_all(rf"({context})\b({LABEL})", f"${{1}}{marker}${{2}}")


def _discard_labels_after(text: pl.Expr, context: str) -> pl.Expr:
    return text.str.replace_all(rf"({context})\b{LABEL}", "${1}_")


def _mark_later_sections(text: pl.Expr) -> pl.Expr:
    """Mark the "Answer:" of a section on another reading or question, if it follows an earlier answer."""
    title = rf"\n{_PHRASE}*(?:literal|revers|convers|alternat|bonus|follow.?up|additional){_PHRASE}*[:\n]"
    return _mark_labels_after(text, rf"answer ?:\W*{LABEL}[^A-Z]*{title}(?:[^A-Z]*[.?\n])?\W*answer ?:\W*", _SECONDARY)


def _classify_task_questions(text: pl.Expr) -> pl.Expr:
    """Classify the answers to questions about entailment, which may be the task's, its converse or a variation."""
    converse = rf"(?:hypothesis|second)(?: [a-z]+)? (?:entail|imply) {_SENTENCE}*"
    converse += rf"|(?:premise|first)(?: [a-z]+)? (?:follow|be inferred) {_SENTENCE}*"
    text = _discard_labels_after(text, rf"(?:{converse}|(?:literally|revers|convers){_SENTENCE}*)\?{_LINK}")
    text = _mark_labels_after(text, rf"\bif\b{_SENTENCE}*\?{_LINK}", _SECONDARY)
    text = _mark_labels_after(text, rf"\b(?:{_TASK_VERB})(?: (?:{_TASK_OBJECT}))* ?\?{_LINK}", _PRIMARY)
    return _mark_labels_after(text, rf"\b(?:{_TASK_VERB})\b{_SENTENCE}*\?{_LINK}", _SECONDARY)


def _discard_other_topics(text: pl.Expr) -> pl.Expr:
    topic = f"(?:{_OTHER_TOPIC})"
    question = rf"{topic}{_SENTENCE}*\?{_LINK}"
    # A field name is short, unlike a sentence that mentions the topic and ends in a colon.
    field = rf"{_START}(?:[a-z]+[ (-]+){{0,3}}[a-z]*{topic}[a-z]*(?:[ -][a-z]+){{0,2}}[ )]*{_SEPARATOR}{_LINK}"
    statement = rf"{topic}[a-z]* {_CUE}{FILLER}|\b(?:{ANSWER_NOUN}) to {_PHRASE}*{topic}{_PHRASE}* (?:{COPULA}){FILLER}"
    return _discard_labels_after(text, rf"{question}|{field}|{statement}|{_START}literally, (?:the )?{_CUE}{FILLER}")


def _mark_task_fields(text: pl.Expr) -> pl.Expr:
    name = rf"(?:(?:{_QUALIFIER}|{ANSWER_NOUN}|{_TASK_VERB}) +)*(?:{ANSWER_NOUN})(?: finale?)?"
    heading = rf"{_START}{name}(?: to (?:the|this|your) question)?(?: (?:{COPULA})\b|{_SEPARATOR}|\n)"
    revision = rf"(?:\bfinal answer|{REVISION}){_PHRASE}*"
    return _mark_labels_after(text, rf"(?:{heading}|{revision}){_LINK}", _PRIMARY)


def _mark_other_fields(text: pl.Expr) -> pl.Expr:
    field = rf"{_START}(?:[a-z]+[ -]){{0,3}}[a-z]+ ?:"
    qualified = rf"[a-z] +(?:{ANSWER_NOUN})(?:{_SEPARATOR}|\n)|\b(?:{ANSWER_NOUN}) ?\({_PHRASE}*\){_SEPARATOR}"
    statement = rf"{_START}the (?:[a-z]+ (?:{ANSWER_NOUN})|answer (?:to|for|under) {_PHRASE}*) (?:{COPULA})\b"
    return _mark_labels_after(text, rf"(?:{field}|{qualified}|{statement}){FILLER}", _SECONDARY)
