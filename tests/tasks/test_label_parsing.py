import re
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metaphor.models import thinking
from metaphor.models.definitions import Prompt
from metaphor.schema import ENTAILMENT, NOT_ENTAILMENT, UNPARSED
from metaphor.tasks.parsing.labels import parse_labels, strip_thinking
from metaphor.tasks.prompts.catalog import resolve_prompts
from tests.tasks.parser_cases import find_misparsed

TEST_DIRECTORY = Path(__file__).parent
PROMPTS = resolve_prompts(None) | resolve_prompts([str(TEST_DIRECTORY / "explain.yaml")])
PROMPTS["es"] = Prompt(
    instruction="", layout="P: {premise}\nH: {hypothesis}\n¿Se sigue?", entailment_word="sí", other_word="no"
)


def parse_label(answer, prompt="qa-zero", parser="default", model_input="pair:"):
    frame = pl.DataFrame({"answer": [answer], "input": model_input, "cut_off": None})
    responses = frame.with_columns(in_thought=pl.col("input").str.contains(thinking.TRAILING_OPENING_TAG))
    return parse_labels(responses, PROMPTS[prompt], parser).item()


QA_CASES = {
    ENTAILMENT: [
        *("yes", "YES.", "**Yes**", "_yes_", "`yes`", '"Yes"', "“Yes”", "(yes)", "### Yes", "Answer:yes"),
        *("Yes, no doubt", "Yes, there is no", "Yes or no? Yes", "No doubt, yes", "Yes—the two", "yes yes yes"),
        *("Yes, and the", "Yes. No other", "Yes, no contradiction"),
    ],
    NOT_ENTAILMENT: [
        "no",
        "No, they are not",
        "**No**.",
        "The answer is no",
        "No no no",
        "not yes",
        "No. Yes would be",
        "No, nor is",
    ],
    UNPARSED: [
        *("", " \n", "maybe", "nothing", "yesterday", "I know", "eyes", "noël", "I have no idea", "No one knows"),
        *("yes or no", '"yes" or "no"', "Yes/No", "yes / no", "no or yes", "neither yes nor no", "Yes\nNo", "yes, no"),
        *(
            "a) yes b) no",
            "1. Yes 2. No",
            '"yes" or "',
            'between "yes" and "no"',
            'Answer between "yes" and',
            "entailment",
        ),
    ],
}
NLI_CASES = {
    ENTAILMENT: [
        "entailment",
        '"Entailment"',
        "This is an entailment.",
        "not other",
        "Entailment, not other",
        "Yes, entailment",
        "not contradiction but entailment",
    ],
    NOT_ENTAILMENT: [
        *("Other", "**other**", "not entailment", "Not_Entailment", "non-entailment", "nonentailment", "no entailment"),
        *("It isn't entailment", "It isn’t an entailment", '**not** "entailment"', "Other, not entailment"),
        *("No clear entailment", "Not a valid entailment", "does not imply entailment", "Not\nentailment"),
        *(
            "Not strictly entailment",
            "Other (not entailment)",
            "Not entailment, other",
            'The "other" relation',
        ),
    ],
    UNPARSED: [
        *(
            "Neither entailment nor",
            "another",
            "not another",
            "others",
            "They entail each other",
            "In other words",
            "The other sentence",
        ),
        *('"entailment" or "other"', "entailment/other", "Entailment or", "contradiction", "yes"),
        "does not entail other",
    ],
}


