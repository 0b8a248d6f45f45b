import re
import tracemalloc

import pytest

from relax.doctor import diagnose
from relax.doctor.live import LiveDoctor
from relax.doctor.signatures import SIGNATURES
from relax.doctor.synth import synthesize
from relax.record import Run
from tests.doctor.simulated import rows_of

COLLAPSE = rows_of(entropy_mean=[1.0] * 20 + [0.01] * 20)


@pytest.mark.parametrize("fault", SIGNATURES)
def test_it_agrees_with_the_doctor_and_keeps_out_of_the_usual_greps(tmp_path, fault):
    synthesize(tmp_path, fault, steps=80)
    run = Run.open(tmp_path)
    doctor = LiveDoctor(run.settings)
    lines = [finding.line() for row in run.steps() for finding in doctor.observe(row)]
    assert [finding.line() for finding in doctor.findings] == [finding.line() for finding in diagnose(run).findings]
    assert any(fault in line for line in lines) and fault in doctor.summary()
    log = "\n".join([*lines, doctor.summary()])
    assert not re.search(r"step\s+[0-9]|iteration\s+[0-9]|error|traceback|exception|cuda|oom", log, re.IGNORECASE)


def test_a_finding_is_announced_once_and_again_when_it_worsens():
    doctor = LiveDoctor({})
    rows = rows_of(kl_mean=[0.01] * 10 + [0.6] * 10 + [5.0] * 10)
    assert [finding.severity for row in rows for finding in doctor.observe(row)] == ["warning", "critical"]


def test_halting_waits_for_confidence_and_is_off_unless_asked_for():
    halting, watching = LiveDoctor({"doctor_halt": True}), LiveDoctor({})
    found_at = halted_at = None
    for row in COLLAPSE:
        watching.observe(row)
        found_at = row["step"] if halting.observe(row) and not found_at else found_at
        halted_at = halted_at or (halting.halt and row["step"])
    assert 21 < found_at < halted_at <= 30
    assert halting.halt.first_step == halting.earliest_onset == watching.earliest_onset == 21
    assert watching.halt is None


def test_a_resumed_run_keeps_its_baseline_and_halts_only_on_new_steps():
    doctor = LiveDoctor({"doctor_halt": True})
    doctor.preload(COLLAPSE[:-1])
    assert (doctor.halt, doctor.earliest_onset) == (None, 21)
    doctor.observe(COLLAPSE[-1])
    assert doctor.halt.signature_id == "ENTROPY_COLLAPSE"


def test_a_step_that_comes_again_is_counted_once():
    doctor = LiveDoctor({})
    for _ in range(10):
        assert doctor.observe({"step": 1, "reward_std": 0.0}) == []
    assert "fewer than 6 steps" in doctor.summary()


def test_bad_rows_and_a_broken_detector_never_reach_the_loop(monkeypatch):
    doctor = LiveDoctor({})
    for row in (None, {"step": "x"}, {"step": 1, "kl_positional": 3, "loss": "a", "lr": None, 7: 1, "big": 10**400}):
        assert doctor.observe(row) == []
    assert [finding.signature_id for row in COLLAPSE for finding in doctor.observe(row)][:1] == ["ENTROPY_COLLAPSE"]
    monkeypatch.setattr("relax.doctor.live.examine", lambda history: 1 / 0)
    assert doctor.observe({"step": 41}) == []
    assert "ENTROPY_COLLAPSE" in doctor.summary()


def test_a_long_run_takes_no_more_memory_and_keeps_its_onset():
    doctor = LiveDoctor({})
    doctor.preload({"step": step, "entropy_mean": 1.0} for step in range(1, 5001))
    tracemalloc.start()
    for step in range(5001, 10_001):
        doctor.observe({"step": step, "entropy_mean": 0.01, "step_time_s": 0.01})
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 60_000  # The new values alone would take 160,000 bytes.
    assert abs(doctor.earliest_onset - 5001) <= 2


def test_a_warning_from_the_first_step_does_not_hide_a_later_onset():
    doctor = LiveDoctor({})
    doctor.preload(row | {"truncation_rate": 1.0} for row in COLLAPSE)
    assert [(f.severity, f.first_step) for f in doctor.findings] == [("critical", 21), ("warning", 1)]
    assert doctor.earliest_onset == 21
