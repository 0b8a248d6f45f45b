"""The shape flags of Megatron run scripts. The shape comes from config.json, and they must agree with it."""

import ast
from typing import Annotated, Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from relax.config.section import Section, Words

_MOST_LAYERS = 10_000
SPECS = {"qwen3_5": "qwen3_5", "qwen3_5_vl": "qwen3_5", "qwen3_next": "qwen3_next", "glm4": "glm4"}
"""The last name of each spec's module, and how its model types begin."""
LACKING_SPECS = {"glm5": "GLM-5's sparse attention (DSA)", "minimax_m2": "the MiniMax-M2 architecture"}


class ShapeSettings(Section):
    """Model shape (optional, and checked against config.json)"""

    spec: Annotated[list[str], Words] = []
    """slime's layer spec, as its module and function. Only the module's name is read, which tells the family."""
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
    apply_layernorm_1p: bool = False
    """A norm multiplies by 1 plus its weight."""
    post_self_attn_layernorm: bool = False
    """Attention's output is normalised, as in GLM-4."""
    post_mlp_layernorm: bool = False
    """The MLP's output is normalised, as in GLM-4."""
    rotary_interleaved: bool = False
    """RoPE pairs neighbouring dimensions, instead of the two halves."""
    attention_output_gate: bool = False
    """Attention's output is gated."""
    use_gated_attention: bool = False
    """The same as --attention-output-gate."""
    multi_latent_attention: bool = False
    """Attention is latent (MLA)."""
    q_lora_rank: PositiveInt | None = None
    """MLA: rank of the queries."""
    kv_lora_rank: PositiveInt | None = None
    """MLA: rank of the keys and values."""
    qk_head_dim: PositiveInt | None = None
    """MLA: the part of a query and a key that is not rotated."""
    qk_pos_emb_head_dim: PositiveInt | None = None
    """MLA: the part that is rotated."""
    v_head_dim: PositiveInt | None = None
    """MLA: width of a value."""
    mscale: NonNegativeFloat | None = None
    """YaRN's mscale."""
    mscale_all_dim: NonNegativeFloat | None = None
    """YaRN's mscale_all_dim."""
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
    moe_router_enable_expert_bias: bool = False
    """The router chooses by its scores plus a bias."""
    moe_router_num_groups: PositiveInt | None = None
    """Groups of experts."""
    moe_router_group_topk: PositiveInt | None = None
    """Groups that a token's experts come from."""
    moe_router_topk_scaling_factor: PositiveFloat | None = None
    """Factor of the chosen experts' weights."""
    moe_shared_expert_intermediate_size: PositiveInt | None = None
    """Width of the shared experts together."""
    moe_shared_expert_gate: bool = False
    """The shared expert's output is gated."""
    moe_layer_freq: str | None = None
    """Which layers have experts: N for one in N, or a pattern such as [0,1,1] or [0]*1+[1]*2."""

    @property
    def states_a_shape(self) -> bool:
        return bool(self.num_layers and self.hidden_size and self.num_attention_heads and self.vocab_size)

    @field_validator("spec")
    @classmethod
    def _is_known(cls, words: list[str]) -> list[str]:
        if words and spec_name(words) not in SPECS:
            what = LACKING_SPECS.get(spec_name(words), "layers of your own")
            raise ValueError(f"--spec {words[0]} is not supported: Relax cannot train {what}.")
        return words

    @field_validator("moe_layer_freq", mode="before")
    @classmethod
    def _is_a_pattern(cls, value: Any) -> Any:
        if value is None:
            return None
        expert_layers(str(value), 1)
        return str(value)


def spec_name(words: Any) -> str:
    return str(words[0]).rpartition(".")[2] if words and isinstance(words, list) else ""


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