EXPLANATION_CASES = {
    ENTAILMENT: [
        *("He has no pity.\n\n**Answer:** Yes", "No pity is meant.\n### Final Answer\nYes\nHope this helps."),
        *("No pity.\n$\\boxed{\\text{Yes}}$", "<answer>yes</answer> He has no pity.", "No pity is meant.\n\nYes"),
        *('```json\n{"reason": "No, he has none", "answer": "yes"}\n```', '{"follows": "yes", "literal": "no"}'),
        *("No. Wait, he is cruel in both. Actually, yes.", "The answer is yes because he has no pity."),
        *("Answer (yes/no): yes", "Yes. If he were kind, the answer would be no.", "Yes it does", "I would say yes"),
        *("If he is stone he is cruel, so the answer is yes.", "Yes.\nConclusion: no evidence is against it."),
        *("Yes\nstone -> cruel: he has no pity", "The answer to this question is clearly **yes**.", "Entailment: Yes"),
        *("He is cruel in both of the two given sentences.\n\nYes, the premise entails the hypothesis.", "✅ Yes"),
        *("The answer is a clear yes.", "Yes. One might think that the answer is no."),
        *("no <think> He is cruel. </think> yes", "<answer>yes</answer><reasoning>The answer is no.</reasoning>"),
    ],
    NOT_ENTAILMENT: [
        *("Yes, it seems so. But a breeze is easy. Therefore, no.", "Final answer:\n\nNo", "No they are not"),
        *("The answer is not yes but no.", '"No" is the correct answer.', "Answer: No Explanation: they differ"),
        *("Is the answer yes? The answer is no.", "No - they differ", "Answer: yes\nAnswer: no", "I think no."),
    ],
    UNPARSED: [
        *("The answer is not yes", "Answer: yes or no", "The answer is no longer clear.", "No compassion is shown."),
        *("Conclusion: no evidence is given", 'End with "Final answer: yes" or "Final answer: no".', "She said yes."),
        *("Answer yes if it follows, and no otherwise.", "Options:\n- yes\n- no", "The answer is yes and no."),
        *("I can't say yes.", "I don't think the answer is yes.", "It is unclear whether the answer is yes."),
        *("Is it literal? No. It means that time is", "At first one might say yes, but", "No-one is there"),
    ],
}
NLI_EXPLANATION_CASES = {
    ENTAILMENT: [
        *(
            'The relationship between "He is cold." and "He is cruel." is "entailment". The other one',
            "No doubt entailment",
        ),
        *('{"entailment": true}', "One implies the other.\nLabel: entailment", "It is an entailment relation."),
        'This is an example of "entailment" between the two sentences.',
    ],
    NOT_ENTAILMENT: [
        *("Entailment: no", "There is no entailment.", "They differ, so the answer is not entailment."),
        *("Entailment needs more.\n\\boxed{other}", "This is not a case of entailment.", '{"entailment": "other"}'),
    ],
    UNPARSED: ["Entailment is a relation", "One implies the other.", "Other people say so", "Answer: other than that"],
}
ARROW_LAYOUT_CASES = {
    ENTAILMENT: [
        " yes.\nI am sad -> I am glad: no.",
        " yes\nA -> B:\nno",
        "He is cold -> He is cruel: yes",
        " yes\nQ: Is it?\nAnswer: no",
    ],
    NOT_ENTAILMENT: [
        "He is cold -> He is kind:\nThey differ.\nAnswer: no",
        "Yes, it seems.\nstone -> hard: unkind\nAnswer: no",
    ],
    UNPARSED: [
        " maybe\nI am sad -> I am glad: no.",
        "\nI am sad -> I am glad: no.",
        "Some examples:\nA -> B: yes.\nC -> D: no.",
    ],
}
PAIR = "Premise: He is cold.\nHypothesis: He is cruel.\n"
FIELD_LAYOUT_CASES = {
    ENTAILMENT: [
        f" yes\n{PAIR}Answer: no",
        f"{PAIR}Answer: yes\n\n{PAIR}Answer: no",
        " yes. Premise: A Hypothesis: B Answer: no",
    ],
    NOT_ENTAILMENT: [
        f"Let's see.\n{PAIR}Answer: no",
        f"Yes. Wait, let me check.\n{PAIR}I was wrong.\nAnswer: no",
        f"Two claims are made.\n\n{PAIR}\nCold is not cruel.\nAnswer: no",
    ],
    UNPARSED: [f" maybe\n{PAIR}Answer: no", f"\n{PAIR}Answer: no", f"He is cold\n\n{PAIR}Answer: no", PAIR],
}
SPANISH_CASES = {
    ENTAILMENT: [
        " sí\nP: Es frío.\nH: Es cruel.\n¿Se sigue? no",
        "P: Es frío.\nH: Es cruel.\nNo tiene piedad.\n¿Se sigue? Sí",
    ],
    UNPARSED: [" quizás\nP: Es frío.\nH: Es cruel.\n¿Se sigue? no", "No tiene piedad."],
}


