"""Trains small models, and reads the peak of their tensors from torch's allocator."""

import bisect
import gc
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from relax.backends import learner
from relax.backends.megatron import optimizer
from relax.backends.models import load_config
from relax.backends.protocols import Rank
from relax.config.settings import Settings
from relax.preflight.memory.job import Job
from relax.preflight.memory.trainer import trainer_memory
from relax.sample import Trajectory
from relax.training.layout import Layout
from tests.backends.megatron.ranks import layout, on_ranks
from tests.families import save_family

PROMPT = 32
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 2048}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32, "max_position_embeddings": 8192}
EXPERTS = {"moe_intermediate_size": 128}
LATENT = {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2, "linear_key_head_dim": 32}
HYBRID |= {"linear_value_head_dim": 32}
SHAPES = {
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 128},
    "qwen3_moe": EXPERTS | {"num_experts": 8},
    "glm4_moe": EXPERTS,
    "deepseek_v3": EXPERTS | LATENT | {"num_key_value_heads": 8, "head_dim": 16},
    "qwen3_next": EXPERTS | HYBRID,
    "gpt_oss": {"intermediate_size": 256, "sliding_window": 128},
}
FULL, BF16 = {"recompute_granularity": "full"}, {"dtype": "bfloat16"}


class Case(NamedTuple):
    backend: str
    family: str
    length: int
    ranks: int = 1
    options: dict = {}  # noqa: RUF012
    vocabulary: int = SHAPE["vocab_size"]

    def __str__(self):
        names = dict(zip(layout(), ("TP", "PP", "CP", "EP", "ETP"), strict=True))
        sizes = [f"{short} {size}" for name, short in names.items() if (size := self.options.get(name) or 1) > 1]
        others = [
            name.replace("_", " ") if value is True else value if isinstance(value, str) else f"{name} {value}"
            for name, value in self.options.items()
            if name not in names
        ]
        words = [f"{self.ranks} ranks"] * (self.ranks > 1) + sizes + others
        words += [f"vocabulary {self.vocabulary}"] * (self.vocabulary != SHAPE["vocab_size"])
        return ", ".join([self.backend, self.family, f"{self.length} tokens", *words])


# The tests run these. A CPU without instructions for bf16 is slow at it, so few of them use it.
QUICK = [
    Case("megatron", "llama", 1024),
    Case("megatron", "qwen3", 512, 1, BF16 | FULL),
    Case("megatron", "qwen3", 1024, 2, layout(tp=2, sequence_parallel=True)),
    Case("megatron", "qwen3", 512, 2, layout(pp=2)),
    Case("megatron", "llama", 1024, 2, layout(cp=2)),
    Case("megatron", "llama", 1024, 1, {"recompute_granularity": "selective", "recompute_modules": ["mlp"]}),
    Case("megatron", "qwen3_moe", 512, 2, layout(ep=2)),
    Case("megatron", "deepseek_v3", 1024, 1, FULL),
    Case("megatron", "gpt_oss", 512),
    Case("torch", "llama", 1024),
    Case("torch", "llama", 1024, 2, FULL),
    Case("torch", "qwen3_moe", 512),
    Case("torch", "qwen3_next", 256),
]
CASES = [
    *QUICK,
    Case("megatron", "llama", 1024, 2, layout(tp=2) | FULL),
    Case("megatron", "mistral", 512, 2, {"use_kl_loss": True, "kl_loss_coef": 0.1}),
    Case("megatron", "llama", 1024, 1, BF16 | FULL | {"recompute_method": "block", "recompute_num_layers": 2}),
    Case("megatron", "llama", 512, 1, {"algorithm": "ppo"}),
    Case("megatron", "llama", 1024, 1, {"lora_rank": 8}),
    Case("megatron", "qwen3", 1536, 1, FULL, 65_536),
    Case("megatron", "glm4_moe", 1024, 2, layout(tp=2, etp=2) | FULL),
    Case("megatron", "deepseek_v3", 512, 4, BF16 | layout(tp=2, pp=2, ep=2, etp=1)),
    Case("megatron", "qwen3_next", 2048, 1, FULL),
    Case("torch", "qwen3", 1024, 1, BF16 | FULL),
    Case("torch", "qwen3", 512, 2, BF16),
    Case("torch", "llama", 1024, 1, {"lora_rank": 8}),
    Case("torch", "qwen3", 1536, 1, FULL, 65_536),
    Case("torch", "deepseek_v3", 2048, 1, FULL),
    # The estimates were not developed on those from here on.
    Case("megatron", "qwen2", 768, 2, layout(pp=2) | FULL),
    Case("megatron", "mistral", 1536, 2, layout(cp=2) | FULL),
    Case("megatron", "gpt_oss", 768, 2, layout(ep=2) | FULL),
    Case("megatron", "qwen3_next", 512, 2, layout(tp=2, etp=1, ep=2)),
    Case("megatron", "glm4_moe", 640, 2, layout(pp=2)),
    Case("megatron", "deepseek_v3", 768, 2, layout(cp=2, ep=2)),
    Case("megatron", "qwen3_moe", 768, 1, {"recompute_granularity": "selective"}),
    Case("megatron", "qwen2", 1280, 1, FULL | {"recompute_num_layers": 2}),
    Case("torch", "qwen2", 1536),
    Case("torch", "gpt_oss", 640),
    Case("torch", "mistral", 768, 2, {"use_kl_loss": True, "kl_loss_coef": 0.1}),
    Case("torch", "glm4_moe", 768, 1, FULL),
]


