"""Tiny runs with a bad step, and the users' code that makes one."""

import os

import numpy as np
import torch

import relax
from tests.explain import gap_runs
from tests.runs import write_rows

SAMPLES, POISONED = 64, 37
HERE = "tests.explain.step_runs"


def train(folder, model, steps=1, **options):
    """Each step has 64 samples. Returns the run's directory."""
    shape = {"rollout_batch_size": 4, "n_samples_per_prompt": 16, "rollout_max_response_len": 6}
    return gap_runs.train(folder, model, steps, **shape | options)


def train_on(folder, model, rows, steps=1, **options):
    """For an algorithm that learns from the rows themselves."""
    data, shape = (
        write_rows(folder / "rows.jsonl", rows),
        {"rollout_batch_size": len(rows) // steps, "num_rollout": steps},
    )
    return relax.train(hf_checkpoint=model, prompt_data=data, run_dir=str(folder / "run"), **shape | options).path


def _advantages(batch, changes):
    """Of either sign, and never 0. `changes` has the advantage of the second token of some samples."""
    values = [np.full(len(t.targets), t.sample % 2 - 0.5, np.float32) for t in batch]
    for t, each in zip(batch, values, strict=True):
        each[min(1, len(each) - 1)] = changes.get(t.sample, each[0])
    return values


def one_nan(batch):
    return _advantages(batch, {POISONED: np.nan})


def one_marked(batch):
    return _advantages(batch, {POISONED: 2.0})


def nan_at_the_ends_and_between(batch):
    return _advantages(batch, dict.fromkeys([0, POISONED, SAMPLES - 1], np.nan))


def nan_in_step_2(batch):
    return _advantages(batch, {SAMPLES + POISONED: np.nan})


def nan_in_the_last_sample(batch):
    return _advantages(batch, {batch[-1].sample: np.nan})


def huge_from_step_5(batch):
    """In a step's last sample. The spike of step 6 is the highest, and that of step 8 the lowest."""
    step = batch[0].sample // len(batch) + 1
    return _advantages(batch, {batch[-1].sample: {5: 1e4, 6: 1e6, 7: 1e5, 8: 1e3}.get(step, 0.5)})


def root_at_zero(log_probs, advantages):
    """Its value is finite everywhere. Its gradient is not, where the advantage is 2."""
    return -advantages * log_probs + ((advantages - 2) * log_probs).abs().sqrt()


def mended(log_probs, advantages):
    return -advantages * log_probs


async def with_a_huge_log_prob(args, sample, sampling_params):
    sample = await gap_runs.three_turns(sample)
    if sample.index == 3:
        sample.rollout_log_probs[0] = -1e30
    return sample


def raises(log_probs):
    return log_probs.no_such_method()


def nan_while_asked(log_probs):
    return log_probs * float(os.environ.get("FACTOR", "1"))


def root_of_a_negative(difference):
    return (difference - 1).sqrt()


def nan_on_a_long_answer(log_probs, sequence):
    return log_probs * torch.where(sequence.bincount()[sequence] > 20, torch.nan, 1)
