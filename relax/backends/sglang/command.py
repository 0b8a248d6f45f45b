"""The interpreter, flags and environment with which a server starts."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import relax
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.process import without_proxy

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

CPU_PYTHON = Path(relax.__file__).parents[1] / ".venv-sglang" / "bin" / "python"
CPU_CACHE_BYTES = 2**30
COLOCATED_FRACTION = 0.7
WEIGHT_LOADER = "relax.backends.sglang.loader.load"

# Each reason, with the flags that it rules out.
REFUSED = {
    "use --hf-checkpoint": "model-path revision load-format",
    "use --dtype, which the trainer follows too": "dtype",
    "use --rollout-num-gpus-per-engine": "tp-size tensor-parallel-size",
    "an engine is one tensor-parallel group": "pp-size pipeline-parallel-size",
    "an engine's nodes follow from --rollout-num-gpus-per-engine and --gpus-per-node": "nnodes node-rank",
    "Relax places engines, from --resource": "device base-gpu-id gpu-id-step use-ray disaggregation-mode",
    "Relax gives each server free ports and a key of its own": (
        "host port nccl-port dist-init-addr nccl-init-addr api-key admin-api-key tokenizer-worker-num "
        "grpc-mode smg-grpc-mode grpc-port ssl-keyfile ssl-certfile"
    ),
    "Relax loads and versions the weights": (
        "weight-version custom-weight-loader weight-cache-mode checkpoint-engine-wait-weights-before-ready"
    ),
    "it would delete --hf-checkpoint": "delete-ckpt-after-loading",
    "give each flag as --sglang-X, so that Relax can check it": "config",
    "the engine would run another model than the trainer, and their log-probs would differ": (
        "quantization quantize-and-serve modelopt-quant json-model-override-args enable-lora lora-paths "
        "is-embedding dllm-algorithm"
    ),
    "tokens would not be drawn from the log-probs that are reported": (
        "preferred-sampling-params enable-watermark speculative-accept-threshold-single "
        "speculative-accept-threshold-acc"
    ),
    "the engine would answer a shorter prompt than the trainer scores": "allow-auto-truncate",
}


def passed_through(settings: Settings) -> dict[str, list[str]]:
    """Returns the user's --sglang-* flags. Raises UsageError for one that cannot be set."""
    flags = {name.lstrip("-").replace("_", "-"): values for name, values in settings.sglang_args.items()}
    for name in flags:
        for reason, refused in REFUSED.items():
            # The server's parser takes any abbreviation.
            if any(flag.startswith(name.partition("=")[0]) for flag in refused.split()):
                raise UsageError(f"--sglang-{name} cannot be set: {reason}.")
        replicates = "dp-size".startswith(name) or "data-parallel-size".startswith(name)
        if replicates and flags[name] != ["1"] and "enable-dp-attention" not in flags:
            raise UsageError(
                f"--sglang-{name} needs --sglang-enable-dp-attention. For replicas, give the rollout role more GPUs "
                "in --resource: SGLang cannot update the weights of its own."
            )
    return flags


def attention_replicas(settings: Settings) -> int:
    """How many groups of an engine's ranks each attend to their own requests: 1 without data-parallel attention."""
    flags, names = passed_through(settings), ["attn-dp-size", "attention-data-parallel-size"]
    names += ["dp-size", "data-parallel-size"] * ("enable-dp-attention" in flags)
    if not (name := next((name for name in names if name in flags), None)):
        return 1
    if not (given := " ".join(flags[name])).isdecimal() or not int(given):
        raise UsageError(f"--sglang-{name} takes a positive number, but got {given!r}.")
    return int(given)


def interpreter(settings: Settings, device: str) -> str:
    if named := settings.sglang_python or os.environ.get("SGLANG_PYTHON"):
        return str(Path(named).expanduser())
    if device == "cpu":
        # A job's copy of the package has no environments beside it, but the one that runs the job does.
        for python in (CPU_PYTHON, Path(sys.prefix).resolve().parent / CPU_PYTHON.relative_to(CPU_PYTHON.parents[2])):
            if python.exists():
                return str(python)
    return sys.executable


