"""Resuming and merging runs that have masks."""

import pytest

import metaphor
from metaphor.errors import UserError

pytestmark = pytest.mark.usefixtures("skip_report")


def write_card(project, *lines):
    """Give both pairs of each contrast one substituted word, and return the path of a card with `lines`."""
    project.rows = [
        [f"Wall {index} sleeps tonight.", f"Wall {index} {verb} tonight.", label, ""]
        for index in range(20)
        for verb, label in (("rests", "yes"), ("moves", "no"))
    ]
    path = project.directory / "walls.yaml"
    path.write_text("\n".join(["files: pairs.csv", "metaphor_in: premise", *lines]))
    return path


def test_adding_a_mask_source_to_a_card_sends_only_the_masked_requests(project):
    project.run(datasets=write_card(project), variants="met", limit=10)
    card = write_card(project, "substitution: true")
    project.run(datasets=card, variants="met", limit=10)
    assert project.sent_requests == []
    predictions = project.run(datasets=card, variants="masked", limit=10)
    assert [request.text.count("___") for request in project.sent_requests] == [1] * 20
    assert project.run(datasets=card, variants="masked", limit=10).equals(predictions)
    assert project.sent_requests == []


def test_changed_mask_needs_replace(project):
    project.run(datasets=(card := write_card(project, "substitution: true")), variants="masked")
    for row in project.rows[:2]:
        row[1] = row[1].replace("tonight", "now").replace("Wall", "Wall" * (row[2] == "yes"))
    with pytest.raises(UserError, match="pairs that have changed"):
        project.run(datasets=card, variants="met")
    predictions = project.run(datasets=card, variants="met", replace=True)
    assert predictions.filter(variant="masked").height == 38  # The new mask leaves too few words for a control.


def test_merge_combines_the_masks_of_two_runs(project):
    card, other_directory = write_card(project, "substitution: true"), project.directory / "other"
    project.run("a", datasets=card, variants="masked", limit=10)
    project.run("b", datasets=card, variants="masked", limit=20, out=other_directory)
    metaphor.merge(other_directory, out=project.out)
    counts = metaphor.load(project.out).filter(variant="masked-control").drop_nulls("answer")["model"].value_counts()
    assert dict(counts.rows()) == {"a": 10, "b": 20}
