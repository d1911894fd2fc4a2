"""Replace a model's layers with ones that compute the same function in fewer passes over memory."""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any, Self

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.pytorch_utils import Conv1D

from metaphor.runtime.hardware import has_cpu_avx2, has_cpu_bfloat16


class _LazyWeight(torch.Tensor):
    """The `weight` of a packed layer. Most models read only its dtype; any computation on it unpacks a copy."""

    unpack: Callable[[], torch.Tensor]

    def __new__(cls, weight: torch.Tensor, unpack: Callable[[], torch.Tensor]) -> Self:
        proxy: Self = torch.Tensor._make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype, device=weight.device)
        proxy.unpack = cache(unpack)
        return proxy

    @classmethod
    def __torch_dispatch__(cls, function: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda proxy: proxy.unpack(), (args, kwargs or {}))
        return function(*args, **kwargs)


class _PackedLinear(nn.Module):
    """A linear layer whose weight is reordered once for oneDNN, which would otherwise do so for every product."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        weight, is_transposed = layer.weight.detach(), type(layer) is Conv1D
        packed = self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.T if is_transposed else weight, 512)
        self.weight = _LazyWeight(weight, lambda: packed.to_dense().T if is_transposed else packed.to_dense())
        self.out_features, self.in_features = packed.shape
        self.bias, self.activation = layer.bias, "none"

    def forward(self, inputs: torch.Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self.bias, self.activation, [], "")


class _RMSNorm(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = layer.weight, layer.variance_epsilon

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        if not states.is_cpu:
            return nn.functional.rms_norm(states, self.weight.shape, self.weight, self.variance_epsilon)
        # Torch has no fused CPU kernel, and allocates a tensor for each operation.
        output = states.to(torch.float32, copy=True)
        mean_square = torch.linalg.vector_norm(output, dim=-1, keepdim=True).square_().div_(states.shape[-1])
        return output.mul_(mean_square.add_(self.variance_epsilon).rsqrt_()).mul_(self.weight.float()).to(states.dtype)


def fuse_layers(model: nn.Module) -> None:
    """Replace the norms and activations that Transformers writes as many small operations."""
    _replace_layers(model, lambda layer: type(layer) is NewGELUActivation, lambda _: nn.GELU("tanh"))
    _replace_layers(model, _is_plain_rms_norm, _RMSNorm)


def pack_linear_layers(model: nn.Module) -> None:
    """On an x86 CPU, replace each linear layer with a packed one. Elsewhere, do nothing."""
    weight = next(model.parameters())
    is_native_dtype = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_cpu_bfloat16())
    if not (is_native_dtype and weight.is_cpu and torch.backends.mkldnn.is_available() and has_cpu_avx2()):
        return
    _replace_layers(model, lambda layer: type(layer) in (nn.Linear, Conv1D), _PackedLinear)
    for mlp in filter(is_swiglu, list(model.modules())):
        if isinstance(mlp.gate_proj, _PackedLinear):
            mlp.gate_proj.activation, mlp.act_fn = "swish", nn.Identity()
    # Any tensor still mapped from the weights file would keep the whole file in memory beside the packed copy.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()


def is_swiglu(layer: nn.Module) -> bool:
    """Return whether `layer` is Llama's MLP: `forward` refers to its four parts and to no clamp, scale or dropout."""
    return isinstance(getattr(layer, "act_fn", None), SiLUActivation | nn.SiLU) and (
        type(layer).forward.__code__.co_names == ("down_proj", "act_fn", "gate_proj", "up_proj")
    )


@torch.no_grad()
def _is_plain_rms_norm(layer: Any) -> bool:
    """Compare outputs, since norms with the same attributes may be gated, grouped, centered or offset by 1."""
    weight = getattr(layer, "weight", None)
    if not (hasattr(layer, "variance_epsilon") and isinstance(weight, nn.Parameter) and weight.ndim == 1):
        return False
    if len(signature(layer.forward).parameters) > 1:
        return False
    states = torch.linspace(-1, 3, len(weight)).to(weight)[None, None]
    return torch.allclose(_RMSNorm(layer)(states).float(), layer(states).float(), rtol=0.02)


def _replace_layers(
    model: nn.Module, predicate: Callable[[nn.Module], bool], make_layer: Callable[[Any], nn.Module]
) -> None:
    for name in [name for name, layer in model.named_modules() if predicate(layer)]:
        model.set_submodule(name, make_layer(model.get_submodule(name)))
