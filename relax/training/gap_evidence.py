"""Keeps the tokens of a few steps, with the engine's log-probs, for `relax explain --gap`.

An experiment needs the weights that sampled them, so the steps that stay are those beside weights on disk.
"""

import logging
import math
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from relax.checkpoint.batches import batch_bytes, write_batch
from relax.checkpoint.origin import make_marked
from relax.checkpoint.store import CheckpointStore
from relax.doctor.detectors.system import LARGEST_GAP_OVER_MEAN
from relax.errors import RelaxError
from relax.sample import Batch
from relax.training.plan import Plan
from relax.training.secret_tokens import have_secrets

logger = logging.getLogger(__name__)

FOLDER = "gap"
STEP_BYTES, STEP_TOKENS = 16 * 2**20, 2**18
FIRST_STEPS = 2
"""The first was sampled from the start weights. An engine that takes no update shows at the second."""
LAST_STEPS = 3
"""A checkpoint appears only some time after its step."""
CHECKPOINTS = 3
_NAME = re.compile(r"step-(\d+)_gap-(\d(?:\.\d+)?e[+-]\d+|inf)_(\d+)-of-(\d+)\.npz")


@dataclass(frozen=True)
class KeptStep:
    """Its file's name says all this, so that no file is opened to choose among them."""

    path: Path
    step: int
    gap: float
    kept: int
    sampled: int
    """The step's trajectories that have tokens from the trainer's own weights. `kept` of them are in the file."""


def gap_size(metrics: Mapping[str, Any]) -> float:
    """One number that ranks steps. It is large for a small gap on every token, and for a large one on a few."""
    size = metrics["logprob_gap_mean"] + metrics["logprob_gap_max"] / LARGEST_GAP_OVER_MEAN
    return math.inf if math.isnan(size) else size


def kept_steps(run_dir: Path) -> list[KeptStep]:
    """Oldest first."""
    names = ((path, _NAME.fullmatch(path.name)) for path in (run_dir / FOLDER).glob("step-*.npz"))
    found = [KeptStep(path, int(n[1]), float(n[2]), int(n[3]), int(n[4])) for path, n in names if n]
    return sorted(found, key=lambda each: each.step)


def keep_gap_evidence(plan: Plan, step: int, trajectories: Batch, metrics: dict[str, Any]) -> None:
    """Called after each completed step. A failure to write does not stop the run."""
    run_dir, settings = plan.run_dir, plan.settings
    on_policy = [t for t in trajectories if "rollout_log_probs" in t.fields and t.on_policy_from < len(t.targets)]
    if not (settings.record_samples and on_policy and "logprob_gap_mean" in metrics):
        return
    batch = _within_bound(on_policy, step)
    # With a secret masked, a sequence would show a gap of our own making, so it is left out.
    secrets = have_secrets([t.tokens for t in batch], plan.task.tokenizer)
    batch = [t for t, has_secret in zip(batch, secrets, strict=True) if not has_secret]
    name = f"step-{step:06d}_gap-{gap_size(metrics):.1e}_{len(batch)}-of-{len(on_policy)}.npz"
    try:
        if not (run_dir / FOLDER).exists():
            make_marked(run_dir / FOLDER)
        _make_room(run_dir, step)
        write_batch(run_dir / FOLDER / name, batch, sync=False)
    except (RelaxError, OSError) as problem:
        logger.warning("Step %d is not kept for `relax explain --gap`: %s", step, problem)


def _within_bound(trajectories: Batch, step: int) -> Batch:
    """In random order, so that any beginning of it is a fair sample."""
    batch, room, tokens = [], STEP_BYTES, 0
    for t in random.Random(step).sample(trajectories, len(trajectories)):
        lean = replace(t, fields={"rollout_log_probs": t.fields["rollout_log_probs"]})
        if (size := batch_bytes([lean]) + 512) <= room:  # The addition covers its entry in the file's index.
            batch.append(lean)
            room, tokens = room - size, tokens + len(t.tokens)
        elif room < STEP_BYTES // 2:
            break
        if tokens >= STEP_TOKENS:
            break
    return batch


def _make_room(run_dir: Path, step: int) -> None:
    """Also removes the steps that a resume has withdrawn."""
    everything = kept_steps(run_dir)
    earlier = [each for each in everything if each.step < step]
    saved = list(CheckpointStore(run_dir).folders())[:CHECKPOINTS]
    wanted = earlier[:FIRST_STEPS] + earlier[1 - LAST_STEPS :] + sorted(earlier, key=lambda each: each.gap)[-1:]
    wanted += [each for each in earlier if each.step in saved or each.step - 1 in saved]
    for each in everything:
        if each not in wanted:
            each.path.unlink(missing_ok=True)
