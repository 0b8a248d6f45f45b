"""Recordings of real training, copied by benchmarks/doctor_faults.py."""

from pathlib import Path

import pytest

from benchmarks.doctor_faults import CASES
from relax.doctor import diagnose
from relax.record import Run
from tests.doctor.simulated import alarms, live_alarms

RECORDINGS = Path(__file__).with_name("recordings")
FAULTS = {name: expected for name, (expected, _) in CASES.items() if expected}


@pytest.mark.parametrize("name", FAULTS)
def test_a_provoked_fault_is_named_during_the_run_and_afterwards(name):
    run = Run.open(RECORDINGS / name)
    assert FAULTS[name] in live_alarms(run.steps(), run.settings)
    assert FAULTS[name] in alarms(diagnose(run).findings)


@pytest.mark.parametrize("name", sorted(path.name for path in RECORDINGS.iterdir() if path.name not in FAULTS))
def test_a_healthy_run_gives_no_warning_at_any_step(name):
    run = Run.open(RECORDINGS / name)
    assert live_alarms(run.steps(), run.settings) == alarms(diagnose(run).findings) == {}


def test_far_too_high_a_learning_rate_is_ranked_above_all_that_follows_from_it():
    findings = diagnose(Run.open(RECORDINGS / "tiny-high-lr")).findings
    assert len(findings) > 1 and "learning rate is too high" in findings[0].explanation
