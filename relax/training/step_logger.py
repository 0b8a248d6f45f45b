"""Tells the recorder, the doctor and the job's log what each step did."""

import logging
import math
from collections import deque
from functools import partial
from typing import Any

from relax.config.settings import Settings
from relax.doctor.findings import Finding
from relax.doctor.live import LiveDoctor
from relax.record import Recorder, Run
from relax.record.text import duration
from relax.rollout.accuracy import pass_at_k
from relax.rollout.evaluation import Evaluation, describe
from relax.rollout.metrics import by_source, of_rollout
from relax.rollout.scheduler import RolloutBatch
from relax.rollout.sources import StepBatch
from relax.sample import Sample, SampleStatus
from relax.training.previews import attachments

logger = logging.getLogger(__name__)

STEP_LINE = {
    "reward_mean": "reward {:.3f}",
    "pair_accuracy": "ranked {:.0%}",
    "completion_len_mean": "length {:.1f}",
    "entropy_mean": "entropy {:.3f}",
    "kl_mean": "kl {:.4f}",
    "teacher_kl": "teacher kl {:.4f}",
    "value_loss": "value loss {:.3g}",
    "grad_norm": "grad {:.3g}",
    "step_time_s": "{:.1f} s",
}


def _record_of(sample: Sample, row: int, advantage: float | None) -> dict[str, Any]:
    record = {
        "id": sample.index,
        "group": sample.group_index,
        "source": sample.source,
        "row": row,
        "prompt": sample.prompt,
        "label": sample.label,
        "metadata": sample.metadata,
        "response": sample.response,
        "response_length": sample.response_length,
        "truncated": sample.status is SampleStatus.TRUNCATED,
        "reward": sample.reward,
        "reward_components": sample.reward_components,
        "penalized": sample.penalized,
        "advantage": advantage,
        "weight_version": int(sample.weight_versions[0]) if sample.response_length else None,
    }
    if shown := [part.multimodal_inputs for part in (sample, *sample.continuations) if part.multimodal_inputs]:
        record["media"] = partial(attachments, shown)
    return record | ({"messages": sample.messages} if sample.messages else {})


class StepLogger:
    def __init__(self, settings: Settings, recorder: Recorder, resumed_at: int, dtype: str, sources: list[str]) -> None:
        self._settings, self.recorder, self._sources = settings, recorder, sources
        self._has_reward = settings.algorithm_spec.use_reward or any(
            each.reward_terms() for each in settings.by_source().values()
        )
        self._recent_times: deque[float] = deque(maxlen=10)
        self.doctor = LiveDoctor(settings.model_dump(mode="json") | {"dtype": dtype})
        if resumed_at:
            recorder.flush()
            self.doctor.preload(Run.open(recorder.run_dir).steps())

    def step(self, step: int, batch: StepBatch, advantages: list[float] | None, metrics: dict[str, Any]) -> None:
        settings = self._settings
        if batch.rollout:
            pairs = zip(batch.trajectories, advantages, strict=True) if advantages else ()
            advantage_of = {t.sample: advantage for t, advantage in pairs}
            metrics = self._rollout(step, batch.rollout, advantage_of) | metrics
        metrics["tokens_per_s"] = sum(len(t.targets) for t in batch.trajectories) / metrics["step_time_s"]
        self.recorder.log_step(step, metrics)

        if skipped := metrics.get("nan_count", 0) + metrics.get("inf_count", 0):
            logger.warning("Skipped %d of %d updates: the gradient was not finite.", skipped, settings.updates_per_step)
        self._recent_times.append(metrics["step_time_s"])
        left = (settings.num_rollout - step) * sum(self._recent_times) / len(self._recent_times)
        shown = [form.format(metrics[name]) for name, form in STEP_LINE.items() if name in metrics]
        shown = shown if batch.rollout else [f"loss {metrics['loss']:.4f}", *shown]
        logger.info("step %d/%d | %s | %s left", step, settings.num_rollout, " | ".join(shown), duration(round(left)))
        if step == settings.sft_warmup_steps:
            logger.info("The SFT warm-up is over. Going on with %s.", settings.algorithm)
        self._announce(step, self.doctor.observe(metrics | {"step": step}))

    def _rollout(self, step: int, rollout: RolloutBatch, advantage_of: dict[int | None, float]) -> dict[str, float]:
        """Records its samples, and returns its metrics."""
        settings, metrics = self._settings, of_rollout(rollout, 0 if self._settings.debug_rollout_only else step - 1)
        if settings.log_passrate:
            metrics |= pass_at_k(rollout.everything, settings)
        if len(self._sources) > 1:
            metrics |= by_source(rollout, self._sources)
        samples = (sample for group in rollout.groups for sample in group)
        self.recorder.log_samples(
            step, [_record_of(s, rollout.rows[s.group_index][0], advantage_of.get(s.index)) for s in samples]
        )
        if rollout.dropped:
            groups = []
            for group, reason in rollout.dropped:
                row, source = rollout.rows[index := group[0].group_index]
                groups.append({"group": index, "row": row, "reason": reason, "source": source})
            self.recorder.log_event("filtered", step, groups=groups)
        if not self._has_reward:  # The doctor would take zeros for a dead reward.
            return {name: value for name, value in metrics.items() if "reward" not in name and "variance" not in name}
        return metrics

    def evaluation(self, step: int, evaluation: Evaluation) -> float | None:
        """Returns the mean over the held-out sets of the reward, or of minus the loss."""
        self.recorder.log_step(step, metrics := evaluation.metrics)
        for name, responses in evaluation.responses.items():
            records = [
                _record_of(sample, sample.group_index, None) | {"passed": passed} for sample, passed in responses
            ]
            self.recorder.log_evaluation(step, name, records)
        when = f"after {step} of {self._settings.num_rollout} steps" if step else "before training"
        for name in self._settings.eval_prompt_data:
            logger.info("Held-out set %s, %s: %s", name, when, describe(name, metrics))
        self._announce(step, self.doctor.observe(metrics | {"step": step}))
        rewards = [value for name, value in metrics.items() if name.endswith(".reward_mean") and math.isfinite(value)]
        rewards += [-value for name, value in metrics.items() if name.endswith(".loss") and math.isfinite(value)]
        return sum(rewards) / len(rewards) if rewards else None

    def summary(self) -> None:
        logger.info("%s", self.doctor.summary())

    def _announce(self, step: int, findings: list[Finding]) -> None:
        for finding in findings:
            logger.info("%s", finding.line())
            details = {
                name: getattr(finding, name) for name in ("signature_id", "severity", "first_step", "explanation")
            }
            self.recorder.log_event("finding", step, **details)
