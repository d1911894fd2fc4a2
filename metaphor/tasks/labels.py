"""Define the base class of the tasks that predict one of two labels: evaluation and judging."""

from dataclasses import dataclass, replace

import polars as pl

from metaphor.config.sweep import Parser
from metaphor.engines.protocol import GenerationRequest, Outcome, Request, ScoringRequest
from metaphor.models.definitions import Prompt
from metaphor.runs.identity import compute_request_ids
from metaphor.runs.responses import ResponseStore
from metaphor.schema import ENTAILMENT, GENERATIONS, NOT_ENTAILMENT
from metaphor.tasks.parsing.labels import parse_labels
from metaphor.tasks.task import Task

_PARSER_COLUMNS = ["answer", "in_thought", "cut_off"]
# The spellings of two label words add about this many tokens to a prompt's prefix tree.
_SPELLING_TOKEN_COUNT = 10
# A zero probability would give infinite log odds. The smallest positive float64 is about exp(-745).
_MAX_LOG_ODDS = 745.0


@dataclass(frozen=True)
class LabelTask(Task):
    prompt: Prompt

    def build_request_template(self) -> Request:
        label_words = self.prompt.entailment_word, self.prompt.other_word
        if self.model.uses_likelihood:
            return ScoringRequest(self.prompt.instruction, "", continuations=label_words, as_words=True)
        request = super().build_request_template()
        assert isinstance(request, GenerationRequest)
        return replace(request, first_words=label_words, max_tokens=self.prompt.get_max_tokens(self.model))

    def estimate_output_tokens(self) -> pl.Expr:
        return pl.lit(_SPELLING_TOKEN_COUNT if self.model.uses_likelihood else self.prompt.get_max_tokens(self.model))

    def compute_request_ids(self, texts: pl.Series) -> pl.Series:
        """Hash `texts` with the effective `max_tokens`, whether the model or the prompt sets it."""
        prompt = self.prompt.model_copy(update={"max_tokens": None})
        if self.model.uses_likelihood:
            return compute_request_ids(self.model, prompt, 0, texts)
        model = self.model.model_copy(update={"max_tokens": self.prompt.get_max_tokens(self.model)})
        return compute_request_ids(model, prompt, self.seed, texts)

    def predict_labels(self, responses: ResponseStore, parser: Parser) -> pl.DataFrame:
        """Join the requests to `responses`, and add a `prediction`, which is null in a row with an `error`."""
        rows, is_successful = self.join_responses(responses), pl.col("error").is_null()
        if self.model.uses_likelihood:
            argmax_label = pl.when(pl.col("score") > 0).then(pl.lit(ENTAILMENT)).otherwise(pl.lit(NOT_ENTAILMENT))
            return rows.with_columns(
                answer=pl.lit(None, pl.String), prediction=pl.when(is_successful).then(argmax_label)
            )
        # Short responses repeat often, so each distinct one is parsed once.
        distinct_responses = rows.filter(is_successful).select(_PARSER_COLUMNS).unique()
        labels = distinct_responses.with_columns(prediction=parse_labels(distinct_responses, self.prompt, parser))
        labeled_rows = rows.join(labels, on=_PARSER_COLUMNS, how="left", nulls_equal=True, maintain_order="left")
        return labeled_rows.with_columns(pl.when(is_successful).then("prediction"))


def to_generations(responses: pl.DataFrame) -> pl.DataFrame:
    """Convert an engine's `responses` to the `GENERATIONS` schema. `logprobs` lists the entailment label first.

    `score` is the log odds of the first label against the others, or the log probability of a single continuation.
    """
    logprobs, shifted_logprob = pl.col("logprobs"), (pl.element() - pl.element().max()).fill_nan(0)
    other_logprobs = logprobs.list.slice(1)
    other_logsumexp = other_logprobs.list.max() + other_logprobs.list.eval(shifted_logprob.exp()).list.sum().log()
    log_odds = (logprobs.list.first() - other_logsumexp).fill_nan(None).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    has_labels = logprobs.list.len() > 1
    # A bound is not an observed probability, so it adds nothing to `label_mass`.
    observed_mass = pl.when("score_is_bound").then(logprobs.list.max().exp())
    label_mass = observed_mass.otherwise(logprobs.list.eval(pl.element().exp()).list.sum())
    return responses.with_columns(
        score=pl.when(has_labels).then(log_odds).otherwise(logprobs.list.first()),
        p_entailment=pl.when(has_labels).then(1 / (1 + (-log_odds).exp())),
        label_mass=pl.when(has_labels).then(label_mass.clip(upper_bound=1)),
        cut_off=pl.when(pl.col("answer").is_not_null()).then(pl.col("outcome") == Outcome.TRUNCATED.value),
    ).select(GENERATIONS.names())
