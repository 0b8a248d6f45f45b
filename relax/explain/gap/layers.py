"""Starts the run's engine afresh, and finds the first layer that it computes otherwise than the reference.

A block whose weights are zero adds nothing to the residual stream. So the search needs nothing of an engine but a
weight update, and what it tests is the engine's real path, with its fused kernels and CUDA graphs.
"""

import asyncio
import contextlib
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from relax.backends.export import MERGED
from relax.backends.factory import make_engine
from relax.backends.models import media_tokens
from relax.backends.protocols import Request, Sampling
from relax.backends.skeleton import blocks, skeleton
from relax.backends.sync import WeightBucket, make_sender
from relax.backends.sync.contents import stored_tensors
from relax.errors import RelaxError
from relax.explain.gap.case import Case, Cause
from relax.explain.gap.rounding import Gap, Rounding, engine_minus
from relax.explain.gap.weights import holding
from relax.sample import Trajectory
from relax.tasks import in_background, outside_event_loop

logger = logging.getLogger(__name__)

HEADING = "A fresh engine"
SEEDS = [0, 1]


def examine_layers(case: Case) -> Cause | None:
    if case.settings.sglang_urls:  # A server that we start would not be the one that sampled.
        return None
    try:
        with outside_event_loop(), tempfile.TemporaryDirectory() as scratch:
            return asyncio.run(_search(case, Path(scratch)))
    except RelaxError as problem:
        case.notes.append((HEADING, f"Could not be run here: {problem}"))
        return None


async def _search(case: Case, scratch: Path) -> Cause | None:
    parts = _residual_blocks(case.reference.model)
    fresh = _FreshEngine(case, scratch)
    try:
        whole, limit = await fresh.gap([])
        if whole.within(limit) or whole.mean < case.probe_gap().mean / 10:
            case.notes.append((HEADING, f"On {fresh.device}, it does not repeat the gap: {whole}"))
            return None
        case.notes.append((HEADING, f"On {fresh.device}, it repeats the gap after the recorded prompts: {whole}"))
        # The first `sound` blocks are known to agree, and the first `faulty` not to.
        sound, faulty, gaps = -1, len(parts), {len(parts): whole}
        while faulty - sound > 1:
            count = (sound + faulty) // 2
            gaps[count], limit = await fresh.gap([name for _, _, names in parts[count:] for name in names])
            sound, faulty = (count, faulty) if gaps[count].within(limit) else (sound, count)
    finally:
        await fresh.engine.close()
    layer, module = parts[faulty - 1][:2] if faulty else (None, None)
    place = f"{module} of layer {layer}" if faulty else "the embedding, the last norm, the head or the sampler"
    if faulty:
        case.notes.append(("", f"With the blocks before {place} alone: {gaps[sound]}"))
    case.notes.append(("", f"With {'that one too' if faulty else 'no layers at all'}: {gaps[faulty]}"))
    return Cause(
        "layer",
        f"With the same weights, the engine computes another model than transformers. It first diverges in {place}.",
        "Try other kernels there: --kernels torch for the torch engine; for SGLang, another attention or MoE backend, "
        "and no --sglang-kv-cache-dtype. If that mends it, report the model and the flags to the engine's makers.",
        {"layer": layer, "module": module},
    )


def _residual_blocks(model: Any) -> list[tuple[int, str, list[str]]]:
    """Each layer's attention and MLP in turn: the layer, the module's name, and the names of its parameters."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [
        (number, kind, [names[parameter] for parameter in module.parameters()])
        for number, layer in enumerate(blocks(model))
        for kind, module in sorted(layer.named_children(), key=lambda child: child[0] == "mlp")
        if any(parameter.dim() > 1 for parameter in module.parameters())
    ]


class _FreshEngine:
    def __init__(self, case: Case, scratch: Path) -> None:
        self._case, self._scratch, self._version = case, scratch, 0
        alone = {"colocate": False, "weight_sync": "auto", "sglang_verify_weights": False, "run_dir": str(scratch)}
        self._settings = settings = case.settings.replace(dtype=case.dtype, **MERGED | alone)
        gpus = min(settings.rollout_num_gpus_per_engine, torch.cuda.device_count())
        self.device = "a GPU" if gpus else "the CPU"
        logger.info("Starting the run's %s engine on %s.", settings.rollout_backend, self.device)
        bare = skeleton(case.reference.config, trust_remote_code=settings.trust_remote_code)
        self._sent = [name for name, _ in stored_tensors(bare)]
        self.engine: Any = make_engine(settings, gpus)

    async def gap(self, zeroed: list[str]) -> tuple[Gap, Gap]:
        """Between it and the reference, with these tensors zeroed in both; and what rounding allows."""
        reference, rounding = self._case.reference, Rounding(self._case.dtype)
        with holding(reference, {name: torch.zeros_like(reference.parameters[name]) for name in zeroed}):
            await self._update()
            batch = await self._sample()
            log_probs = reference.log_probs(batch)
            rounding.measure(reference, batch, log_probs)
        return Gap.of(engine_minus(log_probs, batch)), Gap(*map(max, rounding.limit, self._case.probe_limit))

    async def _update(self) -> None:
        engine, reference, loop = self.engine, self._case.reference, asyncio.get_running_loop()
        state, dtype = reference.model.state_dict(), getattr(torch, self._case.dtype)
        weights = (
            (name, state[name].to(dtype) if name in reference.parameters else state[name]) for name in self._sent
        )

        def deliver(buckets: list[WeightBucket]) -> Callable[[], object]:
            return asyncio.run_coroutine_threadsafe(engine.load_weights(buckets[0]), loop).result

        await engine.begin_update()
        if self._settings.rollout_backend == "torch":
            await engine.load_tensors(weights)
        else:
            where: dict[str, Any] = {"device": "cpu", "address": "127.0.0.1", "scratch": self._scratch}
            with contextlib.closing(make_sender(self._settings, [engine.receiver], **where)) as sender:
                await in_background(sender.send, weights, deliver)
        self._version += 1
        await engine.finish_update(self._version)

    async def _sample(self) -> list[Trajectory]:
        """Continues each of the probe's sequences from its first target, for as many tokens as it has targets."""
        settings, probe = self._settings, self._case.probe
        stops = tuple(media_tokens(self._case.reference.config).values())
        sampling = Sampling(1, settings.rollout_temperature, settings.rollout_top_p, settings.rollout_top_k, stops)
        requests = [
            Request(t.tokens[: t.targets[0]].tolist(), SEEDS, replace(sampling, max_new_tokens=len(t.targets)), t.media)
            for t in probe
        ]
        return [
            replace(
                t,
                tokens=np.concatenate([t.tokens[: t.targets[0]], completion.tokens]),
                targets=t.targets[0] + np.arange(len(completion.tokens)),
                fields={"rollout_log_probs": completion.log_probs},
                routed_experts=completion.routed_experts,
            )
            for t, completions in zip(probe, await self.engine.generate(requests), strict=True)
            for completion in completions
        ]
