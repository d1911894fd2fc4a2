"""Parse and validate the responses of OpenAI-compatible servers. No other module reads their JSON."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from metaphor.engines.api.completion import Completion, FinishReason
from metaphor.engines.api.failures import CallFailedError
from metaphor.engines.api.tokens import TokenLogprob, decode_token, is_consistent, is_exact_echo
from metaphor.engines.local.scoring import compute_exclusive_logprobs
from metaphor.engines.protocol import Outcome, Response
from metaphor.errors import ErrorCode, Failure
from metaphor.models.spelling import get_spellings, remove_shared_items

SCORING_UNSUPPORTED_MESSAGE = (
    "the server does not return prompt log probabilities, which likelihood scoring and the prompt continuation "
    "require. Use --scoring generate with another prompt, or serve the model with vLLM"
)
_PARSE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
_FINISH_REASONS = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete"), FinishReason.STOP),
    **dict.fromkeys(("length", "max_tokens", "model_length"), FinishReason.LENGTH),
    **dict.fromkeys(
        ("content_filter", "safety", "recitation", "prohibited_content", "refusal", "sensitive"),
        FinishReason.CONTENT_FILTER,
    ),
    **dict.fromkeys(("error", "abort", "timeout", ""), FinishReason.ERROR),
}
_THINKING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking", "thinking_blocks")
# OpenAI gives this log probability to a token whose probability it does not report.
_UNREPORTED_LOGPROB = -9999


def parse_completion(body: Any, *, is_greedy: bool) -> Completion:
    """Parse the response to a chat or a text completion."""
    with _raise_if_malformed(body, "the server's response is not in OpenAI's format", retry=True):
        choice = body["choices"][0]
        message = choice["message"] if "message" in choice else {"content": choice["text"]}
        content = message.get("content") or message.get("refusal") or ""
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        text = "".join(part["text"] for part in parts if part["type"] == "text")
        shows_thinking = any(map(message.get, _THINKING_FIELDS)) or any(
            "think" in part["type"] or "reason" in part["type"] for part in parts
        )
        thinking_tokens = ((body.get("usage") or {}).get("completion_tokens_details") or {}).get("reasoning_tokens")
        has_thinking = shows_thinking or bool(thinking_tokens)
        reason = choice.get("finish_reason")
        # Some servers give no reason for a complete response.
        default_reason = "stop" if text or has_thinking else ""
        reason_name = (reason or default_reason).lower().partition(":")[0]
        # After thinking, the first token that the server lists may be that of the thinking.
        first_token, top_tokens = _parse_first_step({} if shows_thinking else choice.get("logprobs") or {})
        is_valid = first_token is None or is_consistent(text, first_token, top_tokens, is_greedy=is_greedy)
        return Completion(
            text,
            _FINISH_REASONS.get(reason_name, FinishReason.OTHER),
            reason,
            _parse_billed_tokens(body),
            _parse_served_by(body),
            has_thinking,
            first_token,
            top_tokens if is_valid else (),
        )


def parse_tokenizer_field(body: Any, name: str, kind: type) -> Any:
    """Return a field of a response from vLLM's `/tokenize` or `/detokenize`, whose schema differs on other servers."""
    if isinstance(body, dict) and isinstance(value := body.get(name), kind) and value:
        return value
    raise CallFailedError(SCORING_UNSUPPORTED_MESSAGE, ErrorCode.INVALID_RESPONSE, is_config_error=True)


def build_echo_texts(prompt: str, continuations: Sequence[str], as_words: bool) -> tuple[list[str], list[list[int]]]:
    """Return the texts to echo, starting with `prompt`, and the indices of the texts for each of `continuations`."""
    prefix = prompt.rstrip(" " if as_words else None)
    texts, indices = [prefix], []
    for continuation in continuations:
        if as_words:
            spellings = sorted(get_spellings(continuation))
            full_texts = [prefix + space + spelling for spelling in spellings for space in ("", " ")]
        else:
            full_texts = [prompt + continuation]
        indices.append(list(range(len(texts), len(texts) + len(full_texts))))
        texts += full_texts
    return texts, indices


