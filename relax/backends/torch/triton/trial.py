"""Tries the Triton kernels against transformers, on one random layer of the model's shape.

A miniature, and not the model itself, is used because that may be sharded, adapted, or too large to hold twice.
"""

import copy
import logging
import random
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from relax.backends.packing import Pack
from relax.backends.protocols import Request, Sampling
from relax.backends.torch.decoding import Row, extend
from relax.backends.torch.kernels import in_llama_family, indices
from relax.backends.torch.kv_cache import KVCache
from relax.backends.torch.paged_decoder import prefill
from relax.backends.torch.pages import PagePool
from relax.backends.torch.scheduler import Scheduler
from relax.backends.torch.triton.attention import HeadShape
from relax.backends.torch.triton.kernels import TritonKernels

logger = logging.getLogger(__name__)

# The prompt is longer than a tile of keys, and ends inside a page.
VOCABULARY, PROMPT, RESPONSE, PAGES, TEMPERATURE = 256, 70, 3, 8, 0.7
# The largest error relative to fp32. Rounding gives under a fifth of it, and a wrong kernel about 1.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def _miniature(model: Any, shape: HeadShape, device: torch.device) -> Any:
    if in_llama_family(model):
        config = copy.deepcopy(model.config)
    else:
        heads = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.key_heads, "head_dim": shape.size}
        config = LlamaConfig(hidden_size=shape.heads * shape.size, intermediate_size=64, **heads)
    config.num_hidden_layers, config.vocab_size, config.pad_token_id, config.sliding_window = 1, VOCABULARY, None, None
    if getattr(config, "layer_types", None):
        config.layer_types = ["full_attention"]
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        miniature = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    generator = torch.Generator(device).manual_seed(0)
    for parameter in miniature.parameters():
        mean, deviation = (1, 0.2) if parameter.dim() == 1 else (0, parameter.shape[1] ** -0.5)
        parameter.data.copy_(parameter.data.normal_(mean, deviation, generator=generator).to(shape.dtype))
    return miniature.eval()


@torch.no_grad()
def _generate(kernels: TritonKernels, shape: HeadShape, device: torch.device) -> list[Row]:
    request = Request(list(range(PROMPT)), [1, 2], Sampling(RESPONSE, TEMPERATURE))
    rows, head = (
        [Row(request, random.Random(seed)) for seed in request.seeds],
        torch.Size([shape.key_heads, shape.size]),
    )
    cache, scheduler = (
        KVCache([(head, head)], PAGES, shape.dtype, device),
        Scheduler(PagePool(PAGES, 0), lambda _: None),
    )
    scheduler.add(rows)
    hidden = prefill(kernels, cache, scheduler.plan_prefill(PROMPT))
    extend(rows, kernels.logits(hidden).repeat(len(rows), 1), kernels.sample)
    cache.copy_pages(scheduler.fork(rows))
    kernels.decode(cache, scheduler.plan_decode(kernels.decode_steps))
    return rows


@torch.enable_grad()
def find_fault(model: Any, shape: HeadShape, device: torch.device) -> str | None:
    """Samples a group, scores it, and takes its gradient. Says which of these is wrong, if any is."""
    stock = _miniature(model, shape, device)
    ours = copy.deepcopy(stock)
    for parameter in ours.parameters():
        parameter.data = parameter.data.to(shape.dtype)
    kernels = TritonKernels(ours, shape, device)
    kernels.arrange_weights()
    rows = _generate(kernels, shape, device)
    sequences = np.array([row.request.tokens + row.tokens for row in rows])
    sampled = torch.tensor([row.log_probs for row in rows], device=device).flatten()

    pack = Pack.of(list(sequences[:, :-1]))
    wanted, places = np.unique(np.concatenate([path[PROMPT - 1 :] for path in pack.paths]), return_inverse=True)
    tokens, positions, last = (indices(each, device) for each in (pack.tokens, pack.positions, wanted))
    hidden = kernels.hidden(tokens, positions, kernels.pack_attention(pack), last)
    scored, _ = kernels.log_probs(hidden, places, sequences[:, PROMPT:].flatten(), TEMPERATURE, False)

    ids = indices(sequences, device)
    logits = stock(input_ids=ids, use_cache=False).logits[:, PROMPT - 1 : -1] / TEMPERATURE
    expected = logits.log_softmax(-1).gather(-1, ids[:, PROMPT:, None]).flatten()
    (scored.sum() + expected.sum()).backward()
    centre = expected.mean()
    pairs = {"the sampled log-probs": (sampled, expected), "the scored log-probs": (scored, expected)}
    pairs = {what: (found - centre, right - centre) for what, (found, right) in pairs.items()}
    for (name, found), right in zip(ours.named_parameters(), stock.parameters(), strict=True):
        if right.dim() > 1 or "norm" in name:  # A key's bias has next to no gradient.
            pairs[f"the gradient of {name}"] = found.grad, right.grad
    for what, (found, right) in pairs.items():
        if not (found - right).norm() <= TOLERANCE[shape.dtype] * right.norm():
            return f"in a trial, {what} differed from transformers'"
    if shape.dtype == torch.bfloat16 and not torch.equal(sampled, scored):
        logger.warning("On this device, the engine's log-probs will be close to the trainer's, but not equal.")
    return None
