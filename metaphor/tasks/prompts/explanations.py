"""Detect a prompt that requests an explanation, which needs a larger `max_tokens` than a label."""

import re

from metaphor.models.definitions import PLACEHOLDER, Prompt

_EXPLANATION_REQUEST = (
    r"\b(?:explain|explanations?|justify|justification|rationale|step[ -]by[ -]step|think (?:aloud|it through)"
    r"|(?:your|the) reasoning|(?:give|state|provide|write) (?:\w+ ){0,2}reason(?:s|ing)?|reasoning(?= ?:)"
    r"|expl[ií](?:ca(?:ción|ção|tion)?|que[sz]?)|razona(?:miento)?|justifi(?:ca|que|ez?)|paso a paso|étape par étape"
    r"|erklär(?:en?|ung)|begründ(?:en?|ung)|schritt für schritt|spiega(?:zione)?|объясни(?:те)?)\b|解释|説明|설명"
)
_NEGATION = r"(?:\b(?:not|never|without|avoid|omit|skip|sin|sans|ohne|keine?|senza|sem|não|без|не)|n['’]t)\b"
# "No" is also a label, so it negates only the phrase directly after it.
_NEGATED_REQUEST = (
    rf"{_NEGATION}(?:,? \w+){{0,5}}? (?:{_EXPLANATION_REQUEST})"
    rf"|(?<!\bor )\b(?:no|non) (?:need \w+ |\w+ or |further |other )?(?:{_EXPLANATION_REQUEST})"
    rf"|(?:{_EXPLANATION_REQUEST}) (?:nicht|pas|is not|are not)\b|(?:不要|不用|无需|不)解释"
)


def is_explanation_prompt(prompt: Prompt) -> bool:
    """Return whether `prompt` requests an explanation, ignoring the text of its few-shot examples."""
    pair_pattern = ".+".join(map(re.escape, re.split(PLACEHOLDER, prompt.layout.rstrip(" "))[::2]))
    example_pattern = rf"(?m)^{pair_pattern} (?:{re.escape(prompt.entailment_word)}|{re.escape(prompt.other_word)})$"
    instruction = re.sub(example_pattern, "", prompt.instruction)
    return bool(
        re.search(_EXPLANATION_REQUEST, re.sub(_NEGATED_REQUEST, "", f"{instruction}\n{prompt.layout}".lower()))
    )
