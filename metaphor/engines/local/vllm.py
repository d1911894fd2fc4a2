"""The vLLM engine, which uses `vllm.LLM` as a `Backend`."""

import math
import os
import re
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import PreTrainedConfig

from metaphor.engines.local.backend import Completion, TokenRequest
from metaphor.engines.local.engine import LocalEngine
from metaphor.engines.local.scoring import score_stepwise
from metaphor.engines.local.vllm_rope import ROPE_SWITCHING_OPTIONS, generate_by_length
from metaphor.engines.local.weights import load_weights
from metaphor.engines.protocol import ReplicaSettings
from metaphor.models.definitions import LocalModel
from metaphor.models.tokenizer import TokenIds, TokenizedScoringRequest
from metaphor.storage.cache import get_cache_directory

# Prefix caching shares only whole blocks, and the default block is longer than most of our shared prefixes.
GPU_BLOCK_SIZE = 16
_CPU_BLOCK_SIZE = 32
# These config keys mark latent or sparse attention, whose fast kernels take only the block size that vLLM chooses.
_FIXED_BLOCK_KEYS = re.compile(r"kv_lora_rank|index_topk|index_head_dim|indexer|topk_blocks|sparse_attention")
_HEAD_TENSOR = re.compile(r"(?:^|\.)(?:lm_head|embed_out)\.(.+)")
_MIN_CONTEXT_LENGTH = 1024
# A socket's path has at most 107 bytes, of which vLLM takes 37 for the name.
_MAX_SOCKET_DIRECTORY_BYTES = 70

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # Otherwise vLLM probes a public address. A replica runs on one node.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The actor is already a dedicated process.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It takes minutes to compile, and serves only top-k and top-p.
}


def _set_environment() -> None:
    """Set defaults for vLLM's environment variables. Call this before importing vLLM."""
    is_too_long = len(os.fsencode(tempfile.gettempdir())) > _MAX_SOCKET_DIRECTORY_BYTES
    for name, value in (_ENVIRONMENT | ({"VLLM_RPC_BASE_PATH": "/tmp"} if is_too_long else {})).items():
        os.environ.setdefault(name, value)
    # FlashInfer compiles with `ninja`, which is installed beside this Python whether or not the environment is active.
    if (scripts_directory := sysconfig.get_path("scripts")) not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), scripts_directory])


def get_native_architectures() -> set[str]:
    """Return the architectures that vLLM implements natively."""
    _set_environment()
    from vllm import ModelRegistry

    return set(ModelRegistry.get_supported_archs())


def round_context_length(length: int, max_length: int) -> int:
    """Round `length` up to a power of two, at most `max_length`, because vLLM recompiles for each context length."""
    return min(max_length, max(_MIN_CONTEXT_LENGTH, 1 << (length - 1).bit_length()))


def open_engine(model: LocalModel, settings: ReplicaSettings) -> LocalEngine:
    return LocalEngine(model, settings, partial(VllmBackend, model, settings))


def build_engine_args(
    model: LocalModel, settings: ReplicaSettings, model_directory: Path, context_length: int
) -> dict[str, Any]:
    """Return the arguments of `vllm.LLM` for sequences of up to `context_length` tokens."""
    _set_environment()
    from vllm.platforms import current_platform
    from vllm.transformers_utils.config import get_config

    # vLLM has its own classes for some configs, and the overrides must follow their layout.
    config = get_config(str(model_directory), model.trust_remote_code, config_format="hf")
    options: dict[str, Any] = {
        "model": str(model_directory),
        "dtype": model.dtype,
        "tensor_parallel_size": settings.tensor_parallel,
        "trust_remote_code": model.trust_remote_code,
        "max_model_len": round_context_length(context_length, model.config.context_length),
        "enforce_eager": not settings.should_compile,  # This also disables CUDA graph capture.
        "enable_prefix_caching": True,
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "config_format": "hf",
        "load_format": "hf",  # Otherwise vLLM prefers any consolidated*.safetensors next to the shards.
        "generation_config": "vllm",  # Ignore the checkpoint's top-k and penalties.
    }
    if not _has_fixed_block_size(config.to_dict()):
        options["block_size"] = _CPU_BLOCK_SIZE if current_platform.is_cpu() else GPU_BLOCK_SIZE
    if current_platform.is_cpu():
        options |= {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.2}
    if settings.tensor_parallel > 1:
        options["distributed_executor_backend"] = "mp"
    options |= model.engine_options
    if threshold := model.config.longrope_threshold:
        if context_length > threshold or "max_model_len" in model.engine_options:
            options |= ROPE_SWITCHING_OPTIONS
        else:  # At this length, vLLM uses the short factors.
            options["max_model_len"] = min(options["max_model_len"], threshold)
    # In bfloat16, the logits of two labels often tie. vLLM has no float32 path for a quantized head.
    head_dtype = "model" if model.config.quantisation and has_quantized_head(model_directory) else "float32"
    return options | {"hf_overrides": _add_head_dtype(config, options.get("hf_overrides", {}), head_dtype)}


