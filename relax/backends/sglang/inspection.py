"""Reads a running server. Nothing here changes its weights, its version or its requests."""

import contextlib
import json
import re
import uuid
from pathlib import Path
from typing import Any, Self

import numpy as np

from relax.backends.model_json import read_json
from relax.backends.sglang.client import Client, attached_client
from relax.errors import RelaxError, UsageError
from relax.sample import Floats, Trajectory

_DTYPES = {"half": "float16", "float": "float32"}


class ServerReader:
    def __init__(self, client: Client, label: str, info: dict[str, Any]) -> None:
        self._client, self._info, self.url, self.label = client, info, client.url, label
        self.on_gpu = info.get("device") != "cpu"
        self.dtype: str = _DTYPES.get(str(info.get("dtype")), str(info.get("dtype")))
        if self.dtype == "auto":  # SGLang then takes the config's, but never float32.
            stated = self._stored_config() or {}
            self.dtype = (stated.get("dtype") or stated.get("torch_dtype") or "auto").replace("float32", "float16")

    @classmethod
    async def open(cls, url: str) -> Self:
        client = attached_client(url)
        model, info = await client.get("/model_info", timeout=30), await client.get("/server_info")
        if not (isinstance(model, dict) and isinstance(info, dict) and "max_req_input_len" in info):
            raise RelaxError(f"{url} is not an SGLang server.")
        return cls(client, str(model.get("weight_version")), info)

    @property
    def version(self) -> int | None:
        """The number of the weights that a run of Relax last sent it."""
        match = re.fullmatch(r"relax-\w+-(\d+)", self.label)
        return int(match[1]) if match else None

    def _stored_config(self) -> dict[str, Any] | None:
        """The config.json that it started with, if this machine sees that folder."""
        with contextlib.suppress(UsageError, OSError, ValueError):
            return read_json(Path(str(self._info.get("model_path")), "config.json"))
        return None

    def config(self, ours: Any) -> Any:
        """Its model's config, as far as that can be known. A server reports only its overrides."""
        stored = self._stored_config()
        values = stored if stored and stored.get("model_type") == ours.model_type else ours.to_dict()
        return type(ours).from_dict(values | json.loads(self._info.get("json_model_override_args") or "{}"))

    async def log_probs(self, t: Trajectory) -> Floats:
        """Of the targets, at temperature 1. The salt keeps this apart from the prefixes that others have cached."""
        start = int(t.targets[0]) - 1
        answer = await self._client.post(
            "/generate",
            input_ids=t.tokens[: t.targets[-1] + 1].tolist(),
            sampling_params={"max_new_tokens": 0},
            return_logprob=True,
            logprob_start_len=start,
            cache_salt=uuid.uuid4().hex,
        )
        values = [log_prob for log_prob, *_ in answer["meta_info"]["input_token_logprobs"]]
        return np.array(values, np.float32)[t.targets - start]

    async def checksums(self) -> list[dict[str, str]]:
        return await checksums_of(self._client)


async def checksums_of(client: Client) -> list[dict[str, str]]:
    """For each rank, the checksum of its part of each tensor."""
    answer = await client.post("/weights_checker", action="checksum", selector="target")
    return [rank["checksums"] for rank in answer["ranks"]]
