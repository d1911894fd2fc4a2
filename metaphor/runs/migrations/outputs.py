"""Identify the derived files of older formats.

Formats 1 and 2 kept no list of the files that they wrote. The tables of formats 1 to 3 do not list the files in
`generations/` that they were derived from.
"""

import re
from collections.abc import Callable
from contextlib import suppress

import polars as pl

from metaphor.runs import paths
from metaphor.runs.plan import Plan
from metaphor.schema import JUDGE_FLAGS, PAIR_COLUMNS
from metaphor.storage.store import READ_ERRORS, Store

_VIEWS_PATTERN = r"run\.json|(instances|predictions|audit)\.parquet|requests/.*-[0-9a-f]{8}\.parquet"
_TABLE_NAMES = (
    "accuracy|agreement|average_flips|averages|bands|controls|diagnostics|effects|flags|flips|floors|gap|leaning|"
    "lost_pairs|models|passing|prompts|published|review|seeds|spread|surface|table10|table2|table9"
)
_REPORT_PATTERN = (
    rf"report\.html|tables/({_TABLE_NAMES})\.(parquet|csv|md|tex)"
    r"|figures/((accuracy|gap|bands)-.*-[0-9a-f]{8}|models-(accuracy|gap|leaning))\.(png|pdf)"
)
_REPORT_TITLE = b"<title>Metaphor interpretation: report</title>"


def get_legacy_output_patterns(store: Store, legacy_plan: Plan | None) -> list[str]:
    """Return regexes for the files that format 1 or 2 wrote. With no `legacy_plan`, that is at most a report."""
    if legacy_plan:
        variants = legacy_plan.manifest.get_variant_kinds()
        return [
            _VIEWS_PATTERN,
            _REPORT_PATTERN,
            *(rf"(paraphrases|rewrites)/{re.escape(variant)}\.parquet" for variant in variants),
        ]
    has_report = store.get_size(paths.PREDICTIONS) and store.get_size(paths.REPORT)
    return [_REPORT_PATTERN] if has_report and _REPORT_TITLE in store.read_bytes(paths.REPORT)[:1000] else []


def count_unstored_answers(
    content: bytes, responses: pl.DataFrame, get_judge_requests: Callable[[], pl.DataFrame]
) -> int:
    """Count the results in the Parquet table `content` whose answers are not in `responses`.

    An audit has no request ids, so `get_judge_requests` returns the `request_id` of each pair and `flag`.
    """
    is_stored = pl.col("request_id").is_in(responses.drop_nulls("answer")["request_id"].implode())
    with suppress(*READ_ERRORS):
        table = pl.scan_parquet(content)
        if "judge" in (columns := table.collect_schema()) and "request_id" not in columns:
            flags = table.unpivot(JUDGE_FLAGS, index=PAIR_COLUMNS, variable_name="flag").drop_nulls("value").collect()
            requests = get_judge_requests().join(flags, on=[*PAIR_COLUMNS, "flag"], how="semi")
            return requests.filter(~is_stored.any().over(*PAIR_COLUMNS, "flag")).height
        has_result = pl.any_horizontal(pl.col("^(answer|prediction|score|reply)$").is_not_null())
        return int(table.filter(has_result, ~is_stored).select(pl.len()).collect().item())
    return 0
