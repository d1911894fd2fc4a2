"""Compute the log probabilities of token sequences from next-token log probabilities."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from metaphor.engines.local.backend import Completion, TokenRequest

if TYPE_CHECKING:  # The API engines import this module too, and Transformers is slow to import.
    from metaphor.models.tokenizer import TokenIds, TokenizedScoringRequest

# This is the resolution of float32 near 1, so a smaller fraction is rounding error.
_MIN_EXCLUSIVE_FRACTION = 1e-7


def map_next_tokens(sequences: Collection[TokenIds]) -> dict[TokenIds, list[int]]:
    """Map each proper prefix of `sequences` to the distinct token ids that follow it."""
    next_tokens: dict[TokenIds, set[int]] = {}
    for sequence in sequences:
        for length, token_id in enumerate(sequence):
            next_tokens.setdefault(sequence[:length], set()).add(token_id)
    return {prefix: sorted(token_ids) for prefix, token_ids in next_tokens.items()}


def score_stepwise(
    generate_tokens: Callable[[Sequence[TokenRequest]], list[Completion]],
    prompts: Sequence[TokenizedScoringRequest],
    tolerance: float = 0.0,
) -> list[dict[TokenIds, float]]:
    """Score `prompts` with one single-token request per continuation prefix. This is fast with prefix caching.

    With a `tolerance`, each label's most probable spelling is scored first. The probability of a prefix bounds that of
    every spelling that starts with it, and a spelling is omitted if the bounds of all the omitted ones cannot add
    more than the fraction `tolerance` to the label's probability. That takes three rounds of requests.
    """
    next_token_maps = [map_next_tokens(prompt.get_sequences()) for prompt in prompts]
    scores: list[dict[TokenIds, float]] = [{(): 0.0} for _ in prompts]

    def score_sequences(sequences_by_prompt: Iterable[Collection[TokenIds]]) -> None:
        steps = [
            (index, prefix, next_token_maps[index][prefix])
            for index, sequences in enumerate(sequences_by_prompt)
            for prefix, token_ids in map_next_tokens(sequences).items()
            if (*prefix, token_ids[0]) not in scores[index]
        ]
        requests = [
            TokenRequest([*prompts[index].token_ids, *prefix], logprob_token_ids=tuple(token_ids))
            for index, prefix, token_ids in steps
        ]
        for (index, prefix, token_ids), completion in zip(
            steps, generate_tokens(requests) if requests else [], strict=True
        ):
            for token_id, logprob in zip(token_ids, completion.logprobs, strict=True):
                scores[index][*prefix, token_id] = (
                    math.nan if completion.has_overflow else scores[index][prefix] + logprob
                )

    if not tolerance:
        score_sequences(prompt.get_sequences() for prompt in prompts)
        return scores
    pairs = list(zip(prompts, scores, strict=True))
    score_sequences(_select_first_round(prompt) for prompt in prompts)
    score_sequences(
        [max(group, key=partial(_get_upper_bound, known)) for group in prompt.continuations] for prompt, known in pairs
    )
    score_sequences(_select_significant_spellings(prompt, known, tolerance) for prompt, known in pairs)
    return scores


def _select_first_round(prompt: TokenizedScoringRequest) -> Collection[TokenIds]:
    """Return the first token of each spelling, or all sequences whole where none may be omitted.

    If one sequence is a prefix of another, the longer one's probability is subtracted, so neither gives a safe bound.
    """
    sequences = prompt.get_sequences()
    is_nested = not map_next_tokens(sequences).keys().isdisjoint(sequences)
    return (
        sequences
        if is_nested or len(sequences) == len(prompt.continuations)
        else [sequence[:1] for sequence in sequences]
    )


def _select_significant_spellings(
    prompt: TokenizedScoringRequest, scores: Mapping[TokenIds, float], tolerance: float
) -> list[TokenIds]:
    spellings = []
    for group in prompt.continuations:
        threshold = max(scores[sequence] for sequence in group if sequence in scores) + math.log(tolerance / len(group))
        spellings += [sequence for sequence in group if not _get_upper_bound(scores, sequence) < threshold]
    return spellings


def _get_upper_bound(scores: Mapping[TokenIds, float], sequence: TokenIds) -> float:
    """Return the log probability of the longest prefix of `sequence` that has been scored."""
    return next(scores[sequence[:length]] for length in range(len(sequence), -1, -1) if sequence[:length] in scores)


def compute_exclusive_logprobs(
    groups: Sequence[Collection[TokenIds]], logprobs: Mapping[TokenIds, float]
) -> list[float]:
    """Return, for each of `groups`, the log probability that it contains the longest matching prefix of the output.

    An output that starts with "follows not" also starts with "follows", and must count only for the longer sequence.
    """
    fractions = {sequence: 1.0 for group in groups for sequence in group}
    for sequence in fractions:
        prefixes = (sequence[:length] for length in reversed(range(len(sequence))))
        if parent := next((prefix for prefix in prefixes if prefix in fractions), None):
            fractions[parent] -= math.exp(min(0.0, logprobs[sequence] - logprobs[parent]))
    exclusive_logprobs = {
        sequence: logprobs[sequence] + math.log(max(fraction, _MIN_EXCLUSIVE_FRACTION))
        for sequence, fraction in fractions.items()
    }
    return [float(np.logaddexp.reduce([exclusive_logprobs[sequence] for sequence in group])) for group in groups]
