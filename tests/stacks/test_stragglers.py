"""From a rank's or an engine's times to the doctor's finding."""

import numpy as np
import pytest

from benchmarks.stragglers import names_one_of, simulate
from relax.backends.stragglers import RankTime, Stragglers, covered, rank_lags
from relax.doctor import diagnose
from tests import forked
from tests.doctor.simulated import record
from tests.stacks.parts import Parts, has_reached, train_by_a_clock


def test_the_doctor_names_the_real_rank_that_the_others_wait_for(tiny_model, tmp_path):
    results, stragglers = forked.CONTEXT.SimpleQueue(), Stragglers(stages=1)
    with Parts() as parts:
        parts.ranks(3, train_by_a_clock, tiny_model, tmp_path / "go", results).watch(has_reached("wait_for_a_file", 2))
        (tmp_path / "go").touch()
        times = [taken for _, taken in sorted(results.get() for _ in range(3))]
    assert [(taken.seconds, taken.outside) for taken in times] == [(8, 0), (8, 8), (8, 0)]
    assert min(taken.tokens for taken in times) > 0

    rows = [{"step": step} | stragglers.metrics(times) for step in range(1, 20)]
    assert "STRAGGLER" in diagnose(record(tmp_path / "short", rows[:-1])).not_judged
    (finding,) = diagnose(record(tmp_path / "long", rows)).findings
    assert (finding.signature_id, finding.severity) == ("STRAGGLER", "warning")
    assert finding.explanation.startswith("Rank 1 is steadily slower than its peers: 100% of the training time")


@pytest.mark.parametrize(("role", "count"), [("rank", 2), ("rank", 64), ("engine", 2), ("engine", 8)])
def test_noise_and_unequal_work_are_not_blamed_but_half_the_speed_is(role, count):
    slow = range(count - 1, count)
    assert simulate(role, count, 0.15, slow, 1, seed=0) == []
    warnings = simulate(role, count, 0.15, slow, 2, seed=0)
    assert names_one_of(warnings, slow) and warnings[0].startswith(role.title())


def test_a_rank_is_compared_within_its_pipeline_stage_and_allowed_for_its_tokens():
    stages = [RankTime(10, outside) for outside in (2, 2, 2, 6, 6, 9)]
    assert rank_lags(stages, 2) == pytest.approx({0: 0, 1: 0, 2: 0, 3: -0.3, 4: -0.3, 5: 0.3})
    assert rank_lags(stages[:2], 2) == {}
    assert rank_lags([RankTime(10, 4, 100), RankTime(10, 8, 200)], 1)[1] == 0


def test_overlapping_waits_count_once():
    spans = np.sort(np.random.default_rng(0).integers(0, 1000, (5, 2))).tolist()
    assert covered(spans) == len({moment for start, end in spans for moment in range(start, end)})


def test_a_run_with_one_rank_and_one_engine_records_nothing():
    stragglers = Stragglers(stages=1)
    assert [stragglers.metrics([RankTime()]) for _ in range(3)] == [{}] * 3
