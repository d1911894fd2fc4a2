"""Define the base class of the evaluation, paraphrase and judge tasks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import polars as pl

from metaphor.engines.protocol import GenerationRequest, Request
from metaphor.errors import ErrorCode, Failure
from metaphor.models.definitions import Model, Template
from metaphor.runs.identity import compute_request_ids
from metaphor.runs.plan import Plan
from metaphor.runs.responses import ResponseStore, set_failure
from metaphor.schema import MAX_LOST_TEXT
from metaphor.tasks.prompts.rendering import get_placeholders, render_layout

LOST_TEXT_FAILURE = Failure(ErrorCode.LOST_TEXT, "the model's tokenizer cannot encode most of this text")


@dataclass(frozen=True)
class Task(ABC):
    """The requests for one model, prompt and seed.

    A subclass defines the input rows (`build_inputs`), the request for each row (`build_request_template`) and the
    interpretation of the responses (`build_results`).
    """

    plan: Plan
    model: Model
    prompt_name: str
    prompt: Template
    seed: int

    @abstractmethod
    def build_inputs(self) -> pl.DataFrame:
        """Build the input rows.

        Returns:
            A frame with a column for each placeholder in `prompt`.
        """

    @abstractmethod
    def build_results(self, responses: ResponseStore) -> pl.DataFrame:
        """Build the task's output rows.

        Args:
            responses: The stored responses, which may be incomplete.

        Returns:
            The output rows. Values that depend on a missing or failed response are null.
        """

    def build_request_template(self) -> Request:
        """Build the request that all rows share. The worker fills in each row's text and seed."""
        return GenerationRequest(
            self.prompt.instruction, "", max_tokens=self.model.max_tokens, temperature=self.model.temperature
        )

    def estimate_output_tokens(self) -> pl.Expr:
        """Estimate the number of tokens generated per row, which determines the batch size."""
        return pl.lit(self.model.max_tokens)

    def render_inputs(self) -> pl.DataFrame:
        """Return the input rows with a `text` column, rendered in the layout of `prompt`."""
        return self.build_inputs().with_columns(text=render_layout(self.prompt))

    def compute_request_ids(self, texts: pl.Series) -> pl.Series:
        return compute_request_ids(self.model, self.prompt, self.seed, texts)

    def build_requests(self) -> pl.DataFrame:
        """Return the input rows with the columns `prompt`, `seed`, `text` and `request_id`."""
        rows = self.render_inputs().with_columns(prompt=pl.lit(self.prompt_name), seed=pl.lit(self.seed, pl.Int64))
        return rows.with_columns(self.compute_request_ids(rows["text"]))

    def join_responses(self, responses: ResponseStore) -> pl.DataFrame:
        """Join the requests to `responses`, and fail the rows whose `lost_text` exceeds `MAX_LOST_TEXT`."""
        lossy_texts = responses.load_lost_text().filter(revision=self.model.get_weights_identity()["revision"])
        lost_fractions = (
            text.replace_strict(lossy_texts["text"], lossy_texts["lost_text"], default=0.0, return_dtype=pl.Float64)
            for text in (*map(pl.col, get_placeholders(self.prompt)), pl.lit(self.prompt.get_fixed_text()))
        )
        rows = responses.join_responses(self.build_requests()).with_columns(lost_text=pl.max_horizontal(lost_fractions))
        return set_failure(rows, pl.col("lost_text") > MAX_LOST_TEXT, LOST_TEXT_FAILURE)
