"""Compares a server's checksums with those that a model's tensors would have in it."""

import hashlib
import re
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from relax.backends.tensor_files import EMBEDDING, HEAD, text_name

FUSED = {
    ".qkv_proj.": (".q_proj.", ".k_proj.", ".v_proj."),
    ".gate_up_proj.": (".gate_proj.", ".up_proj."),
    ".w2_weight": (".down_proj",),
}
VOCABULARY_MULTIPLE = 64
TILE_WORDS = 8192

Checksums = list[dict[str, str]]
"""For each rank, by the server's name for a tensor."""


def matching_tensors(
    checksums: Checksums, weights: Mapping[str, torch.Tensor], *, dtype: torch.dtype, on_gpu: bool
) -> set[str]:
    """The server's tensors that hold these weights, on every rank."""
    weights, checksum = {text_name(name): tensor for name, tensor in weights.items()}, gpu_hash if on_gpu else cpu_hash

    def matches(name: str, rank: int) -> bool:
        shards = _possible_shards(_pieces(text_name(name), weights), rank, len(checksums))
        return any(f"{checksum(shard.to(dtype)):016x}" == checksums[rank].get(name) for shard in shards)

    return {name for name in checksums[0] if all(matches(name, rank) for rank in range(len(checksums)))}


def differing_tensors(
    checksums: Checksums, weights: Mapping[str, torch.Tensor], *, dtype: torch.dtype, on_gpu: bool
) -> list[str]:
    """A kernel may rearrange a kind of tensor. So one counts only if its kind matches in another layer."""
    matching = matching_tensors(checksums, weights, dtype=dtype, on_gpu=on_gpu)
    known = set(map(_kind, matching)) | ({EMBEDDING, HEAD, "model.norm.weight"} if matching else set())
    return [name for name in checksums[0] if name not in matching and _kind(name) in known]


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", text_name(name))


def _pieces(name: str, weights: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """What the server joins into one tensor, along the outputs."""
    if name in (EMBEDDING, HEAD) and name in weights:
        return [torch.nn.functional.pad(weights[name], (0, 0, 0, -len(weights[name]) % VOCABULARY_MULTIPLE))]
    if name.endswith(".w13_weight") and (stack := name.replace(".w13_weight", ".gate_up_proj")) in weights:
        return list(weights[stack].chunk(2, 1))
    for fused, parts in FUSED.items():
        if fused in name and all(name.replace(fused, part) in weights for part in parts):
            return [weights[name.replace(fused, part)] for part in parts]
    return [weights[name]] if name in weights else []


def _possible_shards(pieces: list[torch.Tensor], rank: int, ranks: int) -> Iterator[torch.Tensor]:
    """A rank has all of a tensor, a share of its outputs, or a share of its inputs."""
    if pieces and pieces[0].dim():
        outputs = max(0, pieces[0].dim() - 2)
        yield torch.cat(pieces, outputs)
        for split in (outputs, -1) if ranks > 1 else ():
            yield torch.cat([piece.tensor_split(ranks, split)[rank] for piece in pieces], outputs)


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()


def cpu_hash(tensor: torch.Tensor) -> int:
    return int.from_bytes(hashlib.sha256(_bytes(tensor).data).digest()[:8])


def _murmur(words: np.ndarray) -> np.ndarray:
    """MurmurHash3's 32-bit finaliser."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        words = (words ^ words >> shift) * np.uint32(factor)
    return words


def gpu_hash(tensor: torch.Tensor) -> int:
    """What SGLang computes on a GPU: two 32-bit hashes of each tile of words, summed over the tiles."""
    data, seed, total = _bytes(tensor), 0x243F6A88, 0
    words = np.pad(data, (0, -len(data) % 4)).view(np.uint32)
    lanes = [(32, 0x27D4EB2D, seed, 15), (0, 0x165667B1, (seed * 0x9E3779B1 ^ 0xDEADBEEF) % 2**32, 13)]
    for start in range(0, len(words), 32 * TILE_WORDS):
        block = words[start : start + 32 * TILE_WORDS]
        places = np.arange(start, start + len(block)).astype(np.uint32)
        for shift, factor, offset, turn in lanes:
            salt = (places * np.uint32(factor) + np.uint32(offset)) ^ (places << turn | places >> 32 - turn)
            tiles = np.add.reduceat(_murmur(block ^ salt), range(0, len(block), TILE_WORDS), dtype=np.uint32)
            total += int(_murmur(tiles ^ np.uint32(4 * len(words) % 2**32)).sum(dtype=np.uint64)) << shift
    total %= 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # SplitMix64's finaliser.
        total = (total ^ total >> shift) * factor % 2**64
    return total
