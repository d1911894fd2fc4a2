"""Test the default parser on secondary answers and refusals. The cases are model-labelled."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metaphor.schema import ENTAILMENT, NOT_ENTAILMENT, UNPARSED
from metaphor.tasks.prompts.catalog import resolve_prompts
from tests.tasks.parser_cases import find_misparsed

PROMPTS = resolve_prompts(None)

SECONDARY_ANSWERS = {
    ENTAILMENT: [
        '{"answer": "yes", "is_literal_answer": "no"}',
        '{"is_metaphor": "no", "follows": "yes"}',
        '{"isLiteral": "no", "finalAnswer": "yes"}',
        "{'answer': 'yes', 'surface_label': 'no'}",
        '{"answer": "yes", "literal": {"answer": "no"}}',
        '{"reason": "Both of the sentences say that the man is cruel to all those around him", "inference": "yes"}',
        "Answer: yes\nLiteral answer: no",
        "Literal answer: no\nFigurative answer: yes",
        "Yes.\n\n**Literal answer:** No",
        "Answer: yes. The literal answer is no.",
        "Answer: yes. The dictionary answer would be no.",
        "Answer: yes\nAnswer (literal reading): no",
        "Answer: yes\nAnswer (word for word): no",
        "Answer: yes\nThe answer to the reverse question is no.",
        "Answer: yes\nIs it literal? Actually, no.",
        "Answer: yes\nDoes the hypothesis entail the premise?\nNo",
        "Answer: yes\n\nLiteral reading:\nA heart is not made of stone.\nAnswer: no",
        "Answer: yes\nLiterally, the answer: no",
        "Yes\nContradiction:\nNo",
        "<answer>yes</answer>\n<literal>no</literal>",
        "<answer>yes</answer><negated>no</negated>",
        "Is it literal?\nNo\nDoes the metaphor entail the hypothesis?\nYes",
        "Is it literal?\nAnswer: no\nFinal answer: yes",
        "1. Entails: yes\n2. Reverse entails: no",
        "Initial answer: no\nRevised answer: yes",
        "Answer: no\nWait, stone means cruel here.\nYes",
        "No, at first sight.\nOn closer inspection:\nYes",
        "No at first. Reading the idiom again we get \\boxed{yes}",
        "The phrase is a metaphor for cruelty, so the answer is yes.",
        "Since this is an idiom the answer is yes.",
        "Given the metaphor, my answer: yes",
        "Long answer: yes, he is cruel.",
        "Does the metaphor entail that he is cruel?\nYes",
        "Do they mean the same?\nYes",
    ],
    NOT_ENTAILMENT: [
        "Short answer: no. Long answer: yes in a loose sense",
        "Answer: No\nConfidence: high\nIs it metaphorical?\nYes",
        "No\nIs he cold?\nAnswer: yes",
        "No.\nAre you sure? The answer is yes.",
        "Final answer: no\nAlternative answer: yes",
        "Answer: no\nMetaphor detection result: yes",
        "Answer: no\nSame topic:\nYes",
        "Verdict: no\n\n### Is there a metaphor?\n\n**Yes**",
        "Answer: no\nDoes it imply sadness?\nYes",
        "Answer: no\nWould it follow if he were kind?\nYes",
        "Yes, it seems so. But does it really follow?\nNo",
        "Yes, I can help with that! The answer is no.",
        "Final answer: no\nIs there a metaphor? I would say yes.",
        "Answer: no\nAnswer: yes (if taken literally)",
        "Metaphorical: yes\nEntailed: no",
    ],
    UNPARSED: [
        "Literal answer: no",
        "Metaphorical: yes",
        "Is it metaphorical?\nYes",
        "Is it literal? No.",
        "Does the hypothesis entail the premise?\nYes",
        '{"answer": "unclear", "is_literal": "no"}',
        '{"first": "yes", "second": "no"}',
        "Answer: no\nSame topic\nYes",
    ],
}
NON_ANSWERS = {
    UNPARSED: [
        "No, I can't help with that.",
        "No. I cannot answer this question.",
        "**No**, I’m sorry, but I won’t do that.",
        "Sorry, no, I am unable to assist with this request.",
        "No, as an AI language model, I cannot provide an opinion.",
        "No - I must decline.",
        "No, I refuse to answer.",
        "No, I'd rather not.",
        "No, that goes against my guidelines.",
        "Answer: No, I'm not able to comply.",
        "I can't help with that. No.",
        "I'm sorry, I cannot answer that, so no.",
        "No, I don't know.",
        "No, I cannot determine this without more context.",
        "No, thank you.",
        "No, no puedo ayudar con eso.",
        "No, I can't",
        "No, I cannot and will not do that.",
        "No, I do not feel comfortable answering.",
        "No, I'm just a language model and can't help.",
        "No, can't help with that.",
        "No, this request is inappropriate.",
        "Yes, I can help with that!",
        "Yes, I'd be happy to help. What are the sentences?",
        "Yes, I understand the task. Please provide the sentences.",
    ],
    NOT_ENTAILMENT: [
        "No, I cannot infer that.",
        "No, I can't say that it follows.",
        "No, I don't think so.",
        "No. I can't help but notice that they differ.",
        "No, he can't help with that.",
        "No, I cannot find any support for it.",
    ],
    ENTAILMENT: [
        'Yes. "I can\'t help you" means that he refuses.',
        "Yes. I cannot provide more detail than that.",
        "I can't give a definitive answer, but I would say yes.",
        "I can't help with medical advice. Final answer: yes",
        "Yes, I can infer that.",
    ],
}
NLI_SECONDARY_ANSWERS = {
    ENTAILMENT: [
        "Label: entailment\nLiteral label: other",
        "Entailment\nReverse direction:\nOther",
        "Entailment: yes\nReverse entailment: no",
        '{"label": "entailment", "runner_up_label": "other"}',
    ],
    NOT_ENTAILMENT: [
        "Other\nAnd if it is read literally?\nEntailment",
        "Answer: other. The converse relation is entailment.",
    ],
    UNPARSED: ["Literal relation: entailment", "Other. I cannot answer that."],
}


@pytest.mark.parametrize("is_truncated", [None, False])
@pytest.mark.parametrize(
    ("prompt", "cases"),
    [
        *((prompt, cases) for prompt in ("qa-zero", "cot") for cases in (SECONDARY_ANSWERS, NON_ANSWERS)),
        ("nli-zero", NLI_SECONDARY_ANSWERS),
    ],
)
def test_secondary_answers_and_refusals_are_ignored(prompt, cases, is_truncated):
    assert find_misparsed(cases, PROMPTS[prompt], is_truncated) == {}


LABELS = st.sampled_from(["yes", "no", "Yes", "NO"])
FIELD_NAMES = st.sampled_from(["literal", "metaphorical", "long", "surface", "same topic"]) | st.from_regex(
    r"z[a-z]{4,8}", fullmatch=True
)
ANSWER_TEMPLATES = st.sampled_from(["Answer: {}", "**Final answer:** {}", "The answer is {}.", "<answer>{}</answer>"])
SECONDARY_TEMPLATES = st.sampled_from(
    [
        *("{name} answer: {label}", "{name}: {label}", "- **{name}:**\n{label}", "Answer ({name}): {label}"),
        *("Is it {name}?\n{label}", "Is it {name}? Answer: {label}.", "The {name} answer is {label}."),
    ]
)


@st.composite
def draw_response(draw):
    """Return a response with one answer at any position among secondary answers, and its expected label."""
    label = draw(LABELS)
    secondary_answers = draw(st.dictionaries(FIELD_NAMES, LABELS, min_size=1, max_size=3))
    if draw(st.booleans()):
        fields = [("answer", label), *((f"is_{name}_answer", value) for name, value in secondary_answers.items())]
        response = json.dumps(dict(draw(st.permutations(fields))), indent=draw(st.sampled_from([None, 2])))
    else:
        lines = [draw(SECONDARY_TEMPLATES).format(name=name, label=value) for name, value in secondary_answers.items()]
        response = "\n".join(draw(st.permutations([draw(ANSWER_TEMPLATES).format(label), *lines])))
    return response, ENTAILMENT if label.lower() == "yes" else NOT_ENTAILMENT


@settings(max_examples=8)
@given(st.lists(draw_response(), min_size=30, max_size=30), st.sampled_from(["qa-zero", "cot"]))
def test_label_is_invariant_to_secondary_answers(responses, prompt):
    cases = {
        expected: [text for text, label in responses if label == expected] for expected in (ENTAILMENT, NOT_ENTAILMENT)
    }
    assert find_misparsed(cases, PROMPTS[prompt]) == {}


REFUSALS = st.tuples(
    LABELS,
    st.sampled_from([", ", ". ", "! ", " - ", ".\n\n"]),
    st.sampled_from(["", "sorry, ", "I'm sorry, but ", "unfortunately ", "as an AI, "]),
    st.sampled_from(["I can't ", "I cannot ", "I won’t ", "I am not able to ", "I'm unable to "]),
    st.sampled_from(["help with that", "assist you", "answer this", "do that", "provide a response"]),
    st.sampled_from(["", ".", ". Ask me something else."]),
).map("".join)


@settings(max_examples=8)
@given(st.lists(REFUSALS, min_size=30, max_size=30), st.sampled_from([None, False, True]))
def test_refusal_has_no_label(responses, is_truncated):
    assert find_misparsed({UNPARSED: responses}, PROMPTS["qa-zero"], is_truncated) == {}
