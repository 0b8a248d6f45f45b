"""Notices a bad update while the weights that gave its gradient are still there, and keeps them.

Every rank sees the same norms, so all of them reach the collective that writes the weights.
"""

import contextlib
import json
import logging
import math
import shutil
import statistics
from pathlib import Path

import torch.distributed as dist
from safetensors import SafetensorError

from relax.algorithms.objective import Objective
from relax.backends.models import model_folder
from relax.backends.protocols import Rank, Trainer, Update
from relax.checkpoint.bad_steps import BadStep, BadStepStore, Fault, Role
from relax.checkpoint.batches import batch_bytes
from relax.config.doctor import read_thresholds
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.sample import Batch, Floats

logger = logging.getLogger(__name__)

NORMS_FILE = "grad_norms.json"
FEWEST, EARLY, RECENT = 3, 20, 50


def _tokenizer_bytes(model: str) -> int:
    """About what the tokenizer and the config take beside the weights."""
    return sum(path.stat().st_size for path in model_folder(model).glob("*.json"))


class GradientWatch:
    def __init__(self, settings: Settings, rank: Rank) -> None:
        self._settings, self._rank = settings, rank
        self._store = BadStepStore(Path(settings.run_dir or "."))
        self._spike_factor = read_thresholds(settings.doctor_thresholds).grad_spike
        self._norms: dict[str, list[float]] = {}
        """The first norms and the latest, for each model and phase. A checkpoint keeps them."""
        self.begin(0)

    def begin(self, step: int) -> None:
        self._step = step
        self.worst: tuple[BadStep, Batch] | None = None
        """The step's bad update, with the batch as the loss read it."""
        self._applied: dict[str, list[bool]] = {"policy": [], "critic": []}

    def update(self, role: Role, trainer: Trainer, batch: Batch, loss: Objective, lr: float) -> Update:
        settings, rank, applied = self._settings, self._rank, self._applied[role]
        norms = self._norms.setdefault(f"{role} {'sft' if self._step <= settings.sft_warmup_steps else 'main'}", [])
        # The early norms count too, so that a calm phase does not turn an ordinary gradient into a spike.
        usual = max(map(statistics.median, (norms[:EARLY], norms[-RECENT:]))) if len(norms) >= FEWEST else None
        spike = usual and usual * self._spike_factor

        def keep(fault: Fault, norm: float, ratio: float | None = None) -> None:
            bad = BadStep(
                step=self._step,
                fault=fault,
                role=role,
                update=len(applied) + 1,
                grad_norm=norm,
                usual_norm=usual,
                spike_norm=spike,
                weight_update_ratio=ratio,
                lr=lr,
                kl_scale=loss.kl_scale,
                dtype=settings.dtype_on(rank.device),
                trainer=f"the {settings.train_backend} trainer, on {rank.world_size} x {rank.device.partition(':')[0]}",
                applied_before=sum(applied),
            )
            if not self.worst or (self.worst[0].fault == "spike" and fault != "spike"):
                self._keep(bad, trainer, batch)
                self.worst = bad, batch if rank.rank == 0 and bad.kept != "nothing" else []

        def before_step(norm: float) -> None:
            if not math.isfinite(norm):
                keep("not_finite", norm)
            elif spike and norm >= spike:
                keep("spike", norm)

        update = trainer.update(batch, loss, lr, before_step)
        if math.isfinite(update.grad_norm) and not update.weight_update_ratio < 1:
            keep("diverged", update.grad_norm, update.weight_update_ratio)
        if 0 < update.grad_norm < math.inf:
            norms.append(update.grad_norm)
            del norms[EARLY:-RECENT]
        applied.append(math.isfinite(update.grad_norm) or settings.optimizer_in_backward)
        if self.worst and self.worst[0].role == role:
            self.worst[0].applied_since += applied[-1]
        return update

    def _keep(self, bad: BadStep, trainer: Trainer, batch: Batch) -> None:
        """Sets `bad.kept`. A disk that refuses the weights does not end the run."""
        settings, room = self._settings, [False, False]
        if self._rank.rank == 0 and settings.run_dir:
            with contextlib.suppress(OSError, UsageError):
                weights = trainer.weight_bytes() + _tokenizer_bytes(settings.hf_checkpoint)
                limits = settings.keep_bad_steps, settings.bad_steps_max_gb * 1e9
                room = list(self._store.make_room(bad, batch_bytes(batch), weights, *limits))
        if self._rank.world_size > 1:
            dist.broadcast_object_list(room)
        bad.kept = "batch" if room[0] else "nothing"
        try:
            if room[1]:
                trainer.save_weights(self._store.staged / "model")
                changed = bad.fault == "diverged" or settings.optimizer_in_backward
                bad.kept = "weights_after" if changed else "weights_before"
        except (OSError, SafetensorError) as error:
            if self._rank.rank == 0:
                logger.warning("The weights of step %d could not be kept: %s", bad.step, error)
                shutil.rmtree(self._store.staged / "model", ignore_errors=True)

    def save(self, folder: Path) -> None:
        if self._rank.rank == 0:
            (folder / NORMS_FILE).write_text(json.dumps(self._norms))

    def load(self, folder: Path) -> None:
        if (folder / NORMS_FILE).exists():
            self._norms = json.loads((folder / NORMS_FILE).read_bytes())


class Watched:
    """Stands in for a trainer during a step."""

    def __init__(self, role: Role, trainer: Trainer, watch: GradientWatch) -> None:
        self._role, self._trainer, self._watch = role, trainer, watch

    def log_probs(self, batch: Batch, *, reference: bool = False) -> list[Floats]:
        return self._trainer.log_probs(batch, reference=reference)

    def update(self, batch: Batch, loss: Objective, lr: float) -> Update:
        return self._watch.update(self._role, self._trainer, batch, loss, lr)
