"""Selection of the prompts, datasets and pairs on which models are comparable."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import starmap
from typing import Literal

import polars as pl

from metaphor.analysis.eligibility import Candidate, CellKey, CellStatus, find_candidates
from metaphor.analysis.intervals import MIN_GROUPS
from metaphor.analysis.marks import IS_USABLE, MAX_ERROR_RATE, PROBABILITY_MARKS
from metaphor.analysis.pairs import CELL, exclude_probes
from metaphor.analysis.pairwise import MIN_CONTRASTS, find_shared_sentences
from metaphor.data.card import load_built_in_cards
from metaphor.schema import CLASSIFIER, MET, PAIR_COLUMNS, SAMPLE_DATASET

Measure = Literal["accuracy", "choice"]

_REQUIRED_VALUES = {"accuracy": "labels", "choice": "usable scores"}
# A dataset with fewer groups has no usable confidence interval.
_MIN_DATASET_GROUPS = 3
_CELL_KEY = ("prompt", "dataset", "variant")
_GROUP_COUNT = pl.struct("dataset", "group_id").n_unique()
_IS_CLASSIFIER = pl.col("prompt") == CLASSIFIER


@dataclass(frozen=True)
class CommonPairs:
    """The `rows` of the pair table that `models` have in common, and descriptions of the `exclusions`.

    `rows` also includes marked models that answered nearly all those pairs, but they do not affect the selection.
    """

    rows: pl.DataFrame
    exclusions: list[str]
    models: list[str]
    incomplete_models: list[str]  # Marked models that lack a few of the pairs.
    sentences: pl.DataFrame  # For pairwise accuracy, the contrasts on each dataset's main side.

    def get_unique_values(self, column: str) -> list[str]:
        return self.rows[column].unique(maintain_order=True).to_list()


@dataclass(frozen=True)
class _Selection:
    models: list[str]
    rows: pl.DataFrame
    shares_prompts: bool = True


def find_common_pairs(
    pairs: pl.DataFrame, instances: pl.DataFrame, accuracy: pl.DataFrame, measure: Measure
) -> CommonPairs:
    """Keep the `met` pairs that every model in the verdict answered under the prompts that they share on a dataset.

    Pairwise accuracy does not depend on a prompt's labels, so if no prompt is shared each model keeps all its prompts.
    """
    cells = _get_cells(accuracy, measure)
    attempted = pairs.drop("marks").join(cells, on=CELL, maintain_order="left")
    attempted = attempted.join(
        instances.select(*PAIR_COLUMNS, "metaphor_in", "overlap"), on=PAIR_COLUMNS, maintain_order="left"
    )
    is_answered = pl.col("has_value") & pl.col("correct" if measure == "accuracy" else "score").is_not_null()
    attempted = attempted.with_columns(is_answered=is_answered)
    answered = attempted.filter("is_answered")
    eligible = _keep_preferred_data(attempted)
    # If every model is marked there is no verdict, and the table uses the pairs that they share.
    selection = _select_models(eligible, measure) or _select_models(
        _keep_preferred_data(answered).with_columns(status=CellStatus.USABLE.value), measure
    )
    selection = selection or _Selection([], answered.clear())
    rows, sentences = selection.rows, find_shared_sentences(instances.clear())
    if measure == "choice":
        rows, sentences = _keep_contrasts(rows, instances)
    marked, incomplete_models = _find_marked_rows(answered, rows, selection)
    ordered_rows = answered.join(
        pl.concat(part.select(*CELL, "pair_id") for part in (rows, marked)),
        on=[*CELL, "pair_id"],
        how="semi",
        maintain_order="left",
    )
    exclusions = [
        *_describe_excluded_data(attempted.filter(pl.col("model").is_in(selection.models)), rows, measure),
        *_describe_excluded_models(exclude_probes(accuracy), attempted, ordered_rows, measure),
    ]
    return CommonPairs(ordered_rows, exclusions, selection.models, incomplete_models, sentences)


def _get_cells(accuracy: pl.DataFrame, measure: Measure) -> pl.DataFrame:
    """List each model's cells of `met`, or else of its first variant, with their `marks` and `status`."""
    variant = pl.col("variant")
    cells = exclude_probes(accuracy).filter(
        variant == pl.when((variant == MET).any()).then(pl.lit(MET)).otherwise(variant.first()).over("model")
    )
    cells = cells.select(
        *CELL, marks="marks" if measure == "accuracy" else "choice_marks", has_value=pl.col(measure).is_not_null()
    )
    is_incomplete = cells.select(PROBABILITY_MARKS).select(~IS_USABLE).to_series()
    status = pl.when(is_incomplete).then(CellStatus.INCOMPLETE.value).when(IS_USABLE).then(CellStatus.USABLE.value)
    return cells.with_columns(status=status.otherwise(CellStatus.UNPARSED.value)).filter(
        pl.col("has_value") | is_incomplete
    )


