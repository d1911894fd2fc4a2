"""Recompute in float32 the few logits that decide a response.

In bfloat16, logits near 20 are multiples of 0.125, so two labels often tie. The whole output layer in float32 would be
slow, and only the top tokens and the tokens whose probability is requested need the precision.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

_TOP_K = 8


class Float32Logits:
    """A forward hook for a model's output layer. Create it before that layer's weights are packed."""

    def __init__(self, layer: Any, *, copy_weights: bool) -> None:
        self._weight = layer.weight.detach().clone() if copy_weights else layer.weight
        self._bias = layer.bias
        self._row_token_ids: Sequence[Sequence[int]] = ()

    def request_tokens(self, row_token_ids: Sequence[Sequence[int]]) -> None:
        """In the next forward pass, also recompute these tokens of each row of logits, whatever their rank."""
        self._row_token_ids = row_token_ids

    def __call__(self, _layer: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        row_token_ids, self._row_token_ids = self._row_token_ids, ()
        if output.dtype == torch.float32:
            return output
        logits, states = output.float().flatten(0, -2), inputs[0].float().flatten(0, -2)
        token_ids = logits.topk(min(_TOP_K, logits.shape[-1]), sorted=False).indices
        if width := max(map(len, row_token_ids), default=0):
            padded = torch.tensor([[*row, *[-1] * (width - len(row))] for row in row_token_ids], device=logits.device)
            padded = padded.repeat_interleave(len(logits) // len(padded), dim=0)  # A row can have several positions.
            token_ids = torch.cat([token_ids, padded.where(padded >= 0, token_ids[:, :1])], dim=1)
        exact_logits = (self._weight[token_ids] * states[:, None]).sum(-1)
        logits.scatter_(-1, token_ids, exact_logits if self._bias is None else exact_logits + self._bias[token_ids])
        return logits.view(output.shape)
