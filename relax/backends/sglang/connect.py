"""The two ways to have a server: start one, or attach to one that is running. They differ in how weights arrive."""

import asyncio
import contextlib
import ipaddress
import json
import logging
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from transformers import PreTrainedConfig

from relax.backends.devices import peak_memory_gb
from relax.backends.models import is_thinker, model_folder
from relax.backends.quantization import is_dequantized
from relax.backends.sglang import command, loader
from relax.backends.sglang.check import check_model, installed_version, servers_nccl
from relax.backends.sglang.client import Client, OwnClient, RefusedError, UnreachableError, attached_client
from relax.backends.sglang.inspection import checksums_of
from relax.backends.sglang.server import Server
from relax.backends.sglang.span import Span
from relax.backends.sync import Receiver, WeightBucket, describe_receiver
from relax.backends.sync.collective import BroadcastBucket, Rendezvous
from relax.backends.sync.disk import DiskBucket
from relax.config.settings import Settings
from relax.errors import RelaxError, UsageError

logger = logging.getLogger(__name__)

# A speculative draft model keeps its own weights, and the cache is flushed once, at the end.
LOAD_OPTIONS: dict[str, Any] = {"selector": "target", "flush_cache": False}
STORED_SUFFIXES: tuple[str, ...] = (".weight", ".bias", ".w13_weight", ".w2_weight", ".e_score_correction_bias")
STORED_SUFFIXES += ("_weight_bias", ".sinks", ".A_log", ".dt_bias")


