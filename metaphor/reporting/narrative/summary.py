"""The summary at the top of the page and in the terminal: the main research questions and their results."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import polars as pl

from metaphor.analysis.intervals import ALPHA, IS_SIGNIFICANT
from metaphor.analysis.marks import CONSTANT, IS_CONSTANT, IS_USABLE, find_marks
from metaphor.analysis.probes import SHARED_WORDS
from metaphor.analysis.ranking import Ranking
from metaphor.analysis.study import Study
from metaphor.models.definitions import Model
from metaphor.reporting.columns import MEASURE_NAMES, Row, format_interval, format_number
from metaphor.reporting.narrative.masking_findings import describe_masking_effects
from metaphor.reporting.narrative.phrases import describe_constant_predictors, format_list, format_range, pluralize_noun
from metaphor.schema import CLASSIFIER, SAMPLE_DATASET

GLOSSARY = (
    "Each model is given pairs of sentences, and predicts whether the first entails the second. A point is one "
    "percentage point. Parentheses give the 95% confidence interval, clustered by shared sentence. Significant means "
    "p < 0.05 after Holm's correction for the number of models. The results below are separate measures, and do not "
    "sum to a total."
)
_DIRECT_EVIDENCE = "Measured directly, with no experiment."
_NO_USABLE_MODEL = "Marks exclude every model's score."
_PROBES_HINT = "For an experiment, run --variant probes."
_MAX_NAMED_MODELS = 2


@dataclass(frozen=True)
class SummaryItem:
    question: str
    text: str
    evidence: str  # The kind of evidence: a measurement, an experiment or an association.
    explanation: str  # Definitions of the terms in `text`.


def build_summary(study: Study) -> list[SummaryItem]:
    items = []
    if text := " ".join(describe_constant_predictors(study.accuracy)):
        explanation = f"Such a score is marked {CONSTANT.symbol}. It reflects only that label's frequency."
        items.append(SummaryItem("Does a model always predict the same label?", text, _DIRECT_EVIDENCE, explanation))
    for ranking, headlines in zip(study.rankings, study.headlines, strict=True):
        items.append(_summarize_ranking(ranking, study.accuracy["model"].unique(maintain_order=True).to_list()))
        if headlines.height and ranking is study.rankings[0]:
            items.append(_summarize_baseline_margin(headlines))
        if headlines.height and ranking.measure == "accuracy":
            items.append(_summarize_format_cost(headlines, study.manifest.models))
            items.append(_summarize_overlap_effects(headlines, study.probes))
    if study.masking.height:
        items.append(_summarize_masking(study.masking))
    return items


def describe_scope(ranking: Ranking) -> str:
    """State the prompts, datasets and pairs that `ranking` uses, and its exclusions."""
    return f"{describe_ranked_pairs(ranking)} {describe_exclusions(ranking)}".strip()


def describe_exclusions(ranking: Ranking) -> str:
    return f"Left out: {'; '.join(ranking.common.exclusions)}." if ranking.common.exclusions else ""


def describe_ranked_pairs(ranking: Ranking) -> str:
    if ranking.table.is_empty():
        return ""
    common = ranking.common
    all_prompts, datasets = common.get_unique_values("prompt"), common.get_unique_values("dataset")
    prompts = [prompt for prompt in all_prompts if prompt != CLASSIFIER]
    text = (
        f"The {MEASURE_NAMES[ranking.measure]} ranking uses {common.rows.select('dataset', 'pair_id').n_unique():,} "
        f"{common.get_unique_values('variant')[0]} pairs of {format_list(datasets)}"
    )
    if ranking.measure == "choice":
        text += " that are in contrasts"
    if ranking.table.filter(pl.col("prompts") != CLASSIFIER)["prompts"].str.split(", ").list.sort().n_unique() > 1:
        text += ". The models share no prompt, so each is averaged over its own, which may favor one"
    elif prompts:
        text += f", under the {pluralize_noun('prompt', len(prompts))} {format_list(prompts)}"
    if len(prompts) <= 1 and len(datasets) <= 1:
        return f"{text}."
    if common.rows.group_by("dataset").agg(pl.n_unique("prompt"))["prompt"].min() != len(all_prompts):
        return f"{text}. Each dataset counts equally, and is averaged over the prompts that were run on it."
    return f"{text}. Each prompt counts equally, and so does each dataset."


def is_possibly_sampled(model: Model | None) -> bool:
    """Test whether `model` has a temperature above 0, or is None because its settings were not recorded."""
    return model is None or model.temperature > 0


def _summarize_ranking(ranking: Ranking, models: list[str]) -> SummaryItem:
    usable_scores = ranking.table.filter(IS_USABLE)
    sentences = list(_describe_top_model(ranking, usable_scores)) if usable_scores.height else [_NO_USABLE_MODEL]
    if 1 < usable_scores.height < len(models):
        sentences.insert(0, f"This compares {usable_scores.height} of the {len(models)} models.")
    if ranking.table.is_empty():
        sentences = ["There are no answered pairs on which to compare the models."]
    elif unranked_models := [model for model in models if model not in ranking.table["model"]]:
        sentences.append(f"It excludes {format_list(unranked_models)}, for the reason given below.")
    if ranking.common.get_unique_values("dataset") == [SAMPLE_DATASET]:
        sentences.append("These pairs are only a demonstration.")
    if usable_scores.select(IS_CONSTANT.any()).item():
        sentences.append(f"({CONSTANT.symbol} {CONSTANT.description})")
    sentences += _describe_marked_models(ranking)
    question = "How good is the model" if len(models) == 1 else "Which model is best"
    explanation = "Accuracy is the share of pairs that a model labels correctly."
    if ranking.measure == "choice":
        question += ", by pairwise accuracy"
        explanation = (
            "Pairwise accuracy is how often the entailed one of two pairs that share a sentence scores higher. Chance "
            "is 50%."
        )
    return SummaryItem(f"{question}?", " ".join(sentences), _DIRECT_EVIDENCE, explanation)


def _describe_marked_models(ranking: Ranking) -> Iterator[str]:
    """Name the models that marks exclude from `ranking`, and the prompts or datasets with those marks."""
    if (marked_scores := ranking.table.filter(~IS_USABLE)).is_empty():
        return
    scores = marked_scores["model", "accuracy", "marks"].rows()
    names = format_list(f"{model} ({format_number(accuracy)}%{marks})" for model, accuracy, marks in scores)
    yield f"Marks exclude {names} from this comparison."
    yield from (mark.description for mark in find_marks(marked_scores["marks"]))
    cells = ranking.common.rows.select("prompt", "dataset", "marks").unique(maintain_order=True)
    for column in ("prompt", "dataset"):
        if len(values := cells.filter(~IS_USABLE)[column].unique(maintain_order=True)) < cells[column].n_unique():
            yield f"The marks come from {format_list(values)}: `metaphor report --{column}` can select the others."


def _describe_top_model(ranking: Ranking, scores: pl.DataFrame) -> Iterator[str]:
    top = scores.sort("accuracy", descending=True, maintain_order=True).row(0, named=True)
    score = f"{format_number(top['accuracy'])}%{top['marks']} {format_interval(top['ci_low'], top['ci_high'])}"
    if scores.height == 1:
        yield f"{top['model']} scores {score}."
        return
    leads = ranking.differences.filter(IS_USABLE, model=top["model"]).sort("difference", "other")
    null_leads = leads.filter(~IS_SIGNIFICANT.fill_null(False))
    nearest = (null_leads if null_leads.height else leads).row(0, named=True)
    interval = format_interval(nearest["ci_low"], nearest["ci_high"])
    lead = f"leads {nearest['other']} by {format_number(nearest['difference'])}{nearest['marks']} points {interval}"
    if null_leads.height:
        yield (
            f"No model is significantly best. {top['model']} scores highest, {score}, and {lead}, but does not differ "
            f"significantly from {format_list(null_leads['other'], 'or')}."
        )
    else:
        yield f"{top['model']} is significantly best. It scores {score}, and {lead}."
    for (rank,), ties in scores.filter(pl.col("rank") > top["rank"]).group_by("rank", maintain_order=True):
        if ties.height > 1:
            yield f"{format_list(ties['model'])} share rank {rank}: these pairs do not separate them."


def _summarize_baseline_margin(headlines: pl.DataFrame) -> SummaryItem:
    effect = "above_floor"
    rows = _get_usable_effects(headlines, effect)
    sentences = [f"The best baseline scores {format_number(headlines['floor'][0])}%."]
    for direction, has_sign in (("above", pl.col(effect) > 0), ("below", pl.col(effect) < 0)):
        if (matches := rows.filter(_is_significant(effect), has_sign)).height:
            sentences.append(f"Significantly {direction} it: {_format_effects(matches, effect)}.")
    if (null_rows := rows.filter(~_is_significant(effect))).height:
        sentences.append(f"Not significantly above it: {_format_null_effects(null_rows, effect)}")
    sentences += _describe_marked_effects(headlines, effect)
    explanation = (
        "The baselines need no understanding: they predict the majority label, or use surface similarity or one "
        "sentence alone."
    )
    question = "How far above the best baseline is each model?"
    return SummaryItem(question, " ".join(sentences), _DIRECT_EVIDENCE, explanation)


def _summarize_format_cost(headlines: pl.DataFrame, models: Mapping[str, Model]) -> SummaryItem:
    effect = "format_cost"
    rows, cost = _get_usable_effects(headlines, effect), pl.col(effect)
    exact_costs = rows.filter(~pl.col("format_at_most"), cost > 0)
    sentences = []
    if (significant_rows := exact_costs.filter(_is_significant(effect))).height:
        sentences.append(f"Format lowers the score of {_format_effects(significant_rows, effect)}.")
    if (null_rows := exact_costs.filter(~_is_significant(effect))).height:
        sentences.append(f"It has no significant cost for {_format_null_effects(null_rows, effect)}")
    if (upper_bounds := rows.filter("format_at_most", cost > 0)).height:
        sentences.append(f"At most, it lowers the score of {_format_effects(upper_bounds, effect)}.")
    if (zero_rows := rows.filter(cost == 0)).height:
        names = "any model" if zero_rows.height == headlines.height > 1 else format_list(zero_rows["model"], "or")
        sentences.append(f"It costs 0 points: no response of {names} is incorrect because it is unparsed.")
    sentences += _describe_decoding_cost(headlines, models)
    sentences += _describe_constant_exclusions(headlines.filter(IS_CONSTANT, cost.is_null()))
    explanation = (
        "A model can prefer the correct label and still generate none. The cost is its gain if those unparsed "
        "responses were scored by the argmax label. Without probabilities, the unparsed rate is an upper bound."
    )
    text = " ".join(sentences) or _NO_USABLE_MODEL
    return SummaryItem("How many points does the answer format cost?", text, _DIRECT_EVIDENCE, explanation)


def _describe_decoding_cost(headlines: pl.DataFrame, models: Mapping[str, Model]) -> Iterator[str]:
    """Report the cost of answers that name the less probable label, which is not a format cost."""
    effect = "decoding_cost"
    rows = _get_usable_effects(headlines, effect).filter(_is_significant(effect))
    is_sampled = pl.col("model").is_in([name for name in rows["model"] if is_possibly_sampled(models.get(name))])
    is_recorded = pl.col("model").is_in(list(models))
    causes = {
        "sampling": is_sampled & is_recorded,
        "sampling, or other decoding that generates the less probable label,": ~is_recorded,
        "generating the less probable label": ~is_sampled,
    }
    for cause, condition in causes.items():
        for verb, has_sign in (("lowers", pl.col(effect) > 0), ("raises", pl.col(effect) < 0)):
            if (matches := rows.filter(condition, has_sign)).height:
                yield f"Apart from format, {cause} {verb} the score of {_format_effects(matches, effect)}."


def _summarize_masking(masking: pl.DataFrame) -> SummaryItem:
    text = " ".join(describe_masking_effects(masking, has_model_names=True))
    explanation = (
        "Masking replaces the metaphorical words with a blank. Its control replaces as many other content words. If "
        "nearly 100% is retained, the model does not need the metaphor to score as it does."
    )
    return SummaryItem(
        "Does the score need the metaphor?",
        text or "This cannot be estimated: every score is marked or is that of a constant predictor.",
        "Masking is an experiment, so its effect is causal.",
        explanation,
    )


def _summarize_overlap_effects(headlines: pl.DataFrame, probes: pl.DataFrame) -> SummaryItem:
    sentences: list[str] = []
    evidence, explanations = [], []
    if (probe_rows := _get_usable_effects(headlines, "shared_words")).height:
        sentences += _describe_label_bias(probe_rows, "shared_words", "Adding irrelevant shared words causes")
        null_rows = probe_rows.filter(~_is_significant("shared_words"))
        cases = probes.filter(IS_USABLE, IS_SIGNIFICANT, probe=SHARED_WORDS).join(null_rows, on="model", how="semi")
        if cases.height:
            names = format_list(cases["model"].unique(maintain_order=True))
            sentences.append(f"That is on average: the findings list cases with a significant effect on {names}.")
    sentences += _describe_marked_effects(headlines, "shared_words")
    if has_probes := headlines["shared_words"].count():
        evidence.append("The added words are an experiment, so their effect is causal.")
        explanations.append("The experiment adds the hypothesis's words to the premise. Its control adds other words.")
    if (overlap_rows := _get_usable_effects(headlines, "overlap")).height:
        sentences += _describe_label_bias(overlap_rows, "overlap", "High overlap is associated with")
        evidence.append("Overlap is an association: such pairs may differ in other ways too.")
        explanations.append(
            "Overlap is the character-level similarity of the two sentences. Pairs are split at its median within "
            "each gold label."
        )
    if not has_probes:
        evidence.append(_PROBES_HINT)
    sentences += _describe_marked_effects(headlines, "overlap")
    sentences += _describe_constant_exclusions(
        headlines.filter(IS_CONSTANT, ~_is_significant("overlap"), ~_is_significant("shared_words"))
    )
    text = " ".join(dict.fromkeys(sentences)) or "This cannot be estimated from these predictions."
    return SummaryItem("Do shared words bias the predictions?", text, " ".join(evidence), " ".join(explanations))


def _describe_label_bias(rows: pl.DataFrame, effect: str, opening: str) -> Iterator[str]:
    for direction, has_sign in (("more", pl.col(effect) > 0), ("fewer", pl.col(effect) < 0)):
        if (matches := rows.filter(_is_significant(effect), has_sign)).height:
            yield f"{opening} {direction} “entailed” answers from {_format_effects(matches, effect)}."
    if (null_rows := rows.filter(~_is_significant(effect), ~IS_CONSTANT)).height:
        null_opening = opening if null_rows.height == rows.height else "There is"
        yield f"{null_opening} no significant change for {_format_null_effects(null_rows, effect)}"


def _describe_constant_exclusions(rows: pl.DataFrame) -> Iterator[str]:
    if rows.height:
        yield f"This excludes {format_list(rows['model'])}, for predicting one label throughout a cell."


def _describe_marked_effects(headlines: pl.DataFrame, effect: str) -> Iterator[str]:
    usable_rows = _get_usable_effects(headlines, effect)
    if (
        marked_rows := headlines.drop_nulls(effect).join(usable_rows, on="model", how="anti", maintain_order="left")
    ).height:
        yield f"This excludes {format_list(marked_rows['model'])}, for marked scores."


def _get_usable_effects(headlines: pl.DataFrame, effect: str) -> pl.DataFrame:
    return headlines.with_columns(marks=f"{effect}_marks").filter(IS_USABLE).drop_nulls(effect)


def _is_significant(effect: str) -> pl.Expr:
    return (pl.col(f"{effect}_p_holm") < ALPHA).fill_null(False)


def _format_null_effects(rows: pl.DataFrame, effect: str) -> str:
    """End a sentence on non-significant effects, and explain any confidence interval that excludes 0."""
    text = f"{_format_effects(rows, effect)}."
    if (rows[f"{effect}_low"] * rows[f"{effect}_high"] > 0).any():
        text += " With several models, an interval can exclude 0 by chance, which the test corrects for."
    return text


def _format_effects(rows: pl.DataFrame, effect: str) -> str:
    """Name the models with the largest absolute `effect`, and give the range of the others."""

    def format_effect(row: Row) -> str:
        interval = format_interval(row[f"{effect}_low"], row[f"{effect}_high"])
        preposition = "by" if row[effect] > 0 and row["is_significant"] else "at"
        return f"{row['model']}, {preposition} {format_number(row[effect])}{row['marks']} points {interval}"

    rows = rows.with_columns(is_significant=_is_significant(effect))
    rows = rows.sort(pl.col(effect).abs(), descending=True, maintain_order=True)
    # A single remaining model is named too, which is as short as "and 1 more".
    named_count = rows.height if rows.height <= _MAX_NAMED_MODELS + 1 else _MAX_NAMED_MODELS
    parts = [format_effect(row) for row in rows.head(named_count).rows(named=True)]
    if (remaining_rows := rows.slice(named_count)).height:
        parts.append(f"and {remaining_rows.height} more, at {format_range(remaining_rows[effect])} points")
    return "; ".join(parts)