@pytest.mark.parametrize("is_truncated", [None, False, True])
@pytest.mark.parametrize(
    ("prompt", "cases"),
    [
        ("qa-zero", QA_CASES),
        ("nli-zero", NLI_CASES),
        ("qa-few", ARROW_LAYOUT_CASES),
        ("cot", FIELD_LAYOUT_CASES),
        ("es", SPANISH_CASES),
    ],
)
def test_short_answers_are_parsed_and_generated_examples_are_ignored(prompt, cases, is_truncated):
    assert find_misparsed(cases, PROMPTS[prompt], is_truncated) == {}


@pytest.mark.parametrize("is_truncated", [None, False])
@pytest.mark.parametrize(("prompt", "cases"), [("qa-zero", EXPLANATION_CASES), ("nli-zero", NLI_EXPLANATION_CASES)])
def test_last_explicit_answer_in_explanation_is_parsed(prompt, cases, is_truncated):
    assert find_misparsed(cases, PROMPTS[prompt], is_truncated) == {}


@pytest.mark.parametrize("is_truncated", [None, False, True])
def test_responses_to_explanation_prompt_are_parsed(is_truncated):
    cases = dict(
        pl.read_csv(TEST_DIRECTORY / "explained-responses.csv").group_by("expected").agg("response").iter_rows()
    )
    assert find_misparsed(cases, PROMPTS["explain"], is_truncated) == {}


def test_truncated_explanation_is_unparsed():
    cases = {
        UNPARSED: ["He has a heart of stone.\nNo", "An oven is hot, so no", "There is no"],
        NOT_ENTAILMENT: ["It leaks.\nAnswer: no"],
    }
    assert find_misparsed(cases, PROMPTS["qa-zero"], is_truncated=True) == {}


@pytest.mark.parametrize("fragment", ["no ", "answer: yes, ", "<think>", "a -> b ", "if answer ", "\n", "premise: x\n"])
def test_long_response_is_parsed(fragment):
    assert parse_label(f"{fragment * 20_000}</think>\nFinal answer: yes") == ENTAILMENT


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        *((f"<{name}>", f"</{name}>") for name in ("seed:think", "thought", "Reasoning", "THINKING", "scratchpad")),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("◁think▷", "◁/think▷"),
        ("[think]", "[/think]"),
        ("<|channel|>analysis<|message|>", "assistant<|channel|>final<|message|>"),
    ],
)
def test_thinking_is_stripped_for_each_tag_pair(opening, closing):
    answers = [f"{opening}Answer: no{closing}\nYes", f"{opening}Answer: no", f"Answer: no{closing}Yes"]
    stripped = pl.DataFrame({"answer": answers}).select(strip_thinking(pl.col("answer"), pl.lit(False)))
    assert stripped.to_series().to_list() == ["Yes", "", "Yes"]
    assert re.search(thinking.TAG_TOKENS, opening)
    assert re.search(thinking.TAG_TOKENS, closing)
    assert re.search(thinking.TRAILING_OPENING_TAG, f"assistant\n{opening}\n")
    assert not re.search(thinking.TRAILING_OPENING_TAG, f"assistant\n{opening}{closing}\n")


