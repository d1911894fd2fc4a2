"""Comparison with the paper's published accuracies, for datasets that were run completely."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl

from metaphor.analysis.pairs import CELL, IS_PROBE
from metaphor.config.paper import PAPER_MODELS, PAPER_TEMPERATURE, RAW_FORMAT_MODELS
from metaphor.data.card import PublishedResults, load_built_in_cards
from metaphor.models.definitions import DEFAULT_LABEL_MAX_TOKENS, Model


def _load_published_results(cells: pl.DataFrame) -> dict[str, PublishedResults]:
    return {card.name: card.published for card in load_built_in_cards(cells["dataset"]) if card.published}


def filter_complete_cells(accuracy: pl.DataFrame) -> pl.DataFrame:
    """Keep the cells of `accuracy` that score every pair of one of the paper's datasets."""
    published = _load_published_results(accuracy)
    is_complete = [
        dataset in published
        and pair_count == published[dataset].pairs - published[dataset].missing_pairs.get(variant, 0)
        for dataset, variant, pair_count in accuracy["dataset", "variant", "n"].rows()
    ]
    return accuracy.filter(pl.Series(is_complete, dtype=pl.Boolean), ~IS_PROBE, errors=0).drop_nulls("accuracy")


def find_published_results(accuracy: pl.DataFrame) -> dict[str, PublishedResults]:
    """Return the paper's values for each dataset that `accuracy` covers completely."""
    return _load_published_results(filter_complete_cells(accuracy))


def compare_with_published(accuracy: pl.DataFrame, models: Mapping[str, Model]) -> pl.DataFrame:
    """Join `accuracy` to the paper's values. `models` has the settings that the run directory recorded."""
    short_names = {source.lower(): name for name, source in PAPER_MODELS.items()} | {
        name: name for name in PAPER_MODELS
    }
    matches = [
        (name, paper_model, _describe_differences(paper_model, models.get(name)))
        for name in accuracy["model"].unique()
        if (paper_model := short_names.get((models[name].source if name in models else name).lower()))
    ]
    matched_models = pl.DataFrame(matches, dict.fromkeys(("model", "paper_model", "differs"), pl.String), orient="row")
    return (
        filter_complete_cells(accuracy)
        .join(matched_models, on="model", maintain_order="left")
        .join(_load_published_accuracy(), on=["paper_model", "prompt", "dataset", "variant"], maintain_order="left")
        .select(*CELL, "n", "accuracy", "ci_low", "ci_high", "published", "doubtful", "differs", "marks")
    )


def _load_published_accuracy() -> pl.DataFrame:
    wide = pl.read_csv(
        Path(__file__).with_name("published.tsv"), separator="\t", comment_prefix="#", infer_schema=False
    )
    value = pl.col("value")
    return wide.unpivot(index=["model", "variant", "prompt"], variable_name="dataset").select(
        "prompt",
        "dataset",
        "variant",
        paper_model="model",
        published=value.str.strip_suffix("?").cast(pl.Float64) / 100,
        doubtful=value.str.ends_with("?"),
    )


def _describe_differences(paper_model: str, model: Model | None) -> str:
    if model is None:
        return "settings unknown"
    paper_settings = {"engine": "vllm", "dtype": "bfloat16", "parser": "authors", "temperature": PAPER_TEMPERATURE}
    paper_settings |= {
        "max_tokens": DEFAULT_LABEL_MAX_TOKENS,
        "format": "raw" if paper_model in RAW_FORMAT_MODELS else "chat",
    }
    settings = model.model_dump()
    return "; ".join(
        f"{key} {settings[key]}, not {value}" for key, value in paper_settings.items() if settings[key] != value
    )
