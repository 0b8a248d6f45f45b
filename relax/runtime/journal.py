"""Tells the recorder, the doctor and the job's log what each step did."""

import logging
import math
from collections import deque
from typing import Any

from relax.config.settings import Settings
from relax.doctor.findings import Finding
from relax.doctor.live import LiveDoctor
from relax.record import Recorder, Run
from relax.rollout import evaluation
from relax.rollout.episodes import trainable
from relax.rollout.metrics import of_round, pass_at_k
from relax.rollout.supply import Round
from relax.sample import Sample, SampleStatus

logger = logging.getLogger(__name__)


def _duration(seconds: float) -> str:
    return (
        f"{seconds / 3600:.1f} h"
        if seconds >= 5400
        else f"{seconds / 60:.0f} min"
        if seconds >= 90
        else f"{seconds:.0f} s"
    )


def _record_of(sample: Sample, row: int, advantage: float | None) -> dict[str, Any]:
    return {
        "id": sample.index,
        "group": sample.group_index,
        "row": row,
        "prompt": sample.prompt,
        "label": sample.label,
        "response": sample.response,
        "response_length": sample.response_length,
        "truncated": sample.status is SampleStatus.TRUNCATED,
        "reward": sample.reward,
        "reward_components": sample.reward_components,
        "advantage": advantage,
        "weight_version": int(sample.weight_versions[0]) if sample.response_length else None,
    }


class Journal:
    def __init__(self, settings: Settings, recorder: Recorder, resumed_at: int, dtype: str) -> None:
        self._settings, self.recorder = settings, recorder
        self._recent_times: deque[float] = deque(maxlen=10)
        self.doctor = LiveDoctor(settings.model_dump(mode="json") | {"dtype": dtype})
        if resumed_at:
            recorder.flush()
            self.doctor.preload(Run.open(recorder.run_dir).steps())

    def step(self, step: int, rollout: Round, advantages: list[float], metrics: dict[str, Any]) -> None:
        settings = self._settings
        metrics = of_round(rollout, step - 1) | metrics
        if settings.log_passrate:
            metrics |= pass_at_k(rollout.groups + [group for group, _ in rollout.dropped], settings.eval_pass_reward)
        trained = [sample.index for group in rollout.groups for sample in trainable(group)]
        advantage_of = dict(zip(trained, advantages, strict=True))
        samples = (sample for group in rollout.groups for sample in group)
        self.recorder.log_samples(
            step, [_record_of(s, rollout.rows[s.group_index], advantage_of.get(s.index)) for s in samples]
        )
        if rollout.dropped:
            dropped = [(group[0].group_index, reason) for group, reason in rollout.dropped]
            groups = [{"group": index, "row": rollout.rows[index], "reason": reason} for index, reason in dropped]
            self.recorder.log_event("filtered", step, groups=groups)
        self.recorder.log_step(step, metrics)

        if skipped := metrics["nan_count"] + metrics["inf_count"]:
            logger.warning("Skipped %d of %d updates: the gradient was not finite.", skipped, settings.updates_per_step)
        self._recent_times.append(metrics["step_time_s"])
        left = (settings.num_rollout - step) * sum(self._recent_times) / len(self._recent_times)
        kl = f" | kl {metrics['kl_mean']:.4f}" if "kl_mean" in metrics else ""
        logger.info(
            f"step {step}/{settings.num_rollout} | reward {metrics['reward_mean']:.3f} "
            f"| length {metrics['completion_len_mean']:.1f} | entropy {metrics['entropy_mean']:.3f}{kl} "
            f"| grad {metrics['grad_norm']:.3g} | {metrics['step_time_s']:.1f} s | {_duration(left)} left"
        )
        self._announce(step, self.doctor.observe(metrics | {"step": step}))

    def evaluation(self, step: int, metrics: dict[str, float]) -> float | None:
        """Returns the mean reward over the held-out sets."""
        self.recorder.log_step(step, metrics)
        when = f"after {step} of {self._settings.num_rollout} steps" if step else "before training"
        for name in self._settings.eval_prompt_data:
            logger.info("Held-out set %s, %s: %s", name, when, evaluation.describe(name, metrics))
        self._announce(step, self.doctor.observe(metrics | {"step": step}))
        rewards = [value for name, value in metrics.items() if name.endswith(".reward_mean") and math.isfinite(value)]
        return sum(rewards) / len(rewards) if rewards else None

    def _announce(self, step: int, findings: list[Finding]) -> None:
        for finding in findings:
            logger.info("%s", finding.line())
            details = {
                name: getattr(finding, name) for name in ("signature_id", "severity", "first_step", "explanation")
            }
            self.recorder.log_event("finding", step, **details)