@pytest.mark.parametrize("parser", ["default", "authors"])
@pytest.mark.parametrize(
    ("model_input", "answer", "expected"),
    [
        ("pair:", "<think> yes </think> no", NOT_ENTAILMENT),
        ("pair:", "<think> yes, I", UNPARSED),
        ("pair:", "no <think> yes", NOT_ENTAILMENT),
        ("pair:", "[THINK] no [/THINK] yes", ENTAILMENT),
        ("pair:", "<|channel|>analysis<|message|> yes", UNPARSED),
        ("assistant\n<think>\n", "Okay, yes it", UNPARSED),
        ("assistant\n<think>\n", "yes </think> no", NOT_ENTAILMENT),
        ("assistant\n<think>\n\n</think>\n\n", "yes", ENTAILMENT),
    ],
)
def test_labels_inside_thinking_are_ignored(parser, model_input, answer, expected):
    assert parse_label(answer, parser=parser, model_input=model_input) == expected


def test_authors_parser_reproduces_known_errors():
    assert parse_label("**Yes**", parser="authors") == UNPARSED
    assert parse_label("not entailment", "nli-zero", "authors") == ENTAILMENT


@given(st.lists(st.sampled_from(["yes", "No", "YES", "not", ".", ",", "*", " ", "\n", "a"])).map("".join))
def test_authors_parser_uses_first_label_token(answer):
    labels = [{"yes": ENTAILMENT, "no": NOT_ENTAILMENT}.get(token.lower().strip(".,")) for token in answer.split()]
    assert parse_label(answer, parser="authors") == next(filter(None, labels), UNPARSED)


PUNCTUATION = st.text(" \n\t*_`\"'“”.,:;!#>()[]-", max_size=5)
CASINGS = st.sampled_from([str.lower, str.upper, str.title])


@settings(max_examples=8)  # Each parser call compiles its patterns, so an example is a batch.
@given(st.lists(st.tuples(PUNCTUATION, CASINGS, PUNCTUATION), min_size=30, max_size=30))
def test_label_is_invariant_to_case_and_punctuation(styles):
    cases = {
        label: [prefix + change_case(word) + suffix for prefix, change_case, suffix in styles]
        for word, label in (("yes", ENTAILMENT), ("no", NOT_ENTAILMENT))
    }
    assert find_misparsed(cases, PROMPTS["qa-zero"], is_truncated=None) == {}


def test_cue_inside_explanation_does_not_override_answer():
    qa_cases = {
        ENTAILMENT: [
            'Yes. "Thumbs down" means the decision is no, which matches the hypothesis.',
            "Yes. In the premise her answer is no, and the hypothesis says that she refused.",
            "He is cruel in both. This means that the answer is yes.",
            "He has no pity. Based on these two sentences, the answer is yes.",
            "No, at first sight. However, the answer is yes.",
        ],
        NOT_ENTAILMENT: [
            "No. 'Thumbs up' means the answer is yes, while the hypothesis says he refused.",
            "**No**\n\nThe idiom means he died. Had the second sentence said he passed away, I would say yes.",
            "No. Literally, I would say yes, but this is sarcasm.",
            "Answer: no\n\nNote: on a literal reading the answer is yes.",
            "No. The hypothesis says he is happy. The only way the answer is yes is if the idiom is read literally.",
        ],
        UNPARSED: ["'When pigs fly' means that the answer is no, so he will never agree, as the hypothesis says."],
    }
    nli_cases = {
        NOT_ENTAILMENT: [
            "Answer: other. It would be wrong to conclude that the relationship is entailment.",
            "Other. Some might label it as entailment, but the idiom means the opposite.",
        ]
    }
    truncated = [
        "Step 1: Is the idiom literal? Answer: no.\nStep 2: It means that he died, and the hypothesis says",
        "'When pigs fly' means that the answer is no, and the hypothesis",
    ]
    assert find_misparsed(qa_cases, PROMPTS["qa-zero"]) == {}
    assert find_misparsed(nli_cases, PROMPTS["nli-zero"]) == {}
    assert find_misparsed({UNPARSED: truncated}, PROMPTS["qa-zero"], is_truncated=True) == {}
