"""Random models of real shapes, their prompts, and the least time that a step can take."""

import json
import random
import string
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer

from relax.backends import sizes
from tests.runs import write_rows
from tests.tiny import EOS, tiny_tokenizer

QWEN3 = {"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40_960}
SHAPES = {
    "1.7B": QWEN3
    | {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16},
    "4B": QWEN3 | {"num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32},
    "tiny": {"vocab_size": 4096, "head_dim": 16, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    | {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4},
}


class Workload(NamedTuple):
    prompts: int
    samples: int
    prompt_tokens: int
    response_tokens: int
    trl_micro_batch: int


WORKLOADS = {"reasoning": Workload(16, 8, 256, 1024, 8), "long_prompt": Workload(8, 8, 4096, 128, 2)}


def config_of(shape: str) -> Any:
    return transformers.Qwen3Config(tie_word_embeddings=True, eos_token_id=EOS, **SHAPES[shape])


def save_model(folder: Path, shape: str, device: str) -> Path:
    """Its tokenizer reads a byte as a token, and has a word for each of the other ids, so that decoding costs time."""
    if not folder.exists():
        with torch.device(device):
            transformers.AutoModelForCausalLM.from_config(config_of(shape), dtype=torch.bfloat16).save_pretrained(
                folder
            )
        torch.cuda.empty_cache()
        small = tiny_tokenizer()
        described = json.loads(small.backend_tokenizer.to_str())
        words = {f"Ġw{index}": index for index in range(len(small), SHAPES[shape]["vocab_size"])}
        described["model"]["vocab"] |= small.get_added_vocab() | words
        whole = Tokenizer.from_str(json.dumps(described))
        ends = {"eos_token": small.eos_token, "pad_token": small.pad_token}
        transformers.PreTrainedTokenizerFast(tokenizer_object=whole, **ends).save_pretrained(folder)
    return folder


def save_prompts(path: Path, workload: Workload) -> str:
    rng = random.Random(0)
    texts = ("".join(rng.choices(string.ascii_letters, k=workload.prompt_tokens)) for _ in range(8 * workload.prompts))
    return write_rows(path, [{"prompt": text, "label": ""} for text in texts])


class Ceilings(NamedTuple):
    flops: float
    bytes_per_s: float

    @classmethod
    def measure(cls, device: str) -> "Ceilings":
        def best_seconds(work: Callable[[], torch.Tensor]) -> float:
            times = []
            for _ in range(10):
                started = time.perf_counter()
                [work() for _ in range(4)][-1].flatten()[0].item()
                times.append((time.perf_counter() - started) / 4)
            return min(times)

        side, dtype = (8192, torch.bfloat16) if device == "cuda" else (256, torch.float32)
        matrix = torch.randn(side, side, dtype=dtype, device=device)
        source, target = torch.zeros(2, 8 * side * side, dtype=dtype, device=device)
        return cls(
            2 * side**3 / best_seconds(lambda: matrix @ matrix),
            2 * source.nbytes / best_seconds(lambda: target.copy_(source)),
        )


def floor_seconds(config: Any, workload: Workload, ceilings: Ceilings) -> tuple[float, float]:
    """Of sampling and of training, with each prompt computed and read once for its group."""
    prompts, samples, prompt, response, _ = workload
    rows, weights = prompts * samples, sizes.parameter_count(config)
    prompt_flops = prompts * sizes.forward_flops(config, prompt, prompt * prompt / 2, 0)
    response_flops = rows * sizes.forward_flops(config, response, response * (prompt + response / 2), response)
    products = max(2 * weights / ceilings.bytes_per_s, 2 * weights * rows / ceilings.flops)
    cache_reads = (
        2 * sizes.cached_values(config, latent=False) * (prompts * prompt + rows * response / 2) / ceilings.bytes_per_s
    )
    sampling = prompt_flops / ceilings.flops + response * (products + cache_reads)
    return sampling, 3 * (prompt_flops + response_flops) / ceilings.flops
