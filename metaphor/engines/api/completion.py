"""The typed result into which every provider's response is parsed, and its conversion to a `Response`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from metaphor.engines.api.failures import CallFailedError
from metaphor.engines.api.tokens import TokenLogprob, compute_word_logprobs
from metaphor.engines.protocol import Outcome, Response
from metaphor.errors import ErrorCode, Failure

THINKING_ONLY_FAILURE = Failure(ErrorCode.THINKING_ONLY, "the response contains only thinking tokens")


class FinishReason(Enum):
    STOP = auto()
    LENGTH = auto()
    CONTENT_FILTER = auto()
    OTHER = auto()  # A tool call, or a reason that is not known.
    ERROR = auto()


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: FinishReason
    reported_finish_reason: str | None
    billed_tokens: tuple[int, int]
    served_by: str | None = None
    has_thinking: bool = False
    first_token: TokenLogprob | None = None
    top_tokens: Sequence[TokenLogprob] = ()  # The most probable first tokens. Empty if they fail validation.

    def to_response(self, first_words: Sequence[str] = (), *, retry_errors: bool) -> Response:
        """Raise `CallFailedError` for a server error. A failure that the same call would repeat is a `Response`."""
        message = f"the server ended the response with {self.reported_finish_reason}"
        match self.finish_reason:
            case FinishReason.ERROR:
                raise CallFailedError(message, is_retryable=retry_errors, billed_tokens=self.billed_tokens)
            case FinishReason.CONTENT_FILTER:
                response = Response.from_failure(Failure(ErrorCode.CONTENT_FILTER, message))
            case FinishReason.OTHER:
                response = Response.from_failure(Failure(ErrorCode.INVALID_RESPONSE, message))
            case FinishReason.STOP if self.has_thinking and not self.text.strip():
                response = Response.from_failure(THINKING_ONLY_FAILURE)
            case _:
                outcome = Outcome.TRUNCATED if self.finish_reason is FinishReason.LENGTH else Outcome.FINISHED
                logprobs, is_bound = compute_word_logprobs(self.top_tokens, self.first_token, first_words)
                # JSON can hold a lone surrogate, and Parquet cannot.
                response = Response(outcome, self.text.encode(errors="replace").decode(), logprobs)
                response = replace(response, score_is_bound=is_bound)
        return replace(
            response,
            prompt_tokens=self.billed_tokens[0] or None,
            served_by=self.served_by,
            billed_tokens=self.billed_tokens,
        )
