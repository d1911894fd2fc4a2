"""Capabilities and limits of the local engines. Planning reads them without importing an engine's libraries."""

import math
import os
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar, override

from metaphor.models.definitions import LocalModel, ModelConfig

# The values of a checkpoint's `quant_method` that vLLM loads. Planning must work where vLLM is not installed.
VLLM_QUANTIZATION_METHODS = frozenset(
    """
    auto-round auto_awq auto_gptq awq awq_marlin compressed-tensors compressed_tensors deepseek_v4_fp8 experts_int8
    fbgemm_fp8 fp8 gpt_oss_mxfp4 gptq gptq_marlin humming inc inkling2 modelopt modelopt_fp4 modelopt_int8
    modelopt_mixed modelopt_mxfp8 moe_wna16 mxfp4 mxfp8 quark torchao w4afp8
    """.split()  # noqa: SIM905
)
_VLLM_MIN_COMPUTE_CAPABILITY = (7, 5)
_VLLM_UNSUPPORTED_ACCELERATORS = {"P100", "V100"}


class EngineSpec:
    """The capabilities of a local engine. The defaults are those of one that loads its model with Transformers."""

    display_name = "Transformers"
    supports_tensor_parallel = False
    needs_ray = False  # True if the engine needs a dedicated process.
    min_gpu_batch_tokens = 0
    optional_package: str | None = None  # A required package that `make install` omits.
    # The packages required to load each `quant_method`.
    quantization_packages: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **{name: (name,) for name in ("aqlm", "auto-round", "bitsandbytes", "compressed-tensors", "hqq", "torchao")},
        "awq": ("gptqmodel",),
        "gptq": ("gptqmodel", "optimum"),
        "quanto": ("optimum-quanto",),
    }

    @property
    def is_installed(self) -> bool:
        return self.optional_package is None or bool(find_spec(self.optional_package))

    def shares_prefixes(self, model: LocalModel) -> bool:
        """Return whether a prefix common to several prompts of `model` is computed only once."""
        return False

    def can_shard(self, config: ModelConfig, gpu_count: int) -> bool:
        """Return whether a model with `config` can be sharded over `gpu_count` GPUs."""
        return gpu_count == 1

    def get_unsupported_model_reason(self, config: ModelConfig, *, is_adapter: bool) -> str | None:
        """Return why a model with `config`, or an adapter on it, cannot be loaded, or None if it can."""
        return None

    def get_unsupported_accelerator_reason(self, accelerator_type: str) -> str | None:
        """Return why the engine cannot run on GPUs of Ray's `accelerator_type`, or None if it can."""
        return None

    def get_unsupported_host_reason(self, *, uses_gpu: bool) -> str | None:
        """Return why the engine cannot run on this machine's GPUs or CPU, or None if it can."""
        return None

    def get_corrections(self, config: ModelConfig, dtype: str) -> tuple[str, ...]:
        """Return the `COMPUTATION_CORRECTIONS` that apply to a model with `config` and `dtype` on this engine."""
        return ("longrope",) if config.longrope_threshold else ()


class TransformersSpec(EngineSpec):
    @override
    def shares_prefixes(self, model: LocalModel) -> bool:
        return not model.config.is_encoder_decoder


class VllmSpec(EngineSpec):
    display_name = "vLLM"
    supports_tensor_parallel = True
    needs_ray = True
    min_gpu_batch_tokens = 60_000  # With smaller batches, draining a large model's queue would cost over 5%.
    optional_package = "vllm"
    quantization_packages: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    @override
    def shares_prefixes(self, model: LocalModel) -> bool:
        return True

    @override
    def can_shard(self, config: ModelConfig, gpu_count: int) -> bool:
        """vLLM shards the attention heads and the MLP, and either shards or replicates the key-value heads."""
        key_value_heads = config.key_value_heads or 1
        if math.gcd(config.attention_heads or 1, config.intermediate_size or 0) % gpu_count:
            return False
        return key_value_heads % gpu_count == 0 or gpu_count % key_value_heads == 0

    @override
    def get_unsupported_model_reason(self, config: ModelConfig, *, is_adapter: bool) -> str | None:
        if config.is_classifier:  # A classifier always runs on the classifier engine.
            return None
        if is_adapter and config.quantisation:
            return "vLLM needs the adapter merged, and merging into a quantized base would round it to zero"
        if config.quantisation and config.quantisation not in VLLM_QUANTIZATION_METHODS:
            return f'vLLM does not load checkpoints with quant_method "{config.quantisation}"'
        if config.is_encoder_decoder:
            return "vLLM does not run encoder-decoder models"
        if config.rigid_architecture and self.is_installed:
            from metaphor.engines.local.vllm import get_native_architectures  # vLLM is slow to import.

            if config.rigid_architecture not in get_native_architectures():
                return f"vLLM does not run a {config.rigid_architecture}"
        return None

    @override
    def get_unsupported_accelerator_reason(self, accelerator_type: str) -> str | None:
        if accelerator_type in _VLLM_UNSUPPORTED_ACCELERATORS:
            return f"the {accelerator_type} is too old for it"
        return None

    @override
    def get_unsupported_host_reason(self, *, uses_gpu: bool) -> str | None:
        if not uses_gpu:
            return None if _is_vllm_cpu_build() else "the installed build needs a GPU"
        import torch  # Torch is slow to import.

        for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
            if (gpu.major, gpu.minor) < _VLLM_MIN_COMPUTE_CAPABILITY:
                return f"the {gpu.name} has compute capability {gpu.major}.{gpu.minor}, and vLLM needs 7.5"
        # Triton compiles a Python extension when its first kernel runs.
        if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
            return "Triton finds no C compiler (install gcc, or set CC)"
        if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file():
            return "Triton finds no Python.h (install Python's headers, such as the package python3.14-dev)"
        return None

    @override
    def get_corrections(self, config: ModelConfig, dtype: str) -> tuple[str, ...]:
        corrections = super().get_corrections(config, dtype)
        if config.has_text_config and dtype != "float32" and not config.is_classifier:
            return ("float32-logits", *corrections)
        return corrections


def _is_vllm_cpu_build() -> bool:
    """Apply the tests by which vLLM itself selects its CPU platform."""
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or sys.platform == "darwin":
        return True
    return all("cpu" in distribution.version for distribution in metadata.distributions(name="vllm"))
