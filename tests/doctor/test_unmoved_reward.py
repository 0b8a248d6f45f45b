"""A run that learns nothing, and matches no signature."""

from pathlib import Path

import numpy as np
import pytest

from relax.cli.main import main
from relax.doctor import LiveDoctor, diagnose
from relax.doctor.report.page import render
from relax.record import Run
from tests.doctor.simulated import SMALL, grpo_rows, record, rows_of


def closing_line(rows):
    doctor = LiveDoctor(SMALL)
    doctor.preload(rows)
    return doctor.summary()


def test_the_doctor_the_report_and_the_closing_line_give_the_figures(tmp_path, capsys):
    rows = rows_of(reward_mean=[0.2, 0.4] * 10 + [0.22, 0.42] * 10)
    figures = "0.3 over the first 10 steps, and 0.32 over the last 10."
    page = render(record(tmp_path, rows))
    assert figures in page and "the reward has not risen" in page
    assert closing_line(rows).startswith("Doctor: no warning.") and figures in closing_line(rows)
    assert main(["doctor", str(tmp_path)]) == 0 and figures in capsys.readouterr().out


@pytest.mark.parametrize(
    "rewards",
    [[0.3] * 15, np.linspace(0.30, 0.35, 100).tolist(), [0.0, 0.5] + [1.0, 0.9] * 100],
    ids=["too short", "slow and steady", "solved at once"],
)
def test_other_runs_are_left_alone(rewards):
    assert closing_line(rows_of(reward_mean=rewards)).lower().endswith(" nothing looks wrong.")


@pytest.mark.parametrize("steps", [30, 100])
def test_a_small_batch_s_noise_neither_passes_for_learning_nor_hides_it(steps):
    def told(skill):
        return sum("has not risen" in closing_line(grpo_rows(skill, seed)) for seed in range(20))

    assert told(np.zeros(steps)) >= 16 and told(np.linspace(-2, 1, steps)) == 0


def test_a_long_run_is_given_the_same_figures_live_and_afterwards(tmp_path):
    rows = rows_of(reward_mean=(np.linspace(0.5, 0.45, 1500) + np.resize([0.1, -0.1], 1500)).tolist())
    assert closing_line(rows).endswith(diagnose(record(tmp_path, rows)).unmoved_reward)


@pytest.mark.parametrize(("name", "unmoved"), [("tiny-zero-lr", True), ("tiny-healthy", False)])
def test_real_training_with_and_without_a_learning_rate(name, unmoved):
    run = Run.open(Path(__file__).with_name("recordings") / name)
    assert bool(diagnose(run).unmoved_reward) == unmoved
