"""Test paraphrasing and judging end to end, against a fake Cohere server."""

import json
import re
import shutil
import threading
from collections import Counter
from contextlib import suppress

import polars as pl
import pytest

import metaphor
from metaphor.config.sweep import build_sweep
from metaphor.engines.registry import open_engine
from metaphor.execution.cluster import Cluster
from metaphor.pipeline import commands
from metaphor.planning.planner import plan_sweep
from metaphor.runs.run_directory import RunDirectory
from tests.commands import start_cli, wait_until
from tests.fakes import dry_run_sweep, fail_if_opened, run_sweep
from tests.servers import make_cohere_error, make_cohere_response

MODEL = "cohere/command-r-plus-08-2024"
HIGH_RATE_LIMIT = {"calls_per_minute": 60_000}
PAIRS_CSV = """\
premise,hypothesis,label,side
Time flies.,It goes fast.,yes,premise
Time flies.,It drags on.,no,premise
He is calm.,He is a rock.,yes,hypothesis
Prices soared.,Costs exploded.,yes,both
She is ice.,She is cold.,yes,premise
We drown in work.,We are idle.,no,premise
"""
LITERAL_RESPONSES = {
    "Time flies.": make_cohere_response('Paraphrase: "Time passes fast."'),
    "He is a rock.": make_cohere_response("He is a pillar."),
    "Prices soared.": make_cohere_response("Prices rose."),
    "Costs exploded.": make_cohere_response("Costs fell."),
    "She is ice.": make_cohere_response("I'm sorry, but I cannot help with that."),
    "We drown in work.": make_cohere_response("We have too", "MAX_TOKENS"),
}


def respond_to_prompt(text):
    if "Is it figurative?" in text:
        return make_cohere_response("Yes" if "pillar" in text else "No")
    if "Same meaning?" in text:
        return make_cohere_response("no" if "fell" in text else "yes")
    if sentence := re.search("Original sentence: (.*)", text):
        return (
            LITERAL_RESPONSES[sentence[1]]
            if "literal paraphrase" in text
            else make_cohere_response(f"Indeed, {sentence[1]}")
        )
    return make_cohere_response("no" if "passes" in text else "yes")


@pytest.fixture(scope="module")
def completed_run(cohere_server, tmp_path_factory):
    """The settings and the prompt texts of one run that paraphrases, evaluates, audits and reports."""
    directory = tmp_path_factory.mktemp("study")
    (directory / "own.csv").write_text(PAIRS_CSV)
    paraphrases = [{"name": "mine", "model": MODEL}, {"name": "other", "model": MODEL, "kind": "other-side"}]
    settings = {
        "models": MODEL,
        "datasets": directory / "own.csv",
        "prompts": "cot",
        "out": directory / "run",
        **HIGH_RATE_LIMIT,
    }
    settings |= {"paraphrases": paraphrases, "judge": MODEL}
    server, base_url = cohere_server
    with pytest.MonkeyPatch.context() as patch:
        server.reset()
        server.handler = respond_to_prompt
        for name, value in {"CO_API_URL": base_url, "CO_API_KEY": server.KEY, "METAPHOR_CACHE": str(directory)}.items():
            patch.setenv(name, value)
        metaphor.run(**settings)
    return settings, server.get_prompt_texts()


@pytest.fixture
def settings(completed_run, cohere, tmp_path):
    return completed_run[0] | {"out": shutil.copytree(completed_run[0]["out"], tmp_path / "run")}


def test_only_metaphorical_side_is_paraphrased_once_per_sentence(completed_run, settings):
    assert metaphor.load(settings["out"], "paraphrases/mine")["pair_id", "premise", "hypothesis"].rows() == [
        ("1", "Time passes fast.", "It goes fast."),
        ("2", "Time passes fast.", "It drags on."),
        ("3", "He is calm.", "He is a pillar."),
        ("4", "Prices rose.", "Costs fell."),
    ]
    assert max(Counter(completed_run[1]).values()) == 1
    other = metaphor.load(settings["out"], "paraphrases/other")
    assert other["pair_id"].to_list() == list("12356")
    assert other["premise", "hypothesis"].row(2) == ("Indeed, He is calm.", "He is a rock.")


def test_invocation_records_inherited_settings_for_each_role(settings):
    [invocation] = RunDirectory(str(settings["out"])).plan.manifest.invocations.values()
    entries = [*invocation.settings["models"], *invocation.settings["paraphrases"], invocation.settings["judge"]]
    assert [entry["calls_per_minute"] for entry in entries] == [60_000] * 4


def test_refusal_and_truncation_are_recorded_as_failures(settings):
    failed_rows = metaphor.load(settings["out"], "rewrites/mine").drop_nulls("error")
    assert failed_rows["sentence", "paraphrase"].rows() == [("She is ice.", None), ("We drown in work.", None)]
    assert commands.get_status(str(settings["out"])).row(0) == (f"{MODEL} (paraphrasing)", 9, 2, 0)
    assert "mine has 4 of the 6 pairs" in (settings["out"] / "report.html").read_text()


