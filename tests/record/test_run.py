import json
import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relax.errors import UsageError
from relax.record import Recorder, Run

# Written by rlprobe 0.1.0's own RunWriter.
RLPROBE_RUN = Path(__file__).parent / "rlprobe_run"


@pytest.fixture
def ours(tmp_path):
    with Recorder(tmp_path, {"lr": 0.1}) as recorder:
        for step in (1, 2, 3):
            recorder.log_step(step, {"reward_mean": step / 4, "kl_positional": [0.5] * step})
            recorder.log_samples(step, [{"response": f"r{step}"}])
        recorder.log_step(2, {"eval": 1, "grad_norm": math.inf, "phase": "warm-up"})
    return tmp_path


@pytest.fixture
def theirs(tmp_path):
    return shutil.copytree(RLPROBE_RUN, tmp_path / "theirs")


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def test_columns_have_nan_where_a_step_lacks_the_metric(ours):
    run, nan = Run.open(ours), math.nan
    columns = run.columns()
    assert set(columns) == {"step", "timestamp", "reward_mean", "eval", "grad_norm"}
    np.testing.assert_equal(columns["eval"], [nan, 1, nan])
    np.testing.assert_equal(columns["grad_norm"], [nan, math.inf, nan])
    np.testing.assert_equal(run.vectors()["kl_positional"], [[0.5, nan, nan], [0.5, 0.5, nan], [0.5, 0.5, 0.5]])
    assert [sample["response"] for sample in run.samples(range(2, 9))] == ["r2", "r3"]


LINES = st.one_of(
    st.fixed_dictionaries(
        {"step": st.integers(0, 5)},
        optional={"a": st.none() | st.floats() | st.integers(-9, 9), "b": st.floats() | st.sampled_from(["text", [1]])},
    ),
    st.fixed_dictionaries({"_resume_step": st.integers(0, 5)}),
).map(json.dumps)
DAMAGE = st.sampled_from(
    ["", "null", "[]", "7", "{}", '{"step":-1}', '{"step":1.5}', '{"step":', '{"step":9}{"step":8}']
)


