import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metaphor.errors import UserError
from metaphor.tasks.prompts.catalog import resolve_prompts
from metaphor.tasks.prompts.rendering import render_layout


def test_default_prompts_match_table_7():
    prompts = resolve_prompts(None)
    assert list(prompts) == ["nli-zero", "nli-few", "qa-zero", "qa-few", "cot"]
    assert prompts["qa-few"].instruction == (
        'Are these two sentences entailed? Please, answer between "yes" or "no". Here you have some examples:\n'
        "I am open -> I am friendly: yes.\nMy heart is broken -> I am happy: no."
    )
    assert [prompt.other_word for prompt in prompts.values()] == ["other", "other", "no", "no", "no"]


_SENTENCES = st.text() | st.sampled_from(["{hypothesis}", "{}", "$1", "{{ x }}"])


@given(_SENTENCES, _SENTENCES)
def test_sentences_are_rendered_verbatim(premise, hypothesis):
    pair, prompts = pl.DataFrame({"premise": [premise], "hypothesis": [hypothesis]}), resolve_prompts(None)
    assert pair.select(render_layout(prompts["nli-zero"])).item() == f"{premise} -> {hypothesis}:"
    assert pair.select(render_layout(prompts["cot"])).item() == f"Premise: {premise}\nHypothesis: {hypothesis}\nAnswer:"


def test_unknown_prompt_suggests_closest_name():
    with pytest.raises(UserError, match='Did you mean "qa-few"'):
        resolve_prompts(["qa_few"])