def _batch(settings, length):
    """No two sequences open alike, so none shares a prefix."""
    random, targets = np.random.default_rng(0), np.arange(PROMPT, length)
    rows = ([index, *random.integers(256, size=length - 1)] for index in range(settings.samples_per_step))
    log_probs = np.full(len(targets), -7, np.float32)
    return [
        Trajectory(np.array(row), targets, {"rollout_log_probs": log_probs}, reward=index % 2, group=index // 2)
        for index, row in enumerate(rows)
    ]


def _two_steps(settings, rank, length):
    """The first step, a short one, makes Adam's state."""
    trainer = learner.Learner(settings, rank)
    trainer.train(_batch(settings, 2 * PROMPT), 1)
    trainer.train(_batch(settings, length), 2)


def _allocations(events):
    for event in events:
        if isinstance(event.extra_fields, torch._C._profiler._ExtraFields_Allocation):
            yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size
        yield from _allocations(event.children)


def _peak(allocations, mapped):
    """The profiler also reports mapping the checkpoint's file, and misses what gloo's threads free.

    Such a block counts until its addresses are given out again.
    """
    live, starts, held, peak = {}, [], 0, 0
    for _, start, size in (each for each in sorted(allocations) if each[2] not in mapped):
        first, end = bisect.bisect_left(starts, start), bisect.bisect_left(starts, start + max(size, 1))
        first -= size > 0 and first > 0 and starts[first - 1] + live[starts[first - 1]] > start
        held -= sum(map(live.pop, starts[first:end]))
        starts[first:end] = [start] * (size > 0)
        if size > 0:
            live[start], held = size, held + size
        peak = max(peak, held)
    return peak


def measured_peak(trainer, length):
    """Builds another trainer like this one, so that the profiler sees all of its tensors being allocated."""
    settings, rank = trainer._settings, getattr(trainer, "_rank", None)
    rank = rank or Rank(torch.distributed.get_rank(), torch.distributed.get_world_size(), device=str(trainer._device))
    learner.peak_flops = lambda *_: 1.0  # Its trial multiplies large matrices.
    optimizer._LARGE = 0  # To measure an update's size, it copies small matrices whole. A real model's are all sampled.
    if rank.device != "cpu":
        _two_steps(settings, rank, 2 * PROMPT)  # cuBLAS takes its workspaces from torch's allocator, once.
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        _two_steps(settings, rank, length)
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        _two_steps(settings, rank, length)
    mapped = {file.stat().st_size for file in Path(settings.hf_checkpoint).glob("*.safetensors")}
    return _peak(_allocations(profile.profiler.kineto_results.experimental_event_tree()), mapped)


def compare(case, folder, gpus=False):
    """The measured peak of the fullest rank, its estimate, and the estimate that runs no layer."""
    shape = SHAPE | SHAPES.get(case.family, {}) | {"vocab_size": case.vocabulary}
    options = {"train_backend": case.backend, "hf_checkpoint": save_family(folder, case.family, **shape)}
    options |= {"max_tokens_per_gpu": case.length // case.options.get("context_parallel_size", 1)}
    options |= {"rollout_max_response_len": case.length - PROMPT, "rollout_max_prompt_len": PROMPT}
    options |= {"rollout_batch_size": 2 if case.ranks > 1 else 1, "n_samples_per_prompt": 2, **case.options}
    measured = max(on_ranks(measured_peak, case.length, ranks=case.ranks, gpus=gpus, **options))
    job = Job.of(Settings(**options), load_config(str(folder)), Layout(case.ranks, gpus, 0, 0, False, 1), PROMPT)
    return measured, trainer_memory(replace(job, counted=True)), trainer_memory(job)