def _get_fallback_data(rows: pl.DataFrame) -> dict[str, pl.Expr]:
    """Map a description to a filter for each kind of data that is used only if a model has no other, worst first."""
    cards = load_built_in_cards(rows["dataset"].unique().sort())
    return {
        f"{SAMPLE_DATASET}, which is a demonstration": pl.col("dataset") == SAMPLE_DATASET,
        "pairs with no figure of speech": pl.col("metaphor_in").eq_missing("neither"),
        **{
            f"{card.name}, whose labels differ from entailment": pl.col("dataset") == card.name
            for card in cards
            if card.label_caveat
        },
    }


def _keep_preferred_data(rows: pl.DataFrame) -> pl.DataFrame:
    """Keep each model's rows of its lowest `tier`, a bit field of the fallback conditions that hold."""
    tier = pl.lit(0)
    for condition in (
        pl.col("variant") != MET,
        *_get_fallback_data(rows).values(),
        pl.n_unique("group_id").over(CELL) < _MIN_DATASET_GROUPS,
    ):
        tier = 2 * tier + condition.cast(pl.Int32)
    return rows.with_columns(tier=tier).filter(pl.col("tier") == pl.min("tier").over("model"))


def _select_models(rows: pl.DataFrame, measure: Measure) -> _Selection | None:
    """Select the best valid set of models: by tier, then `MIN_GROUPS`, then fewest dropped cells, then size."""
    models = rows.group_by("model", maintain_order=True).agg(pl.first("tier"), group_count=_GROUP_COUNT)
    tiers, indices = dict(models["model", "tier"].rows()), {name: index for index, name in enumerate(models["model"])}
    small_models = set(models.filter(pl.col("group_count") < MIN_GROUPS)["model"])
    options = [
        (candidate, shares_prompts)
        for shares_prompts in ((True, False) if measure == "choice" else (True,))
        for candidate in _list_candidates(rows, shares_prompts)
    ]

    def get_sort_key(option: tuple[Candidate, bool]) -> tuple[object, ...]:
        candidate, shares_prompts = option
        members = candidate.models
        dropped_count = len(candidate.dropped_cells)
        size = (-len(members), not shares_prompts, -len(candidate.cells))
        return (
            tiers[min(members)],
            not small_models.isdisjoint(members),
            dropped_count,
            size,
            sorted(map(indices.__getitem__, members)),
        )

    @cache
    def make_selection(candidate: Candidate, shares_prompts: bool) -> _Selection:
        members = sorted(candidate.models, key=indices.__getitem__)
        return _Selection(members, _find_common_rows(rows, candidate, shares_prompts), shares_prompts)

    def find_first_selection(choices: Iterable[tuple[Candidate, bool]], min_groups: int) -> _Selection | None:
        selections = starmap(make_selection, choices)
        return next(
            (selection for selection in selections if selection.rows.select(_GROUP_COUNT).item() >= min_groups), None
        )

    options.sort(key=get_sort_key)
    if not (best := find_first_selection(options, 1)):
        return None
    best_tier = tiers[min(best.models)]
    large_options = (
        option
        for option in options
        if tiers[min(option[0].models)] == best_tier and small_models.isdisjoint(option[0].models)
    )
    best = find_first_selection(large_options, MIN_GROUPS) or best
    if len(best.models) > 1:
        return best
    # A comparison on few groups is better than none.
    return find_first_selection((option for option in options if option[0].models > set(best.models)), 1) or best