def test_judge_input_excludes_other_sentence_and_sets_flags(completed_run, settings):
    judge_inputs = [text for text in completed_run[1] if "Time passes fast." in text and "Premise:" not in text]
    assert sorted(judge_inputs) == [
        "Original: Time flies.\nParaphrase: Time passes fast.\nSame meaning?",
        "Sentence: Time passes fast.\nIs it figurative?",
    ]
    flags = metaphor.load(settings["out"], "audit").filter(variant="mine")
    assert flags["still_metaphorical", "label_shift", "passes"].rows() == [
        *[(False, False, True)] * 2,
        (True, False, False),
        (False, True, False),
    ]


def test_report_has_passing_controls_and_agreement_tables(settings):
    out = settings["out"]
    passing = metaphor.load(out, "passing").filter(variant="mine", pairs="pass")
    assert passing["n", "lost", "gained"].rows() == [(2, 1, 1)]
    assert metaphor.load(out, "controls")["variant", "control", "n"].rows() == [("mine", "other", 3)]
    assert metaphor.load(out, "gap")["n"].to_list() == [4]
    review = pl.read_csv(out / "review.csv", infer_schema=False).filter(variant="mine")
    assert review["model_labelled_label_shift"].sort().to_list() == ["no", "no", "no", "yes"]
    review.with_columns(label_shift=pl.lit("no")).write_csv(out / "review.csv")
    metaphor.report(out)
    assert metaphor.load(out, "agreement")["fault", "n", "agreement"].rows() == [("label shift", 4, 0.75)]


def test_completed_run_reuses_generated_variant_without_calls(cohere, settings):
    original_predictions = metaphor.load(settings["out"])
    assert run_sweep(fail_if_opened, **settings)[0] == 2
    evaluation_settings = {key: settings[key] for key in ("models", "datasets", "prompts", "out")}
    assert run_sweep(fail_if_opened, **evaluation_settings, variants="mine")[0] == 0
    assert metaphor.audit(judge=MODEL, out=settings["out"]).height == 9
    assert metaphor.load(settings["out"]).equals(original_predictions)
    assert not cohere.calls
    with pytest.raises(metaphor.UserError, match="The run directory has it for own"):
        metaphor.run(**evaluation_settings | {"variants": "mine", "datasets": "sample"})


def test_variant_is_rejected_after_metaphor_side_changes(settings, tmp_path):
    (tmp_path / "own.csv").write_text(PAIRS_CSV.replace("yes,hypothesis", "yes,premise"))
    with pytest.raises(metaphor.UserError, match="pair 3 has a new metaphor_in"):
        metaphor.run(models=MODEL, datasets=tmp_path / "own.csv", variants="mine", out=settings["out"])


