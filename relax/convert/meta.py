"""Meta's own checkpoints: `params.json`, and one `consolidated.NN.pth` for each tensor-parallel rank."""

from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig

from relax.backends.model_json import read_json
from relax.convert.files import read_tensors
from relax.convert.names import Weights
from relax.errors import UsageError

PARAMS = "params.json"
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def read_shards(folder: Path) -> Weights:
    shards = [read_tensors(file) for file in sorted(folder.glob("consolidated.*.pth"))]
    width, weights = read_json(folder / PARAMS).get("dim"), {}
    for name, first in shards[0].items():
        parts = [shard.get(name, torch.empty(0)) for shard in shards]
        if any(part.shape != first.shape for part in parts):
            raise UsageError(f"the consolidated files in {folder} are not of one model: they differ in {name}.")
        # Llama 2 splits its embedding by columns, and Llama 3 by rows.
        by_columns = name.endswith((".wo.weight", ".w2.weight")) or (first.dim() > 1 and first.shape[1] != width)
        weights[name] = first if first.dim() == 1 or len(parts) == 1 else torch.cat(parts, int(by_columns))
    return weights


def _rope_factor(width: int) -> float:
    """params.json says only that positions are scaled. The small Llama 3.2 models scale them more."""
    return 32.0 if width in (2048, 3072) else 8.0


def config_of(file: Path, weights: Weights) -> Any:
    params = read_json(file)
    try:
        width, theta = params["dim"], params.get("rope_theta", 10_000.0)
        rope = {"rope_type": "default", "rope_theta": theta}
        if params.get("use_scaled_rope"):
            factor = params.get("rope_scaling_factor", _rope_factor(width))
            rope |= _LLAMA3_ROPE | {"rope_type": "llama3", "factor": factor}
        embedding = weights["tok_embeddings.weight"]
        llama3 = len(embedding) == 128_256
        return LlamaConfig(
            hidden_size=width,
            num_hidden_layers=params["n_layers"],
            num_attention_heads=params["n_heads"],
            num_key_value_heads=params.get("n_kv_heads") or params["n_heads"],
            rms_norm_eps=params["norm_eps"],
            vocab_size=len(embedding),
            intermediate_size=len(next(w for name, w in weights.items() if name.endswith(".w1.weight"))),
            rope_parameters=rope,
            max_position_embeddings=131_072 if params.get("use_scaled_rope") else 8192 if llama3 else 4096,
            tie_word_embeddings=torch.equal(weights.get("output.weight", embedding), embedding),
            bos_token_id=128_000 if llama3 else 1,
            eos_token_id=[128_001, 128_009] if llama3 else 2,
            architectures=["LlamaForCausalLM"],
        )
    except Exception as error:  # transformers raises its own exception types for an invalid config.
        what = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise UsageError(f"{file} does not describe these weights: {what}.") from None


def params_of(config: Any) -> dict[str, Any]:
    rope, width = config.rope_parameters, config.hidden_size
    scaled = rope["rope_type"] == "llama3" and all(rope.get(key) == value for key, value in _LLAMA3_ROPE.items())
    if not scaled and rope["rope_type"] != "default":
        raise UsageError(f"Meta's {PARAMS} cannot describe this model's position encoding, {rope}.")
    if (getattr(config, "head_dim", None) or width // config.num_attention_heads) * config.num_attention_heads != width:
        raise UsageError(f"Meta's {PARAMS} cannot describe a model whose heads do not add up to its width.")
    params = {
        "dim": width,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "vocab_size": config.vocab_size,
        # Meta's model takes 8/3 of its width times the multiplier, and rounds that up to a multiple.
        "ffn_dim_multiplier": config.intermediate_size / (8 * width // 3),
        "multiple_of": config.intermediate_size,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": rope["rope_theta"],
    }
    unusual = {"rope_scaling_factor": rope["factor"]} if scaled and rope["factor"] != _rope_factor(width) else {}
    return params | ({"use_scaled_rope": True} if scaled else {}) | unusual
