"""Records a TRL trainer, with the doctor watching."""

import functools
import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from relax.doctor.diagnosis import resolve_thresholds
from relax.doctor.live import LiveDoctor
from relax.doctor.trl_metrics import batch_metrics, latest_samples, settings_of, translate
from relax.errors import UsageError
from relax.record import Recorder, Run, Sink

logger = logging.getLogger(__name__)


def attach(
    trainer: Any,
    run_dir: str | os.PathLike[str],
    halt: bool = False,
    *,
    thresholds: Mapping[str, float] | None = None,
    sinks: Iterable[Sink] = (),
    keep_samples: int | Literal["all"] = 2,
) -> "Attachment":
    """Makes `trainer.train()` record in `run_dir` and log the doctor's findings. Call it on every rank.

    With `halt`, training stops at a confident critical finding.
    """
    if not all(hasattr(trainer, name) for name in ("add_callback", "args", "train")):
        raise UsageError(f"attach takes a TRL or transformers Trainer, not {type(trainer).__name__}.")
    resolve_thresholds({}, thresholds)
    new_recorder = functools.partial(Recorder, run_dir, sinks=list(sinks), keep_samples=keep_samples)
    attachment = Attachment(trainer, new_recorder, halt, thresholds)
    trainer.add_callback(attachment)
    train = trainer.train

    @functools.wraps(train)
    def recorded_train(*args: Any, **kwargs: Any) -> Any:
        """Callbacks are not told of exceptions, so this wrapper closes the recording on one."""
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            attachment.abort(error)
            raise

    trainer.train = recorded_train
    return attachment


class Attachment:
    """A duck-typed transformers callback. Subclassing TrainerCallback would import torch."""

    def __init__(
        self, trainer: Any, new_recorder: Callable[..., Recorder], halt: bool, thresholds: Mapping[str, float] | None
    ) -> None:
        self._trainer = trainer
        self._may_halt = halt
        self._thresholds = thresholds
        self._new_recorder = new_recorder
        self._recorder: Recorder | None = None
        self._step_began = 0.0
        self._step_times: list[float] = []
        self._last_batch: list[Any] = []
        self.doctor = LiveDoctor({})
        """Holds the results in `findings` and `halt`. Only the main process has any."""
        self.kept_checkpoint: Path | None = None
        """With `halt`, the last checkpoint from before the earliest onset."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(name)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        settings = settings_of(self._trainer)
        if self._thresholds:
            settings["doctor_thresholds"] = dict(self._thresholds)
        self._recorder = self._new_recorder(settings, resume_step=state.global_step)
        self.doctor, self.kept_checkpoint = LiveDoctor(settings, halt=self._may_halt), None
        if state.global_step:
            self._recorder.flush()
            self.doctor.preload(Run.open(self._recorder.run_dir).steps())
        if state.logging_steps > 1:
            logger.warning(
                "Relax records each time the trainer logs. With logging_steps=1 it would see trouble sooner."
            )

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step_began = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step_times.append(time.monotonic() - self._step_began)

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        if "train_runtime" in logs:  # The closing totals, which belong to no step.
            return
        if self._recorder:
            self._record(self._recorder, state.global_step, logs)
        if self._may_halt and self._broadcast_halt(self.doctor.halt is not None):
            control.should_training_stop = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._recorder:
            path = Path(args.output_dir, f"checkpoint-{state.global_step}")
            self._recorder.log_event("checkpoint", state.global_step, path=path)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._recorder:
            return
        if finding := self.doctor.halt:
            kept = self.kept_checkpoint
            self._recorder.log_event("halt", state.global_step, signature_id=finding.signature_id, checkpoint=kept)
            where = (
                f"The last checkpoint from before it is {kept}." if kept else "No checkpoint from before it is left."
            )
            logger.warning("The doctor halted training for %s. %s", finding.signature_id, where)
        summary = self.doctor.summary()
        logger.log(logging.INFO if self.doctor.earliest_onset is None else logging.WARNING, "%s", summary)
        self._recorder.close("halted" if finding else "finished")
        self._recorder = None

    def abort(self, error: BaseException) -> None:
        if self._recorder:
            self._recorder.__exit__(type(error), error, None)
            self._recorder = None

    def _record(self, recorder: Recorder, step: int, logs: Mapping[str, Any]) -> None:
        metrics = translate(logs)
        training = not any(name.startswith("eval_") for name in logs)
        samples = latest_samples(self._trainer)
        batch = [(sample["prompt"], sample["response"]) for sample in samples]
        if training and "reward" in logs:
            # One batch can serve several steps, and an evaluation overwrites the trainer's last batch.
            if batch != self._last_batch:
                recorder.log_samples(step, samples)
            metrics = batch_metrics(samples) | metrics
        self._last_batch = batch
        if training and self._step_times:
            metrics["step_time_s"] = math.fsum(self._step_times) / len(self._step_times)
            self._step_times.clear()
        recorder.log_step(step, metrics)
        for finding in self.doctor.observe({"step": step} | metrics):
            logger.log(logging.INFO if finding.severity == "info" else logging.WARNING, "Doctor: %s", finding.line())
            told = {name: getattr(finding, name) for name in ("signature_id", "severity", "first_step", "explanation")}
            recorder.log_event("finding", step, **told)
        if self._may_halt and (onset := self.doctor.earliest_onset) is not None:
            self._keep_checkpoint_before(onset)

    def _keep_checkpoint_before(self, onset: int) -> None:
        """Hard-links the last checkpoint before `onset` under a name that `save_total_limit` does not prune."""
        folder = Path(self._trainer.args.output_dir)
        saved = {path: path.name.rpartition("-")[2] for path in folder.glob("checkpoint-*")}
        if self.kept_checkpoint:
            saved[self.kept_checkpoint] = self.kept_checkpoint.name.rpartition("-")[2]
        early = {int(step): path for path, step in saved.items() if step.isdecimal() and int(step) < onset}
        earlier, self.kept_checkpoint = self.kept_checkpoint, None
        if early:
            self.kept_checkpoint = folder / f"before-onset-{max(early)}"
            if self.kept_checkpoint != earlier:
                try:
                    shutil.rmtree(self.kept_checkpoint, ignore_errors=True)
                    shutil.copytree(early[max(early)], self.kept_checkpoint, copy_function=_link_or_copy)
                except OSError as error:
                    logger.warning("%s could not be kept from pruning: %s", early[max(early)], error)
                    self.kept_checkpoint = early[max(early)]

    def _broadcast_halt(self, halt: bool) -> bool:
        """Every rank must stop at the same step, and only the main one has a doctor."""
        if self._trainer.args.world_size == 1:
            return halt
        from accelerate.utils import broadcast_object_list

        return bool(broadcast_object_list([halt])[0])


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
