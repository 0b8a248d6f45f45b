"""The parts that a family builds its layers from. Each knows its sizes, and where its weights lie in a checkpoint.

Nothing here imports torch, since `relax check` reads these too.
"""

from relax.backends.megatron.blocks.attention import Attention, LatentAttention
from relax.backends.megatron.blocks.delta_net import DeltaNet
from relax.backends.megatron.blocks.feed_forward import Experts, Mlp

__all__ = ["Attention", "DeltaNet", "Experts", "LatentAttention", "Mlp"]
