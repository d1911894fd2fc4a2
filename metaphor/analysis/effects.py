"""Logistic regression of correctness on `met` and `lit`, which separates paraphrasing, overlap and length."""

from dataclasses import dataclass, field, replace
from functools import cache
from itertools import compress

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import expit, stdtr, stdtrit

from metaphor.analysis.intervals import MIN_GROUPS, QUANTILE, add_holm_p_values, estimate_proportion
from metaphor.analysis.logistic import DesignMatrix, Matrix, fit_logistic_regression
from metaphor.analysis.marks import MERGED_MARKS
from metaphor.analysis.pairs import CASE, exclude_demo_dataset, sort_by_appearance
from metaphor.schema import ENTAILMENT, LIT, MET, PAIR_COLUMNS, POOLED

TERMS = ("literal", "overlap", "length", "gold", "overlap:gold")
BAND_WIDTH = 0.2
_BAND_INDEX = (pl.col("overlap") / BAND_WIDTH + 1e-9).floor().clip(upper_bound=round(1 / BAND_WIDTH) - 1)
OVERLAP_BAND = (_BAND_INDEX * BAND_WIDTH).round(2)  # The lower edge of a pair's band.

_GAP = "gap"
_MIN_OUTCOMES = 20

_ESTIMATE_SCHEMA = pl.Schema(
    dict.fromkeys((*CASE, "term"), pl.String)
    | dict.fromkeys(("estimate", "ci_low", "ci_high", "p_value"), pl.Float64)
    | {"note": pl.String, "marks": pl.String}
)


@dataclass(frozen=True)
class _Fit:
    """`estimates` maps each term to its value and standard error. `note` explains any missing or unstable estimate."""

    note: str | None
    estimates: dict[str, tuple[float, float]] = field(default_factory=dict)
    group_count: int = 0

    def get_statistics(self, term: str) -> tuple[float | None, ...]:
        """Return the estimate, confidence limits and p-value of `term`."""
        if term not in self.estimates:
            return None, None, None, None
        value, error = self.estimates[term]
        margin = stdtrit(self.group_count - 1, QUANTILE) * error
        return value, value - margin, value + margin, 2 * stdtr(self.group_count - 1, -abs(value) / error)


