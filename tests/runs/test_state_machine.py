"""After any sequence of commands and edits, a run has the requested results, and no request was sent twice.

In a copy with missing, truncated or stale files, no command loses an answer.
"""

import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from metaphor.errors import UserError
from metaphor.pipeline import editing, views
from metaphor.runs.run_directory import RunDirectory
from tests.fakes import FakeEngine, run_sweep

MODELS, PROMPTS = st.sampled_from("abc"), st.sampled_from(["qa-zero", "cot"])
INDEX = st.integers(0, 99)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-1])


def read_answers(paths):
    return {row for path in paths for row in pl.read_parquet(path)["request_id", "answer"].drop_nulls().rows()}


class RunStateMachine(RuleBasedStateMachine):
    """`rows` maps a stable row id to its premise. `expected_rows` maps each model and prompt to its row ids."""

    def __init__(self):
        super().__init__()
        self.temporary_directory = tempfile.TemporaryDirectory()
        self.out, self.path = (
            Path(self.temporary_directory.name, "run"),
            Path(self.temporary_directory.name, "pairs.csv"),
        )
        self.rows, self.last_row_id = {}, 0
        for _ in range(6):
            self.add_row()
        self.recorded_rows = dict(self.rows)  # The dataset as the last run read it.
        self.expected_rows, self.current_names, self.processed_requests = {}, {}, set()

    def teardown(self):
        self.temporary_directory.cleanup()

    def read_predictions(self, out):
        if not (out / "predictions.parquet").exists():
            return {}
        rows = pl.read_parquet(out / "predictions.parquet")
        return {
            key: dict(zip(group["premise"], group["answer"].is_not_null(), strict=True)) | {"rows": group.height}
            for key, group in rows.group_by("model", "prompt")
        }

    def run_fake_engine(self, model, prompt, limit, out, interrupt=False, replace=False):
        """Run `model` on the dataset, and return the requests that it processed."""
        rows = [(text, f"Hypothesis {row_id}.", "yes") for row_id, text in self.rows.items()]
        pl.DataFrame(rows, ["premise", "hypothesis", "label"], orient="row").write_csv(self.path)
        sent_requests = []

        def before_batch(requests):
            if interrupt and sent_requests:
                raise KeyboardInterrupt
            sent_requests.extend((model, request.instruction, request.text) for request in requests)

        entry = {"model": f"cohere/{model}", "name": model, "calls_per_minute": 8}
        with suppress(KeyboardInterrupt):
            run_sweep(
                lambda *_: FakeEngine(before_batch),
                replace,
                models=entry,
                prompts=prompt,
                datasets=self.path,
                limit=limit,
                out=out,
            )
        return sent_requests

    def get_evaluated_rows(self):
        return set().union(*self.expected_rows.values())

    def is_dataset_recorded(self):
        return list(self.rows.items()) == list(self.recorded_rows.items())

    def read_row_ids(self, out, key):
        row_ids = {text: row_id for row_id, text in self.rows.items()}
        return {row_ids[text] for text in self.read_predictions(out)[key] if text != "rows"}

    @rule(model=MODELS, prompt=PROMPTS, limit=st.none() | st.integers(1, 8), interrupt=st.booleans())
    def run_model(self, model, prompt, limit, interrupt):
        has_conflict = any(self.rows.get(row_id) != self.recorded_rows[row_id] for row_id in self.get_evaluated_rows())
        if has_conflict:
            with pytest.raises(UserError, match="pairs that have changed"):
                self.run_fake_engine(model, prompt, limit, self.out)
        sent_requests = self.run_fake_engine(model, prompt, limit, self.out, interrupt, replace=has_conflict)
        assert max(Counter([*sent_requests, *self.processed_requests]).values(), default=1) == 1
        self.processed_requests.update(sent_requests)
        self.recorded_rows = dict(self.rows)
        self.expected_rows = {
            key: remaining for key, rows in self.expected_rows.items() if (remaining := rows & self.rows.keys())
        }
        evaluated_rows, name = self.get_evaluated_rows(), self.resolve_name(model)
        model_rows = set().union(*(rows for (model_name, _), rows in self.expected_rows.items() if model_name == name))
        before, after = self.expected_rows.get((name, prompt), set()), self.read_row_ids(self.out, (name, prompt))
        size = min(limit or len(self.rows), len(self.rows))
        assert before <= after
        assert size <= len(after) <= len(before) + size
        assert after <= model_rows if size <= len(model_rows) else after >= model_rows
        assert after <= evaluated_rows if size <= len(evaluated_rows) else after >= evaluated_rows
        if not interrupt:
            assert sum(value is True for value in self.read_predictions(self.out)[name, prompt].values()) >= size
        self.expected_rows[name, prompt] = after

    def resolve_name(self, model):
        """Return the current name of `model`. It keeps a new name as long as it has results."""
        if not any(name == self.current_names.get(model) for name, _ in self.expected_rows):
            self.current_names[model] = model
        return self.current_names[model]

    @rule()
    def add_row(self):
        self.last_row_id += 1
        self.rows = {self.last_row_id: f"{chr(96 + self.last_row_id % 26) * 30} {self.last_row_id}"} | self.rows

    @precondition(lambda self: len(self.rows) > 2)
    @rule(index=INDEX)
    def remove_row(self, index):
        del self.rows[list(self.rows)[index % len(self.rows)]]

    @rule(index=INDEX)
    def fix_typo(self, index):
        row_id = list(self.rows)[index % len(self.rows)]
        self.rows[row_id] = self.rows[row_id][:-1] if self.rows[row_id].endswith("!") else self.rows[row_id] + "!"

    @rule()
    def sort_rows(self):
        self.rows = dict(reversed(self.rows.items()))

    @precondition(lambda self: self.expected_rows)
    @rule(index=INDEX, all_prompts=st.booleans())
    def drop_results(self, index, all_prompts):
        name, prompt = sorted(self.expected_rows)[index % len(self.expected_rows)]
        editing.drop_results(str(self.out), [name], [] if all_prompts else [prompt], [])
        self.expected_rows = {
            key: rows
            for key, rows in self.expected_rows.items()
            if key[0] != name or not (all_prompts or key[1] == prompt)
        }

    @precondition(lambda self: self.expected_rows)
    @rule(index=INDEX)
    def rename_model(self, index):
        old = sorted(self.expected_rows)[index % len(self.expected_rows)][0]
        editing.rename_definition(str(self.out), old, new := f"{old}+")
        self.current_names[old[0]] = new
        self.expected_rows = {
            (new if name == old else name, prompt): rows for (name, prompt), rows in self.expected_rows.items()
        }

    @precondition(lambda self: self.is_dataset_recorded() or not self.expected_rows)
    @rule(model=MODELS, prompt=PROMPTS, limit=st.integers(1, 8), truncate_first=st.booleans())
    def merge_other_run(self, model, prompt, limit, truncate_first):
        other_out = Path(tempfile.mkdtemp(dir=self.temporary_directory.name))
        self.processed_requests.update(self.run_fake_engine(model, prompt, limit, other_out))
        if (name := self.resolve_name(model)) != model:
            editing.rename_definition(str(other_out), model, name)
        if truncate_first:
            partial_copy = self.copy_directory(other_out)
            truncate_file(min(partial_copy.glob("generations/*")))
            editing.merge_runs([str(partial_copy)], str(self.out))
        editing.merge_runs([str(other_out)], str(self.out))
        self.recorded_rows = dict(self.rows)
        self.expected_rows[name, prompt] = self.expected_rows.get((name, prompt), set()) | self.read_row_ids(
            other_out, (name, prompt)
        )

    def copy_directory(self, source):
        return shutil.copytree(source, Path(tempfile.mkdtemp(dir=self.temporary_directory.name), "copy"))

    @precondition(lambda self: self.expected_rows)
    @rule(
        index=INDEX,
        damage_file=st.sampled_from([Path.unlink, truncate_file]),
        command=st.sampled_from(["report", "rename", "drop", "merge", "run"]),
    )
    def run_command_in_damaged_copy(self, index, damage_file, command):
        copy, name = self.copy_directory(self.out), min(self.expected_rows)[0]
        expected_answers = read_answers([copy / "predictions.parquet"])
        paths = sorted(copy.glob("generations/*"))
        damage_file(paths[index % len(paths)])
        commands = {
            "report": lambda: views.read_views(RunDirectory(str(copy))),
            "rename": lambda: editing.rename_definition(str(copy), name, "renamed"),
            "drop": lambda: editing.drop_results(str(copy), [name], [], []),
        }
        if command == "merge":
            editing.merge_runs([str(self.out)], str(copy))
            assert self.read_predictions(copy) == self.read_predictions(self.out)
        elif command == "run":
            self.run_fake_engine("other", "cot", 1, copy, replace=True)
        else:
            with suppress(UserError):
                commands[command]()
            assert (copy / "predictions.parquet").read_bytes() == (self.out / "predictions.parquet").read_bytes()
        assert expected_answers <= read_answers(copy.rglob("predictions.parquet"))

    @invariant()
    def check_mirror_has_same_predictions(self):
        """The mirror is updated after each step without deleting files, so it retains those that were removed."""
        if self.out.exists():
            mirror = shutil.copytree(self.out, Path(self.temporary_directory.name, "mirror"), dirs_exist_ok=True)
            if stale_names := {path.relative_to(mirror) for path in mirror.rglob("*.*")} - {
                path.relative_to(self.out) for path in self.out.rglob("*.*")
            }:
                views.write_views(RunDirectory(str(copy := self.copy_directory(mirror))))
                assert self.read_predictions(copy) == self.read_predictions(self.out)
                assert not any((copy / name).exists() for name in stale_names)

    @invariant()
    def check_predictions_match_expected_rows(self):
        stored = Counter(
            (model, "\n" in text, text.removeprefix("Premise: ").split("\n")[0].split(" ->")[0])
            for model, _, text in self.processed_requests
        )
        expected = {
            (name, prompt): {
                self.recorded_rows[row]: (name[0], prompt == "cot", self.recorded_rows[row]) in stored for row in rows
            }
            | {"rows": len(rows)}
            for (name, prompt), rows in self.expected_rows.items()
        }
        assert self.read_predictions(self.out) == expected


@pytest.mark.parametrize("example_count", [4, pytest.param(60, marks=pytest.mark.soak)])
def test_any_sequence_of_commands_and_edits(example_count, skip_report):
    run_state_machine_as_test(RunStateMachine, settings=settings(max_examples=example_count, stateful_step_count=20))
