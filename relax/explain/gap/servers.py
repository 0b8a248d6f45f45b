"""Experiments with the servers of --sglang-urls, which are only read."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from relax.backends.sglang.checksums import differing_tensors, matching_tensors
from relax.backends.sglang.inspection import ServerReader
from relax.errors import RelaxError
from relax.explain.gap.case import LEAST_GAIN, Case, Cause
from relax.explain.gap.config import try_config, values_of
from relax.explain.gap.rounding import MARGINS, Gap, engine_minus
from relax.explain.gap.weights import SYNC_ADVICE, named, stale
from relax.tasks import outside_event_loop

logger = logging.getLogger(__name__)

LEAST_CORRELATION = 0.5
NOT_ARITHMETIC = ("_name_or_path", "transformers_version", "dtype", "use_cache", "_token_id", "initializer_range")


def examine_servers(case: Case) -> Cause | None:
    for url in case.settings.sglang_urls:
        logger.info("Reading the server at %s.", url)
        try:
            with outside_event_loop():
                if cause := asyncio.run(_examine(case, url)):
                    return cause
        except RelaxError as problem:
            case.notes.append(("Server", f"Could not be read: {problem}"))
    return None


async def _examine(case: Case, url: str) -> Cause | None:
    server = await ServerReader.open(url)
    return _config(case, server) or _precision(case, server) or await _weights(case, server)


def _config(case: Case, server: ServerReader) -> Cause | None:
    ours, theirs = values_of(case.reference.config), values_of(server.config(case.reference.config))
    differing = {
        key: value for key, value in theirs.items() if ours.get(key) != value and not key.endswith(NOT_ARITHMETIC)
    }
    changes = [{key: value} for key, value in differing.items()] + [differing] * (len(differing) > 1)
    return next(filter(None, (try_config(case, change, f"The server at {server.url}") for change in changes)), None)


def _precision(case: Case, server: ServerReader) -> Cause | None:
    if server.dtype == case.dtype or server.dtype not in MARGINS:
        return None
    theirs = replace(case.rounding, dtype=server.dtype)
    case.notes.append(("Server", f"{server.url} computes in {server.dtype}, which rounds by {theirs.expected}"))
    if not (case.gap.within(theirs.limit) and case.gap.mean >= theirs.expected.mean / LEAST_GAIN):
        return None
    return Cause(
        "config",
        f"The server at {server.url} computes in {server.dtype} and the trainer in {case.dtype}. The gap has the size "
        f"of {server.dtype}'s rounding.",
        f"Start the server with --dtype {case.dtype}.",
        {"differences": {"dtype": {"engine": server.dtype, "trainer": case.dtype}}},
    )


async def _weights(case: Case, server: ServerReader) -> Cause | None:
    """The server holds a later version by now. Its tensors tell of the step only if it still has the same gap."""

    def note(text: str) -> None:
        case.notes.append(("Server", f"{server.url} {text}"))

    if case.is_live:
        note("is in use by the run, so its weights were not looked at")
        return None
    if not (version := case.versions.get(server.version)) or version.undone_lr is not None:  # type: ignore[arg-type]
        note(f"holds weights labelled {server.label!r}, which are not those of a checkpoint of this run")
        return None
    reference = case.reference if version == case.version else case.reference_of(version)
    probe = [replace(t, routed_experts=None) for t in case.probe]
    ours = reference.log_probs(probe, temperature=1.0)
    now = [await server.log_probs(t) - values for t, values in zip(probe, ours, strict=True)]
    then = engine_minus(case.probe_log_probs, case.probe)
    if Gap.of(now).within(case.probe_limit) or not (alike := _correlation(now, then)) >= LEAST_CORRELATION:
        note(f"no longer shows this gap. It differs from {version} by {Gap.of(now)}")
        return None
    note(f"still shows the gap: it differs from {version} by {Gap.of(now)}, with a correlation of {alike:.2f}")
    checksums = await server.checksums()
    options: dict[str, Any] = {"dtype": getattr(torch, server.dtype), "on_gpu": server.on_gpu}
    tensors = differing_tensors(checksums, reference.model.state_dict(), **options)
    if not tensors:
        note("has no tensor whose checksum is known to differ")
        return None
    note(f"has another checksum than that version for {named(tensors)}")
    del reference
    for older in (each for number, each in case.versions.items() if number < version.number and each.undone_lr is None):
        wanted = [{name: rank[name] for name in tensors} for rank in checksums]
        if matching_tensors(wanted, case.reference_of(older).model.state_dict(), **options) == set(tensors):
            return stale(older.number, case.step, tensors)
    summary = f"The server at {server.url} holds {named(tensors)} with values that are in no version on disk."
    return Cause("damaged_weights", summary, SYNC_ADVICE, {"tensors": tensors, "server": server.url})


def _correlation(first: list[Any], second: list[Any]) -> float:
    one, other = np.concatenate(first), np.concatenate(second)
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) + 1e-30))
