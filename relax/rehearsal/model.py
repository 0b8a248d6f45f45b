"""A random model of the job's architecture that is small enough for a CPU, and still splits as its layout asks."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from relax.config.settings import Settings
from relax.errors import UsageError

MOST_PARAMETERS = 200_000_000
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def _sizes(config: Any, small: Settings) -> dict[str, int]:
    """For whichever of these keys a config has. A head keeps its stated width, and so its rotary frequencies."""
    tp = small.tensor_model_parallel_size
    heads = getattr(config, "num_attention_heads", 1)
    groups = getattr(config, "num_key_value_heads", None) or heads
    small_groups = max(tp, min(groups, 2))
    small_heads = small_groups * min(heads // groups, 2)
    unit = 32 * math.lcm(tp, small.expert_tensor_ranks)
    return {
        "num_hidden_layers": max(2, small.pipeline_model_parallel_size),
        "num_attention_heads": small_heads,
        "num_key_value_heads": small_groups,
        "hidden_size": small_heads * (16 if small_heads > 2 else 32),
        **dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim"), 3 * unit),
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), unit),
        "linear_num_key_heads": tp * small.context_parallel_size,
        "linear_num_value_heads": 2 * tp * small.context_parallel_size,
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "q_lora_rank", "kv_lora_rank"), 32),
        **dict.fromkeys(EXPERT_COUNTS, max(4, 2 * small.expert_model_parallel_size)),
    }


def shrink_config(config: Any, tokenizer: Any, small: Settings) -> Any:
    config = config.get_text_config()
    values, sizes = config.to_dict(), _sizes(config, small)
    # These keep one layer of each kind, and at least one expert that a token does not use.
    ceilings = {"num_experts_per_tok": 2, "decoder_sparse_step": 2, "first_k_dense_replace": 1, "max_window_layers": 1}
    ceilings |= {"n_group": 1, "topk_group": 1}
    for name, size in (sizes | ceilings).items():
        key = config.attribute_map.get(name, name)
        if isinstance(values.get(key), int) and values[key] > 0:
            values[key] = min(size, values[key]) if name in ceilings else size
    for key, value in values.items():
        if isinstance(value, list) and len(value) == config.num_hidden_layers:  # One entry a layer.
            values[key] = value[: sizes["num_hidden_layers"] - 1] + value[-1:]
    if values.get("mlp_only_layers"):
        values["mlp_only_layers"] = [0]
    if "full_attention_interval" in values:
        values["full_attention_interval"] = sizes["num_hidden_layers"]
    values.pop("quantization_config", None)
    values |= {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos")}
    # Weights wider than usual make every layer matter to the log-probs, so that one left out of a sync shows.
    values |= {"vocab_size": len(tokenizer), "pad_token_id": None, "dtype": "float32", "initializer_range": 0.1}
    return type(config).from_dict(values)


def write_model(config: Any, tokenizer: Any, small: Settings, folder: Path) -> None:
    def build(shrunk: Any) -> Any:
        return AutoModelForCausalLM.from_config(shrunk, trust_remote_code=small.trust_remote_code)

    try:
        shrunk = shrink_config(config, tokenizer, small)
        with torch.device("meta"):
            if (count := build(shrunk).num_parameters()) > MOST_PARAMETERS:
                raise ValueError(f"it would still have {count:,} parameters")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(small.seed)
            model = build(shrunk)
            model(torch.zeros(1, 4, dtype=torch.long), use_cache=False)
    except Exception as error:  # Each architecture has its own rules for its sizes, and its own way to complain.
        raise UsageError(
            f"cannot shrink a {config.model_type} model: {' '.join(str(error).split()):.300}. "
            "Try a small model of that family with `relax train`."
        ) from None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
