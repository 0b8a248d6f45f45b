import contextlib
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from relax.errors import UsageError
from relax.jobs.processes import wait_until_gone
from relax.preflight import script
from relax.preflight.script import read_script

SUBMIT = "ray job submit --no-wait -- python3 -m relax.entrypoints.train"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, *words):
        Path("job.sh").write_bytes(text.encode())
        return read_script(Path("job.sh"), words)

    return read


@pytest.mark.parametrize(
    "start",
    [
        SUBMIT,
        f"exec nohup {SUBMIT}",
        "relax submit --name a -- python -u -m relax.entrypoints.train",
        "python3 -m relax.entrypoints.train",
        "relax train",
    ],
)
def test_every_way_to_start_a_job_is_captured_word_for_word(read, start):
    assert read(f"{start} --system-prompt 'a \"b\" $c' --seed $1", "7").arguments == [
        *("--system-prompt", 'a "b" $c'),
        *("--seed", "7"),
        *["--slime-defaults"] * ("relax.entrypoints.train" in start),
    ]


def test_the_folder_that_the_script_moved_to_is_noted(read, tmp_path):
    (tmp_path / "sub").mkdir()
    assert read(f"cd sub\n{SUBMIT} --seed 1").folder == tmp_path / "sub"


def test_a_script_neither_ends_processes_nor_loses_files(read):
    Path("live.log").write_text("step 1")
    Path("checkpoint").write_text("weights")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as ours:
        read(f"kill -9 {ours.pid}\necho {ours.pid} | xargs kill -9\nrm checkpoint\n{SUBMIT} | tee live.log")
        assert ours.poll() is None
        ours.communicate(b"\n")
    assert Path("live.log").read_text() == "step 1" and Path("checkpoint").exists()


@pytest.mark.parametrize(
    "command",
    [
        "pip install a-package",
        "python3 -m pip install a-package",
        "hf download a/model --local-dir model",
        "wget http://127.0.0.1:1/data",
        "git clone http://127.0.0.1:1/repository",
        "python tools/convert_to_torch_dist.py",
        "echo a-package | xargs pip3 install",
        "PATH=$PWD/real:$PATH; apt-get install -y a-package",
    ],
)
def test_a_script_downloads_and_installs_nothing(read, command, monkeypatch, tmp_path):
    (tmp_path / "real").mkdir()
    for name in ("pip", "pip3", "python", "python3", "hf", "wget", "git", "apt-get"):
        (tmp_path / "real" / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
        (tmp_path / "real" / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path / "real"), prepend=":")
    assert read(f"set -e\n{command}\n{SUBMIT} --seed 1").arguments[:2] == ["--seed", "1"]
    assert not (tmp_path / "ran").exists()


def test_a_program_may_compute_a_flag(read):
    assert read(f"{SUBMIT} --seed $(python3 -c 'print(6 * 7)')").arguments[:2] == ["--seed", "42"]


def test_a_script_that_hangs_is_ended_with_what_it_started(read, monkeypatch):
    monkeypatch.setattr(script, "SECONDS", 1)
    with pytest.raises(UsageError, match="ran for 1 s without submitting"):
        read("tail -f /dev/null &\necho $! > child\nwait")
    with contextlib.suppress(psutil.NoSuchProcess):
        assert not wait_until_gone([psutil.Process(int(Path("child").read_text()))], 5)


def test_a_failing_script_gives_its_last_lines_but_not_its_trace(read):
    with pytest.raises(UsageError, match=r"(?s)status 1 without submitting.*CORPUS: unbound variable") as error:
        read("set -eux\nKEY=hunter2\necho $CORPUS")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ray job submit -- python3 fit.py --lr 1", "submits `python3 fit.py`, which is not a trainer that Relax"),
        (f"{SUBMIT} --seed 1\n  --lr 1", "job.sh, line 2: bash runs --lr as a command"),
        ("", "status 0 without submitting"),
        (f"set -e\r\n{SUBMIT}\r\n", "Windows line endings"),
    ],
)
def test_a_script_that_starts_no_job_of_ours_is_refused(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)
