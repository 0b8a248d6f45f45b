"""The kernels for fp32 on a CPU. Their C parts are used where a compiler can build them."""

from typing import Any

import torch

from relax.backends.packing import Pack
from relax.backends.torch.decoding import Row
from relax.backends.torch.kernels import Attend, Kernels, Scores
from relax.backends.torch.kv_cache import KVCache
from relax.backends.torch.native import layers
from relax.backends.torch.native.attention import NativeAttention
from relax.backends.torch.native.fused import LogProbs
from relax.backends.torch.native.library import kernels_for
from relax.backends.torch.native.step import NativeDecodeAttention, NativeStep


class NativeKernels(Kernels):
    """The model's own layers."""

    name, decode_attention = "native", NativeDecodeAttention


class NativeLlamaKernels(NativeKernels):
    has_windows = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._library, self._step = kernels_for(model.base_model.layers[0].self_attn.head_dim), NativeStep.of(model)

    def hidden(
        self, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend, wanted: torch.Tensor
    ) -> torch.Tensor:
        return layers.hidden(self.model, tokens, positions, attend, wanted)

    def pack_attention(self, pack: Pack) -> Attend:
        if not self._library:
            return super().pack_attention(pack)
        attention = NativeAttention(pack, self._library)
        return lambda _, *arguments: attention(*arguments)

    def _pick(
        self, states: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, temperature: float, entropy_gradient: bool
    ) -> Scores:
        if entropy_gradient:
            return super()._pick(states, rows, tokens, temperature, entropy_gradient)
        picked, entropy = LogProbs.apply(states / temperature, self.model.lm_head.weight, rows, tokens)
        return picked, entropy.index_select(0, rows)

    def _next_logits(self, cache: KVCache, rows: list[Row], *inputs: torch.Tensor) -> torch.Tensor:
        return self._step(cache, *inputs) if self._step else super()._next_logits(cache, rows, *inputs)
