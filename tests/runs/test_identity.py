import hashlib
import os
import shutil

import polars as pl
import pytest

from metaphor.models import hub
from metaphor.models.definitions import NO_GENERATION_SETTINGS, ApiModel, Checkpoint, Prompt, Template
from metaphor.runs.identity import REQUEST_ID_KEYS, compute_request_ids, get_request_settings
from metaphor.tasks.evaluate import CLASSIFIER_PROMPT, ClassifyTask, ContinuationTask, EvaluateTask
from metaphor.tasks.judge import JudgeTask
from metaphor.tasks.paraphrase import ParaphraseTask
from tests.tiny_models import make_local_model

PROMPT = Prompt(instruction="Say.", layout="{premise}", entailment_word="yes", other_word="no")
LONG_PROMPT = PROMPT.model_copy(update={"max_tokens": 64})
CONTINUATION_PROMPT = Prompt(layout="{premise}", entailment_word="", other_word="", connective="That is,")
PARAPHRASE_PROMPT = Template(layout="Rewrite: {sentence}")


def make_task(model, prompt=PROMPT, task_class=EvaluateTask, seed=7):
    return task_class(None, model, "name", prompt, seed, None)


def make_api_model(**fields):
    return ApiModel(**{"temperature": 0.0, "max_tokens": 5, "parser": "default"} | fields)


def make_base_checkpoint(is_folder):
    return Checkpoint(source="owner/base", is_folder=is_folder, revision="b" * 40, asked_revision=None)


SERVED = {"source": "served", "engine": "openai", "server": "http://localhost:8000/v1"}
TASKS = {
    "generate": make_task(make_local_model()),
    "greedy": make_task(make_local_model(engine="transformers", dtype="float32", format="raw", temperature=0)),
    "prompt-max-tokens": make_task(make_local_model(), LONG_PROMPT),
    "template-options": make_task(make_local_model(template_options={"enable_thinking": False, "date_string": "é"})),
    "likelihood": make_task(make_local_model(scoring="likelihood", **NO_GENERATION_SETTINGS)),
    "continuation": make_task(make_local_model(corrections=("end-token",)), CONTINUATION_PROMPT, ContinuationTask),
    "classifier": make_task(
        make_local_model(engine="classifier", format="raw", **NO_GENERATION_SETTINGS),
        CLASSIFIER_PROMPT,
        ClassifyTask,
        0,
    ),
    "adapter": make_task(make_local_model(base=make_base_checkpoint(is_folder=False))),
    "adapter-on-directory": make_task(make_local_model(base=make_base_checkpoint(is_folder=True))),
    "directory": make_task(make_local_model(is_folder=True, source="/models/mine")),
    "remote-code": make_task(make_local_model(trust_remote_code=True)),
    "corrections": make_task(make_local_model(corrections=("chat-template", "end-token"))),
    "unchecked-record": make_task(make_local_model(unchecked_corrections=("end-token",))),
    "engine-options": make_task(make_local_model(engine_options={"seed": 1, "hf_overrides": {"b": [1.5], "a": None}})),
    "cohere": make_task(make_api_model(source="cohere/command-a", engine="cohere")),
    "cohere-server": make_task(
        make_api_model(source="cohere/command-a", engine="cohere", server="http://localhost", corrections=("server",))
    ),
    "openai": make_task(make_api_model(**SERVED, engine_options={"top_k": 1})),
    "openai-likelihood": make_task(
        make_api_model(**SERVED, format="raw", scoring="likelihood", **NO_GENERATION_SETTINGS)
    ),
    "paraphrase": make_task(make_local_model(max_tokens=100), PARAPHRASE_PROMPT, ParaphraseTask),
    "judge": make_task(make_local_model(), PROMPT, JudgeTask, 0),
}
# Release 0.5.0 computed these. A change to one makes existing run directories lose their responses.
GOLDEN_IDS = {
    "generate": "fa88532b2fad2cc8ba75e992e0403bb4",
    "greedy": "abe8b08bfb48052f16e198e26bd9cd0d",
    "prompt-max-tokens": "71cc7dc97265a9b0be60c1a6f9a4f504",
    "template-options": "32fdf67260bb2e7c13f1b89a42ff2491",
    "likelihood": "1240729b527225639a991912e155a1b9",
    "continuation": "d53d3ffca431ada9a64a9ec22ac86e2f",
    "classifier": "a7a93fcaa8402506b9df3dc2dcae25f2",
    "adapter": "3054267bffa813d09fe7bdea687a2d6f",
    "adapter-on-directory": "00053086f6aed3a70117b354bd83038d",
    "directory": "eb952f446871565f8e65b1728847bd12",
    "remote-code": "5d9c09688b7f147a82c12f79b46ec4d5",
    "corrections": "d039a0643de2bc6b6a2dfe73ebeff9ce",
    "unchecked-record": "fa88532b2fad2cc8ba75e992e0403bb4",
    "engine-options": "7814c4adce6c159450bb7536f3c8c2f6",
    "cohere": "ba4bd8e8fd2c377f9438aaea1fac2bb3",
    "cohere-server": "5f05b28c8625b2ff230668176685c709",
    "openai": "3ea052bf8bdfc3ff89374a1d6ca53feb",
    "openai-likelihood": "ecf7bb5486ca3f58078719667ab9b12c",
    "paraphrase": "86de8513ac10a4e1d9d6525759335c2d",
    "judge": "66d9b72776ae6e018dc321cef43d4e76",
}


