import csv

import pytest

from metaphor.pipeline import views
from tests.fakes import make_fake_opener, run_sweep
from tests.s3_server import s3  # noqa: F401


@pytest.fixture(autouse=True, scope="module")
def api_key():
    """Set a placeholder key. These tests use API models, which need no files, with a fake engine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CO_API_KEY", "unused")
        yield


@pytest.fixture
def skip_report(monkeypatch):
    """Disable the report, which is slow and has its own tests."""
    monkeypatch.setattr(views, "write_report", lambda *_: None)


class Project:
    """An editable CSV dataset of 500 pairs with no ids, and a run directory for it."""

    def __init__(self, directory):
        self.directory, self.path, self.out = directory, directory / "pairs.csv", directory / "run"
        self.rows = [
            [
                f"Item {index} is a {word}.",
                f"It weighs {index * 7919 % 1000} {unit}.",
                label,
                f"Item {index} is firm.",
            ]
            for index, word in zip(range(250), ["rock", "wall", "tower", "fortress", "hill"] * 50, strict=True)
            for unit, label in (("whole tonnes", "yes"), ("light feathers", "no"))
        ]
        self.sent_requests = []

    def save_dataset(self):
        with self.path.open("w", newline="") as file:
            csv.writer(file).writerows([["premise", "hypothesis", "label", "literal_premise"], *self.rows])

    def run(self, name="a", **settings):
        self.save_dataset()
        self.sent_requests.clear()
        defaults = {"datasets": self.path, "prompts": "qa-zero", "limit": 50, "out": self.out}
        model = {"model": f"cohere/{settings.pop('source', name)}", "name": name}
        return run_sweep(make_fake_opener(self.sent_requests.extend), **{"models": model, **defaults, **settings})[1]

    def find_row_index(self, predictions):
        """Return the index in `rows` of the first `met` row of `predictions`."""
        return [row[:2] for row in self.rows].index(
            list(predictions.filter(variant="met")["premise", "hypothesis"].row(0))
        )


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
