"""The Hugging Face dataset card (README.md) of a balanced subset."""

from collections.abc import Iterator, Sequence
from importlib import metadata

import polars as pl
from huggingface_hub import DatasetCardData

from metaphor.data.card import Card
from metaphor.errors import redact_secrets
from metaphor.reporting.tables.formats import escape_markdown
from metaphor.runs import paths

BALANCED_SUFFIX = "-balanced"

_TITLE = "NLI pairs balanced on overlap and length"
_DESCRIPTION = """\
In each dataset here, the two gold labels are equally frequent and have nearly the same distribution of overlap and
length. A model that uses only those features scores about 50%. Other shortcuts, such as the words of the hypothesis,
may remain.

metaphor-eval {version} selected the pairs by cardinality matching. The labels are balanced in quantile bins of
Levenshtein overlap, word overlap, sentence lengths and their propensity score. The sentences and labels are unchanged.

To evaluate a model, run `metaphor run --model MODEL --dataset DIRECTORY` on a copy of this directory.

## Columns

| Column | Meaning |
| --- | --- |
| `premise`, `hypothesis` | The two sentences. |
| `gold`, `source_label` | `entailment` or `not_entailment`, and the label in the source file. |
| `dataset`, `pair_id` | The source dataset's name with `{suffix}`, and the pair's id in it. |
| `group_id` | Pairs with the same value are not independent. Cluster confidence intervals by it. |
| `overlap` | 1 minus the Levenshtein distance divided by the length of the longer sentence. |
| `length` | The mean number of words in the two sentences. |
| `metaphor_in`, `slices` | The metaphorical sentence, and subsets such as the genre, where they are annotated. |

## Sources

Each source's license applies to its pairs. Check that it permits redistribution before publishing this subset.
"""


def build_hub_card(cards: Sequence[Card], source_counts: Sequence[int], instances: pl.DataFrame) -> bytes:
    """Describe the balanced `instances`. `source_counts` has the number of original pairs of each of `cards`."""
    front_matter = DatasetCardData(
        pretty_name=_TITLE,
        task_categories=["text-classification"],
        task_ids=["natural-language-inference"],
        configs=[{"config_name": "default", "data_files": [{"split": "test", "path": paths.INSTANCES}]}],
    )
    description = _DESCRIPTION.format(version=metadata.version("metaphor-eval"), suffix=BALANCED_SUFFIX)
    sources = "".join(f"| {' | '.join(row)} |\n" for row in _build_source_rows(cards, source_counts, instances))
    caveats = "".join(f"\n{escape_markdown(card.label_caveat)}\n" for card in cards if card.label_caveat)
    return f"---\n{front_matter.to_yaml()}\n---\n\n# {_TITLE}\n\n{description}\n{sources}{caveats}".encode()


def _build_source_rows(
    cards: Sequence[Card], source_counts: Sequence[int], instances: pl.DataFrame
) -> Iterator[list[str]]:
    yield ["Dataset", "Selected pairs", "Source pairs", "Credit", "License", "URL"]
    yield ["---", "---:", "---:", "---", "---", "---"]
    for card, source_count in zip(cards, source_counts, strict=True):
        name = card.name + BALANCED_SUFFIX
        counts = f"{instances.filter(dataset=name).height:,}", f"{source_count:,}"
        cells = name, *counts, card.credit or "", card.licence or "none stated", redact_secrets(card.url or "")
        yield list(map(escape_markdown, cells))
