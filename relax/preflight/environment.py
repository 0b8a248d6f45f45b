"""What this machine offers: `relax check` with no arguments."""

import importlib.metadata
import platform
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from relax import __version__

# Distribution: (module to import, the extra that installs it).
PACKAGES = {
    "ray": ("ray.serve", None),
    "transformers": ("transformers", None),
    "latex2sympy2-extended": ("latex2sympy2_extended", None),
    "datasets": ("datasets", "datasets"),
    "peft": ("peft", "lora"),
    "pillow": ("PIL.Image", "vision"),
    "megatron-core": ("megatron.core", "megatron"),
    "sglang": ("sglang", "sglang"),
    "tensorboard": ("tensorboard", "tensorboard"),
    "wandb": ("wandb", "wandb"),
    "mlflow-skinny": ("mlflow", "mlflow"),
    "comet-ml": ("comet_ml", "comet"),
    "clearml": ("clearml", "clearml"),
}
IMPORT_SECONDS = 120


def local_gpus() -> int:
    if not any(Path("/dev", driver).exists() for driver in ("nvidiactl", "kfd", "dxg")):  # NVIDIA's, AMD's and WSL's.
        return 0  # Without the seconds that importing torch takes.
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _devices() -> Iterator[tuple[str, str]]:
    import torch

    yield "torch", torch.__version__
    memory = psutil.virtual_memory().total / 1e9
    yield "CPU", f"{psutil.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}, {memory:.0f} GB"
    for index in range(local_gpus()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"GPU {index}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
    if not local_gpus():
        yield "GPU", "none"
        yield "dtypes", "float32 (the default here); bfloat16 works, but is slow on most CPUs"
    elif torch.cuda.is_bf16_supported(including_emulation=False):
        yield "dtypes", "bfloat16 (the default here), float32"
    else:
        yield "dtypes", "float32 only: pass --dtype float32"


def _health(distribution: str) -> str:
    """Imports the package in a process of its own, since a broken one can take the interpreter down."""
    module, extra = PACKAGES[distribution]
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return f"not installed: pip install '{f'relax-rl[{extra}]' if extra else distribution}'"
    try:
        result = subprocess.run(
            [sys.executable, "-c", f"import {module}"], capture_output=True, text=True, timeout=IMPORT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"{version}, broken: importing it took over {IMPORT_SECONDS} s"
    last_line = (result.stderr.strip().splitlines() or [f"exit status {result.returncode}"])[-1]
    return f"{version}, broken: {last_line}" if result.returncode else f"{version}, imports"


def environment_report() -> Iterator[tuple[str, str]]:
    yield "Relax", __version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    with ThreadPoolExecutor(psutil.cpu_count()) as pool:
        health = pool.map(_health, PACKAGES)
        yield from _devices()
        yield from zip(PACKAGES, health, strict=True)
