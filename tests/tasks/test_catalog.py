import pytest

from metaphor.config.sweep import build_sweep
from metaphor.errors import UserError
from metaphor.models.definitions import Prompt
from metaphor.schema import ENTAILMENT, NOT_ENTAILMENT, UNPARSED
from metaphor.tasks.prompts.catalog import load_paraphrase_prompt, resolve_prompts
from metaphor.tasks.prompts.explanations import is_explanation_prompt
from tests.tasks.parser_cases import find_misparsed

SPANISH_PROMPT = """\
instruction: ¿Implica la primera frase la segunda? Responde "sí" o "no".
layout: "P: {premise}\\nH: {hypothesis}\\nRespuesta:"
entailment_word: sí
other_word: no
examples:
  - {premise: "Es un {lince}.", hypothesis: Es listo., label: entailment}
  - {premise: Es un lince., hypothesis: Es torpe., label: no}
"""


@pytest.fixture
def load_prompts(tmp_path):
    def load_text(text):
        (path := tmp_path / "es.yaml").write_text(text)
        return resolve_prompts([str(path)])

    return load_text


def test_examples_use_prompt_layout_and_label_words(load_prompts):
    assert load_prompts(SPANISH_PROMPT)["es"].instruction.splitlines()[1:] == [
        *("P: Es un {lince}.", "H: Es listo.", "Respuesta: sí"),
        *("P: Es un lince.", "H: Es torpe.", "Respuesta: no"),
    ]


def test_flag_selects_prompt_defined_in_sweep(tmp_path):
    entry = "{name: mine, instruction: Say true or false., entailment_word: true, other_word: false}"
    (tmp_path / "sweep.yaml").write_text(f"prompts: [cot, {entry}]")
    assert list(resolve_prompts(build_sweep(tmp_path / "sweep.yaml", {}).prompts)) == ["cot", "mine"]
    assert list(resolve_prompts(build_sweep(tmp_path / "sweep.yaml", {"prompts": ["mine"]}).prompts)) == ["mine"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{hypothesis}", "{hypotesis}", 'Did you mean "{hypothesis}"'),
        ("{hypothesis}", "{{hypothesis}}", "unknown placeholder {{hypothesis}}"),
        ("H: {hypothesis}", "", "missing the placeholder {hypothesis}"),
        ("la segunda", "{hypothesis}", "Move it to the layout"),
        ("other_word: no", "other_word: Sí", "not distinguishable"),
        ("other_word: no", 'other_word: "?"', "not distinguishable"),
        ("other_word: no", "other_wrd: no", 'Did you mean "other_word"'),
        ("label: no}", "label: nunca}", 'example 2 has the label "nunca"'),
        ("instruction:", "name: cot\ninstruction:", "is built in"),
    ],
)
def test_invalid_prompt_error_names_file_and_cause(load_prompts, old, new, message):
    with pytest.raises(UserError, match=r"es\.yaml") as error:
        load_prompts(SPANISH_PROMPT.replace(old, new))
    assert message in str(error.value)


def test_label_word_absent_from_prompt_is_rejected(load_prompts):
    with pytest.raises(UserError, match='does not contain the label word "true"'):
        load_prompts("instruction: Say yes or no.\nentailment_word: 'true'\nother_word: no")


def test_paraphrase_prompt_requires_sentence_placeholder(tmp_path):
    (tmp_path / "es.txt").write_text("Reescribe: {frase}")
    with pytest.raises(UserError, match=r"es\.txt: the prompt has the unknown placeholder \{frase\}"):
        load_paraphrase_prompt("literal", str(tmp_path / "es.txt"))


@pytest.mark.parametrize(
    ("entailment_word", "other_word", "answers"),
    [
        (
            "sí",
            "no",
            {
                "¡Sí!": True,
                "si\u0301.": True,
                "No, porque": False,
                "sino": None,
                "No hay duda.\nRespuesta: sí": True,
                "Creo que sí.": True,
            },
        ),
        ("folgt", "folgt nicht", {"Folgt.": True, "folgt nicht": False}),
        ("Implikation", "Andere", {"keine Implikation": False, "„Implikation“": True}),
        ("entailment", "not_entailment", {"not_entailment": False, "Not entailment": False, "entailment": True}),
        ("是", "否", {"是的。": True, "答案：否": False, "不是": None, "是否": None, "他很冷漠。答案是否。": False}),
        ("да", "нет", {"Да.": True, "НЕТ": False}),
        ("oui", "non", {"Non, non.": False, "oui": True}),
        (
            "A",
            "B",
            {"A": True, "(B)": False, "A metaphor is": None, "A sieve leaks. Answer: B": False, "This is a": None},
        ),
        (
            "1",
            "0",
            {
                "1": True,
                "0.": False,
                "10": None,
                "0.5": None,
                "1. He is cold.\n2. So\nLabel: 0": False,
                "1. He is": None,
            },
        ),
        ("no", "yes", {"No, no.": True, "Yes": False}),
    ],
)
def test_multilingual_label_words_are_parsed(entailment_word, other_word, answers):
    prompt = Prompt(instruction="", layout="", entailment_word=entailment_word, other_word=other_word)
    labels = {True: ENTAILMENT, False: NOT_ENTAILMENT, None: UNPARSED}
    cases = {label: [answer for answer in answers if answers[answer] is value] for value, label in labels.items()}
    assert find_misparsed(cases, prompt, is_truncated=None) == {}


def test_connective_loads_from_file(load_prompts):
    assert load_prompts("connective: 也就是说，")["es"].connective == "也就是说，"
    with pytest.raises(UserError, match="instruction"):
        load_prompts("connective: Es decir,\ninstruction: Di.")


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("Think step by step, then say yes or no.", True),
        ("Say yes or no and explain why.", True),
        ("Give a short reason, then yes or no.", True),
        ("Do not guess. Justify your yes or no.", True),
        ("Explica tu respuesta: yes o no.", True),
        ("请先解释，再回答 yes 或 no。", True),
        ("Say yes or no. Do not explain.", False),
        ("Say yes or no, without any explanation.", False),
        ("Say yes or no. No explanation.", False),
        ("Don't give me an explanation: yes or no.", False),
        ("Responde yes o no, sin explicación.", False),
        ("You are an expert in logical reasoning. Do you think it follows, yes or no?", False),
    ],
)
def test_explanation_request_is_detected_outside_examples(load_prompts, instruction, expected):
    example = "examples: [{premise: I can explain it., hypothesis: I know it., label: entailment}]"
    prompt = load_prompts(f'instruction: "{instruction}"\nentailment_word: yes\nother_word: no\n{example}')["es"]
    assert is_explanation_prompt(prompt) == expected
