"""A solved task is told once, and what only looks like one is not."""

import json
import logging
import re
from pathlib import Path

import numpy as np
import pytest

from relax.cli.main import main
from relax.doctor import LiveDoctor, diagnose
from relax.doctor.report.page import render
from relax.record import Run
from tests.doctor.simulated import alarms, record, rows_of

RECORDINGS = Path(__file__).with_name("recordings")
ALARMING = re.compile("COLLAPSE|DEATH|DEGENERATE|Lower --lr")
CLIMB = [0.1, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]


def run_of(rewards, heldout=(), **columns):
    """Entropy and the rewards' spread vanish once the reward has climbed. `heldout` maps steps to scores."""
    count = len(rewards)
    fading = [1.0] * len(CLIMB) + [0.0] * (count - len(CLIMB))
    columns["eval.test.reward_mean"] = [dict(heldout).get(step) for step in range(1, count + 1)]
    return rows_of(reward_mean=rewards, entropy_mean=fading, reward_std=fading, **columns)


def followed(rows, settings=None):
    doctor = LiveDoctor(settings or {}, halt=True)
    return doctor, [finding.line() for row in rows for finding in doctor.observe(row)]


# The steps are read off the recordings: the first reward over 0.9.
@pytest.mark.parametrize(("seed", "step", "share"), [(1, 19, "37%"), (2, 11, "63%"), (1234, 12, "60%")])
def test_the_quick_start_reads_as_solved_everywhere(capsys, seed, step, share):
    run = Run.open(RECORDINGS / f"quickstart-seed-{seed}")
    texts = [render(run, samples=False)]
    for command in ("doctor", "show", "watch"):
        assert main([command, str(run.path)]) == 0
        texts.append(capsys.readouterr().out.partition("Last events")[0])
    assert all(f"The task was solved at step {step}" in text for text in texts)
    doctor, lines = followed(run.steps(), run.settings)
    texts.append("\n".join([*lines, doctor.summary()]))
    assert f"solved in {step} steps" in texts[-1] and doctor.halt is None
    for text in (text.partition('id="events"')[0] for text in texts):
        assert text.count("solved") == 1 and f"{share} of the run" in text and not ALARMING.search(text)
    assert main(["doctor", str(run.path), "--json"]) == 0 and json.loads(capsys.readouterr().out) == []


def test_the_learning_curves_come_first_and_only_once():
    page = render(Run.open(RECORDINGS / "quickstart-seed-1"))
    charts = re.findall(r'data-metric="(.*?)"', page)
    assert charts[:2] == ["reward_mean", "eval.held_out.reward_mean"] and len(charts) == len(set(charts))
    assert page.index("data-metric=") < page.index('id="findings"')


def test_a_long_run_is_told_while_it_can_still_be_stopped(caplog):
    with caplog.at_level(logging.INFO, "relax.doctor.live"):
        doctor, lines = followed(run_of(CLIMB + [1.0] * 60))
    (told,) = caplog.messages
    assert "solved in 10 steps" in told and "(25 of 35 steps)" in told and not re.search(r"step\s+\d", told)
    assert lines == [] and doctor.halt is None and "(59 of 69 steps)" in doctor.summary()


SOLVED = CLIMB + [1.0] * 31
TWO_SOURCES = {"reward_by_source.sums": SOLVED, "reward_by_source.proofs": [0.0] * 40}


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (run_of([0.1] * 9 + [0.3] * 31), "stopped exploring"),
        (run_of(CLIMB + [1.0] * 15 + [0.0] * 16), "stopped exploring"),
        (run_of(SOLVED, {1: 0.05, 20: 0.1}), "0.1 on test, is low"),
        (run_of([0.95 * reward for reward in SOLVED], **TWO_SOURCES), "the reward on proofs is 0"),
    ],
    ids=["at a low reward", "after a fall from the top", "a hacked reward", "one source of two"],
)
def test_a_real_collapse_is_reported_and_halts(tmp_path, rows, words):
    diagnosis = diagnose(record(tmp_path, rows, {}))
    assert diagnosis.solved is None and diagnosis.critical and "ENTROPY_COLLAPSE" in alarms(diagnosis.findings)
    assert any(words in finding.explanation for finding in diagnosis.findings)
    doctor, _ = followed(rows)
    assert doctor.halt and "solved" not in doctor.summary()


@pytest.mark.parametrize(
    "rows",
    [
        run_of(SOLVED, {1: 0.05}),
        run_of(SOLVED, {1: 0.05, 40: 0.1}, **{"eval.easy.reward_mean": [None] * 39 + [0.9]}),
        run_of([2 * reward for reward in SOLVED], {40: 0.9}, reward_max=[2.0] * 40),
    ],
    ids=["an evaluation from before", "one hard set of two", "a held-out set on another scale"],
)
def test_these_held_out_scores_do_not_contradict_it(tmp_path, rows):
    diagnosis = diagnose(record(tmp_path, rows, {}))
    assert (diagnosis.solved.step, diagnosis.findings) == (10, [])


@pytest.mark.parametrize(
    "rows",
    [
        rows_of(reward_mean=CLIMB + [0.82] * 20),
        rows_of(reward_mean=[5 * reward for reward in SOLVED]),
        rows_of(reward_mean=[150 * reward - 200 for reward in SOLVED], reward_min=[-5000] * 40, reward_max=[-5] * 40),
        rows_of(reward_mean=SOLVED, completion_len_mean=[100 * reward for reward in SOLVED]),
    ],
    ids=["short of the top", "no known top", "an outlier stretches the range", "a length hack"],
)
def test_a_high_reward_alone_is_not_called_solved(tmp_path, rows):
    assert diagnose(record(tmp_path, rows, {})).solved is None


@pytest.mark.parametrize(
    ("calls", "warned"),
    [(np.linspace(0.3, 1, 20), False), (np.linspace(1, 9, 20), True), (np.ones(20), True)],
    ids=["more responses call it", "ever more calls", "the text around the call grows"],
)
def test_taking_up_a_tool_is_not_a_length_hack(tmp_path, calls, warned):
    rise = np.linspace(0.3, 1, 20)
    rows = rows_of(reward_mean=rise, completion_len_mean=40 * rise, tool_calls_mean=calls)
    assert ("REWARD_HACK_LENGTH" in alarms(diagnose(record(tmp_path, rows)).findings)) == warned
