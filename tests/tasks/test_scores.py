import math
import shutil
from pathlib import Path

import polars as pl
import pytest

from metaphor.engines.protocol import ScoringRequest
from metaphor.errors import UserError
from metaphor.tasks.labels import to_generations
from metaphor.tasks.prompts.catalog import load_paper_prompts, resolve_prompts
from tests.fakes import dry_run_sweep, fail_if_opened, make_fake_opener, make_real_opener, run_sweep
from tests.tiny_models import open_test_engine

PAIRS_CSV = """premise,hypothesis,gold
He is a rock.,He is firm.,entailment
He is a jelly.,He is firm.,not_entailment
He is a jelly.,He is weak.,entailment
"""
CUSTOM_PROMPT = {"name": "mine", "instruction": "Say yes or no.", "entailment_word": "yes", "other_word": "no"}


@pytest.fixture
def sweep(tiny_model_path, tmp_path):
    (tmp_path / "pairs.csv").write_text(PAIRS_CSV)
    return {
        "models": [str(tiny_model_path)],
        "datasets": tmp_path / "pairs.csv",
        "dtype": "float32",
        "out": tmp_path / "out",
    }


def test_likelihood_predicts_argmax_and_ignores_sampling_settings(sweep):
    sweep |= {"scoring": "likelihood", "prompts": ["nli-zero", CUSTOM_PROMPT]}
    failed_count, rows = run_sweep(make_real_opener(None), **sweep, seeds=[3, 4])
    assert (failed_count, rows.height, rows["answer"].count(), rows["error"].count()) == (0, 6, 0, 0)
    assert rows["prediction"].to_list() == ["entailment" if score > 0 else "not_entailment" for score in rows["score"]]
    assert list(rows["score"]) == pytest.approx(list((rows["p_entailment"] / (1 - rows["p_entailment"])).log()))
    assert rows["label_mass"].is_between(0, 1, "none").all()
    failed_count, resumed_rows = run_sweep(fail_if_opened, **sweep, temperature=1, max_tokens=50, seeds=[7])
    assert failed_count == 0
    assert resumed_rows.equals(rows)


def test_two_scoring_modes_require_distinct_model_names(sweep, tiny_model_path):
    sweep |= {"prompts": ["qa-zero", "continuation"]}
    entries = [
        str(tiny_model_path),
        {"model": str(tiny_model_path), "name": "scored", "scoring": "likelihood", "format": "raw"},
    ]
    assert dry_run_sweep(**sweep | {"models": entries})["left"].to_list() == [8, 3]
    _, rows = run_sweep(make_real_opener(None), **sweep | {"models": entries})
    assert rows.filter(prompt="qa-zero").group_by("model", maintain_order=True).agg(
        pl.col("answer", "score").count()
    ).rows() == [(str(tiny_model_path), 3, 3), ("scored", 0, 3)]
    with pytest.raises(UserError, match=r"(?s)scoring was 'generate', and is now 'likelihood'\n.*name: "):
        run_sweep(fail_if_opened, **sweep, scoring="likelihood")


@pytest.mark.parametrize(
    ("prompt", "connective"),
    [("continuation", "That is to say,"), ({"name": "es", "connective": "Es decir,"}, "Es decir,")],
)
def test_continuation_score_is_conditional_minus_unconditional_logprob(sweep, tiny_model_path, prompt, connective):
    requests = []
    _, rows = run_sweep(make_real_opener(requests.extend), **sweep, prompts=[prompt], seeds=[0, 1])
    assert len(requests) == 5  # Two pairs share their hypothesis, and so their unconditional request.
    engine = open_test_engine(tiny_model_path, format="raw")
    for premise, hypothesis, score in rows["premise", "hypothesis", "score"].iter_rows():
        scoring_requests = [
            ScoringRequest("", text, continuations=(f" {hypothesis}",))
            for text in (f"{premise} {connective}", connective)
        ]
        conditional, unconditional = (response.logprobs[0] for response in engine.process_requests(scoring_requests))
        assert score == pytest.approx(conditional - unconditional, abs=1e-3)
    null_columns = rows["answer", "prediction", "correct", "p_entailment", "label_mass", "error"]
    assert (rows.height, null_columns.count().sum_horizontal().item()) == (3, 0)


def test_continuation_excludes_probes(sweep):
    assert dry_run_sweep(**sweep, prompts=["continuation"], variants=["probes"])["requests"].item() == 5
    with pytest.raises(UserError, match="has no probes"):
        dry_run_sweep(**sweep, prompts=["continuation"], variants=["shuffled"])


