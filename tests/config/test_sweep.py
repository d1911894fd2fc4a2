import pytest

from metaphor.config.sweep import build_sweep
from metaphor.errors import UserError, format_error


@pytest.fixture
def load_sweep(tmp_path):
    def write_and_build(text, **flags):
        (tmp_path / "sweep.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return build_sweep(tmp_path / "sweep.yaml", flags)

    return write_and_build


@pytest.mark.parametrize(
    ("flags", "temperature"),
    [({}, None), ({"seeds": [7, 7]}, None), ({"seeds": [0, 1]}, 0.3), ({"seeds": [0, 1], "temperature": 0}, 0)],
)
def test_multiple_seeds_enable_sampling(flags, temperature):
    assert [entry.temperature for entry in build_sweep(None, flags).get_model_entries()] == [temperature]


def test_flag_overrides_entry_and_entry_overrides_sweep(load_sweep):
    text = "dtype: bfloat16\nlimit: 7\nmodels: [a/b, {model: a/b, name: custom, dtype: float16, format: raw}]"
    assert [entry.dtype for entry in load_sweep(text).get_model_entries()] == ["bfloat16", "float16"]
    overridden = load_sweep(text, dtype="float32", temperature=0.0)
    assert [(entry.dtype, entry.temperature) for entry in overridden.get_model_entries()] == [("float32", 0)] * 2
    assert overridden.limit == 7


def test_paraphraser_and_judge_inherit_resources_but_not_temperature(load_sweep):
    text = "dtype: float32\ntemperature: 1\nparaphrases: {name: x, model: a/b, calls_per_minute: 500}\njudge: a/b"
    sweep = load_sweep(text, calls_per_minute=20)
    entries = [*sweep.get_paraphrase_entries(), sweep.get_judge_entry()]
    assert [(entry.dtype, entry.calls_per_minute, entry.temperature) for entry in entries] == [
        ("float32", 20, 0.3),
        ("float32", 20, 0),
    ]


def test_limit_flag_overrides_every_role(load_sweep):
    text = "limit: 9\nmodels: {model: a/b, limit: 7}\nparaphrases: {name: x, model: a/b}\njudge: {model: a/b, limit: 3}"
    assert [entry.limit for _, entry in load_sweep(text).get_entries_with_roles()] == [7, 9, 3]
    assert [entry.limit for _, entry in load_sweep(text, limit=2).get_entries_with_roles()] == [2, 2, 2]


def test_model_flag_selects_entry_by_name(load_sweep):
    [entry] = load_sweep(
        "models: [c/d, {model: a/b, name: custom, format: raw}]", models=["custom"]
    ).get_model_entries()
    assert (entry.model, entry.format) == ("a/b", "raw")


def test_bom_and_crlf_are_accepted(load_sweep):
    assert load_sweep("\ufeffmodels: a/b\r\nseeds: 3\r\n") == load_sweep("models: [a/b]\nseeds: [3]\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modles: [a/b]", 'sweep.yaml: there is no setting "modles". Did you mean "models"'),
        ("models: [{model: a/b, formt: raw}]", 'models, entry 1: .*Did you mean "format"'),
        ("dtype: bf16", 'dtype: .*Did you mean "bfloat16"'),
        ("models: [{name: a}]", "entry 1, model: this setting is required"),
        ("models: []", "the list is empty"),
        ("limit: 0", "limit: .*greater than or equal to 1"),
        ("limit: true", "limit: it should be a number"),
        ("temperature: .nan", "temperature: .*finite"),
        ("temperature: 0.001", "0 .greedy., or 0.01 or more"),
        ("limit: 1\nlimit: 2", "line 2: .*duplicate key"),
        ("models:\n\t- a/b", "line 2"),
        ("", "should contain settings"),
        ("models: [é/b]".encode("latin-1"), "not UTF-8"),
        ("models: [a/b, {model: a/b, format: raw}]", 'Two different models are named "a/b"'),
    ],
)
def test_invalid_sweep_error_names_cause(load_sweep, text, message):
    with pytest.raises(UserError, match=message):
        load_sweep(text).get_model_entries()


def test_formatted_error_contains_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghijk")
    error = OSError("hf_abcdefghijk refused at\nhttps://me:pw@example.org/file?Signature=abc&x=1 today")
    assert format_error(error) == "OSError: [HF_TOKEN] refused at https://example.org/file today"


def test_model_uses_minimum_rate_limit(load_sweep):
    sweep = load_sweep("paraphrases: [{name: x, model: a/b, calls_per_minute: 20}, {name: y, model: a/b}]\njudge: a/b")
    assert [sweep.get_entry(role, "a/b").calls_per_minute for role in ("paraphrasing", "judging")] == [20, 20]
