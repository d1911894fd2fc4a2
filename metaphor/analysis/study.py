"""A run's validated predictions, and the results that several parts of the report share.

The report calls an analysis directly if only one table needs it.
"""

from collections.abc import Callable
from functools import cached_property
from threading import Lock
from typing import Any

import polars as pl

from metaphor.analysis.accuracy import (
    add_adjusted_accuracy,
    add_pairwise_accuracy,
    compute_accuracy,
    compute_average_accuracy,
    count_errors,
    count_lost_text_pairs,
    summarize_unparsed_answers,
)
from metaphor.analysis.audit import compare_passing_pairs, compute_flag_rates
from metaphor.analysis.baselines import compute_baselines
from metaphor.analysis.calibration import compute_calibrated_accuracy
from metaphor.analysis.comparisons import compute_flips, compute_measure_flips
from metaphor.analysis.controls import compare_with_controls, find_lit_substitutes, rename_to_lit
from metaphor.analysis.diagnostics import compute_diagnostics
from metaphor.analysis.effects import build_design_table, compute_band_accuracy, compute_overlap_bias, estimate_effects
from metaphor.analysis.examples import sample_lost_pairs
from metaphor.analysis.grouping import merge_equivalent_groups
from metaphor.analysis.headlines import compute_headlines
from metaphor.analysis.intervals import MIN_GROUPS
from metaphor.analysis.label_order import compute_order_effects, exclude_swapped_prompts
from metaphor.analysis.marks import IS_USABLE
from metaphor.analysis.masking import estimate_masking_effects
from metaphor.analysis.matching import compute_heuristic_accuracy, compute_matched_accuracy, list_heuristic_members
from metaphor.analysis.pairs import (
    CELL,
    build_instance_table,
    build_pair_table,
    exclude_variants,
    find_relabeled_variants,
)
from metaphor.analysis.pairwise import compute_pairwise_accuracy, find_shared_sentences
from metaphor.analysis.probes import estimate_probe_effects
from metaphor.analysis.ranking import Ranking, rank_models
from metaphor.analysis.seeds import compute_seed_variation
from metaphor.analysis.selection import Selection
from metaphor.analysis.slices import compute_slice_accuracy, list_slice_members
from metaphor.analysis.surface import add_surface_features, summarize_surface_features
from metaphor.analysis.validation import validate_predictions
from metaphor.runs.manifest import Manifest
from metaphor.schema import AUDIT, PAIR_COLUMNS, SIDES


