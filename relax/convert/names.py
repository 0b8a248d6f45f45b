"""How Meta and torchtune name and lay out the weights of a Llama."""

import re
from typing import Any

import torch

from relax.backends.tensor_files import EMBEDDING, HEAD
from relax.errors import UsageError

Weights = dict[str, torch.Tensor]
FAMILIES = ("llama", "mistral")

# Hugging Face's name, Meta's, and torchtune's.
_NON_LAYER_NAMES = (
    (EMBEDDING, "tok_embeddings.weight", "tok_embeddings.weight"),
    ("model.norm.weight", "norm.weight", "norm.scale"),
    (HEAD, "output.weight", "output.weight"),
)
_LAYER_NAMES = (
    ("self_attn.q_proj.weight", "attention.wq.weight", "attn.q_proj.weight"),
    ("self_attn.k_proj.weight", "attention.wk.weight", "attn.k_proj.weight"),
    ("self_attn.v_proj.weight", "attention.wv.weight", "attn.v_proj.weight"),
    ("self_attn.o_proj.weight", "attention.wo.weight", "attn.output_proj.weight"),
    ("mlp.gate_proj.weight", "feed_forward.w1.weight", "mlp.w1.weight"),
    ("mlp.down_proj.weight", "feed_forward.w2.weight", "mlp.w2.weight"),
    ("mlp.up_proj.weight", "feed_forward.w3.weight", "mlp.w3.weight"),
    ("input_layernorm.weight", "attention_norm.weight", "sa_norm.scale"),
    ("post_attention_layernorm.weight", "ffn_norm.weight", "mlp_norm.scale"),
)
_COLUMNS = {"meta": 1, "torchtune": 2}


def naming_of(weights: Weights) -> str:
    return "torchtune" if "norm.scale" in weights else "meta" if "tok_embeddings.weight" in weights else "hf"


def _names(config: Any, naming: str) -> dict[str, str]:
    if config.model_type not in FAMILIES:
        raise UsageError(
            f"the {naming} format is known here for Llama and Mistral, not for a {config.model_type} model."
        )
    column, names = _COLUMNS[naming], dict[str, str]()
    for layer in range(config.num_hidden_layers):
        names |= {f"model.layers.{layer}.{row[0]}": f"layers.{layer}.{row[column]}" for row in _LAYER_NAMES}
    return names | {row[0]: row[column] for row in _NON_LAYER_NAMES}


def _permute_rope(name: str, weight: torch.Tensor, config: Any, *, interleave: bool) -> torch.Tensor:
    """RoPE rotates pairs of rows. Hugging Face pairs row i with i + head_dim / 2, and the others 2i with 2i + 1."""
    if not (projection := re.search(r"\.([qk])_proj\.weight$", name)):
        return weight
    heads = config.num_attention_heads if projection[1] == "q" else config.num_key_value_heads
    if len(weight) % (2 * heads):
        raise UsageError(f"{name} has {len(weight)} rows, which the config's {heads} heads do not divide.")
    return weight.unflatten(0, (heads, 2, -1) if interleave else (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


def _refuse_unknown(weights: Weights, known: Any, naming: str) -> None:
    if unknown := sorted(weights.keys() - known):
        raise UsageError(f"{unknown[0]} has no place in the {naming} format of a model with this config.")


def from_hugging_face(weights: Weights, config: Any, naming: str) -> Weights:
    """A tied head is written out, since Meta's model always has one."""
    names = _names(config, naming)
    _refuse_unknown(weights, names.keys(), naming)
    if naming == "meta":
        weights = {HEAD: weights[EMBEDDING]} | weights
    return {names[name]: _permute_rope(name, weight, config, interleave=True) for name, weight in weights.items()}


def to_hugging_face(weights: Weights, config: Any, naming: str) -> Weights:
    names = {theirs: ours for ours, theirs in _names(config, naming).items()}
    _refuse_unknown(weights, names.keys(), naming)
    return {names[name]: _permute_rope(names[name], w, config, interleave=False) for name, w in weights.items()}
