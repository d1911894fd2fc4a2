"""Engines that respond immediately or fail on demand, which a real model cannot be made to do."""

import os
import sys
from pathlib import Path

from ray import cloudpickle

from metaphor.config.sweep import build_sweep
from metaphor.engines.protocol import Outcome, Response
from metaphor.engines.registry import open_engine
from metaphor.pipeline.runner import Runner
from metaphor.runs import paths
from tests import commands

# Ray's workers cannot import the tests.
cloudpickle.register_pickle_by_value(sys.modules[__name__])
cloudpickle.register_pickle_by_value(commands)


class FakeEngine:
    """Responds with the first label word in bold, or delegates to `engine`. `before_batch` runs in the worker."""

    def __init__(self, before_batch=None, engine=None):
        self.before_batch = before_batch
        self.engine = engine

    def process_requests(self, requests):
        if self.before_batch:
            self.before_batch(requests)
        if self.engine:
            return self.engine.process_requests(requests)
        words = (request.first_words[0] if request.first_words else "Plain." for request in requests)
        return [
            Response(Outcome.FINISHED, f"**{word}**", input=request.text, prompt_tokens=1)
            for request, word in zip(requests, words, strict=True)
        ]

    def close(self):
        pass


def make_fake_opener(before_batch=None):
    return lambda model, settings: FakeEngine(before_batch)


def make_real_opener(before_batch=None):
    return lambda model, settings: FakeEngine(before_batch, open_engine(model, settings))


def fail_if_opened(*_):
    raise RuntimeError("a model was loaded")


def exit_process(*_):
    os._exit(1)


def raise_cuda_error(*_):
    raise RuntimeError("CUDA error")


def make_batch_hook(batch_number, directory, action):
    """Return a hook that calls `action` before batch `batch_number`, counted from 1 across all workers."""

    def count_batch(_):
        with Path(directory, "batches").open("a") as counter_file:
            counter_file.write(".")
            counter_file.flush()
            if counter_file.tell() == batch_number:
                action()

    return count_batch


def run_sweep(opener, replace=False, command="run", **settings):
    """Run a sweep with the real runner on the engines of `opener`. Return the failure count and the predictions."""
    runner = Runner(build_sweep(None, settings), command, replace=replace, open_engine=opener)
    failed_count = runner.run(with_report=False).failed_count
    return failed_count, runner.run_directory.store.read_table(paths.PREDICTIONS) if command == "run" else None


def dry_run_sweep(command="run", **settings):
    return Runner(build_sweep(None, settings), command).dry_run()
