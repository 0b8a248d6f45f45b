"""A decoding pass through decode.c, over a transformers model's own parameters."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from relax.backends.torch.native.library import WIDEST_VECTOR, address, kernels_for

SIZES = ("rows", "hidden", "inner", "heads", "key_heads", "head_size", "cache_length")
BUFFERS = ("positions", "leaders", "shared", "cos", "sin", "x", "flat", "panels", "query", "key", "value", "gate", "up")


class _Step(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in SIZES),
        *((name, ctypes.c_double) for name in ("epsilon", "scale")),
        *((name, ctypes.c_void_p) for name in BUFFERS),
    )


def _parameters(layer: Any) -> list[torch.Tensor | None]:
    """In the order of `Layer` in decode.c."""
    attention, mlp = layer.self_attn, layer.mlp
    projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    return [
        layer.input_layernorm.weight,
        *(each.weight for each in projections),
        *(each.bias for each in projections),
        *(getattr(attention, name).weight if hasattr(attention, name) else None for name in ("q_norm", "k_norm")),
        *(each.weight for each in (layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj, mlp.down_proj)),
    ]


class NativeStep:
    def __init__(self, model: Any, library: ctypes.CDLL) -> None:
        self._model, self._library = model, library
        self._layers = [_parameters(layer) for layer in model.base_model.layers]

    @classmethod
    def of(cls, model: Any) -> "NativeStep | None":
        """For a model that `llama.covers`."""
        config, attention = model.config, model.base_model.layers[0].self_attn
        library = kernels_for(config.hidden_size, config.intermediate_size, attention.head_dim)
        return cls(model, library) if library else None

    def __call__(
        self, tokens: torch.Tensor, places: torch.Tensor, cache: Sequence[Sequence[torch.Tensor]]
    ) -> torch.Tensor:
        """Row i writes to slot i of the cache. Returns the logits of the next tokens.

        `places` is [3, rows]: each row's position, the slot with which it shares a prefix, and that prefix's length.
        """
        config, body, rows = self._model.config, self._model.base_model, len(tokens)
        attention, (slots, key_heads, length, size) = body.layers[0].self_attn, cache[0][0].shape
        assert rows <= slots and places[0].max() < length
        x = body.embed_tokens(tokens)
        cos, sin = body.rotary_emb(x, places[:1])
        sizes = config.hidden_size, config.intermediate_size, config.num_attention_heads
        scratch = torch.empty(7, rows + -rows % WIDEST_VECTOR, max(sizes[0], sizes[1], sizes[2] * size))
        step = _Step(
            *(rows, *sizes, key_heads, size, length, config.rms_norm_eps, attention.scaling),
            *(address(each, torch.int64) for each in places),
            *map(address, (cos, sin, x, *scratch)),
        )
        threads = torch.get_num_threads()
        for parameters, stored in zip(self._layers, cache, strict=True):
            pointers = list(map(address, (*parameters, *stored)))
            self._library.decode_layer(ctypes.byref(step), (ctypes.c_void_p * len(pointers))(*pointers), threads)
        head = self._model.lm_head.weight
        logits = torch.empty(rows, len(head))
        self._library.decode_head(
            ctypes.byref(step),
            address(body.norm.weight),
            address(head),
            ctypes.c_int64(len(head)),
            address(logits),
            threads,
        )
        return logits