@pytest.mark.parametrize(("model_max_tokens", "expected"), [(None, {5, 2, 256}), (40, {40, 256}), (300, {300})])
def test_prompt_max_tokens_applies_unless_model_limit_is_larger(sweep, model_max_tokens, expected):
    requests = []
    run_sweep(
        make_fake_opener(requests.extend),
        **sweep,
        prompts=["qa-zero", "explain", CUSTOM_PROMPT | {"max_tokens": 2}],
        max_tokens=model_max_tokens,
    )
    assert {request.max_tokens for request in requests} == expected


def test_prompt_max_tokens_is_part_of_request_id(sweep):
    prompts = [
        CUSTOM_PROMPT,
        CUSTOM_PROMPT | {"name": "same", "max_tokens": 5},
        CUSTOM_PROMPT | {"name": "longer", "max_tokens": 9},
    ]
    assert dry_run_sweep(**sweep, prompts=prompts)["requests"].item() == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompts": [str(Path(__file__).parent / "explain.yaml")]}, "truncated at max_tokens=5"),
        ({"prompts": ["explain"], "scoring": "likelihood"}, "generates no text with scoring=likelihood"),
        ({"prompts": [CUSTOM_PROMPT | {"max_tokens": 512}]}, "must be less than context_length"),
        ({"prompts": [{"name": "x", "connective": "{premise} so"}]}, "Give only the words"),
        ({"models": ["cohere/command-r"], "scoring": "likelihood"}, "does not return prompt log probabilities"),
        ({"models": ["cohere/command-r"], "prompts": ["continuation"]}, "does not return the log probability"),
    ],
)
def test_incompatible_prompt_is_rejected_before_inference(sweep, settings, message):
    with pytest.raises(UserError, match=message):
        run_sweep(fail_if_opened, **sweep | settings)
    assert not sweep["out"].exists()


def test_likelihood_scoring_rejects_thinking_model(sweep, tiny_model_path, tmp_path):
    model_directory = shutil.copytree(tiny_model_path, tmp_path / "model")
    (model_directory / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}<think>")
    sweep |= {"models": [str(model_directory)], "scoring": "likelihood"}
    assert dry_run_sweep(**sweep, prompts=["continuation"])["left"].item() == 5
    with pytest.raises(UserError, match="generates reasoning before its answer"):
        dry_run_sweep(**sweep)


def test_swapped_includes_originals_and_changes_only_order():
    prompts = resolve_prompts(["swapped", "cot"])
    assert list(prompts) == [*load_paper_prompts(), *(f"{name}-swapped" for name in load_paper_prompts())]
    for name, original in load_paper_prompts().items():
        swapped = prompts[f"{name}-swapped"]
        assert swapped.model_copy(update={"instruction": original.instruction}) == original
        assert sorted(swapped.instruction) == sorted(original.instruction)
        assert f'"{original.other_word}" or "{original.entailment_word}"' in swapped.instruction
        assert swapped.instruction.find("broken") <= swapped.instruction.find("friendly")


def test_log_odds_are_finite_for_extreme_probabilities():
    logprobs = [[0.0, -90.0], [-2000.0, -2001.0], [0.0, -math.inf], [-1.0, -2.0, -2.0], [-7.0], None]
    responses = pl.DataFrame({"logprobs": logprobs, "score_is_bound": False}).with_columns(
        pl.lit(None, pl.String).alias(name)
        for name in ("request_id", "input", "prompt_tokens", "answer", "error", "error_code", "outcome")
    )
    rows = to_generations(responses)
    assert rows["score"].to_list() == pytest.approx([90, 1, 745, 1 - math.log(2), -7, None])
    assert rows["p_entailment"].to_list() == pytest.approx([1, 0.7311, 1, 0.5761, None, None], abs=1e-4)


def test_equivalent_model_paths_resolve_to_one_model(sweep, tiny_model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model_path, "ma")
    sweep |= {"prompts": ["qa-zero"]}
    assert dry_run_sweep(**sweep | {"models": ["ma/", "./ma", "ma"]})["model"].to_list() == ["ma"]
    legacy_entry = {"model": "./ma", "name": "./ma"}  # Earlier releases used the unnormalized path as the name.
    run_sweep(make_fake_opener(), **sweep | {"models": [legacy_entry]})
    for path in ("./ma", "ma/", str(tmp_path / "ma")):
        failed_count, rows = run_sweep(fail_if_opened, **sweep | {"models": [path]})
        assert (failed_count, rows["model"].to_list()) == (0, ["./ma"] * 3)
