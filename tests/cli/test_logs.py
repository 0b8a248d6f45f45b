import gzip
import json
import subprocess
import sys

import pytest

from relax.cli.main import main
from relax.logs.files import read_log
from tests.logs.helpers import CORPUS, NOISE, OOM, by, steps, traceback

CASES = [json.loads(line) for line in (CORPUS / "cases.jsonl").read_text().splitlines()]


@pytest.fixture
def logs(tmp_path, capsys):
    def run(text, *flags):
        file = tmp_path / "job.log"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        assert main(["logs", str(file), *flags]) == 0
        return capsys.readouterr().out.splitlines()

    return run


def test_noise_goes_and_the_rest_stays(logs):
    samples = f"First rollout sample: ['{OOM}']\nRollout samples: x\nSample 1 {'word ' * 30}\n"
    assert logs(NOISE + samples + by("A pid=1", "Loading the model") + "Sample 2 is next") == [
        "(A pid=1) Loading the model",
        "Sample 2 is next",
    ]


@pytest.mark.parametrize("flags", [[], ["--errors"], ["--drop", "."]])
@pytest.mark.parametrize(
    "line",
    [
        NOISE.rstrip() + OOM,
        "Decode batch, #running-req: 4 failed with CUDA error: unknown",
        f"Sample 3 failed: {OOM}, and so on for a long time",
        f"ERROR could not print First rollout sample: {OOM}",
        "RuntimeError: bad Rollout samples: none",
        "Segmentation fault (core dumped)",
    ],
)
def test_an_error_is_never_noise(logs, line, flags):
    assert logs(NOISE + line + "\n", *flags) == [line]


@pytest.mark.parametrize("case", [case for case in CASES if case["root_line"]], ids=lambda case: case["file"])
def test_the_root_line_of_each_failure_is_shown(logs, case):
    for flags in ([], ["--errors"]):
        assert any(case["root_line"] in line for line in logs((CORPUS / case["file"]).read_bytes(), *flags))


def test_errors_are_whole_tracebacks_without_what_comes_between(logs):
    lines = by("A pid=1", traceback(OOM)).splitlines(keepends=True)
    shown = logs("".join(line + NOISE + by("B pid=2", "  fine") for line in lines), "--errors")
    assert shown == [f"(A pid=1) {line}" for line in traceback(OOM).splitlines()]


@pytest.mark.parametrize("name", ["01.log", "13.log", "25.log", "27.log", "52.log"])
def test_quotes_settings_and_metrics_are_not_errors(logs, name):
    assert logs((CORPUS / name).read_bytes(), "--errors") == []


def test_an_error_after_a_sample_with_no_end_is_shown(logs):
    assert logs(f"Response: hello\n{OOM}\n", "--errors") == [OOM]


def test_progress_and_the_users_patterns(logs):
    log = NOISE + steps(1) + "Timer a\nStep 2: add the two numbers\n"
    assert logs(log, "--progress") == steps(1).splitlines()
    assert logs(log, "--progress", "--grep", "Timer") == [steps(1).strip(), "Timer a"]
    assert logs(log, "--keep", "Decode", "--drop", "Timer|tep") == [NOISE.strip()]


def test_carriage_returns_colour_and_invalid_bytes(logs):
    bars = b"\x1b[36m(A pid=1)\x1b[0m \r 10%|#  | 1/10 [00:01]\rOSError: \xff\r 20%|## | 2/10 [00:02]"
    bars += b"\r100%|###| 10/10 [00:09]"
    assert logs(bars + b"\r\n") == ["(A pid=1) OSError: \ufffd", "(A pid=1) 100%|###| 10/10 [00:09]"]


def test_following_a_file_that_grows_and_is_replaced(tmp_path):
    file = tmp_path / "job.log"
    file.write_text("one\n")
    chunks = read_log(str(file), follow=True)
    assert next(chunks) == b"one\n"
    with file.open("a") as stream:
        stream.write("two\n")
    assert next(chunks) == b"two\n"
    file.rename(tmp_path / "old.log")
    file.write_text("three\n")
    assert next(chunks) + next(chunks) == b"\nthree\n"
    chunks.close()


def test_triage_of_gzip_on_standard_input():
    data = gzip.compress((CORPUS / "11.log").read_bytes())
    done = subprocess.run([sys.executable, "-m", "relax", "triage", "-", "--json"], input=data, capture_output=True)
    report = json.loads(done.stdout)
    assert list(report) == ["cause", "line", "line_number", "actor", "context", "advice", "retryable"]
    assert (done.returncode, report["cause"], report["line_number"]) == (1, "port_in_use", 11)


def test_a_healthy_log_exits_0(capsys):
    assert main(["triage", str(CORPUS / "01.log")]) == 0
    assert "none" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "words"), [("absent.log", "no log file"), ("a/b", "no log file"), (".", "directory")]
)
def test_a_bad_source(source, words, capsys):
    assert main(["triage", source]) == 2
    assert words in capsys.readouterr().err


def test_a_bad_pattern(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["logs", "-", "--grep", "("])
    assert "not a regular expression" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "relax", "logs", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"ray", "torch", "pydantic", "re2"}
