"""Register attention over a prefix tree with Transformers' attention and mask interfaces."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from metaphor.engines.local.prefix_tree import Indices, PrefixTree

TREE_ATTENTION = "prefix_tree"

# The keys and the values of each attention call of a forward pass, shaped node × head × channel.
KVCache = list[tuple[torch.Tensor, torch.Tensor]]
# Some models do not pass extra arguments on to their attention layers.
_current_step: ContextVar[Callable[..., torch.Tensor]] = ContextVar("attention_step")


class UnsupportedModelError(Exception):
    """The model computes something that a backend does not reproduce, so it needs a more general backend."""


@dataclass(frozen=True)
class AttentionWindow:
    """A query sees the last `size` positions or, if `is_chunked`, those in its own chunk of `size` positions."""

    size: int
    is_chunked: bool


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: AttentionWindow | None
    softcap: float | None  # Scores are limited to this magnitude by tanh.
    sinks: torch.Tensor | None  # One logit for each head, which joins the softmax and has no value.


class AttentionStep(ABC):
    """The state that the layers share in one forward pass over some nodes of a tree."""

    def __init__(self, tree: PrefixTree, nodes: Indices, kv_cache: KVCache) -> None:
        self._capacity, self._kv_cache = tree.capacity, kv_cache
        self._slots = torch.from_numpy(nodes)
        self._call_count = 0  # This indexes the cache, since some models attend more than once in a layer.

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        """Cache `key` and `value`, and return the attention output. All are shaped node × head × channel."""
        if self._call_count == len(self._kv_cache):
            self._kv_cache.append((_allocate_like(key, self._capacity), _allocate_like(value, self._capacity)))
        keys, values = self._kv_cache[self._call_count]
        self._call_count += 1
        self._slots = self._slots.to(key.device)
        keys.index_copy_(0, self._slots, key)
        values.index_copy_(0, self._slots, value)
        return self.compute_attention(query, keys, values, options)

    @abstractmethod
    def compute_attention(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        """Attend from the step's nodes to their ancestors among the whole tree's `keys` and `values`."""


@contextmanager
def use_attention_step(step: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Send every attention call in the body to `step`."""
    token = _current_step.set(step)
    try:
        yield
    finally:
        _current_step.reset(token)


def copy_kv_cache(kv_cache: KVCache, capacity: int) -> KVCache:
    """Return a copy of `kv_cache` that can hold `capacity` nodes."""

    def copy_states(states: torch.Tensor) -> torch.Tensor:
        copy = _allocate_like(states, capacity)
        copy[: len(states)] = states
        return copy

    return [(copy_states(keys), copy_states(values)) for keys, values in kv_cache]


def _allocate_like(states: torch.Tensor, capacity: int) -> torch.Tensor:
    return states.new_empty(capacity, *states.shape[1:])


def _describe_mask(
    *, mask_function: Callable[..., Any], device: torch.device, local_size: int | None = None, **options: Any
) -> AttentionWindow | None:
    """Describe the mask that the model requests. The model passes the result to `_attend` in place of a tensor."""
    if options.get("use_vmap"):
        raise UnsupportedModelError("it adds its own pattern to the causal mask")
    if local_size is None:
        return None
    zero, position = torch.tensor([0, local_size], device=device)
    return AttentionWindow(local_size, is_chunked=not mask_function(zero, zero, position, position - 1))


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    unknown_names = [name for name, argument in arguments.items() if torch.is_tensor(argument)]
    if unknown_names := [name for name in unknown_names if name not in ("position_ids", "cache_position")]:
        raise UnsupportedModelError(f"its attention takes {', '.join(unknown_names)}")
    is_causal = getattr(module, "is_causal", True) if arguments.get("is_causal") is None else arguments["is_causal"]
    if not (is_causal and isinstance(attention_mask, AttentionWindow | None) and len(query) == 1):
        raise UnsupportedModelError("its attention is not plain causal attention")
    options = AttentionOptions(scaling or query.shape[-1] ** -0.5, attention_mask, softcap, s_aux)
    return _current_step.get()(*(states[0].transpose(0, 1) for states in (query, key, value)), options)[None], None


AttentionInterface.register(TREE_ATTENTION, _attend)
AttentionMaskInterface.register(TREE_ATTENTION, _describe_mask)
