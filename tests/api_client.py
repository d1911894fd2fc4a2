"""Send requests and sweeps to the fake API servers."""

import json
from contextlib import closing

from metaphor.config.sweep import ModelEntry, build_sweep
from metaphor.engines.api.openai import OpenAIEngine
from metaphor.engines.protocol import GenerationRequest, ReplicaSettings
from metaphor.engines.registry import open_engine
from metaphor.pipeline.runner import Runner
from tests.tiny_models import resolve_model

COHERE_MODEL = "cohere/command-r-plus-08-2024"


def make_requests(count, temperature=0):
    return [GenerationRequest("Say.", str(index), 0, 5, temperature, ("yes", "no")) for index in range(count)]


def open_api_engine(endpoint, model="org/m:7b", prefetch_requests=(), **options):
    """Return a context manager for a new engine. `endpoint` is None for Cohere, or if `options` has a `base_url`."""
    options = ({"base_url": endpoint.url} if endpoint else {}) | options
    credentials = OpenAIEngine.load_credentials(ModelEntry(model=model, **options))
    settings = ReplicaSettings(credentials=credentials, prefetch_requests=prefetch_requests)
    return closing(open_engine(resolve_model(model, **options), settings))


def send_requests(endpoint, requests, model="org/m:7b", **options):
    with open_api_engine(endpoint, model, **options) as engine:
        return engine.process_requests(requests)


def read_usage(run_directory):
    """Return the usage of the only model in the last invocation."""
    *_, invocation = json.loads((run_directory / "run.json").read_text())["invocations"].values()
    return next(iter(invocation["work"].values()), None)


def build_runner(endpoint, run_directory, **settings):
    defaults = {"models": "m", "base_url": endpoint.url} if endpoint else {"models": COHERE_MODEL}
    defaults |= {"prompts": "qa-zero", "variants": "met", "limit": 4, "out": run_directory}
    return Runner(build_sweep(None, defaults | settings))


def run_sweep(endpoint, run_directory, with_report=False, **settings):
    build_runner(endpoint, run_directory, **settings).run(with_report=with_report)
    return read_usage(run_directory)
