"""Change a model for the duration of a call, so that several backends can share its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute in the `__dict__` of `target`, and restore it on exit."""
    attributes = vars(target)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)


@contextmanager
def select_logit_rows(model: Any, *indices: torch.Tensor | int) -> Iterator[None]:
    """Give the output layer only the hidden states at `indices`, so that the logits are shaped 1 × row × token."""
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][indices][None]):
        yield