def test_variant_accepts_new_dataset_but_redefinition_requires_replace(cohere, settings):
    cohere.handler = lambda _: make_cohere_response("Something plain.")
    entry, out = {"name": "mine", "model": MODEL}, settings["out"]
    with pytest.raises(metaphor.UserError, match=r'paraphrase "own:mine": temperature was 0.3(.|\n)*--replace'):
        metaphor.paraphrase(paraphrases=entry | {"temperature": 0}, datasets=settings["datasets"], out=out)
    with pytest.raises(metaphor.UserError, match='paraphraser "mine": kind was'):
        metaphor.paraphrase(paraphrases=entry | {"kind": "keep-metaphor"}, out=out)
    combined = metaphor.paraphrase(paraphrases=entry, limit=3, out=out, **HIGH_RATE_LIMIT).filter(variant="mine")
    assert dict(combined["dataset"].value_counts().rows()) == {"own": 4, "sample": 3}
    conflicting_settings = {
        "paraphrases": entry | {"model": "cohere/other", "datasets": "sample"},
        "datasets": ["sample", settings["datasets"]],
    }
    plan = plan_sweep(
        build_sweep(None, conflicting_settings | {"models": MODEL}),
        "run",
        RunDirectory(str(out)),
        Cluster(),
        replace=True,
    )
    assert {cell.dataset for cell in plan.manifest.cells if cell.variant == "mine"} == {"sample"}
    changed_settings = {"paraphrases": entry | {"seed": 1}, "datasets": settings["datasets"]}
    metaphor.paraphrase(**changed_settings, out=out, replace=True, **HIGH_RATE_LIMIT)
    assert set(metaphor.load(out)["variant"]) == set(metaphor.load(out, "accuracy")["variant"]) == {"met", "other"}
    assert set(metaphor.load(out, "audit")["variant"]) == {"other"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"name": "LIT"}, "built-in variant"),
        ({"name": "../up"}, "name of a file"),
        ({"datasets": "flute"}, "not among the sweep's"),
        ({}, "does not specify the metaphor.*--side"),
        ({"side": "both", "kind": "other-side"}, "No pair has a sentence"),
        ({"side": "both"}, "needs an API key"),
    ],
)
def test_invalid_entry_is_rejected_before_writing(overrides, message, tmp_path, monkeypatch):
    monkeypatch.delenv("CO_API_KEY", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.csv").write_text("premise,hypothesis,label\na,b,yes\n")
    with pytest.raises(metaphor.UserError, match=message):
        metaphor.paraphrase(
            paraphrases={"name": "x", "model": MODEL} | overrides, datasets=tmp_path / "a.csv", out=tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


def test_exhausted_quota_stops_run_and_saves_responses(cohere, tmp_path, caplog):
    caplog.set_level("INFO")
    quota = threading.Semaphore(10)
    quota_error = make_cohere_error(429, "You are using a Trial key, which is limited to 1000 API calls / month.")
    cohere.handler = lambda _: make_cohere_response("Plain.") if quota.acquire(blocking=False) else quota_error
    settings = {"paraphrases": {"name": "mine", "model": MODEL}, "out": tmp_path / "run", **HIGH_RATE_LIMIT}
    with pytest.raises(metaphor.UserError, match="quota is exhausted"):
        metaphor.paraphrase(**settings)
    assert commands.get_status(str(tmp_path / "run")).row(0)[1:] == (10, 0, 20)
    assert metaphor.load(tmp_path / "run", "paraphrases/mine").height == 20
    with pytest.raises(metaphor.UserError, match="mine of sample has 20 pending sentences"):
        metaphor.run(models=MODEL, variants="mine", out=tmp_path / "run")
    dry_run_sweep("paraphrase", **settings | {"out": tmp_path / "another"})
    assert "20 calls to pay for" in caplog.text


def test_incomplete_variant_is_not_evaluated(cohere, tmp_path):
    settings = {"models": MODEL, "prompts": "cot", "limit": 3, "out": tmp_path}
    failed_count, predictions = run_sweep(lambda *_: 1 / 0, paraphrases={"name": "mine", "model": MODEL}, **settings)
    assert (failed_count, set(predictions["error"])) == (2, {"not run yet"})
    with pytest.raises(metaphor.UserError, match="2 pending sentences"):
        metaphor.run(variants="mine", **settings)
    with pytest.raises(metaphor.UserError, match="2 pending sentences"):
        metaphor.run(variants="mine", judge={"model": MODEL, "limit": 1}, **settings)


def test_killed_run_repeats_only_in_flight_calls(cohere, tmp_path):
    quota, killed, in_flight = threading.Semaphore(25), threading.Event(), []

    def block_after_25_calls(text):
        if not killed.is_set() and not quota.acquire(blocking=False):
            in_flight.append(text)
            killed.wait(60)
        return make_cohere_response("Plain.")

    cohere.handler = block_after_25_calls
    arguments = ["paraphrase", "--model", MODEL, "--name=mine", "--out", tmp_path / "run", "--calls-per-minute=1200"]
    process = start_cli(*arguments)
    wait_until(lambda: len(in_flight) == 5 and len(list(tmp_path.glob("cache/cohere/*.json"))) == 25)
    process.kill()
    process.communicate()
    killed.set()
    resumed = start_cli(*arguments)
    stdout, stderr = resumed.communicate()
    assert resumed.returncode == 0, stderr
    assert sorted(cohere.get_prompt_texts()[30:]) == sorted(in_flight)
    assert pl.read_parquet(tmp_path / "run" / "paraphrases" / "mine.parquet").height == 60
    assert cohere.KEY not in stdout + stderr + json.dumps(json.loads((tmp_path / "run" / "run.json").read_text()))


def test_run_completes_despite_previously_rejected_requests(cohere, tmp_path):
    def get_blocked_texts():  # The order of calls is nondeterministic, so block the first 55 texts to arrive.
        return list(dict.fromkeys(cohere.get_prompt_texts()))[:55]

    cohere.handler = lambda text: (
        make_cohere_error(400, "blocked") if text in get_blocked_texts() else make_cohere_response("yes")
    )
    settings = {"models": MODEL, "prompts": "qa-zero", "out": tmp_path / "run", **HIGH_RATE_LIMIT}
    with pytest.raises(metaphor.UserError, match="20 consecutive calls failed"):
        run_sweep(open_engine, **settings)
    for _ in range(4):  # Previously failed requests do not count toward the limit, so each run makes progress.
        with suppress(metaphor.UserError):
            run_sweep(open_engine, **settings)
    failed_count, predictions = run_sweep(open_engine, **settings)
    assert failed_count == 55 == 120 - predictions["answer"].count()


def test_api_on_ray_uses_driver_node_and_key(cohere, shared_ray, tmp_path):
    cohere.handler = lambda _: make_cohere_response("yes")
    failed_count, predictions = run_sweep(
        open_engine, models=MODEL, prompts="cot", limit=2, out=tmp_path / "run", **HIGH_RATE_LIMIT
    )
    assert (failed_count, predictions["answer"].to_list(), len(list(tmp_path.glob("cache/cohere/*")))) == (
        0,
        ["yes"] * 4,
        4,
    )