class Owned:
    """This node's server. If the engine spans nodes, only the one of node rank 0 is opened and used."""

    def __init__(self, settings: Settings, config: PreTrainedConfig, num_gpus: int, updated: bool) -> None:
        span = Span.of_this_process()
        # GPUs that are only declared to Ray become ranks on the CPU.
        ranks = self._ranks = max(num_gpus, span.nodes)
        self._relays = span.nodes > 1
        here = describe_receiver(settings, num_gpus // span.nodes)
        self.receiver, device = replace(here, kind="sglang", ranks=1 if self._relays else ranks), here.device
        check_model(settings, config, ranks, updated=updated)
        self._version = installed_version(settings, device)
        if device == "cuda":
            self.receiver = replace(self.receiver, nccl=servers_nccl(settings))
        self._timeout, self._gpu_bytes = settings.sglang_start_timeout, 0
        folder, dequantized = model_folder(settings.hf_checkpoint), updated and is_dequantized(config)
        self._first_tasks: list[loader.Task] = [partial(loader.load_folder, folder)] * dequantized
        self._first_tasks += [loader.hear_one_by_one] * is_thinker(config)
        self.server = Server(
            command.interpreter(settings, device),
            command.server_flags(settings, folder, config, device, ranks, dequantized=dequantized)
            + span.server_flags(),
            command.server_environment(settings, device, ranks, torch.get_num_threads()) | span.server_variables(),
        )
        self.client: Client = OwnClient(self.server)

    async def open(self) -> dict[str, Any]:
        """Waits for the server, and returns its description of itself."""
        logger.info("starting SGLang %s", self._version)
        probe, started = Client(self.server.url, None), time.monotonic()
        while time.monotonic() - started < self._timeout:
            self.server.raise_if_dead("while starting", grace=0.2)
            with contextlib.suppress(UnreachableError, RefusedError):
                await probe.get("/health", timeout=5)
                break
        else:
            raise RelaxError(
                f"The SGLang server was not ready within --sglang-start-timeout {self._timeout:g}. "
                f"{self.server.last_lines()}"
            )
        if self._first_tasks:
            await self.client.post("/begin_weight_update", selector="target")
            for task in self._first_tasks:
                await self._on_ranks(task, timeout=self._timeout)
            await self.client.post("/end_weight_update")
            await self.client.post("/flush_cache?timeout=60")  # Its own warm-up may have run on random weights.
        logger.info("SGLang is ready after %.0f s", time.monotonic() - started)
        self.server.echo = True
        return await self.client.get("/server_info")

    async def load(self, bucket: WeightBucket) -> None:
        bucket = loader.RelayedBucket(bucket.entries, bucket) if self._relays else bucket
        self._gpu_bytes = max(await self._on_ranks(partial(loader.load_bucket, bucket)))

    async def poison(self, offloaded: bool) -> None:
        """Overwrites the parameters, so that `still_poisoned` can name those that an update does not reach."""
        await self._on_ranks(partial(loader.poison, not offloaded))

    async def still_poisoned(self) -> set[str]:
        return set().union(*await self._on_ranks(loader.still_poisoned))

    async def _on_ranks(self, task: loader.Task, **options: Any) -> list[Any]:
        with tempfile.TemporaryDirectory(dir=self.server.folder, ignore_cleanup_errors=True) as folder:
            file = Path(folder, "reports")
            await self.client.post(
                "/update_weights_from_tensor",
                serialized_named_tensors=[loader.wrap(task, file)] * self._ranks,
                load_format=command.WEIGHT_LOADER,
                **options,
                **LOAD_OPTIONS,
            )
            # SGLang answers after a barrier of its ranks.
            reports = json.loads(file.read_text())
        for report in reports:
            if "error" in report:
                raise RelaxError(f"The SGLang server could not load weights: {report['error']}")
        return [report["result"] for report in reports]

    def peak_memory_gb(self) -> float:
        return self._gpu_bytes / 1e9 or peak_memory_gb(children=True)

    async def close(self) -> None:
        await asyncio.to_thread(self.server.stop)


class Attached:
    """A stock server, which takes weights only in SGLang's own ways."""

    def __init__(self, settings: Settings, config: PreTrainedConfig, url: str) -> None:
        check_model(settings, config, 1)
        self.client = attached_client(url)
        self.receiver = Receiver("sglang", None)
        self._settings, self._config = settings, config
        self._rendezvous: Rendezvous | None = None
        self._poisoned: set[tuple[int, str, str]] = set()

    async def open(self) -> dict[str, Any]:
        try:
            model, info = await self.client.get("/model_info", timeout=30), await self.client.get("/server_info")
        except (UnreachableError, RefusedError) as error:
            raise UsageError(f"--sglang-urls: {error}") from None
        if problem := self._problem(model, info):
            raise UsageError(f"--sglang-urls: the server at {self.client.url} {problem}.")
        self.receiver = Receiver("sglang", None, info["tp_size"], "cpu" if info["device"] == "cpu" else "cuda")
        # A run that died may have left requests, or an open update.
        await self.client.post("/abort_request", abort_all=True)
        with contextlib.suppress(RefusedError):
            await self.client.post("/end_weight_update")
        return info

    def _problem(self, model: Any, info: Any) -> str | None:
        if not (isinstance(model, dict) and isinstance(info, dict) and "max_req_input_len" in info):
            return "is not an SGLang server. Name the servers themselves, not a router"
        if model.get("model_type") != self._config.model_type.removesuffix("_thinker"):
            return f"serves a {model.get('model_type')} model, but --hf-checkpoint is a {self._config.model_type}"
        if info["dp_size"] > 1 or info["pp_size"] > 1:
            return "has a --dp-size or --pp-size above 1, so its weights cannot be updated"
        if self._settings.use_rollout_routing_replay and not info["enable_return_routed_experts"]:
            return "lacks --enable-return-routed-experts, which --use-rollout-routing-replay needs"
        for name in ("quantization", "allow_auto_truncate", "preferred_sampling_params", "enable_watermark"):
            if info.get(name):
                return f"was started with --{name.replace('_', '-')}, so its log-probs would not be the trainer's"
        return None

    async def load(self, bucket: WeightBucket) -> None:
        if isinstance(bucket, DiskBucket):
            await self.client.post("/update_weights_from_disk", model_path=bucket.folder, flush_cache=False)
            return
        assert isinstance(bucket, BroadcastBucket), "the sender shares no memory with a receiver that has no host"
        if bucket.rendezvous != self._rendezvous:
            await self._join(bucket.rendezvous, bucket.first_rank)
        await self.client.post(
            "/update_weights_from_distributed",
            names=[entry.name for entry in bucket.entries],
            dtypes=[str(entry.dtype).removeprefix("torch.") for entry in bucket.entries],
            shapes=[entry.shape for entry in bucket.entries],
            group_name=bucket.rendezvous.name,
            load_format="flattened_bucket",
            **LOAD_OPTIONS,
        )

    async def poison(self, offloaded: bool) -> None:
        # Its checker would also overwrite buffers that no checkpoint holds, and does not say which those are.
        others = {name for _, name, _ in await self._checksums() if not name.endswith(STORED_SUFFIXES)}
        await self.client.post(
            "/weights_checker", action="reset_tensors", selector="target", skip_tensor_list=sorted(others)
        )
        self._poisoned = {each for each in await self._checksums() if not any(name in each[1] for name in others)}

    async def still_poisoned(self) -> set[str]:
        return {name for _, name, _ in self._poisoned & await self._checksums()}

    async def _checksums(self) -> set[tuple[int, str, str]]:
        """The checksum of each tensor on each rank, as (rank, name, checksum)."""
        ranks = await checksums_of(self.client)
        return {(n, name, value) for n, rank in enumerate(ranks) for name, value in rank.items()}

    def peak_memory_gb(self) -> None:
        return None

    async def _join(self, rendezvous: Rendezvous, first_rank: int) -> None:
        if _is_loopback(rendezvous.address) and not _is_loopback(urlsplit(self.client.url).hostname or ""):
            raise UsageError(
                f"The SGLang server at {self.client.url} cannot reach a trainer that listens on loopback only. "
                "Run on a Ray cluster, or use --weight-sync disk with a --run-dir that the server sees."
            )
        await self.close()
        await self.client.post(
            "/init_weights_update_group",
            master_address=rendezvous.address,
            master_port=rendezvous.port,
            rank_offset=first_rank,
            world_size=rendezvous.world_size,
            group_name=rendezvous.name,
            backend=rendezvous.backend,
        )
        self._rendezvous = rendezvous

    async def close(self) -> None:
        """Leaves the group, and leaves the server running."""
        rendezvous, self._rendezvous = self._rendezvous, None
        if rendezvous:
            with contextlib.suppress(RelaxError):
                await self.client.post("/destroy_weights_update_group", timeout=30, group_name=rendezvous.name)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