def server_flags(
    settings: Settings, model: Path, config: PreTrainedConfig, device: str, ranks: int, *, dequantized: bool = False
) -> list[str]:
    """`dequantized`: the server is to build the model unquantized, and load nothing into it."""
    defaults: dict[str, list[str]] = {}
    if device == "cpu":
        defaults = {
            "attention-backend": ["torch_native"],
            "max-total-tokens": [str(_cpu_cache_tokens(settings, config))],
            "sleep-on-idle": [],  # Otherwise it spins on a core that the trainer needs.
        }
    elif settings.colocate:
        # The rest is for the trainer's contexts, and for the weights that it gathers while the engine is loaded.
        defaults = {"mem-fraction-static": [str(COLOCATED_FRACTION)], "enable-memory-saver": []}
        defaults["enable-draft-weights-cpu-backup"] = []  # No update would bring a speculative draft model back.
    ours: dict[str, list[str]] = {
        "model-path": [str(model)],
        "device": [device],
        "dtype": [settings.dtype_on(device)],
        "tp-size": [str(ranks)],
        "skip-tokenizer-init": [],
        "custom-weight-loader": [WEIGHT_LOADER],
    }
    if dequantized:
        ours |= {"json-model-override-args": ['{"quantization_config": null}'], "load-format": ["dummy"]}
    if settings.trust_remote_code:
        ours["trust-remote-code"] = []
    if settings.use_rollout_routing_replay:
        ours["enable-return-routed-experts"] = []
    flags = defaults | passed_through(settings) | ours
    return [word for name, values in flags.items() for word in (f"--{name}", *values)]


def _cpu_cache_tokens(settings: Settings, config: PreTrainedConfig) -> int:
    """Unless it is told, SGLang fills most of the machine's memory with its KV cache."""
    text = config.get_text_config()
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    token_bytes = 2 * text.num_hidden_layers * heads * width * 4
    return max(min(CPU_CACHE_BYTES // token_bytes, 2**17), 2 * settings.longest_response)


def server_environment(settings: Settings, device: str, ranks: int, threads: int) -> dict[str, str]:
    environment = os.environ | without_proxy()
    environment |= {
        # Its cache of images' embeddings outlives a flush, and would hold those of old weights.
        "SGLANG_VLM_CACHE_SIZE_MB": "0",
        "SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE": "relax.backends.sglang.processors",
        "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",  # It would ignore the temperature.
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # It would sample from half-loaded weights.
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_USE_CPU_ENGINE": "1" if device == "cpu" else "0",
    }
    # After a crash it would wait a minute for a core dump, and bury the traceback under py-spy's output.
    environment.setdefault("SGLANG_PYSPY_DUMP_BEFORE_CRASH", "0")
    if environment.get("CUDA_ENABLE_USER_TRIGGERED_COREDUMP") != "1":
        environment.setdefault("SGLANG_CUDA_COREDUMP_BEFORE_CRASH", "0")
    # It builds kernels with the ninja of its own environment.
    tools = Path(shutil.which(interpreter(settings, device)) or sys.executable).parent
    environment["PATH"] = f"{tools}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
        environment["OMP_NUM_THREADS"] = str(max(1, threads // ranks))
        if "enable-torch-compile" not in passed_through(settings):
            # Several ranks would compile a few small functions, which needs g++ and no space in torch's path.
            environment.setdefault("TORCH_COMPILE_DISABLE", "1")
        if ranks > 1:
            # Without a list, SGLang allows only one rank for each NUMA node.
            environment.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join(map(str, range(ranks))))
    elif settings.colocate:
        environment.setdefault("SGLANG_MEMORY_SAVER_CUDA_GRAPH", "1")  # Otherwise CUDA graphs stay on the GPU.
        # The allocator that lets a server give its memory back refuses expandable segments.
        for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
            if "expandable_segments" in environment.get(name, ""):
                del environment[name]
    return environment