def _list_candidates(rows: pl.DataFrame, shares_prompts: bool) -> Iterator[Candidate]:
    """List the valid subsets of the models that ran a common pair, under a common prompt if `shares_prompts`."""
    rows = rows.select(*CELL, "pair_id", "status")
    if not shares_prompts:
        rows = rows.with_columns(prompt=pl.lit(""))
    elif (classifiers := rows.filter(_IS_CLASSIFIER)).height:  # A classifier's answers count under every prompt.
        repeated = classifiers.drop("prompt").join(rows.select("prompt").unique(), how="cross")
        rows = pl.concat([rows.filter(~_IS_CLASSIFIER), repeated], how="diagonal")
    statuses: dict[str, dict[CellKey, CellStatus]] = defaultdict(dict)
    for model, prompt, dataset, variant, status in rows.group_by(CELL).agg(pl.max("status")).rows():
        statuses[model][prompt, dataset, variant] = CellStatus(status)
    # Pairs with the same set of models yield the same candidates, so one represents each set.
    keyed = rows.select("model", key=pl.struct("prompt", *PAIR_COLUMNS).hash())
    examples = keyed.group_by("key").agg(signature=(pl.col("model").hash() // 2**20).sum()).unique("signature")
    model_sets = keyed.join(examples, on="key", how="semi").group_by("key").agg("model")["model"]
    return find_candidates(statuses, map(frozenset, model_sets.to_list()))


def _find_common_rows(rows: pl.DataFrame, candidate: Candidate, shares_prompts: bool) -> pl.DataFrame:
    cells = pl.DataFrame(list(candidate.cells), dict.fromkeys(_CELL_KEY, pl.String), orient="row")
    rows = _keep_cells(rows.filter(pl.col("model").is_in(candidate.models), "is_answered"), cells, shares_prompts)
    cell_counts = rows.group_by("dataset").agg(cell_count=pl.struct("model", "prompt").n_unique())
    complete = rows.group_by(PAIR_COLUMNS).len("cell_count").join(cell_counts, on=["dataset", "cell_count"])
    rows = rows.join(complete, on=PAIR_COLUMNS, how="semi", maintain_order="left")
    large_datasets = rows.filter(pl.n_unique("group_id").over("dataset") >= _MIN_DATASET_GROUPS)
    return large_datasets if large_datasets.height else rows


def _keep_cells(rows: pl.DataFrame, cells: pl.DataFrame, shares_prompts: bool) -> pl.DataFrame:
    rows = rows.join(cells, on=["dataset", "variant"], how="semi", maintain_order="left")
    is_shared = pl.struct(_CELL_KEY).is_in(cells.select(_CELL_KEY).to_struct().implode())
    return rows.filter(is_shared | _IS_CLASSIFIER) if shares_prompts else rows


def _keep_contrasts(rows: pl.DataFrame, instances: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Keep the rows in contrasts among the common pairs, in datasets with `MIN_CONTRASTS`, and list those contrasts."""
    variants = [MET, *rows["variant"].unique()]
    instances = instances.filter(pl.col("variant").is_in(variants)).join(
        rows, on=["dataset", "pair_id"], how="semi", maintain_order="left"
    )
    sentences = (
        find_shared_sentences(instances).filter("main").join(rows, on=PAIR_COLUMNS, how="semi", maintain_order="left")
    )
    labels = (
        sentences.join(instances.select(*PAIR_COLUMNS, "gold"), on=PAIR_COLUMNS)
        .group_by("dataset", "sentence", "gold")
        .len()
    )
    sets = labels.group_by("dataset", "sentence").agg(contrasts=pl.col("len").cast(pl.Int64).product())
    datasets = sets.filter(pl.sum("contrasts").over("dataset") >= MIN_CONTRASTS)
    sentences = sentences.join(datasets, on="dataset", how="semi", maintain_order="left")
    return rows.join(sentences, on=PAIR_COLUMNS, how="semi", maintain_order="left"), sentences


def _find_marked_rows(
    answered: pl.DataFrame, common: pl.DataFrame, selection: _Selection
) -> tuple[pl.DataFrame, list[str]]:
    """Return the rows of the marked models that have nearly all the `common` pairs, and name those that lack some."""
    cells = common.select(_CELL_KEY).unique()
    prompted = cells.filter(~_IS_CLASSIFIER)
    shares_prompts = selection.shares_prompts and prompted.height > 0
    rows = answered.filter(~pl.col("model").is_in(selection.models)).join(common, on=PAIR_COLUMNS, how="semi")
    rows = _keep_cells(rows, cells, shares_prompts).filter((~IS_USABLE).any().over("model"))
    expected = common.group_by("dataset").agg(
        pair_count=pl.n_unique("pair_id"), prompt_count=pl.col("prompt").filter(~_IS_CLASSIFIER).n_unique()
    )
    prompt_count = (
        pl.when(_IS_CLASSIFIER).then(1).otherwise("prompt_count")
        if shares_prompts
        else pl.n_unique("prompt").over("model", "dataset")
    )
    rows = rows.join(expected, on="dataset").filter(pl.len().over("model", *PAIR_COLUMNS) == prompt_count)
    coverage = rows.group_by("model", "dataset").agg(share=pl.n_unique("pair_id") / pl.first("pair_count"))
    models = coverage.group_by("model").agg(pl.min("share"), dataset_count=pl.len())
    models = models.filter(pl.col("share") >= 1 - MAX_ERROR_RATE, dataset_count=expected.height)
    return rows.join(models, on="model", how="semi"), sorted(models.filter(pl.col("share") < 1)["model"])


def _describe_excluded_data(attempted: pl.DataFrame, common: pl.DataFrame, measure: Measure) -> Iterator[str]:
    """Name the data that the verdict's models ran and that is not in `common`."""
    for description, condition in _get_fallback_data(attempted).items():
        if attempted.select(condition.any()).item() and not common.select(condition.any()).item():
            attempted = attempted.filter(~condition)
            yield description
    for column in ("dataset", "prompt"):
        values = attempted.group_by(column, maintain_order=True).agg(
            is_flawed=pl.col("model").filter(~IS_USABLE).n_unique() == common["model"].n_unique(),
            is_small=_GROUP_COUNT < _MIN_DATASET_GROUPS,
        )
        reasons = {
            "where every model has missing responses or text that it cannot tokenize": pl.col("is_flawed"),
            "with too few independent pairs": ~pl.col("is_flawed") & pl.col("is_small"),
            f"for which not every model has {_REQUIRED_VALUES[measure]} on the same pairs": ~pl.col("is_flawed")
            & ~pl.col("is_small"),
        }
        for reason, condition in reasons.items():
            yield from _describe_missing(values.filter(condition), common, column, reason)
        attempted = attempted.join(common.select(column).unique(), on=column, how="semi")
    if excluded_count := attempted.select(PAIR_COLUMNS).n_unique() - common.select(PAIR_COLUMNS).n_unique():
        suffix = " or which are in no contrast" if measure == "choice" else ""
        yield f"{excluded_count:,} of the pairs, which not every model answered{suffix}"


def _describe_excluded_models(
    accuracy: pl.DataFrame, attempted: pl.DataFrame, common: pl.DataFrame, measure: Measure
) -> Iterator[str]:
    answered = attempted.filter("is_answered")
    no_values_reason = "which gave no labels" if measure == "accuracy" else "with no usable scores or too few contrasts"
    yield from _describe_missing(accuracy, answered, "model", no_values_reason)
    models = attempted.group_by("model", maintain_order=True).agg(
        has_answers=pl.col("is_answered").any(), is_flawed=~IS_USABLE.all(), is_small=_GROUP_COUNT < MIN_GROUPS
    )
    reasons = {
        "which has flawed or missing responses": pl.col("is_flawed"),
        "which answered too few pairs": ~pl.col("is_flawed") & pl.col("is_small"),
        "which ran on other prompts or pairs": ~pl.col("is_flawed") & ~pl.col("is_small"),
    }
    for reason, condition in reasons.items():
        yield from _describe_missing(models.filter("has_answers", condition), common, "model", reason)


def _describe_missing(before: pl.DataFrame, after: pl.DataFrame, column: str, reason: str) -> Iterator[str]:
    kept = set(after[column].unique())
    if names := [name for name in before[column].unique(maintain_order=True) if name not in kept]:
        noun = column if len(names) == 1 else f"{column}s"
        yield f"the {noun} {', '.join(names)}, {reason}"