@settings(max_examples=200)
@given(st.lists(st.one_of(LINES, LINES, LINES, DAMAGE), max_size=8), st.sampled_from(["", "\n"]))
def test_columns_and_rows_agree_on_any_journal(lines, ending):
    """They come from two parsers."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.json").write_text('{"format": "relax-run", "version": 1}')
        Path(folder, "metrics.jsonl").write_text("\n".join(lines) + ending)
        by_column, by_row = Run.open(folder), Run.open(folder)
        columns, rows = by_column.columns(), by_row.steps()
        for name in ("step", "a", "b"):
            expected = [row[name] if isinstance(row.get(name), int | float) else math.nan for row in rows]
            np.testing.assert_equal(columns.get(name, [math.nan] * len(rows)), expected)
        assert by_column.problems == by_row.problems


def test_damage_costs_only_the_damaged_lines_and_is_named(ours):
    edit(ours / "metrics.jsonl", lambda data: data.replace(b'{"step":1,', b"\0\0\xff")[:-9])
    edit(ours / "samples.jsonl", lambda data: data.replace(b'"r2"', b'"r2')[:-5])
    (ours / "run.json").write_text("{")
    run = Run.open(ours)
    assert run.columns()["reward_mean"].tolist() == [0.5, 0.75]
    assert [sample["response"] for sample in run.samples()] == ["r1"]
    assert (run.status, run.settings) == ("unknown", {})
    assert sorted(run.problems) == [
        "metrics.jsonl: line 1 is damaged and left out",
        "metrics.jsonl: the last record is torn and left out",
        "run.json is missing or damaged, so the settings and the status are unknown",
        "samples.jsonl: line 2 is damaged and left out",
        "samples.jsonl: the last record is torn and left out",
    ]


def test_a_newer_format_is_refused_by_readers_and_writers(ours):
    edit(ours / "run.json", lambda data: data.replace(b'"version": 1', b'"version": 2'))
    for use in (Run.open, lambda path: Recorder(path, resume_step=0)):
        with pytest.raises(UsageError, match=r"format version 2.*up to version 1"):
            use(ours)


def test_what_is_no_run_is_named(ours):
    with pytest.raises(UsageError, match="no such directory"):
        Run.open(ours / "nowhere")
    Recorder(ours / "runs" / "first").close()
    with pytest.raises(UsageError, match=r"It holds runs, such as .*runs/first"):
        Run.open(ours / "runs")


def test_tail_gives_each_line_once_and_tells_of_a_resume(tmp_path):
    def poll():
        recorder.flush()
        update = tail.poll()
        return [{k: v for k, v in row.items() if k != "timestamp"} for row in update.rows], update.resume_step

    with Recorder(tmp_path) as recorder:
        run = Run.open(tmp_path)
        tail = run.tail()
        assert poll() == ([], None)
        recorder.log_step(1, {"a": 1})
        recorder.log_step(2, {"a": 2})
        assert poll() == ([{"step": 1, "a": 1}, {"step": 2, "a": 2}], None)
        assert len(run.columns()["step"]) == 2
        recorder.log_step(2, {"eval": 5})
        assert poll() == ([{"step": 2, "eval": 5}], None)
        recorder.log_step(3, {"a": 3})
    assert len(run.steps()) == 2, "rows must match the columns read earlier"
    with Recorder(tmp_path, resume_step=1) as recorder:
        recorder.log_step(2, {"a": 20})
        assert poll() == ([{"step": 2, "a": 20}], 1)
    for piece, expected in (('{"step":3,', []), ('"a":30}\n', [{"step": 3, "a": 30}])):
        with (tmp_path / "metrics.jsonl").open("a") as file:
            file.write(piece)
        assert poll() == (expected, None)


def test_rlprobe_recordings_come_in_our_names(theirs):
    run = Run.open(theirs)
    assert run.settings == {"algorithm": "grpo", "model_name": "toy", "learning_rate": 1e-6, "hub_token": "[hidden]"}
    assert run.steps()[0] == {"step": 0, "timestamp": 100, "reward_mean": 0, "nan_count": 0}
    np.testing.assert_equal(run.columns()["reward_component.format"], [math.nan, math.nan, 1])
    np.testing.assert_equal(run.vectors()["kl_positional"][1:], [[0.1, 0.2], [0.1, 0.4]])
    [sample] = run.samples(2)
    assert {"prompt": "2+2?", "response": "4", "reward": 1, "group": "g", "kept": "best"}.items() <= sample.items()
    assert sample["reward_components"] == {"format": 1} and run.sampled_steps() == [1, 2]
    assert run.events() == [{"timestamp": 101, "kind": "checkpoint", "step": 1, "path": "ckpt-1"}]
    assert (run.status, run.problems, run.created) == ("finished", [], 1767323045)


def test_an_unfinished_rlprobe_recording_is_read_in_part(theirs):
    (theirs / "steps").mkdir()
    part = (theirs / "steps.parquet").rename(theirs / "steps/part-00000.parquet")
    (theirs / "steps/part-00001.parquet").write_bytes(part.read_bytes()[:100])
    run = Run.open(theirs)
    assert (run.columns()["reward_mean"].tolist(), run.status) == ([0, 0.25, 0.5], "unknown")
    assert run.problems == ["steps/part-00001.parquet is damaged and left out"]
    tail = run.tail()
    assert [len(tail.poll().rows) for _ in range(2)] == [3, 0]


def test_a_newer_rlprobe_format_is_refused(theirs):
    edit(theirs / "manifest.json", lambda data: data.replace(b'"schema_version": 1', b'"schema_version": 2'))
    with pytest.raises(UsageError, match="rlprobe's format version 2"):
        Run.open(theirs)
