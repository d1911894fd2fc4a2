"""Detection of the local machine's compute device and its preferred dtype."""

import shutil
import warnings

import torch

from metaphor.config.sweep import Dtype
from metaphor.errors import UserError


def get_device(force_cpu: bool = False) -> torch.device:
    if force_cpu:
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def find_gpus() -> list[tuple[str, float]]:
    """Return the name and the memory in GB of each CUDA device. Raise `UserError` if Torch cannot use one."""
    # Torch only warns about an incompatible driver or device, and then fails at the first computation.
    with warnings.catch_warnings(record=True, action="always") as cuda_warnings:
        # The count comes from NVML, which works even if CUDA cannot initialize.
        if not (device_count := torch.cuda.device_count()):
            return []
        try:
            if not torch.cuda.is_available():
                raise RuntimeError(cuda_warnings[-1].message if cuda_warnings else "CUDA failed to initialize")
            gpus = [torch.cuda.get_device_properties(index) for index in range(device_count)]
        except RuntimeError as error:
            cause = " ".join(str(error).split()).partition(". ")[0]
            raise _make_gpu_error(f"{cause}. Install a driver that supports CUDA {torch.version.cuda}") from None
    for gpu in gpus:
        if torch.version.cuda and not _has_kernels(gpu.major, gpu.minor):
            raise _make_gpu_error(
                f"it has no kernels for the {gpu.name} (compute capability {gpu.major}.{gpu.minor}). "
                "Install a Torch build that supports this GPU"
            )
    return [(gpu.name, gpu.total_memory / 1e9) for gpu in gpus]


def has_gpu_without_torch_support() -> bool:
    """Return whether `nvidia-smi` is installed although Torch is a CPU-only build."""
    return not (torch.version.cuda or torch.version.hip) and bool(shutil.which("nvidia-smi"))


def _make_gpu_error(cause: str) -> UserError:
    return UserError(f"Torch cannot use this machine's GPU: {cause}. Add --device cpu to run without the GPU.")


def _has_kernels(major: int, minor: int) -> bool:
    """`sm_80` binaries run on 8.0 and later minor versions. `compute_80` PTX also runs on later major versions."""
    architectures = [name.rstrip("af").split("_") for name in torch.cuda.get_arch_list()]
    return not architectures or any(
        divmod(int(version), 10) <= (major, minor) and (prefix == "compute" or int(version) // 10 == major)
        for prefix, version in architectures
    )


def has_cpu_avx2() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2"))


def has_cpu_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def get_preferred_dtype(force_cpu: bool = False) -> Dtype:
    """Return bfloat16 if the device supports it natively, otherwise float32. Some models overflow in float16."""
    device_type = get_device(force_cpu).type
    if device_type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability()[0] >= 8
    else:
        has_bfloat16 = device_type == "cpu" and has_cpu_bfloat16()
    return "bfloat16" if has_bfloat16 else "float32"
