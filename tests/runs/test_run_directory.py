import shutil

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from metaphor.errors import UserError
from metaphor.pipeline import commands
from metaphor.runs.responses import ResponseStore
from metaphor.schema import GENERATIONS
from metaphor.storage.store import Store
from tests.fakes import fail_if_opened, make_fake_opener, run_sweep
from tests.tiny_models import read_generations

PREDICTION_KEY = ["model", "prompt", "seed", "dataset", "variant", "pair_id"]


@pytest.fixture(scope="module")
def finished_run(tiny_model_path, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    run_sweep(make_fake_opener(), models=[{"model": str(tiny_model_path), "name": "m"}], limit=5, out=out)
    return out


@pytest.fixture
def out(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def run(tiny_model_path, out):
    def get_predictions(opener=fail_if_opened, name="m", **settings):
        defaults = {"models": [{"model": str(tiny_model_path), "name": name}], "limit": 5, "out": out}
        return run_sweep(opener, **defaults | settings)[1]

    return get_predictions


def test_larger_sample_new_seed_and_new_model_extend_run(run, out):
    first = run()
    larger = run(make_fake_opener(), limit=8, seeds=[0, 1], temperature=0, prompts=["cot"])
    assert larger.height == 4 * 10 + 2 * 16
    last = run(make_fake_opener(), name="sampled", temperature=1, limit=3, variants=["lit"])
    assert last.height == larger.height + 5 * 3
    assert_frame_equal(last.join(first, on=PREDICTION_KEY, how="semi"), first, check_row_order=False)
    assert set(last.filter(model="sampled")["pair_id"]) < set(first["pair_id"])
    assert read_generations(out).height == last.height == pl.read_parquet(out / "requests" / "*.parquet").height
    assert run().height == last.height


def test_model_limit_overrides_sweep_limit(run, tiny_model_path):
    limits = {"small": {"limit": 2}, "m": {}, "unlimited": {"limit": None}}
    models = [{"model": str(tiny_model_path), "name": name, **overrides} for name, overrides in limits.items()]
    predictions = run(make_fake_opener(), models=models, prompts=["cot"]).filter(prompt="cot")
    small, default, unlimited = (set(predictions.filter(model=name)["pair_id"]) for name in limits)
    assert (len(small), len(default), len(unlimited)) == (2, 5, 60)
    assert small < default


def test_identical_requests_are_sent_once_and_parser_change_loads_no_model(run, tiny_model_path, out):
    models = [
        {"model": str(tiny_model_path), "name": "m"},
        {"model": str(tiny_model_path), "name": "authors", "parser": "authors"},
    ]
    predictions = run(make_fake_opener(), models=models, limit=6)
    assert (predictions.height, read_generations(out).height) == (120, 60)
    assert set(predictions["model", "prediction"].rows()) == {("m", "entailment"), ("authors", "unk")}
    assert set(run(parser="authors")["prediction"]) == {"unk"}


def test_changed_model_requires_replace_and_revert_sends_no_request(run, out):
    before = run()
    with pytest.raises(UserError, match=r'model "m": temperature was 0.0, and is now 1.0\n.*--replace'):
        run(temperature=1)
    assert pl.read_parquet(out / "predictions.parquet").equals(before)
    replaced = run(make_fake_opener(), temperature=1, prompts=["cot"], replace=True)
    assert replaced.height == 10
    assert set(replaced["request_id"]).isdisjoint(before["request_id"])
    assert run(replace=True).equals(before)


def test_changed_prompt_requires_replace(run):
    prompt = {"name": "own", "instruction": "Say yes or no.", "entailment_word": "yes", "other_word": "no"}
    run(make_fake_opener(), prompts=prompt)
    changed = prompt | {"instruction": "Write yes or no."}
    with pytest.raises(UserError, match='prompt "own": instruction was'):
        run(prompts=changed)
    assert run(make_fake_opener(), prompts=changed, replace=True)["answer"].count() == 60


def test_truncated_file_is_reported_and_its_requests_are_resent(run, out, caplog):
    before = run()
    [path] = (out / "generations").iterdir()
    path.write_bytes(path.read_bytes()[:-20])
    assert commands.get_status(str(out)).rows() == [("m", 0, 0, 50)]
    assert path.name in caplog.text
    assert run(make_fake_opener()).equals(before)


def test_earliest_answer_takes_precedence_else_latest_error(tmp_path):
    store = ResponseStore(Store(str(tmp_path)))
    for outcomes in (["!a", "!a", "a"], ["b", "!b", "!b"], ["c", "!c", "c"]):
        rows = [
            {"request_id": str(index), "error" if outcome.startswith("!") else "answer": outcome}
            for index, outcome in enumerate(outcomes)
        ]
        store.add_responses(pl.DataFrame(rows, GENERATIONS))
    assert store.load_responses().sort("request_id")["answer", "error"].rows() == [
        ("b", None),
        (None, "!c"),
        ("a", None),
    ]


def test_unambiguous_answer_takes_precedence_over_empty_legacy_answer(tmp_path):
    store = ResponseStore(Store(str(tmp_path)))
    store.add_responses(pl.DataFrame([{"request_id": request_id, "answer": ""} for request_id in "01"], GENERATIONS))
    store.add_responses(pl.DataFrame([{"request_id": "0", "answer": "yes", "cut_off": False}], GENERATIONS))
    assert store.load_responses().sort("request_id")["answer", "is_ambiguous"].rows() == [("yes", False), ("", True)]


def test_export_instances_rejects_run_directory(out):
    with pytest.raises(UserError, match="is a run directory"):
        commands.export_instances(["sample"], str(out))


def test_error_code_is_inferred_only_for_rows_without_one(tmp_path):
    store = ResponseStore(Store(str(tmp_path)))
    rows = [
        {"request_id": "0", "error": "the prompt has 9 tokens, and the model has room for 5"},
        {"request_id": "1", "error": "something else"},
        {"request_id": "2", "error": "the context length of the queue is exceeded", "error_code": "api_error"},
        {"request_id": "3", "answer": "yes"},
    ]
    store.add_responses(pl.DataFrame(rows, GENERATIONS))
    codes = store.join_responses(pl.DataFrame({"request_id": list("01234")}))["error_code"]
    assert codes.to_list() == ["context_length", "unknown", "api_error", None, "not_run"]