def estimate_effects(design: pl.DataFrame, flips: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return each term in log odds, and the gap from `met` to `lit` before and after adjusting for the covariates."""
    rows = []
    for (model, prompt), prompt_rows in design.group_by("model", "prompt", maintain_order=True):
        parts = {dataset: part for (dataset,), part in prompt_rows.group_by("dataset", maintain_order=True)}
        if (pooled_rows := exclude_demo_dataset(prompt_rows))["dataset"].n_unique() > 1:
            parts.setdefault(POOLED, pooled_rows)
        for dataset, part in parts.items():
            fit, marks = _fit_effects(part), _get_marks(part)
            rows += [
                (model, prompt, dataset, term, *fit.get_statistics(term), fit.note, marks) for term in (*TERMS, _GAP)
            ]
    estimates = pl.DataFrame(rows, _ESTIMATE_SCHEMA, orient="row")
    terms = estimates.filter(pl.col("term") != _GAP).with_columns(pooled=pl.col("dataset") == POOLED)
    before = flips.filter(variant=LIT).select(
        *CASE, "n", before="difference", before_low="ci_low", before_high="ci_high"
    )
    after = estimates.filter(term=_GAP).select(
        *CASE, "note", "marks", after="estimate", after_low="ci_low", after_high="ci_high"
    )
    gap = before.join(after, on=CASE, maintain_order="left").select(pl.exclude("note"), "note")
    return add_holm_p_values(terms, ["model", "term", "pooled"]).select(pl.exclude("pooled", "note"), "note"), gap


def compute_overlap_bias(design: pl.DataFrame) -> pl.DataFrame:
    """Estimate the effect of overlap on the predicted label, which is the term `overlap:gold`.

    The fit controls for the effects of paraphrasing and length on the label, which would otherwise confound it.
    """
    rows = []
    for names, part in design.group_by(CASE, maintain_order=True):
        fit = _fit_effects(part, controls=("literal:gold", "length:gold"))
        rows.append((*names, "overlap:gold", *fit.get_statistics("overlap:gold"), fit.note, _get_marks(part)))
    bias = add_holm_p_values(pl.DataFrame(rows, _ESTIMATE_SCHEMA, orient="row"), ["model"])
    return bias.select(pl.exclude("term", "note"), "note")


def compute_band_accuracy(pairs: pl.DataFrame, instances: pl.DataFrame) -> pl.DataFrame:
    """Compute accuracy on `met` and `lit` by gold label and overlap band. `band` is the band's lower edge."""
    rows = pairs.filter(pl.col("variant").is_in([MET, LIT])).join(
        instances.select(*PAIR_COLUMNS, band=OVERLAP_BAND), on=PAIR_COLUMNS, maintain_order="left"
    )
    cells = estimate_proportion(rows, (*CASE, "gold", "band"), pl.col("correct"), "accuracy")
    return sort_by_appearance(cells, CASE, "gold", "band")


def build_design_table(pairs: pl.DataFrame, instances: pl.DataFrame) -> pl.DataFrame:
    """Compute the regression's terms for the pairs that were scored on both `met` and `lit`."""
    rows = pairs.filter(pl.col("variant").is_in([MET, LIT]), pl.col("correct").is_not_null())
    overlap, length = pl.col("overlap"), pl.col("length").clip(1).log(2)
    return (
        rows.filter(pl.len().over(*CASE, "pair_id") == 2)
        .join(instances.select(*PAIR_COLUMNS, "overlap", "length"), on=PAIR_COLUMNS, maintain_order="left")
        .select(
            *CASE,
            "correct",
            "marks",
            group=pl.struct("dataset", "group_id").rank("dense"),
            stratum=pl.struct("dataset", "gold").rank("dense"),
            literal=(pl.col("variant") == LIT).cast(pl.Float64),
            overlap=(overlap - overlap.mean().over(CASE)) / 0.1,
            length=length - length.mean().over(CASE),
            gold=(pl.col("gold") == ENTAILMENT) - 0.5,
        )
        .with_columns((pl.col("overlap", "literal", "length") * pl.col("gold")).name.suffix(":gold"))
    )


def _get_marks(rows: pl.DataFrame) -> str:
    return _merge_marks(frozenset(rows["marks"].unique()))


@cache
def _merge_marks(marks: frozenset[str]) -> str:
    return str(pl.DataFrame({"marks": list(marks)}).select(MERGED_MARKS).item())


def _fit_effects(rows: pl.DataFrame, controls: tuple[str, ...] = ()) -> _Fit:
    # A stratum with a constant outcome carries no information about any slope, so it is excluded.
    strata = rows["stratum"].to_numpy()
    correct_counts, sizes = (np.bincount(strata, weights)[strata] for weights in (rows["correct"].to_numpy(), None))
    informative = (
        rows
        if (is_informative := (correct_counts > 0) & (correct_counts < sizes)).all()
        else rows.filter(is_informative)
    )
    correct_count = float(informative["correct"].sum())
    if rows["group"].n_unique() < MIN_GROUPS:
        return _Fit(f"fewer than {MIN_GROUPS} independent groups of pairs")
    if (
        min(correct_count, informative.height - correct_count) < _MIN_OUTCOMES
        or informative["group"].n_unique() < MIN_GROUPS
    ):
        return _Fit("the answers hardly vary within each gold label")
    design, terms = _build_design_matrix(informative, controls)
    result = fit_logistic_regression(informative["correct"].to_numpy(), design, informative["group"].to_numpy())
    errors = np.sqrt(np.diag(result.covariance).clip(1e-18))
    estimates = {term: (result.coefficients[column], errors[column]) for term, column in terms.items()}
    notes = []
    if "gold" not in terms:
        notes.append("fitted on one gold label only: the other is absent, or always right or always wrong")
    elif missing := [term for term in TERMS if term not in terms]:
        notes.append(f"the data cannot separate {', '.join(missing)} from the other terms")
    if result.is_separated:
        notes.append("the terms predict some answers perfectly, so a large effect may be larger than its interval says")
    if "literal" in terms:
        value, error = _compute_marginal_effect(design, terms["literal"], result.coefficients, result.covariance)
        estimates[_GAP] = value * informative.height / rows.height, error * informative.height / rows.height
    return _Fit("; ".join(notes) or None, estimates, informative["group"].n_unique())


def _build_design_matrix(rows: pl.DataFrame, controls: tuple[str, ...]) -> tuple[DesignMatrix, dict[str, int]]:
    """Return the design matrix without its collinear columns, and the column index of each remaining term."""
    _, first_indices, strata = np.unique(rows["stratum"].to_numpy(), return_index=True, return_inverse=True)
    datasets = rows["dataset"].gather(first_indices).to_dummies().to_numpy().astype(float)
    gold = rows["gold"].to_numpy()[first_indices]
    # Each dataset has an intercept and a deviation from the mean `gold` effect.
    deviations = (datasets[:, 1:] - datasets[:, :1]) * gold[:, None]
    terms = ("overlap", "length", *controls, "overlap:gold", "literal")
    names = [*[None] * datasets.shape[1], "gold", *[None] * deviations.shape[1], *terms]
    constants = np.column_stack([datasets, gold, deviations])
    full_design = DesignMatrix(strata, constants, np.array([rows[term].to_numpy() for term in terms]))
    gram = full_design.compute_gram(np.ones(rows.height))

    def is_independent(columns: NDArray[np.bool_]) -> bool:
        return bool(np.linalg.matrix_rank(gram[np.ix_(columns, columns)], rtol=1e-10, hermitian=True) == columns.sum())

    if not is_independent(is_kept := np.ones(len(names), bool)):
        is_kept[:] = False
        for column in range(len(names)):
            is_kept[column] = True
            is_kept[column] = is_independent(is_kept)
    constant_mask, term_mask = np.split(is_kept, [constants.shape[1]])
    indices = {name: index for index, name in enumerate(compress(names, is_kept)) if name}
    return DesignMatrix(strata, constants[:, constant_mask], full_design.terms[term_mask]), indices


def _compute_marginal_effect(
    design: DesignMatrix, column: int, coefficients: Matrix, covariance: Matrix
) -> tuple[float, float]:
    """Return the average marginal effect of changing `column` from 0 to 1, and its delta-method standard error."""
    effect, gradient = 0.0, np.zeros(len(coefficients))
    for value, sign in ((1, 1), (0, -1)):
        counterfactual = replace(design, terms=design.terms.copy())
        counterfactual.terms[column - design.constants.shape[1]] = value
        probability = expit(counterfactual.predict_log_odds(coefficients))
        effect += sign * probability.mean()
        gradient += sign * counterfactual.sum_columns(probability * (1 - probability)) / len(probability)
    return effect, float(np.sqrt(gradient @ covariance @ gradient))