def _has_fixed_block_size(config: dict[Any, Any]) -> bool:
    return any(
        _FIXED_BLOCK_KEYS.search(str(key)) or (isinstance(value, dict) and _has_fixed_block_size(value))
        for key, value in config.items()
        if value
    )


def has_quantized_head(model_directory: Path) -> bool:
    """Inspect tensor names and dtypes, since each quantization method has a different config schema."""
    for path in model_directory.glob("*.safetensors"):
        with safe_open(path, "pt") as tensors:
            for match in filter(None, map(_HEAD_TENSOR.search, tensors.keys())):
                is_float = tensors.get_slice(match.string).get_dtype() in ("BF16", "F16", "F32")
                if not is_float or match[1] not in ("weight", "bias"):
                    return True
    return False


def _add_head_dtype(config: PreTrainedConfig, overrides: dict[str, Any], default: str) -> dict[str, Any]:
    """Add `head_dtype` to `hf_overrides` at every level, since a nested language model reads only its own config."""
    overrides = {"head_dtype": default} | overrides
    return overrides | {
        name: _add_head_dtype(value, overrides.get(name, {}), overrides["head_dtype"])
        for name, value in vars(config).items()
        if isinstance(value, PreTrainedConfig)
    }


class VllmBackend:
    def __init__(
        self,
        model: LocalModel,
        settings: ReplicaSettings,
        model_directory: Path,
        stop_token_ids: set[int],
        context_length: int,
    ) -> None:
        _set_environment()
        from vllm import LLM

        self._stop_token_ids = sorted(stop_token_ids)
        with _merge_adapter(model_directory, model) as weights_directory:
            engine_args = build_engine_args(model, settings, weights_directory, context_length)
            self._llm = LLM(**engine_args)
        can_switch_rope = ROPE_SWITCHING_OPTIONS.items() <= engine_args.items()
        self._rope_threshold = model.config.longrope_threshold if can_switch_rope else None
        self._uses_long_rope: bool | None = None

    def generate_tokens(self, requests: Sequence[TokenRequest]) -> list[Completion]:
        if self._rope_threshold is None:
            return self._generate_batch(requests)
        return generate_by_length(self._generate_with_rope, requests, self._rope_threshold, self._stop_token_ids)

    def _generate_with_rope(self, requests: Sequence[TokenRequest], use_long_rope: bool) -> list[Completion]:
        if requests and use_long_rope != self._uses_long_rope:
            # The cached keys were rotated with the other factors.
            if not self._llm.reset_prefix_cache():
                raise RuntimeError("vLLM did not reset its prefix cache before a change of LongRoPE factors")
            self._llm.collective_rpc("set_long_rope", args=(use_long_rope,))
            self._uses_long_rope = use_long_rope
        return self._generate_batch(requests)

    def _generate_batch(self, requests: Sequence[TokenRequest]) -> list[Completion]:
        from vllm import SamplingParams

        sampling_params = [
            SamplingParams(
                temperature=request.temperature,
                max_tokens=request.max_tokens,
                top_p=1.0,
                top_k=0,
                seed=request.seed,
                stop_token_ids=list(self._stop_token_ids),
                detokenize=False,
                # Without `logprob_token_ids`, the sampled token's log probability is needed to detect overflow.
                **{"logprob_token_ids": list(request.logprob_token_ids)}
                if request.logprob_token_ids
                else {"logprobs": 0},
            )
            for request in requests
        ]
        results = self._llm.generate(
            [{"prompt_token_ids": request.token_ids} for request in requests], sampling_params, use_tqdm=False
        )
        return [
            _build_completion(request, result.outputs[0]) for request, result in zip(requests, results, strict=True)
        ]

    def score_continuations(self, prompts: Sequence[TokenizedScoringRequest]) -> list[dict[TokenIds, float]]:
        return score_stepwise(self.generate_tokens, prompts)

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


@contextmanager
def _merge_adapter(model_directory: Path, model: LocalModel) -> Iterator[Path]:
    """Yield a directory with any adapter merged. vLLM's adapter support is slower, and limited to plain LoRA."""
    if not model.base:
        yield model_directory
        return
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="merged-", dir=get_cache_directory()) as merged_directory:
        load_weights(model_directory, model).save_pretrained(merged_directory)
        for path in model_directory.glob("*processor*.json"):
            shutil.copy(path, merged_directory)
        yield Path(merged_directory)


def _build_completion(request: TokenRequest, output: Any) -> Completion:
    has_overflow = any(math.isnan(entry.logprob) for step in output.logprobs for entry in step.values())
    return Completion(
        list(output.token_ids),
        [output.logprobs[0][token_id].logprob for token_id in request.logprob_token_ids],
        has_overflow,
    )
