import numpy as np
import pytest

from relax.doctor import diagnose
from relax.doctor.signatures import SIGNATURES
from relax.doctor.synth import synthesize
from relax.record import Recorder, Run
from tests.doctor.simulated import SMALL, alarms, alarms_of, grpo_rows, live_alarms, record, rows_of

NAN = float("nan")


@pytest.mark.parametrize("fault", SIGNATURES)
def test_each_fault_is_found_alone_and_near_its_onset(tmp_path, fault):
    synthesize(tmp_path, fault, steps=160, onset=0.6, seed=3)
    found = alarms(diagnose(Run.open(tmp_path)).findings)
    assert list(found) == [fault]
    assert abs(found[fault].first_step - 97) <= 10


def test_a_healthy_run_is_judged_in_full_and_found_sound(tmp_path):
    synthesize(tmp_path, steps=200)
    diagnosis = diagnose(Run.open(tmp_path))
    assert (diagnosis.findings, diagnosis.not_judged, diagnosis.notes) == ([], {}, [])


@pytest.mark.parametrize(
    "skill",
    [np.r_[np.linspace(-2, 7, 20), [7] * 20], np.zeros(40), np.linspace(-2.5, -1.5, 60), np.linspace(1.5, 3, 60)],
    ids=["solved", "flat", "hard", "easy"],
)
def test_a_small_noisy_batch_raises_no_alarm_at_any_step(skill):
    assert [live_alarms(grpo_rows(skill, seed)) for seed in range(8)] == [{}] * 8


def test_the_same_symptoms_are_left_out_when_solved_and_critical_when_collapsed(tmp_path):
    solved = grpo_rows(np.r_[np.linspace(-2, 9, 20), [9] * 20])
    collapsed = [
        row | {"reward_mean": 0.0, "reward_min": 0.0, "reward_max": 0.0} if row["step"] > 20 else row for row in solved
    ]
    symptoms = {"ENTROPY_COLLAPSE", "DEGENERATE_GROUPS", "ADV_COLLAPSE", "REWARD_STD_DEATH"}
    good, bad = diagnose(record(tmp_path / "solved", solved)), diagnose(record(tmp_path / "collapsed", collapsed))
    assert good.solved and good.findings == [] and not bad.solved
    assert {(f.signature_id, f.severity) for f in bad.findings} == {(name, "critical") for name in symptoms}


@pytest.mark.parametrize("reward", [0.0, 0.5, 1.0])
def test_a_constant_reward_is_not_a_solved_task(tmp_path, reward):
    rows = rows_of(reward_mean=[reward] * 6, reward_max=[reward] * 6, reward_std=[0.0] * 6)
    finding = alarms_of(tmp_path, rows)["REWARD_STD_DEATH"]
    assert (finding.severity, finding.first_step) == ("critical", 1)


def test_noise_does_not_solve_a_task(tmp_path):
    rows = rows_of(reward_mean=[0.0, 0.0, *[0.0, 1.0] * 15], entropy_mean=[2.0] * 4 + [0.01] * 28)
    assert "ENTROPY_COLLAPSE" in alarms_of(tmp_path, rows)


def test_being_stuck_on_partial_credit_is_not_a_solved_task(tmp_path):
    rows = rows_of(reward_mean=[0.1] * 10 + [0.5] * 30, reward_max=[0.5] * 40, reward_std=[0.2] * 10 + [0.0] * 30)
    assert list(alarms_of(tmp_path / "partial", rows)) == ["REWARD_STD_DEATH"]
    assert alarms_of(tmp_path / "full", rows, {"eval_pass_reward": 0.5}) == {}


def test_a_fault_that_passed_is_still_reported_one_level_lower(tmp_path):
    finding = alarms_of(tmp_path, rows_of(kl_mean=[0.01] * 30 + [3.0] * 30 + [0.01] * 30))["KL_BLOWUP"]
    assert (finding.severity, finding.first_step) == ("warning", 31)
    assert 60 <= finding.last_step <= 63
    assert "recovered" in finding.explanation


def test_a_collapse_in_the_last_steps_of_a_long_run_is_found(tmp_path):
    entropy = np.r_[np.random.default_rng(0).normal(1, 0.05, 5000), [0.01] * 40]
    assert abs(alarms_of(tmp_path, rows_of(entropy_mean=entropy))["ENTROPY_COLLAPSE"].first_step - 5001) <= 5


