"""Decodes any architecture, through the model's own forward and cache."""

from dataclasses import dataclass, field
from typing import Any

import torch

from relax.backends.torch.decoding import Row, extend
from relax.backends.torch.network import Network
from relax.backends.torch.vision import Vision


@dataclass
class _Cohort:
    rows: list[Row]
    cache: dict[str, Any] = field(default_factory=dict)
    offsets: torch.Tensor | None = None


class PlainDecoder:
    """Each prompt's rows decode in lockstep."""

    has_backlog = False

    def __init__(self, network: Network) -> None:
        self._network = network
        self.release()

    def release(self) -> None:
        self.rows: list[Row] = []
        self._cohorts: list[_Cohort] = []

    def drop_cached(self) -> None:
        """Nothing outlives its row here."""

    def _run(self, cohort: _Cohort) -> torch.Tensor:
        network, rows, cache = self._network, cohort.rows, cohort.cache
        if network.vision:
            return self._run_with_images(cohort, network.vision)
        if cache:
            tokens = [row.tokens[-1:] for row in rows]
        else:  # This is the prefill, or the model returns no cache. Finished rows are only padded.
            width = max(len(row.tokens) for row in rows)
            tokens = [row.request.tokens + row.tokens + [0] * (width - len(row.tokens)) for row in rows]
        output = network.model(input_ids=network.tensor(tokens), use_cache=True, logits_to_keep=1, **cache)
        cache.update(
            [(name, output[name]) for name in ("cache", "past_key_values", "cache_params") if name in output][:1]
        )
        return output.logits[[not row.finish for row in rows], -1]

    def _run_with_images(self, cohort: _Cohort, vision: Vision) -> torch.Tensor:
        """The prompt and its images are read once, and the cache is then copied for each row."""
        network, rows, request = self._network, cohort.rows, cohort.rows[0].request
        if cohort.cache:
            vision.offsets = cohort.offsets
            output = network.model(input_ids=network.tensor([row.tokens[-1:] for row in rows]), **cohort.cache)
            return output.logits[[not row.finish for row in rows], -1]
        ids = network.tensor([request.tokens])
        output = network.model(input_ids=ids, use_cache=True, logits_to_keep=1, **vision.inputs(ids, request.images))
        output.cache.reorder_cache(network.tensor([0] * len(rows)))
        cohort.cache, cohort.offsets = {"cache": output.cache, "use_cache": True}, vision.offsets
        return output.logits[:, -1].expand(len(rows), -1)

    def step(self, joining: list[Row]) -> None:
        rows, logits = (joining, self._prefill(joining)) if joining else (self.rows, self._decode())
        extend(rows, logits, self._network.kernels.sample)

    def _prefill(self, rows: list[Row]) -> torch.Tensor:
        by_request: dict[int, list[Row]] = {}
        for row in rows:
            by_request.setdefault(id(row.request), []).append(row)
        cohorts = [_Cohort(members) for members in by_request.values()]
        self._cohorts += cohorts
        self.rows += rows
        return torch.cat([self._run(cohort) for cohort in cohorts])

    def _decode(self) -> torch.Tensor:
        return torch.cat([self._run(cohort) for cohort in self._cohorts])

    def drop_finished(self) -> None:
        self.rows = [row for row in self.rows if not row.finish]
        self._cohorts = [cohort for cohort in self._cohorts if not all(row.finish for row in cohort.rows)]
