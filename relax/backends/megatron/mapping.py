"""Where each of a rank's parameters lies in the Hugging Face model.

A `Piece` pairs a block of a Hugging Face tensor with a view of a local one. Loading copies one way and exporting the
other, so the two cannot disagree, and Adam's moments, which have the parameters' shapes, travel the same way.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from relax.backends.megatron import core
from relax.backends.megatron.architecture import Architecture
from relax.backends.megatron.model import Model
from relax.backends.score_head import SCORE

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

# Transformer Engine folds a norm into the projection after it, and names it accordingly.
_REPLICATED = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "mlp.router.weight": "mlp.gate.weight",
}
_EXPERT = re.compile(r"mlp\.experts\.local_experts\.(?P<expert>\d+)\.(?P<matrix>linear_fc[12])\.weight")
_GROUPED_EXPERT = re.compile(r"mlp\.experts\.(?P<matrix>linear_fc[12])\.weight(?P<expert>\d+)")


@dataclass(frozen=True)
class Piece:
    name: str
    """The name of the tensor on disk, where each expert's matrices are stored separately."""
    block: tuple[slice, ...] = (slice(None),)
    view: Callable[[torch.Tensor], torch.Tensor] = lambda local: local


@dataclass(frozen=True, eq=False)
class Local:
    """One of this rank's parameters."""

    parameter: torch.nn.Parameter
    pieces: list[Piece]
    is_expert: bool = False
    is_duplicate: bool = False
    """Another tensor-parallel rank, or the first stage, holds the same parameter and is its owner."""


def map_parameters(model: Model) -> list[Local]:
    found = [_map(model, name, parameter) for name, parameter in model.named_parameters()]
    for local in found:
        # This picks the ranks over which the gradient is summed. Megatron 0.16 picks the experts' own only at EP
        # above 1, although at an expert TP below TP they have more replicas than the other weights even without EP.
        vars(local.parameter)["allreduce"] = not local.is_expert
    return found


def _map(model: Model, name: str, parameter: torch.nn.Parameter) -> Local:
    tp_rank = core.parallel_state.get_tensor_model_parallel_rank()
    if name == "output_layer.weight" and model.scores:
        return Local(parameter, [Piece(SCORE)], is_duplicate=tp_rank > 0)
    if name in ("embedding.word_embeddings.weight", "output_layer.weight"):
        start = tp_rank * len(parameter)
        rows = min(len(parameter), model.shape.vocabulary - start)
        is_head = name == "output_layer.weight"
        target = HEAD if is_head and not model.shape.tied else EMBEDDING
        piece = Piece(target, (slice(start, start + rows),), lambda local: local[:rows])
        return Local(parameter, [piece], is_duplicate=is_head and model.shape.tied)
    if name == "decoder.final_layernorm.weight":
        return Local(parameter, [Piece("model.norm.weight")], is_duplicate=tp_rank > 0)

    index, inner = name.removeprefix("decoder.layers.").split(".", 1)
    layer = model.decoder.layers[int(index)]
    prefix = f"model.layers.{layer.layer_number - 1}."
    if inner in _REPLICATED:
        return Local(parameter, [Piece(prefix + _REPLICATED[inner])], is_duplicate=tp_rank > 0)
    if match := _EXPERT.fullmatch(inner) or _GROUPED_EXPERT.fullmatch(inner):
        prefix += f"mlp.experts.{layer.mlp.local_expert_indices[int(match['expert'])]}."
        rank = core.parallel_state.get_expert_tensor_parallel_rank()
        return Local(parameter, _mlp(prefix, match["matrix"], parameter, rank), is_expert=True)
    match inner.split("."):
        case ["self_attention", "linear_qkv", kind]:
            return Local(parameter, list(_qkv(prefix, kind, parameter, model.shape, tp_rank)))
        case ["self_attention", "linear_proj", "weight"]:
            return Local(parameter, [_columns(prefix + "self_attn.o_proj.weight", parameter, tp_rank)])
        case ["mlp", matrix, "weight"]:
            return Local(parameter, _mlp(prefix + "mlp.", matrix, parameter, tp_rank))
    raise NotImplementedError(f"this version of megatron-core has a parameter that Relax does not know: {name}")


def _share(size: int, rank: int) -> slice:
    return slice(rank * size, (rank + 1) * size)


def _columns(name: str, parameter: torch.Tensor, rank: int) -> Piece:
    return Piece(name, (slice(None), _share(parameter.size(1), rank)))


def _mlp(prefix: str, matrix: str, parameter: torch.Tensor, rank: int) -> list[Piece]:
    """A rank's first matrix is its rows of the gate, and then its rows of the up projection."""
    if matrix == "linear_fc2":
        return [_columns(prefix + "down_proj.weight", parameter, rank)]
    half = len(parameter) // 2
    return [
        Piece(prefix + "gate_proj.weight", (_share(half, rank),), lambda local: local[:half]),
        Piece(prefix + "up_proj.weight", (_share(half, rank),), lambda local: local[half:]),
    ]


def _qkv(prefix: str, kind: str, parameter: torch.Tensor, shape: Architecture, rank: int) -> Iterator[Piece]:
    """The rows are grouped by key-value head: its query heads, then its key, then its value."""
    queries = shape.heads // shape.kv_heads * shape.head_dim
    groups = len(parameter) // (queries + 2 * shape.head_dim)

    def within_groups(start: int, size: int) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda local: local.unflatten(0, (groups, -1)).narrow(1, start, size)

    spans = {"q": (0, queries), "k": (queries, shape.head_dim), "v": (queries + shape.head_dim, shape.head_dim)}
    for letter, (start, size) in spans.items():
        name = f"{prefix}self_attn.{letter}_proj.{kind}"
        yield Piece(name, (_share(groups * size, rank),), within_groups(start, size))