@pytest.mark.parametrize(
    ("dtype", "mean", "largest", "found"),
    [
        ("float32", 1e-6, 3e-5, False),
        ("float32", 0.01, 0.3, True),
        ("float32", 1e-4, 0.3, True),
        ("bfloat16", 0.01, 2.0, False),
        ("bfloat16", 0.2, 2.0, True),
        ("bfloat16", None, 0.3, False),
        ("bfloat16", None, 3.0, True),
    ],
)
def test_the_logprob_gap_allows_for_the_dtype(tmp_path, dtype, mean, largest, found):
    rows = rows_of(logprob_gap_mean=[mean] * 8, logprob_gap_max=[largest] * 8)
    assert ("LOGPROB_DRIFT" in alarms_of(tmp_path, rows, {"dtype": dtype})) == found


@pytest.mark.parametrize(
    ("bound", "staleness", "found"), [(4, 4, True), (4, 2, False), (1, 1, False), (0, 0, False), (0, 3, True)]
)
def test_staleness_is_judged_against_its_bound(tmp_path, bound, staleness, found):
    rows = rows_of(staleness_mean=[staleness] * 12)
    assert ("STALENESS_SATURATED" in alarms_of(tmp_path, rows, {"max_staleness": bound})) == found


@pytest.mark.parametrize(
    ("faults", "severity"),
    [([0.9] * 3, "critical"), ([0.0] * 20 + [0.2] * 10, "warning"), ([0, 0.03] + [0] * 20, "info")],
)
def test_grader_faults_are_always_surfaced(tmp_path, faults, severity):
    (finding,) = diagnose(record(tmp_path, rows_of(reward_fault_frac=faults))).findings
    assert (finding.signature_id, finding.severity) == ("GRADER_FAILING", severity)


def test_heldout_reward_must_fall_while_training_reward_rises(tmp_path):
    heldout = [None] * 40
    heldout[9::10] = [0.5, 0.6, 0.45, 0.3]
    rising = rows_of(reward_mean=np.linspace(0.2, 0.9, 40), **{"eval.a.reward_mean": heldout})
    assert alarms_of(tmp_path / "rising", rising)["HELDOUT_DIVERGENCE"].first_step == 21
    assert alarms_of(tmp_path / "flat", [row | {"reward_mean": 0.5} for row in rising]) == {}


def test_learning_the_answer_under_a_steady_format_is_not_gaming(tmp_path):
    rise, flat = np.linspace(0.1, 0.9, 40), [0.3] * 40
    for answer, form, expected in ((rise, flat, []), (rise, rise, []), (flat, rise, ["FORMAT_GAMING"])):
        rows = rows_of(**{"reward_component.math": answer, "reward_component.format": form})
        assert list(live_alarms(rows)) == expected


@pytest.mark.parametrize(
    "columns",
    [
        {"grad_norm": [1.0] * 5 + [NAN] * 5},
        {"loss": [1.0] * 5 + [float("inf")] * 5},
        {"nan_count": [0] * 5 + [3] * 5},
        {"grad_norm": [1.0] * 5 + [0.0] * 12, "adv_std": [1.0] * 17},
    ],
    ids=["NaN gradient", "infinite loss", "counted", "no gradient"],
)
def test_broken_gradients_are_critical(tmp_path, columns):
    finding = alarms_of(tmp_path, rows_of(**columns))["GRAD_PATHOLOGY"]
    assert (finding.severity, finding.first_step) == ("critical", 6)


def test_a_gradient_norm_that_is_logged_now_and_then_is_not_nan(tmp_path):
    assert alarms_of(tmp_path, rows_of(grad_norm=[1.0, None] * 10, reward_mean=[0.5] * 20), SMALL) == {}


def test_an_automatic_dtype_is_the_one_that_the_trainer_started_with(tmp_path):
    with Recorder(tmp_path, {"dtype": "auto"}) as recorder:
        recorder.log_event("trainer_started", dtype="float32")
        for step in range(1, 9):
            recorder.log_step(step, {"logprob_gap_mean": 0.01})
    assert list(alarms(diagnose(Run.open(tmp_path)).findings)) == ["LOGPROB_DRIFT"]


def test_a_model_that_starts_out_rambling_is_given_time(tmp_path):
    stuck = rows_of(truncation_rate=[0.85] * 20, reward_mean=[0.1] * 20)
    assert live_alarms(stuck[:12]) == {}
    assert list(live_alarms(stuck)) == ["TRUNCATION_STARVE"]
    assert live_alarms(rows_of(truncation_rate=[0.85] * 20, reward_mean=np.linspace(0.1, 0.4, 20))) == {}
