"""The torch engine: continuous batching on one device."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from relax.backends.devices import peak_memory_gb
from relax.backends.protocols import Completion, Request, Sampling
from relax.backends.sync import WeightBucket
from relax.backends.sync.contents import refuse_missing, stored_buffers
from relax.backends.sync.transport import Weights
from relax.backends.sync.zero_copy import SharedWeights, return_freed_memory
from relax.backends.torch.decoding import Decoder, PackedDecoder, PlainDecoder, Row
from relax.backends.torch.lora import Merger, adapted_weights
from relax.backends.torch.network import Network, load_model
from relax.backends.torch.products import speed_up_small_products
from relax.backends.torch.sampling import sample
from relax.config.settings import Settings
from relax.errors import RelaxError

DEFAULT_CPU_CACHE_GB = 4
GPU_CACHE_SHARE = 0.7


def _extend(rows: list[Row], logits: torch.Tensor) -> None:
    """Samples one more token for each row."""
    alike: dict[Sampling, list[int]] = {}
    for index, row in enumerate(rows):
        alike.setdefault(row.request.sampling, []).append(index)
    for sampling, indices in alike.items():
        members = [rows[index] for index in indices]
        drawn = sample(logits[indices] if len(alike) > 1 else logits, sampling, [row.rng.random() for row in members])
        for index, row, token, log_prob in zip(indices, members, *drawn, strict=True):
            if sampling.watched_token_ids and not row.tokens:
                scaled = logits[index].float() / (sampling.temperature or 1)
                row.watched = tuple(scaled.log_softmax(-1)[list(sampling.watched_token_ids)].tolist())
            row.tokens.append(token)
            row.log_probs.append(log_prob)
            if token in sampling.stop_token_ids:
                row.finish = "stop"
            elif len(row.tokens) >= sampling.max_new_tokens:
                row.finish = "length"


def _completion(row: Row) -> Completion:
    assert row.finish
    experts = np.concatenate(row.experts) if row.experts else None
    tokens, log_probs = np.array(row.tokens, np.int32), np.array(row.log_probs, np.float32)
    return Completion(tokens, log_probs, row.version, row.finish, experts, watched=row.watched)


class TorchEngine:
    """The model runs on one worker thread, a token at a time. Rows join and leave between tokens, on the event loop."""

    def __init__(self, settings: Settings, num_gpus: int) -> None:
        self._settings, self._device = settings, torch.device("cuda" if num_gpus else "cpu")
        dtype = getattr(torch, settings.dtype_on(self._device.type))
        self.model = load_model(settings.hf_checkpoint, settings, dtype).to(self._device).requires_grad_(False)
        self._parameters = dict(self.model.named_parameters())
        self._merger = Merger(self._parameters, settings.lora_scale) if settings.lora_rank else None
        self._expected = set(self._parameters) | {name for name, _ in stored_buffers(self.model)}
        if settings.lora_rank:
            self._expected = adapted_weights(self.model, settings)
        speed_up_small_products(self.model)
        network = Network(self.model, settings, "engine")
        self._decoder: Decoder = PlainDecoder(network)
        if network.fast:
            self._decoder = PackedDecoder(network, self._cache_bytes(), settings.use_rollout_routing_replay)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._busy_since: float | None = None
        self._version = 0
        self._waiting: deque[Row] = deque()
        self._calls: dict[asyncio.Future[None], list[Row]] = {}
        self._aborted: list[Row] = []
        self._serve_task: asyncio.Task[None] | None = None
        self._paused = self._sharing = False
        self._loaded: set[str] = set()

    def _cache_bytes(self) -> float:
        if self._settings.engine_max_cache_gb or self._device.type == "cpu":
            return (self._settings.engine_max_cache_gb or DEFAULT_CPU_CACHE_GB) * 1e9
        return GPU_CACHE_SHARE * torch.cuda.mem_get_info()[0]

    async def _on_thread(self, function: Callable[..., Any], *arguments: Any) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, torch.no_grad()(function), *arguments)

    async def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        groups = [[Row(request, random.Random(seed)) for seed in request.seeds] for request in requests]
        rows = [row for group in groups for row in group]
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._calls[done] = rows
        self._waiting += rows
        self._wake()
        try:
            await done
        except asyncio.CancelledError:
            self._aborted += rows
            raise
        finally:
            del self._calls[done]
        return [[_completion(row) for row in group] for group in groups]

    def _wake(self) -> None:
        if not self._serve_task or self._serve_task.done():
            self._serve_task = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        try:
            while True:
                self._resolve_calls()
                joining = [] if self._paused else self._admit()
                if not joining and not self._decoder.rows:
                    return
                self._busy_since = time.monotonic()
                await self._on_thread(self._one_token, joining)
        except Exception as error:
            self._decoder.release()
            self._waiting.clear()
            for done in self._calls:
                if not done.done():
                    done.set_exception(error)
        finally:
            self._busy_since = None

    def _resolve_calls(self) -> None:
        """Applies aborts, and answers the calls whose rows have all finished."""
        if self._aborted:
            for row in self._aborted:
                row.finish = row.finish or "abort"
            self._aborted.clear()
            self._waiting = deque(row for row in self._waiting if not row.finish)
            self._decoder.drop_finished()
        for done, rows in self._calls.items():
            if not done.done() and all(row.finish for row in rows):
                done.set_result(None)

    def _admit(self) -> list[Row]:
        """Admits waiting rows in order. A group enters together if it fits, so that its prompt is prefilled once."""
        settings, joining, tokens = self._settings, list[Row](), 0
        count = len(self._decoder.rows)
        length = max((row.max_length for row in self._decoder.rows), default=0) if self._waiting else 0

        def fits(more: int) -> bool:
            return count + more <= settings.engine_max_running_samples and self._decoder.fits(count + more, length)

        while self._waiting and tokens < settings.max_tokens_per_gpu:
            request = self._waiting[0].request
            length = max(length, self._waiting[0].max_length)
            if count and not fits(len(request.seeds)):
                break
            tokens += len(request.tokens)
            while self._waiting and self._waiting[0].request is request and (not count or fits(1)):
                joining.append(self._waiting.popleft())
                joining[-1].version = self._version
                count += 1
        return joining

    def _one_token(self, joining: list[Row]) -> None:
        if joining:
            _extend(joining, self._decoder.prefill(joining))
        else:
            _extend(self._decoder.rows, self._decoder.decode())
        self._decoder.drop_finished()

    async def abort(self) -> None:
        self._aborted += [row for rows in self._calls.values() for row in rows]
        self._wake()

    async def health(self) -> int:
        if self._busy_since and time.monotonic() - self._busy_since > self._settings.engine_timeout:
            raise RelaxError(f"one pass of the model has taken over {self._settings.engine_timeout:g} s")
        return self._version

    async def begin_update(self) -> None:
        self._paused = True
        self._loaded.clear()
        if self._serve_task:
            await asyncio.shield(self._serve_task)

    async def load_weights(self, bucket: WeightBucket) -> None:
        await self.load_tensors(bucket.tensors(str(self._device)), share=isinstance(bucket, SharedWeights))

    async def load_tensors(self, weights: Weights, *, share: bool = False) -> None:
        """`share`: keep the tensors themselves, instead of copying them."""

        def load() -> None:
            buffers = dict(self.model.named_buffers())  # A move between devices replaces them.
            for name, tensor in weights:
                if self._merger:
                    self._loaded |= self._merger.take(name, tensor.to(self._device))
                    continue
                target = self._parameters.get(name, buffers.get(name))
                if target is None or target.shape != tensor.shape:
                    raise RelaxError(f"size mismatch: the engine has no weight {name} of shape {tuple(tensor.shape)}.")
                if share and target.device == tensor.device:
                    target.data = tensor
                else:
                    target.copy_(tensor)
                self._loaded.add(name)
            if share and not self._sharing:
                self._sharing = True
                return_freed_memory()

        await self._on_thread(load)

    async def finish_update(self, version: int) -> None:
        if version != self._version or self._loaded:
            refuse_missing(version, self._expected - self._loaded)
        self._version, self._paused = version, False
        self._wake()

    def peak_memory_gb(self) -> float:
        return peak_memory_gb()

    async def offload(self) -> None:
        self._decoder.release()
        await self._on_thread(self.model.to, "cpu")
        torch.cuda.empty_cache()

    async def onload(self) -> None:
        await self._on_thread(self.model.to, self._device)

    async def close(self) -> None:
        await self.abort()
        await self.begin_update()
        self._thread.shutdown()
