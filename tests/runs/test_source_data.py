"""A run preserves source labels, scores a variant against its own labels, and reads its own `instances.parquet`."""

import polars as pl


def test_predictions_have_each_variants_own_gold_and_source_label(project):
    project.rows = [
        [premise, hypothesis, "entailment" if label == "yes" else "neutral", literal]
        for premise, hypothesis, label, literal in project.rows[:20]
    ]
    negated = [(row[0], f"Not: {row[1]}", row[1], "contradiction") for row in project.rows]
    schema = ["premise", "hypothesis", "original_hypothesis", "label"]
    pl.DataFrame(negated, schema, orient="row").write_csv(project.directory / "neg.csv")
    (card := project.directory / "pairs.yaml").write_text("files: pairs.csv\nvariants: {negation: neg.csv}")
    predictions = project.run(datasets=card, variants=["met", "negation"])
    assert set(predictions["variant", "gold", "source_label"].rows()) == {
        ("met", "entailment", "entailment"),
        ("met", "not_entailment", "neutral"),
        ("negation", "not_entailment", "contradiction"),
    }
    assert (predictions["correct"] == (predictions["prediction"] == predictions["gold"])).all()

    instances = project.out / "instances.parquet"
    assert project.run(datasets=instances, variants=["met", "negation"], out=project.directory / "b").equals(
        predictions
    )