def parse_scores(
    body: Any, texts: Sequence[str], indices: Sequence[Sequence[int]], continuations: Sequence[str], as_words: bool
) -> Response:
    """Score each continuation by the tokens that it adds to those of the prompt, as the local engines do."""
    groups: list[set[tuple[Any, ...]]] = []
    sums: dict[tuple[Any, ...], float] = {}
    with _raise_if_malformed(body, SCORING_UNSUPPORTED_MESSAGE, retry=False):
        choices = sorted(body["choices"], key=lambda choice: choice["index"])
        echoes = [_parse_echo(choice, text, body) for choice, text in zip(choices, texts, strict=True)]
        prompt_tokens = echoes[0][0]
        prompt_length = len(prompt_tokens)
        for spelling_indices in indices:
            # A spelling that merges with the prompt's last token is no continuation of the prompt's tokens.
            spelling_sums = {
                tuple(tokens[prompt_length:]): float(sum(logprobs[prompt_length:]))
                for tokens, logprobs in (echoes[index] for index in spelling_indices)
                if not as_words or tokens[:prompt_length] == prompt_tokens
            }
            groups.append(set(spelling_sums) - {()})
            sums |= spelling_sums
    groups = remove_shared_items(groups)
    usage: dict[str, Any] = {"served_by": _parse_served_by(body), "billed_tokens": _parse_billed_tokens(body)}
    if not all(groups):
        message = f'the tokenizer has no distinct tokens for "{continuations[groups.index(set())]}"'
        return Response.from_failure(Failure(ErrorCode.TOKENIZATION, message), **usage)
    totals = compute_exclusive_logprobs(groups, sums)
    answer = continuations[totals.index(max(totals))]
    return Response(Outcome.FINISHED, answer, tuple(totals), prompt_tokens=prompt_length, **usage)


def _parse_echo(choice: Any, text: str, body: Any) -> tuple[list[str], list[float]]:
    tokens, logprobs = choice["logprobs"]["tokens"], choice["logprobs"]["token_logprobs"]
    _, match, suffix = choice["text"].partition(text)
    if not match or suffix or len(tokens) != len(logprobs) or not is_exact_echo(tokens, text):
        raise CallFailedError(
            f"the echoed tokens do not match the prompt, so {SCORING_UNSUPPORTED_MESSAGE}",
            ErrorCode.INVALID_RESPONSE,
            is_config_error=True,
            billed_tokens=_parse_billed_tokens(body),
        )
    return tokens, logprobs


def _parse_first_step(logprobs: Mapping[str, Any]) -> tuple[TokenLogprob | None, list[TokenLogprob]]:
    """Return the first token and its top alternatives. llama.cpp uses the chat schema for text completions too."""
    if steps := logprobs.get("content"):
        token, logprob = steps[0].get("token"), steps[0].get("logprob")
        entries = [(entry["token"], entry["logprob"]) for entry in steps[0].get("top_logprobs") or ()]
    else:
        token, logprob, alternatives = (
            (logprobs.get(name) or [None])[0] for name in ("tokens", "token_logprobs", "top_logprobs")
        )
        entries = list((alternatives or {}).items())
    top_tokens = [
        TokenLogprob(decode_token(name), float(value))
        for name, value in entries
        if value is not None and value > _UNREPORTED_LOGPROB
    ]
    return None if token is None else TokenLogprob(decode_token(token), float(logprob or 0)), top_tokens


def _parse_served_by(body: Any) -> str | None:
    """Return the model, with OpenRouter's provider, the fingerprint and SGLang's weight version if there are any."""
    metadata = body.get("metadata")
    weight_version = metadata.get("weight_version") if isinstance(metadata, dict) else None
    names = body.get("model"), body.get("provider"), body.get("system_fingerprint"), weight_version
    return ", ".join(str(name) for name in names if name).encode(errors="replace").decode() or None


def _parse_billed_tokens(body: Any) -> tuple[int, int]:
    with suppress(*_PARSE_ERRORS):
        return int(body["usage"].get("prompt_tokens") or 0), int(body["usage"].get("completion_tokens") or 0)
    return 0, 0


@contextmanager
def _raise_if_malformed(body: Any, message: str, *, retry: bool) -> Iterator[None]:
    try:
        yield
    except _PARSE_ERRORS:
        raise CallFailedError(
            message, ErrorCode.INVALID_RESPONSE, retry, is_config_error=True, billed_tokens=_parse_billed_tokens(body)
        ) from None
