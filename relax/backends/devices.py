"""What a process's device can do, and how much of its memory was used."""

import contextlib
import re
import resource
import sys
from pathlib import Path

import psutil

from relax.config.core import ModelSettings
from relax.errors import UsageError


def check_dtype(settings: ModelSettings, device: str) -> None:
    if device != "cpu" and settings.dtype_on(device) == "bfloat16":
        import torch

        if not torch.cuda.is_bf16_supported(including_emulation=False):
            raise UsageError(f"a {torch.cuda.get_device_name()} cannot compute in bfloat16. Pass --dtype float32.")


def cpu_has_bfloat16() -> bool:
    """Also returns True if the CPU's features cannot be read."""
    info = Path("/proc/cpuinfo")
    return not info.exists() or "bf16" in info.read_text()


def peak_memory_gb(children: bool = False) -> float:
    """The process's peak memory: that of its GPU tensors if it uses a GPU, otherwise its resident host memory."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    # ru_maxrss starts at the peak of the process that this one was forked from, so VmHWM is preferred.
    own = _high_water_mark("self") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    others = psutil.Process().children(recursive=True) if children else []
    return (own + sum(_high_water_mark(child.pid) for child in others)) / 1e9


def _high_water_mark(pid: int | str) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0
