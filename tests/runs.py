"""Checked plans and whole runs of tiny models, in the tests' own process."""

import json
import tempfile
from unittest import mock

import relax
from relax.config.settings import Settings
from relax.preflight.checks import preflight
from relax.training.loop import Loop

DEFAULTS = {"rollout_max_response_len": 6, "rm_type": "format"}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def plan_of(**options):
    return preflight(Settings(**DEFAULTS | options), elsewhere=True)


class Trained:
    """Calls `relax.train`, and keeps what a recording leaves out: each step's whole batch, and the trainer."""

    def __init__(self, reward=None, **options):
        spy = mock.patch.object(Loop, "_complete", autospec=True, side_effect=Loop._complete)
        with tempfile.TemporaryDirectory() as folder, spy as completed:
            run = relax.train(reward=reward, **DEFAULTS | {"run_dir": folder} | options)
            self.steps = [row for row in run.steps() if row["step"]]
        loop = completed.call_args.args[0]
        self.plan, self.settings, self.learner = loop.plan, loop.plan.settings, loop.runtime.trainers.learner
        self.batches = [call.args[2] for call in completed.call_args_list]

    def ends(self, metric, count=3):
        """Its mean over the first steps that have it, and over the last."""
        values = [row[metric] for row in self.steps if metric in row]
        return sum(values[:count]) / count, sum(values[-count:]) / count

    @property
    def samples(self):
        return [sample for batch in self.batches if batch.rollout for group in batch.rollout.groups for sample in group]
