"""Score continuations by plain forward passes, for the models that cannot share prefixes."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from metaphor.engines.local.scoring import map_next_tokens
from metaphor.engines.local.transformers.base_backend import MAX_BATCH_TOKENS, MAX_LOGIT_ROWS
from metaphor.engines.local.transformers.overrides import select_logit_rows
from metaphor.models.tokenizer import TokenIds, TokenizedScoringRequest

# One row of a pass: a prompt's index, the tokens that follow the prompt, and the tokens to score after each prefix.
_Row = tuple[int, TokenIds, dict[TokenIds, list[int]]]


def score_by_teacher_forcing(model: Any, prompts: Sequence[TokenizedScoringRequest]) -> list[dict[TokenIds, float]]:
    """Return the log probability of each sequence that continues each of `prompts`."""
    scores: list[dict[TokenIds, float]] = [{} for _ in prompts]
    for rows in _batch_rows(model, prompts):
        logprobs = iter(_compute_logprobs(model, prompts, rows))
        for index, path, successors in rows:
            steps = [next(logprobs) for _ in range(len(path) + 1)]
            totals = accumulate((step[token].item() for step, token in zip(steps, path, strict=False)), initial=0.0)
            for length, (step, total) in enumerate(zip(steps, totals, strict=True)):
                prefix = path[:length]
                scores[index] |= {(*prefix, token): total + step[token].item() for token in successors[prefix]}
    return scores


def pad_right(sequences: Sequence[Sequence[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the token ids and the attention mask. No earlier token of a decoder sees padding on the right."""
    tokens = pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True, padding_value=-1)
    return tokens.clamp(min=0).to(device), (tokens >= 0).long().to(device)


def _batch_rows(model: Any, prompts: Sequence[TokenizedScoringRequest]) -> Iterator[list[_Row]]:
    """Yield batches of prompts of similar lengths. A path that is a prefix of a longer one needs no row."""
    rows: list[_Row] = []
    batch_tokens = batch_logits = 0
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index].token_ids)):
        successors = map_next_tokens(prompts[index].get_sequences())
        parents = {prefix[:-1] for prefix in successors if prefix}
        paths = [prefix for prefix in successors if prefix not in parents]
        token_count = len(prompts[index].token_ids) * (1 if model.config.is_encoder_decoder else len(paths))
        logit_count = sum(len(path) + 1 for path in paths)
        if rows and (batch_tokens + token_count > MAX_BATCH_TOKENS or batch_logits + logit_count > MAX_LOGIT_ROWS):
            yield rows
            rows, batch_tokens, batch_logits = [], 0, 0
        rows += [(index, path, successors) for path in paths]
        batch_tokens, batch_logits = batch_tokens + token_count, batch_logits + logit_count
    yield rows


def _compute_logprobs(model: Any, prompts: Sequence[TokenizedScoringRequest], rows: Sequence[_Row]) -> torch.Tensor:
    """Return the next token's log probabilities after each row's prompt, and after each token of its path."""
    inputs: dict[str, Any]
    if model.config.is_encoder_decoder:
        encoder_rows = {index: row for row, index in enumerate(dict.fromkeys(index for index, _, _ in rows))}
        tokens, mask = pad_right([prompts[index].token_ids for index in encoder_rows], model.device)
        indices = [encoder_rows[index] for index, _, _ in rows]
        states = model.get_encoder()(input_ids=tokens, attention_mask=mask)[0]
        sequences = [[model.generation_config.decoder_start_token_id, *path] for _, path, _ in rows]
        inputs = {"encoder_outputs": BaseModelOutput(states[indices]), "attention_mask": mask[indices]}
        inputs["decoder_input_ids"], _ = pad_right(sequences, model.device)
    else:
        sequences = [[*prompts[index].token_ids, *path] for index, path, _ in rows]
        inputs = dict(zip(("input_ids", "attention_mask"), pad_right(sequences, model.device), strict=True))
    logit_indices = [
        (row, position)
        for row, (sequence, (_, path, _)) in enumerate(zip(sequences, rows, strict=True))
        for position in range(len(sequence) - len(path) - 1, len(sequence))
    ]
    model.float32_logits.request_tokens(
        [successors[path[:length]] for _, path, successors in rows for length in range(len(path) + 1)]
    )
    with select_logit_rows(model, *torch.tensor(logit_indices, device=model.device).T):
        logits: torch.Tensor = model(**inputs, use_cache=False).logits[0]
    return logits.float().log_softmax(-1).cpu()
