import pytest
from hypothesis import given
from hypothesis import strategies as st

from metaphor.tasks.parsing.paraphrases import EMPTY_ERROR, REFUSAL_ERROR, extract_paraphrase
from metaphor.tasks.prompts.catalog import load_paraphrase_prompt

LAYOUT = load_paraphrase_prompt("literal", None).layout
SENTENCE = "Traffic crawled."
WRAPPERS = [
    "{}",
    "  {}\n",
    "Paraphrase: {}",
    "**Paraphrase:** {}",
    "Literal paraphrase:\n\n{}",
    'Paraphrase: "{}"',
    "“{}”",
    "**{}**",
    "```\n{}\n```",
    'Sure! Here is a literal version of the sentence:\n\n"{}"',
    "Here's the sentence without metaphors: {}",
    'The sentence "Traffic crawled." can be paraphrased as "{}"',
    "Original sentence: Traffic crawled.\n\nParaphrase: {}",
    "{}\n\nI changed the verb.",
    "{}\nNote: the verb was changed.",
    "{} (Note: the verb was changed.)",
    '"{}" (no figure of speech is left)',
    "{} This paraphrase removes the metaphor.",
    "Sure, here you go:\n\n{}",
    "Sure thing!\n\n{}",
    "Sure, I can help with that.\n\n{}",
    "{}\nI hope this helps!",
    "1. {}\n2. Another one.",
]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "paraphrase", ["The cars moved slowly.", "It's the drivers' fault: they were slow. All were late!"]
)
def test_wrapper_text_is_stripped(wrapper, paraphrase):
    assert extract_paraphrase(wrapper.format(paraphrase), SENTENCE, LAYOUT) == (paraphrase, None)


@given(
    st.from_regex(r"[A-Z][a-z]{0,2}( [a-zñé']{1,3}[,;]?){1,8} [a-z]{1,3}[.!?]", fullmatch=True),
    st.sampled_from(WRAPPERS),
)
def test_arbitrary_sentence_is_preserved(paraphrase, wrapper):
    assert extract_paraphrase(wrapper.format(paraphrase), SENTENCE, LAYOUT) == (paraphrase, None)


@pytest.mark.parametrize(
    ("sentence", "response"),
    [
        ('"Go," he barked, "now."', '"Go," he said angrily, "now."'),
        (SENTENCE, '"Go," he said angrily, "now."'),
        ('"My heart sank."', '"I was sad."'),
        ("I can't give you a hand.", "I cannot help you."),
        ("I can't grasp it.", "I cannot understand it."),
        ("It soared. (So they said.)", "It rose. (So they said.)"),
        (SENTENCE, "The cars (all of them) moved slowly (at first)."),
        (SENTENCE, "The cars moved slowly. Everyone was late."),
        ("Her metaphors are a maze.", "Her metaphors are confusing."),
        ("The editor will gut the essay: it is a whale.", "The editor will rewrite the essay: it is too long."),
        ("He was blue. New ideas were gold dust.", "He was sad. Original ideas were rare."),
        ("Naturally! It was a breeze.", "Of course! It was easy."),
        ("She has stolen my heart.", "I can't help loving her."),
        ("Sure, he is a rock.", "Sure, he is reliable."),
        ("Here is the crux: we lost.", "Here is the main point: we lost."),
    ],
)
def test_sentence_content_is_not_stripped(sentence, response):
    assert extract_paraphrase(response, sentence, LAYOUT) == (response, None)


def test_non_english_prompt_cue_is_stripped():
    assert (
        extract_paraphrase("Frase nueva: «Iba lento.»", "Se arrastraba.", "Frase: {sentence}\nFrase nueva:")[0]
        == "Iba lento."
    )


@pytest.mark.parametrize(
    ("response", "error"),
    [
        ("", EMPTY_ERROR),
        (" \n", EMPTY_ERROR),
        ('Paraphrase: ""', EMPTY_ERROR),
        ("Here is the paraphrase:", EMPTY_ERROR),
        ("I'm sorry, but I cannot assist with that.", REFUSAL_ERROR),
        ("I can’t fulfil this request.", REFUSAL_ERROR),
        ("I'm sorry, I can't.", REFUSAL_ERROR),
        ("Please provide the sentence.", REFUSAL_ERROR),
        ("As an AI, I avoid such topics.", REFUSAL_ERROR),
        ("Lo siento, no puedo ayudar con eso.", REFUSAL_ERROR),
        ("This sentence does not contain a metaphor.", REFUSAL_ERROR),
    ],
)
def test_empty_response_or_refusal_returns_error(response, error):
    assert extract_paraphrase(response, SENTENCE, LAYOUT) == (None, error)


def test_standard_refusal_is_detected_when_sentence_expresses_inability():
    assert extract_paraphrase("I'm sorry, but I can't help with that.", "I can't swallow his story.", LAYOUT) == (
        None,
        REFUSAL_ERROR,
    )


def test_quoted_response_is_kept_when_prompt_quotes_sentence():
    assert extract_paraphrase('"Cars were slow."', SENTENCE, 'Rewrite:\n"{sentence}"\nAnswer:') == (
        "Cars were slow.",
        None,
    )
