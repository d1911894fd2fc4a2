"""Credentials in options and URLs never reach an output, and control characters never reach the terminal."""

import ast
import json
import logging
import unicodedata
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import metaphor
from metaphor.config import urls
from metaphor.config.sweep import build_sweep
from metaphor.config.urls import get_server_identity, redact_path
from metaphor.errors import UserError, escape_control_characters, redact_secrets
from metaphor.pipeline.runner import Runner
from metaphor.runtime.logging import configure_logging
from tests.commands import run_cli as run_command
from tests.servers import FakeOpenAIServer, make_openai_error, make_openai_response, serve_http

SECRET = "correcthorse"


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("METAPHOR_CACHE", str(tmp_path / "cache"))
    with serve_http(endpoint := FakeOpenAIServer()) as origin:
        endpoint.origin = origin
        yield endpoint


def run_sweep(run_directory, with_report=False, **overrides):
    defaults = {"models": "m", "prompts": "qa-zero", "variants": "met", "limit": 4, "out": run_directory}
    with configure_logging():
        return Runner(build_sweep(None, defaults | overrides)).run(with_report=with_report)


def find_leaking_files(directory):
    return [path.name for path in directory.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("setting", ["engine_options", "template_options"])
@pytest.mark.parametrize(
    "options",
    [
        *({name: SECRET} for name in ("api_key", "apiKey", "APIKEY", "token", "hf_token", "password", "portkey_key")),
        {"aws_secret_access_key": SECRET},
        {"extra_body": {"providers": [{"client-secret": SECRET}]}},
        {"extra_headers": {"X-Lab": SECRET}},
        {"auth": ["me", SECRET]},
        {"pairs": [["Authorization", f"Bearer {SECRET}"]]},
        {"proxies": {"https": f"http://me:{SECRET}@proxy"}},
        {"callback": f"https://host/hook?a=1&token={SECRET}"},
        {"extra": json.dumps({"api_key": SECRET})},
        {"user": f"sk-proj-{SECRET}0123456789"},
        {"user": f"{SECRET}-in-the-environment"},
        f"api_key {SECRET}",
        [{"api_key": SECRET}],
    ],
)
def test_credential_in_options_is_rejected_and_not_quoted(monkeypatch, setting, options):
    monkeypatch.setenv("LAB_KEY", f"{SECRET}-in-the-environment")
    with pytest.raises(UserError, match=setting) as error:
        build_sweep(None, {"models": [{"model": "m", setting: options}]})
    assert SECRET not in error.value.args[0]


def test_ordinary_options_are_accepted():
    options = {
        **{"max_tokens": 5, "stop_token_ids": [1], "eos_token": "end_of_turn", "token": True, "tokenizer": "org/name"},
        **{"prompt_cache_key": "experiment-1", "num_key_value_heads": 2, "design": "basic two-way", "author": "me"},
        "chat_template_kwargs": {"enable_thinking": False, "bos_token": "<s>"},
    }
    assert (
        build_sweep(None, {"models": [{"model": "m", "engine_options": options}]}).models[0].engine_options == options
    )


def test_duplicate_yaml_key_is_reported_without_its_values(tmp_path):
    (path := tmp_path / "sweep.yaml").write_text(f"base_url: http://a/{SECRET}\nbase_url: http://b/{SECRET}\n")
    with pytest.raises(UserError, match=r'line 2.*duplicate key "base_url"') as error:
        build_sweep(path, {})
    assert SECRET not in str(error.value)


@pytest.mark.parametrize(
    "url",
    [
        *("http://host/v1", "http://host:8000", "https://openrouter.ai/api/v1", "https://api.groq.com/openai/v1"),
        *("https://a.googleapis.com/v1beta/openai", "https://a.azure.com/openai/deployments/gpt-4o"),
    ],
)
def test_ordinary_url_is_its_own_identity(url):
    assert get_server_identity(url) == url


@pytest.mark.parametrize("name", ["design", "author", "encoder", "passage", "tokenizer", "monkey", "country_code"])
def test_query_parameter_that_resembles_a_credential_is_in_the_identity(name):
    assert len({get_server_identity(f"http://host/v1{query}") for query in ("", f"?{name}=a", f"?{name}=b")}) == 3


@pytest.mark.parametrize("name", ["key", "api-key", "apikey", "accessToken", "sig", "code", "X-Amz-Signature", "auth"])
def test_credential_in_query_is_not_in_the_identity(name):
    assert get_server_identity(f"http://host/v1?{name}={SECRET}") == "http://host/v1"


@settings(max_examples=10)
@given(
    st.text(min_size=1, max_size=8).map(lambda text: quote(f"zq{text}", safe="")),
    st.sampled_from(["/{}/v1", "/v1/{}", "/api/key={}/v1", "/v1;{}", "/v1?{}", "/v1?unknown={}"]),
)
def test_identity_distinguishes_tokens_without_containing_them(token, path):
    first, second = (get_server_identity("http://host" + path.format(token + suffix)) for suffix in "ab")
    assert first != second
    assert token not in first
    assert redact_path(first) == first


def test_password_with_at_sign_is_fully_redacted():
    assert redact_secrets(f"see http://me:p@{SECRET}@host/v1?api.key={SECRET}") == "see http://host/v1"


def test_token_in_path_reaches_only_the_server(server, tmp_path, caplog):
    def respond(_):
        return (
            make_openai_error(400, f"too long for {server.paths[-1]}")
            if len(server.calls) == 2
            else make_openai_response()
        )

    server.handler = respond
    with caplog.at_level(logging.INFO):
        run_sweep(tmp_path / "run", with_report=True, base_url=f"{server.origin}/{SECRET}/v1")
    [error] = metaphor.load(tmp_path / "run")["error"].drop_nulls()
    assert server.paths[0] == f"/{SECRET}/v1/chat/completions"
    assert SECRET not in error + caplog.text
    assert find_leaking_files(tmp_path) == []


def test_run_directory_with_recorded_credentials_resumes_without_calls(server, tmp_path, monkeypatch, caplog):
    run_directory, base_url = tmp_path / "run", f"{server.origin}/{SECRET}/v1"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(urls, "_hash_segment", lambda segment, _: segment)
        earlier_release.setattr("metaphor.config.credentials._is_credential", lambda *_: False)
        run_sweep(run_directory, base_url=base_url, models=[{"model": "m", "engine_options": {"api_key": SECRET}}])
    assert find_leaking_files(run_directory / "records")
    request_ids, call_count = metaphor.load(run_directory)["request_id"], len(server.calls)
    monkeypatch.setenv("METAPHOR_CACHE", str(tmp_path / "empty-cache"))
    caplog.clear()
    with caplog.at_level(logging.INFO):
        run_sweep(run_directory, with_report=True, base_url=base_url)
    assert len(server.calls) == call_count
    assert metaphor.load(run_directory)["request_id"].equals(request_ids)
    assert set(find_leaking_files(run_directory)) == set(find_leaking_files(run_directory / "records"))
    with pytest.raises(UserError, match="server was") as error:
        run_sweep(run_directory, base_url=f"{server.origin}/v1")
    assert SECRET not in str(error.value) + caplog.text


def find_control_characters(text):
    return {character for character in text if unicodedata.category(character) in ("Cc", "Cs")} - {"\n", "\t"}


@given(st.text(st.characters(categories=["Cc", "Cs", "Cf", "Ll"])))
def test_escaping_leaves_no_control_and_is_idempotent(text):
    escaped = escape_control_characters(text)
    assert find_control_characters(escaped) == set()
    assert "\u202e" not in escaped
    assert escape_control_characters(escaped) == escaped


def test_escaping_preserves_ordinary_text():
    assert escape_control_characters(text := "naïve 比喻 می\u200cخواهم\n\tnext") == text


CONTROL_SEQUENCES = "\x1b]0;title\x07\x9b2J\x08\x7f"


def test_caller_log_handler_receives_escaped_text(caplog):
    with configure_logging():
        logging.getLogger("metaphor.data").warning("column %s", CONTROL_SEQUENCES)
    assert caplog.messages == [r"column \x1b]0;title\x07\x9b2J\x08\x7f"]


@pytest.mark.parametrize("source", ["server", "heading", "name"])
def test_command_escapes_control_characters(server, tmp_path, source):
    (data_path := tmp_path / "pairs.csv").write_text(f"a{CONTROL_SEQUENCES},b\n1,2\n")
    if source == "server":
        server.handler = lambda _: make_openai_error(401, CONTROL_SEQUENCES)
    dataset = data_path if source == "heading" else "sample"
    model = f"m{CONTROL_SEQUENCES}" if source == "name" else "m"
    flags = ["--model", model, "--base-url", f"{server.origin}/v1", "--dataset", dataset, "--out", tmp_path / "run"]
    result = run_command("run", *flags, "--prompt=qa-zero", "--limit=4")
    assert r"\x1b]0;title" in (result.stdout if source == "name" else result.stderr)
    assert find_control_characters(result.stdout + result.stderr) == set()


def test_only_the_logging_module_prints_or_builds_rich_text():
    paths = {
        path.name
        for path in Path(metaphor.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("print", "Text")
    }
    assert paths == {"logging.py"}
