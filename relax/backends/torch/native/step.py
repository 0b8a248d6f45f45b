"""A decoding pass through decode.c, over a transformers model's own parameters."""

import ctypes
from typing import Any

import torch

from relax.backends.torch.kv_cache import KVCache
from relax.backends.torch.native.library import WIDEST_VECTOR, address, kernels_for
from relax.backends.torch.paged_attention import DecodeAttention
from relax.backends.torch.pages import PAGE_TOKENS

SIZES = ("rows", "hidden", "inner", "heads", "key_heads", "head_size", "table_width")
BUFFERS = ("positions", "table", "cos", "sin", "x", "flat", "panels", "query", "key", "value", "gate", "up")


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


class NativeDecodeAttention(DecodeAttention):
    """Reads the pages in place, for an architecture that runs its own layers."""

    def __call__(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None, *options: Any
    ) -> torch.Tensor:
        (rows, heads, size), query = q.shape, q.contiguous()
        if k.shape != v.shape or options or not (library := kernels_for(size)):
            return super().__call__(layer, q, k, v, scale, *options)
        out, scale = torch.empty_like(query), size**-0.5 if scale is None else scale
        step = _Step(rows, 0, 0, heads, k.shape[1], size, self._table.shape[1], 0, scale)
        step.positions, step.table = address(self._positions, torch.int64), address(self._table, torch.int64)
        step.query, step.flat = address(query), address(out)
        library.decode_attention(ctypes.byref(step), *map(address, self._store(layer, k, v)), torch.get_num_threads())
        return out


class NativeStep:
    def __init__(self, model: Any, library: ctypes.CDLL) -> None:
        self._model, self._library = model, library
        self._layers = [_parameters(layer) for layer in model.base_model.layers]

    @classmethod
    def of(cls, model: Any) -> "NativeStep | None":
        """For a model of the Llama family."""
        config, attention = model.config, model.base_model.layers[0].self_attn
        library = kernels_for(config.hidden_size, config.intermediate_size, attention.head_dim)
        return cls(model, library) if library else None

    def __call__(
        self, cache: KVCache, tokens: torch.Tensor, positions: torch.Tensor, table: torch.Tensor
    ) -> torch.Tensor:
        """Returns the logits of each row's next token."""
        config, body, rows = self._model.config, self._model.base_model, len(tokens)
        attention, (_, key_heads, _, size) = body.layers[0].self_attn, cache.layers[0][0].shape
        assert positions.max() < table.shape[1] * PAGE_TOKENS and table.max() < cache.pages
        x = body.embed_tokens(tokens)
        cos, sin = body.rotary_emb(x, positions[None])
        sizes = config.hidden_size, config.intermediate_size, config.num_attention_heads
        scratch = torch.empty(7, rows + -rows % WIDEST_VECTOR, max(sizes[0], sizes[1], sizes[2] * size))
        step = _Step(
            *(rows, *sizes, key_heads, size, table.shape[1], config.rms_norm_eps, attention.scaling),
            *(address(each, torch.int64) for each in (positions, table)),
            *map(address, (cos, sin, x, *scratch)),
        )
        threads = torch.get_num_threads()
        for parameters, stored in zip(self._layers, cache.layers, strict=True):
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
