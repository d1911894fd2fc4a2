"""The interface to the library that runs a language model. Its inputs and outputs are token ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from metaphor.errors import ErrorCode, Failure

if TYPE_CHECKING:
    from metaphor.models.tokenizer import TokenIds, TokenizedScoringRequest

OVERFLOW_FAILURE = Failure(ErrorCode.OVERFLOW, "the model overflowed; try another dtype")


@dataclass(frozen=True)
class TokenRequest:
    token_ids: list[int]
    seed: int = 0
    logprob_token_ids: tuple[int, ...] = ()  # Return these tokens' log probabilities at the first output position.
    max_tokens: int = 1
    temperature: float = 0.0


@dataclass
class Completion:
    token_ids: list[int] = field(default_factory=list)  # Includes the stop token, if one was generated.
    logprobs: list[float] = field(default_factory=list)  # One for each of `logprob_token_ids`, before temperature.
    has_overflow: bool = False  # The logits of some decode step were NaN or infinite.


class Backend(Protocol):
    def generate_tokens(self, requests: Sequence[TokenRequest]) -> list[Completion]:
        """Decode each request until a stop token or its `max_tokens`.

        Args:
            requests: A non-empty batch, in which every sequence fits the context length.

        Returns:
            One completion per request, in order.
        """

    def score_continuations(self, prompts: Sequence[TokenizedScoringRequest]) -> list[dict[TokenIds, float]]:
        """Compute the log probability of every continuation sequence, given its prompt.

        Args:
            prompts: A non-empty batch, in which every sequence fits the context length.

        Returns:
            For each prompt, a map from sequence to log probability, which is NaN after an overflow.
        """

    def close(self) -> None:
        """Release the weights and the KV cache."""
