"""HTTP servers on loopback."""

import json
import os
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.commands import wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def serve_http(handler):
    """Serve `handler(path) -> (status, headers, body)` and yield the URL. A POST also passes its headers and JSON."""

    class RequestHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with suppress(ConnectionError):  # The client may have been killed, or have timed out.
                self.write_response(*handler(self.path, self.headers, payload))

        def do_GET(self):
            with suppress(ConnectionError):
                self.write_response(*handler(self.path))

        def write_response(self, status, headers, body):
            self.send_response(status)
            for name, value in ({"Content-Length": str(len(body))} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def make_json_response(body, status=200, **headers):
    return status, {"Content-Type": "application/json"} | headers, json.dumps(body).encode()


def edit_body(response, edit):
    """Return `response` after `edit` has changed its JSON in place."""
    body = json.loads(response[2])
    edit(body)
    return make_json_response(body)


def make_cohere_response(text, finish_reason="COMPLETE", **message):
    """Build a response of Cohere's /v2/chat."""
    body = {
        "id": "1",
        "finish_reason": finish_reason,
        "message": {"role": "assistant"} | ({"content": [{"type": "text", "text": text}]} if text else {}) | message,
        "usage": {"billed_units": {"input_tokens": 7, "output_tokens": 2}},
    }
    return make_json_response(body)


def make_cohere_error(status, message, **headers):
    return make_json_response({"message": message}, status, **headers)


class FakeCohereServer:
    """Cohere's chat API. It records each payload in `calls`, and responds with `handler(last message's text)`."""

    KEY = "the-only-valid-key"

    def __init__(self):
        self.reset()

    def reset(self):
        self.handler = make_cohere_response
        self.calls = []

    def __call__(self, path, headers, payload):
        assert path.endswith("/v2/chat")
        self.calls.append(payload)
        if headers["Authorization"] != f"Bearer {self.KEY}":
            return make_cohere_error(401, f"invalid api token {headers['Authorization']}")
        return self.handler(payload["messages"][-1]["content"])

    def get_prompt_texts(self):
        return [call["messages"][-1]["content"] for call in self.calls]


def make_openai_response(text="yes", finish_reason="stop", top_logprobs=None, fingerprint="fp_1", **message):
    """Build a response of OpenAI's /chat/completions. `top_logprobs` maps first tokens to log probabilities."""
    top_tokens = [{"token": token, "logprob": logprob} for token, logprob in (top_logprobs or {}).items()]
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": text} | message,
        "logprobs": {"content": [top_tokens[0] | {"top_logprobs": top_tokens}]} if top_tokens else None,
    }
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    body = {"model": "m-2026", "system_fingerprint": fingerprint, "choices": [choice], "usage": usage}
    return make_json_response(body)


def make_openai_error(status, message, **headers):
    return make_json_response({"error": {"message": message}}, status, **headers)


class FakeOpenAIServer:
    """An OpenAI-compatible API. It records each request, and responds with `handler(payload)`."""

    def __init__(self):
        self.handler = lambda _: make_openai_response()
        self.calls, self.paths, self.headers = [], [], []

    def __call__(self, path, headers, payload):
        self.calls.append(payload)
        self.paths.append(path)
        self.headers.append(headers)
        return self.handler(payload)


@contextmanager
def run_model_server(command, log_path):
    """Start a llama.cpp or vLLM server on a free port, and yield its base URL once it is healthy."""
    port = find_free_port()
    with log_path.open("w") as log_file:
        arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(arguments, stdout=log_file, stderr=log_file, start_new_session=True)

    def is_ready():
        assert process.poll() is None, log_path.read_text()[-3000:]
        with suppress(httpx.HTTPError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    try:
        wait_until(is_ready, 600)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