def compute_request_id(text="é -> b:", seed=0, prompt=PROMPT, **changes):
    return compute_request_ids(make_local_model(**changes), prompt, seed, pl.Series([text])).item()


@pytest.mark.parametrize("kind", TASKS)
def test_request_id_matches_released_value(kind):
    assert TASKS[kind].compute_request_ids(pl.Series(["é -> b:"])).item() == GOLDEN_IDS[kind]


def test_request_id_keys_list_every_setting():
    keys = {key for task in TASKS.values() for key in get_request_settings(task.model, task.prompt, task.seed)}
    assert keys == set(REQUEST_ID_KEYS)


def test_request_id_is_blake2b_of_sorted_settings_and_text():
    content = (
        '{"dtype": "bfloat16", "engine": "vllm", "entailment_word": "yes", "format": "chat", "instruction": "Say.", '
        f'"max_tokens": 5, "other_word": "no", "revision": "{"0" * 40}", "seed": 0, "source": "owner/model", '
        '"temperature": 0.3, "template_options": {}}é -> b:'
    )
    assert compute_request_id() == hashlib.blake2b(content.encode(), digest_size=16).hexdigest()


@pytest.mark.parametrize(
    "change",
    [
        {"text": "e -> b:"},
        {"seed": 1},
        {"source": "owner/other"},
        {"revision": "1" * 40},
        {"engine": "transformers"},
        {"dtype": "float32"},
        {"format": "raw"},
        {"template_options": {"enable_thinking": True}},
        {"temperature": 0.0},
        {"max_tokens": 6},
        {"prompt": PROMPT.model_copy(update={"instruction": "Tell."})},
        {"prompt": PROMPT.model_copy(update={"other_word": "nope"})},
    ],
)
def test_setting_that_affects_response_changes_request_id(change):
    assert compute_request_id(**change) != compute_request_id()


def test_parser_and_model_path_do_not_change_request_id():
    assert compute_request_id(parser="authors", asked_revision="main") == compute_request_id()
    assert compute_request_id(is_folder=True, source="/here") == compute_request_id(is_folder=True, source="/there")


def test_directory_fingerprint_depends_on_content_not_path_or_mtime(tiny_model_path, tmp_path):
    copy = shutil.copytree(tiny_model_path, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    assert hub.compute_fingerprint(str(copy)) == hub.compute_fingerprint(str(tiny_model_path))
    weights = copy / "model.safetensors"
    original_stat, content = weights.stat(), bytearray(weights.read_bytes())
    content[len(content) // 3] ^= 1
    weights.write_bytes(content)
    os.utime(weights, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert hub.compute_fingerprint(str(copy)) != hub.compute_fingerprint(str(tiny_model_path))
