"""Select the device and the precision for this machine. Imports torch only when a function needs it."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tda.encoder.settings import INT8
from tda.errors import TdaError, UsageError

if TYPE_CHECKING:
    import torch

_requested_device: ContextVar[str | None] = ContextVar("requested_device", default=None)


@contextmanager
def use_device(name: str | None) -> Iterator[None]:
    """Make `select_device` return the device `name` in this context. None keeps the current selection.

    `name` is `cpu`, `cuda`, `cuda:N`, or `assigned` for a GPU that Ray assigned: without an NVIDIA driver that GPU is
    only logical, and selects the CPU.
    """
    if name == "assigned":
        name = "cuda" if has_nvidia_driver() else "cpu"
    with _requested_device.set(name or _requested_device.get()):
        yield


def select_device() -> torch.device:
    """Return the device from `use_device`, else a usable GPU, else the CPU. Raise TdaError for an unusable request."""
    import torch

    name = _requested_device.get()
    if name is None:
        return torch.device("cuda" if count_usable_gpus() else "cpu")
    if name != "cpu" and (problem := _find_gpu_problem(name)):
        raise TdaError(f"torch cannot use the GPU {name}: {problem}. To use the CPU, pass --gpus 0 or --device cpu.")
    return torch.device(name)


@cache
def count_usable_gpus() -> int:
    """Return the number of GPUs, or 0 with a logged reason if this build of torch cannot use them."""
    import torch

    if (gpu_count := torch.cuda.device_count()) and (problem := _find_gpu_problem("cuda")):
        logging.getLogger("tda").warning("Using the CPU, because torch cannot use the GPU: %s.", problem)
        return 0
    return gpu_count


def has_nvidia_driver() -> bool:
    """Return whether an NVIDIA driver is present, even in a container that lacks the GPU's device files."""
    return any(Path(path).exists() for path in ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg"))


def _find_gpu_problem(name: str) -> str | None:
    """Return why no kernel can run on the device `name`, or None. This allocates no memory on the device."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own multi-line form of the same reasons
            major, minor = torch.cuda.get_device_capability(name)
            architectures = torch.cuda.get_arch_list()
    except (RuntimeError, AssertionError) as error:  # an old driver, a CPU build of torch, or an invalid index
        return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    capability = 10 * major + minor
    for architecture in architectures:
        code_type, _, version = architecture.partition("_")
        if not version.rstrip("af").isdecimal():
            return None  # not an NVIDIA architecture
        built_capability = int(version.rstrip("af"))
        # Machine code runs on later minor versions, and intermediate code on every later version.
        if built_capability <= capability and (code_type == "compute" or built_capability // 10 == major):
            return None
    return f"it has compute capability {major}.{minor}, and this build supports {', '.join(architectures)}"


def get_device_name(device: torch.device) -> str:
    import torch

    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def select_precision(device: torch.device) -> str:
    """Return "bfloat16" if `device` supports it natively, else "float32". Emulated bfloat16 is slower than float32."""
    import torch

    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        is_native = bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))
    return "bfloat16" if is_native else "float32"


def supports_int8(device: torch.device) -> bool:
    """Return whether the encoder has int8 layers for `device`, which must be an x86-64 CPU with AVX2."""
    import torch

    onednn = torch.backends.mkldnn
    has_avx2 = torch.cpu.get_capabilities().get("avx2")
    return bool(device.type == "cpu" and has_avx2 and onednn.is_available() and onednn.enabled)


def select_float_precision(precision: str | None, device: torch.device) -> str:
    """Return `precision` if it is a floating-point type, and otherwise the best such type for `device`."""
    return precision if precision and precision != INT8 else select_precision(device)


def reject_int8(precision: str | None) -> None:
    """Raise UsageError if `precision` is int8. Call this for every model that is not a fine-tuned encoder."""
    if precision == INT8:
        raise UsageError("precision int8 needs a detector of the default or thorough method. Omit --precision.")
