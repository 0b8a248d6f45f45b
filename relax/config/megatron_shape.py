"""The shape flags of Megatron run scripts. The shape comes from config.json, and they must agree with it."""

import ast
from typing import Any

from pydantic import PositiveFloat, PositiveInt, field_validator

from relax.config.section import Section

_MOST_LAYERS = 10_000


class ShapeSettings(Section):
    """Model shape (optional, and checked against config.json)"""

    num_layers: PositiveInt | None = None
    """Transformer layers."""
    hidden_size: PositiveInt | None = None
    """Width of the residual stream."""
    ffn_hidden_size: PositiveInt | None = None
    """Width of a dense MLP."""
    num_attention_heads: PositiveInt | None = None
    """Query heads."""
    num_query_groups: PositiveInt | None = None
    """Key-value heads."""
    kv_channels: PositiveInt | None = None
    """Width of a head."""
    vocab_size: PositiveInt | None = None
    """Rows of the embedding."""
    max_position_embeddings: PositiveInt | None = None
    """Longest context. It may be less than the model's."""
    swiglu: bool = False
    """The MLP is gated, with SiLU."""
    qk_layernorm: bool = False
    """Queries and keys are normalised."""
    normalization: str | None = None
    """RMSNorm or LayerNorm."""
    norm_epsilon: PositiveFloat | None = None
    """Epsilon of the norms."""
    position_embedding_type: str | None = None
    """rope, for rotary embeddings."""
    rotary_base: PositiveFloat | None = None
    """Base of the rotary frequencies."""
    rotary_percent: PositiveFloat | None = None
    """Share of a head that is rotated."""
    use_rope_scaling: bool = False
    """The rotary frequencies are scaled, as in Llama 3."""
    rope_scaling_factor: PositiveFloat | None = None
    """Factor of that scaling."""
    rotary_scaling_factor: PositiveFloat | None = None
    """The same as --rope-scaling-factor."""
    disable_bias_linear: bool = False
    """Output and MLP projections have no bias."""
    add_qkv_bias: bool = False
    """The query, key and value projections have a bias."""
    untie_embeddings_and_output_weights: bool = False
    """The output layer has weights of its own."""
    num_experts: PositiveInt | None = None
    """Experts a layer."""
    moe_ffn_hidden_size: PositiveInt | None = None
    """Width of an expert."""
    moe_router_topk: PositiveInt | None = None
    """Experts a token."""
    moe_router_score_function: str | None = None
    """softmax or sigmoid."""
    moe_router_pre_softmax: bool = False
    """The chosen experts' weights are not renormalised."""
    moe_layer_freq: str | None = None
    """Which layers have experts: N for one in N, or a pattern such as [0,1,1] or [0]*1+[1]*2."""

    @field_validator("moe_layer_freq", mode="before")
    @classmethod
    def _is_a_pattern(cls, value: Any) -> Any:
        if value is None:
            return None
        expert_layers(str(value), 1)
        return str(value)


def expert_layers(pattern: str, layers: int) -> list[bool]:
    """Reads --moe-layer-freq: for each layer, whether it has experts."""
    try:
        value = _evaluate(ast.parse(pattern.strip(), mode="eval").body)
        if isinstance(value, int):
            return [layer % value == 0 for layer in range(layers)]
        return [bool(entry) for entry in value]
    except (SyntaxError, TypeError, ValueError, ZeroDivisionError):
        raise ValueError(
            f"--moe-layer-freq takes a positive number or a pattern such as [0,1,1] or [0]*1+[1]*2, not {pattern!r}."
        ) from None


def _evaluate(node: ast.expr) -> Any:
    """Megatron hands the pattern to `eval`. This takes its lists, sums and products, and runs no code."""
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.List(elts=entries):
            return [int(_evaluate(entry)) for entry in entries]
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _evaluate(left) + _evaluate(right)
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            first, second = _evaluate(left), _evaluate(right)
            sizes = [len(side) if isinstance(side, list) else side for side in (first, second)]
            if sizes[0] * sizes[1] <= _MOST_LAYERS:
                return first * second
    raise ValueError
