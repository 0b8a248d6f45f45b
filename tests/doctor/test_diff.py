import numpy as np
import pytest

from relax.doctor.diff import compare
from relax.record import Recorder, Run


def learning(steps, seed):
    noise = np.random.default_rng(seed).normal(size=(3, steps))
    done = np.linspace(0, 1, steps)
    return {
        "reward_mean": 0.8 - 0.6 * np.exp(-4 * done) + 0.04 * noise[0],
        "entropy_mean": 2 - done + 0.05 * noise[1],
        "grad_norm": np.exp(0.3 * noise[2]),
        "lr": np.full(steps, 1e-8),
        "nan_count": np.zeros(steps),
        "step_time_s": np.full(steps, 5.0),
    }


@pytest.fixture
def record(tmp_path):
    def record(curves, settings=None):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        with Recorder(folder, settings) as recorder:
            for step, values in enumerate(zip(*curves.values(), strict=True), 1):
                recorder.log_step(step, dict(zip(curves, values, strict=True)))
        return Run.open(folder)

    return record


@pytest.mark.parametrize("steps", [30, 300, 4100])
def test_another_seed_is_no_parting(record, steps):
    comparison = compare(record(learning(steps, 0)), record(learning(steps, 1)))
    assert (comparison.partings, comparison.first_difference) == ([], 1)


@pytest.mark.parametrize("steps", [60, 300, 4100])
@pytest.mark.parametrize("shape", [np.ones_like, lambda done: done], ids=["jump", "ramp"])
def test_the_onset_of_a_gap_is_found(record, steps, shape):
    curves, onset = learning(steps, 1), int(0.6 * steps)
    curves["entropy_mean"][onset:] -= shape(np.linspace(0, 1, steps - onset))
    comparison = compare(record(learning(steps, 0)), record(curves))
    [parting] = comparison.partings
    assert (parting.metric, parting.rejoined) == ("entropy_mean", False) and parting.b < parting.a - 0.7
    assert comparison.parted_at == pytest.approx(onset + 1, abs=0.05 * steps)


def test_runs_on_one_seed_part_at_the_exact_step_and_a_slower_host_does_not_hide_it(record):
    curves = learning(100, 0)
    curves["lr"][40:60] *= 2
    curves["nan_count"][70] = 1
    curves["step_time_s"] *= 3
    comparison = compare(record(learning(100, 0)), record(curves))
    found = [(parting.metric, parting.step, parting.rejoined) for parting in comparison.partings]
    assert found == [("step_time_s", 1, False), ("lr", 41, True), ("nan_count", 71, False)]
    assert comparison.first_difference == comparison.parted_at == 41


def test_a_faint_gap_that_lasts_is_a_parting(record):
    faults = np.random.default_rng(0).binomial(32, 0.1, 60) / 32
    comparison = compare(record({"reward_fault_frac": np.zeros(60)}), record({"reward_fault_frac": faults}))
    assert comparison.parted_at <= 3


def test_short_runs_say_what_could_not_be_compared(record):
    a = record({"loss": [1, 2, 3], "kl_mean": [0, 0, 0]}, {"lr": 1, "run_dir": "a", "engine": {"x": 1}, "seed": 1})
    b = record({"loss": [1, np.nan, np.inf, 4]}, {"lr": 2, "run_dir": "b", "engine": {"x": 1, "y": 2}, "seed": 1})
    comparison = compare(a, b)
    assert comparison.settings == {"engine.y": ("(not set)", 2), "lr": (1, 2)}
    assert comparison.not_compared == {"loss": "fewer than 6 values in common", "kl_mean": "only in the first run"}
    assert (comparison.common_steps, comparison.first_difference, comparison.parted_at) == (3, 3, None)
