import json
import re
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from relax.cli.main import main
from relax.config.doctor import DoctorSettings
from relax.config.section import flag
from relax.config.settings import Settings
from relax.doctor import Thresholds, diagnose
from relax.doctor.diagnosis import examine
from relax.doctor.history import History
from relax.doctor.signatures import SIGNATURES
from relax.doctor.synth import synthesize
from relax.errors import UsageError
from relax.record import Run
from tests.doctor.simulated import alarms_of, record, rows_of

PAGE = (Path(__file__).parents[2] / "docs" / "doctor.md").read_text()


def test_remedies_name_settings_that_exist(capsys):
    with pytest.raises(SystemExit):
        main(["explain", "--help"])
    flags = {flag(name) for name in Settings.model_fields} | set(re.findall(r"--[a-z]+", capsys.readouterr().out))
    for name, signature in SIGNATURES.items():
        named = set(re.findall(r"--[a-z][a-z-]+", " ".join(signature.remedies)))
        assert named <= flags and (named or name == "STRAGGLER"), name  # No setting mends a slow device.


def test_the_page_explains_every_signature_and_threshold():
    assert [name for name in SIGNATURES if f"### {name}\n" not in PAGE] == []
    fields = Thresholds.model_fields.items()
    assert [name for name, field in fields if f"`{name}` ({field.default:g})" not in PAGE] == []


def test_findings_are_ranked_by_severity_and_then_by_onset(tmp_path):
    rows = rows_of(
        clip_fraction=[0.0] * 10 + [0.4] * 50, entropy_mean=[1.0] * 40 + [0.0] * 20, kl_mean=[0.0] * 25 + [5.0] * 35
    )
    assert list(alarms_of(tmp_path, rows)) == ["KL_BLOWUP", "ENTROPY_COLLAPSE", "CLIP_SATURATION"]


def test_thresholds_come_from_the_caller_and_then_from_the_run(tmp_path):
    run = record(tmp_path, rows_of(kl_mean=[0.7] * 10), {"doctor_thresholds": {"kl": 2, "of_a_later_version": 1}})
    assert diagnose(run).findings == []
    assert len(diagnose(run, {"kl": 0.1}).findings) == len(diagnose(run, Thresholds()).findings) == 1
    with pytest.raises(UsageError, match="Did you mean slowdown"):
        diagnose(run, {"slowdwn": 2})


def test_bad_thresholds_are_refused_with_the_other_settings():
    with pytest.raises(ValidationError, match="threshold truncation is 40"):
        DoctorSettings(doctor_thresholds={"truncation": 40})


def test_the_samples_shown_are_those_involved(tmp_path):
    synthesize(tmp_path, "TRUNCATION_STARVE", steps=100)
    finding = diagnose(Run.open(tmp_path)).findings[0]
    assert [sample["truncated"] and sample["step"] >= finding.first_step for sample in finding.samples] == [True] * 3


def test_a_three_step_run_says_what_could_not_be_judged(tmp_path):
    synthesize(tmp_path, steps=3)
    diagnosis = diagnose(Run.open(tmp_path))
    assert diagnosis.findings == []
    assert set(SIGNATURES) - set(diagnosis.not_judged) == {"GRADER_FAILING", "SOURCE_REGRESSION", "STRAGGLER"}
    assert diagnosis.judged == 1
    assert diagnosis.not_judged["KL_BLOWUP"] == "needs 6 finite values of kl_mean, and has 3"


def test_nans_and_missing_columns_leave_the_rest_judged(tmp_path):
    entropy = [1.0, float("nan")] * 10 + [0.01] * 20
    diagnosis = diagnose(record(tmp_path, rows_of(entropy_mean=entropy, kl_mean=[float("nan")] * 40)))
    assert [finding.signature_id for finding in diagnosis.findings] == ["ENTROPY_COLLAPSE"]
    assert "kl_mean" in diagnosis.not_judged["KL_BLOWUP"]
    assert "entropy_mean" in diagnosis.notes[0]


def test_a_torn_last_record_is_noted(tmp_path):
    synthesize(tmp_path, "KL_BLOWUP", steps=100)
    metrics = tmp_path / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-50])
    diagnosis = diagnose(Run.open(tmp_path))
    assert (diagnosis.findings[0].signature_id, diagnosis.findings[0].last_step) == ("KL_BLOWUP", 99)
    assert "torn" in diagnosis.notes[0]


@pytest.mark.filterwarnings("error")
def test_no_series_however_odd_breaks_a_detector(tmp_path):
    synthesize(tmp_path, steps=1)
    names = [
        *Run.open(tmp_path).columns(),
        *(f"kl_positional.{i}" for i in range(4)),
        *(f"reward_by_source.{i}" for i in range(2)),
        *("slowest_rank", "slowest_rank_lag", "slowest_engine", "slowest_engine_lag"),
    ]
    random = np.random.default_rng(0)
    odd = [0.0, 0.0, 1.0, -1.0, 1e-300, 1e30, 1e59, -1e59, 1e300, np.inf, np.nan, 0.5]
    shapes = [
        lambda n: random.choice(odd, n),
        lambda n: np.full(n, random.choice(odd)),
        lambda n: np.where(np.arange(n) < random.integers(n + 1), *random.choice(odd, 2)),
        lambda n: random.normal(size=n).cumsum(),
        lambda n: random.random(n) ** 4,
    ]
    seen = set()
    for _ in range(600):
        steps, columns = np.arange(random.choice([0, 1, 2, 4, 6, 7, 9, 20, 70])), {}
        for name in names:
            kept = random.random(len(steps)) < random.choice([0, 0.5, 1, 1, 1])
            columns[name] = steps[kept], shapes[random.integers(len(shapes))](kept.sum())
        settings = {name: random.choice([None, 0, 1, 4, "x"]) for name in ("max_staleness", "eval_pass_reward")}
        for finding in examine(History(columns, settings, Thresholds())).findings:
            seen.add(finding.signature_id)
            assert finding.first_step <= finding.last_step and 0 < finding.confidence < 1
            assert "null" not in json.dumps([(e["before"], e["after"]) for e in finding.to_json()["evidence"]])
    assert seen == set(SIGNATURES)