class locked_cached_property[T](cached_property[T]):
    """A `cached_property` that is computed only once even if several threads read it, as the report's do."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self._lock = Lock()

    def __get__(self, instance: object, owner: type | None = None) -> T:  # type: ignore[override]
        with self._lock:
            return super().__get__(instance, owner)


class Study:
    """Validated predictions, and the tables derived from them. Each table is computed on first access.

    Args:
        predictions: The rows of `predictions.parquet`.
        manifest: Identifies the paper's models and the control variants.
        audit: The rows of `audit.parquet`.
        selection: The models, prompts and datasets to keep.

    Raises:
        UserError: If `predictions` is invalid, or `selection` names something that it lacks.
    """

    def __init__(
        self,
        predictions: pl.LazyFrame,
        manifest: Manifest | None = None,
        audit: pl.DataFrame | None = None,
        selection: Selection | None = None,
    ) -> None:
        self.manifest = manifest or Manifest()
        predictions = (selection or Selection()).filter_predictions(validate_predictions(predictions))
        self.predictions, self._instances = merge_equivalent_groups(predictions, build_instance_table(predictions))
        self._audit = AUDIT.to_frame() if audit is None else audit

    @locked_cached_property
    def instances(self) -> pl.DataFrame:
        return add_surface_features(self._instances)

    @locked_cached_property
    def pairs(self) -> pl.DataFrame:
        return build_pair_table(self.predictions)

    @locked_cached_property
    def audit(self) -> pl.DataFrame:
        return self._audit.join(self._instances, on=[*PAIR_COLUMNS, *SIDES], how="semi", maintain_order="left")

    @locked_cached_property
    def sentences(self) -> pl.DataFrame:
        return find_shared_sentences(self._instances)

    @locked_cached_property
    def pairwise_accuracy(self) -> pl.DataFrame:
        return compute_pairwise_accuracy(self.pairs, self.sentences)

    @locked_cached_property
    def accuracy(self) -> pl.DataFrame:
        return add_pairwise_accuracy(compute_accuracy(self.pairs), self.pairwise_accuracy, self.sentences)

    @locked_cached_property
    def averages(self) -> pl.DataFrame:
        return compute_average_accuracy(self.pairs, self.accuracy)

    @locked_cached_property
    def unparsed_answers(self) -> pl.DataFrame:
        return summarize_unparsed_answers(self.predictions, self.accuracy)

    @locked_cached_property
    def errors(self) -> pl.DataFrame:
        return count_errors(self.predictions)

    @locked_cached_property
    def lost_text(self) -> pl.DataFrame:
        return count_lost_text_pairs(self.pairs)

    @locked_cached_property
    def seed_variation(self) -> pl.DataFrame:
        return compute_seed_variation(self.predictions, self.accuracy)

    @locked_cached_property
    def surface(self) -> pl.DataFrame:
        return summarize_surface_features(self.instances)

    @locked_cached_property
    def _baseline_tables(self) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
        return compute_baselines(self.pairs, self.instances, self.sentences)

    @locked_cached_property
    def baselines(self) -> pl.DataFrame:
        return self._baseline_tables[0]

    @locked_cached_property
    def adjusted_accuracy(self) -> pl.DataFrame:
        """The report's `accuracy` table: `accuracy` with `calibrated` and `matched`."""
        matched = compute_matched_accuracy(self.pairs, self.instances)
        return add_adjusted_accuracy(self.accuracy, compute_calibrated_accuracy(self.pairs), matched)

    @locked_cached_property
    def heuristic_members(self) -> pl.DataFrame:
        return list_heuristic_members(self._baseline_tables[2])

    @locked_cached_property
    def heuristics(self) -> pl.DataFrame:
        return compute_heuristic_accuracy(self.pairs, self.heuristic_members)

    @locked_cached_property
    def accuracy_with_baselines(self) -> pl.DataFrame:
        return self.accuracy.join(self._baseline_tables[1], on=CELL, maintain_order="left")

    @locked_cached_property
    def tested_pairs(self) -> pl.DataFrame:
        """`pairs` without swapped prompts, which would count twice in each family of tests."""
        return exclude_swapped_prompts(self.pairs)

    @locked_cached_property
    def relabeled_variants(self) -> pl.DataFrame:
        return find_relabeled_variants(self._instances)

    @locked_cached_property
    def comparable_pairs(self) -> pl.DataFrame:
        """`tested_pairs` of the variants with the gold labels of `met`, which every comparison with it assumes."""
        return exclude_variants(self.tested_pairs, self.relabeled_variants)

    @locked_cached_property
    def comparable_instances(self) -> pl.DataFrame:
        return exclude_variants(self.instances, self.relabeled_variants)

    @locked_cached_property
    def flips(self) -> pl.DataFrame:
        return compute_flips(self.comparable_pairs)

    @locked_cached_property
    def flag_rates(self) -> pl.DataFrame:
        return compute_flag_rates(self.audit)

    @locked_cached_property
    def passing_flips(self) -> pl.DataFrame:
        return compare_passing_pairs(self.comparable_pairs, self.audit)

    @locked_cached_property
    def controls(self) -> pl.DataFrame:
        return compare_with_controls(
            self.comparable_pairs, self.comparable_instances, self.manifest.get_variant_kinds()
        )

    @locked_cached_property
    def lit_substitutes(self) -> dict[str, str]:
        return find_lit_substitutes(self.comparable_instances, self.manifest.get_variant_kinds())

    @locked_cached_property
    def _lit_pairs(self) -> pl.DataFrame:
        return rename_to_lit(self.comparable_pairs, self.lit_substitutes)

    @locked_cached_property
    def _lit_instances(self) -> pl.DataFrame:
        return rename_to_lit(self.comparable_instances, self.lit_substitutes)

    @locked_cached_property
    def _design(self) -> pl.DataFrame:
        return build_design_table(self._lit_pairs, self._lit_instances)

    @locked_cached_property
    def _effect_tables(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        return estimate_effects(self._design, rename_to_lit(self.flips, self.lit_substitutes))

    @locked_cached_property
    def effects(self) -> pl.DataFrame:
        return self._effect_tables[0]

    @locked_cached_property
    def gap(self) -> pl.DataFrame:
        return self._effect_tables[1]

    @locked_cached_property
    def overlap_bias(self) -> pl.DataFrame:
        return compute_overlap_bias(self._design)

    @locked_cached_property
    def bands(self) -> pl.DataFrame:
        return compute_band_accuracy(self._lit_pairs, self._lit_instances)

    @locked_cached_property
    def rankings(self) -> list[Ranking]:
        """The ranking by accuracy, and by pairwise accuracy if that covers a model that accuracy cannot rank."""
        tables = self.tested_pairs, self.instances, self.accuracy, self._baseline_tables[2]
        by_accuracy = rank_models(*tables, "accuracy")
        if not (unranked := set(self.accuracy["model"]) - set(by_accuracy.table.filter(IS_USABLE)["model"])):
            return [by_accuracy]
        by_pairwise = rank_models(*tables, "choice")
        # A second ranking on very few contrasts would be only noise.
        has_few_groups = (
            by_accuracy.table.height and by_pairwise.common.rows.select("dataset", "group_id").n_unique() < MIN_GROUPS
        )
        if has_few_groups or unranked.isdisjoint(by_pairwise.table.filter(IS_USABLE)["model"]):
            return [by_accuracy]
        return [by_accuracy, by_pairwise] if by_accuracy.table.height else [by_pairwise]

    @locked_cached_property
    def headlines(self) -> list[pl.DataFrame]:
        """One table for each of the `rankings`."""
        return [compute_headlines(ranking, self.comparable_pairs) for ranking in self.rankings]

    @locked_cached_property
    def lost_pairs(self) -> pl.DataFrame:
        return sample_lost_pairs(
            self.predictions, self.instances, exclude_variants(self.accuracy, self.relabeled_variants)
        )

    @locked_cached_property
    def diagnostics(self) -> pl.DataFrame:
        return compute_diagnostics(self.pairs)

    @locked_cached_property
    def measure_flips(self) -> pl.DataFrame:
        return compute_measure_flips(self.comparable_pairs, self.sentences, self.flips)

    @locked_cached_property
    def probes(self) -> pl.DataFrame:
        return estimate_probe_effects(exclude_variants(self.pairs, self.relabeled_variants), self.instances)

    @locked_cached_property
    def masking(self) -> pl.DataFrame:
        return estimate_masking_effects(self.comparable_pairs, self.sentences)

    @locked_cached_property
    def order_effects(self) -> pl.DataFrame:
        return compute_order_effects(self.pairs)

    @locked_cached_property
    def slice_members(self) -> pl.DataFrame:
        return list_slice_members(self.predictions)

    @locked_cached_property
    def slices(self) -> pl.DataFrame:
        return compute_slice_accuracy(self.pairs, self.slice_members, self.sentences)
