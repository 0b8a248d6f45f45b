"""`relax validate` on a real cluster, and triage of faults provoked in real training jobs."""

import json
import os
import signal
import socket

import pytest

from relax.record import Run
from tests.jobs.hosts import CPU_SCRIPT, SMALL, announced, until

pytestmark = pytest.mark.cluster

GOOD_REWARD = "def reward(args, sample, **kwargs):\n    return len(sample.response)\n"
RAISING_REWARD = "def reward(args, sample, **kwargs):\n    return sample.metadata['difficulty']\n"


def validate(host, *arguments, status, **variables):
    done = host.run("relax", "validate", *arguments, status=status, **variables)
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


def running(host):
    return [job for job in json.loads(host.run("relax", "status", "--json").stdout)["jobs"] if not job["finished"]]


def test_faults_are_named_and_mended_by_the_fix_until_the_job_trains(laptop, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        reward = laptop.script("reward.py", "import a_package_that_is_not_installed\n" + GOOD_REWARD)
        serving = f"import socket\nsandbox = socket.create_server({taken.getsockname()})\n"
        laptop.script("after-import_error.py", serving + GOOD_REWARD)
        laptop.script("after-port_in_use.py", RAISING_REWARD)
        laptop.script("after-user_code_error.py", GOOD_REWARD)
        fix = """cp "after-$(python3 -c 'import json; print(json.loads(input())["cause"])').py" reward.py"""
        arguments = [*SMALL, "--hf-checkpoint", tiny_model, "--custom-rm-path", f"{reward}:reward", "--in-process"]
        reports, _ = validate(
            laptop, CPU_SCRIPT, "--fix", fix, "--attempts", 5, "--", *arguments, status=0, NUM_ROLLOUT=10_000
        )
    # A taken port may come free by itself, so it gets one plain retry first.
    causes = ["import_error", "port_in_use", "port_in_use", "user_code_error", "none"]
    assert [report["cause"] for report in reports] == causes
    assert "difficulty" in reports[3]["line"]
    assert reports[-1]["ok"] and reports[-1]["step"] >= 2
    assert laptop.run("relax", "status", reports[-1]["job_id"]).stdout.split()[1] == "STOPPED"
    assert running(laptop) == []
    assert Run.open(max((laptop.cwd / "runs").iterdir())).status == "interrupted"


def test_triage_names_a_trainer_that_hangs_and_is_then_killed(laptop, tiny_model, tmp_path):
    def cause():
        return json.loads(laptop.run("relax", "triage", job_id, "--json", "--stall-after", 3, status=1).stdout)["cause"]

    arguments = [*SMALL, "--hf-checkpoint", tiny_model, "--run-dir", tmp_path / "run", "--max-restarts", "0"]
    job_id, log = announced(laptop.run("bash", CPU_SCRIPT, *arguments, RAY_NO_WAIT=1, NUM_ROLLOUT=10_000).stdout)
    until(lambda: "step 1" in log.read_text() or "failed" in log.read_text(), 300)
    events = (tmp_path / "run" / "events.jsonl").read_text().splitlines()
    (trainer,) = next(json.loads(line) for line in events if "trainer_started" in line)["pids"]
    os.kill(trainer, signal.SIGSTOP)
    try:
        assert cause() == "stalled"
        found = json.loads(laptop.run("relax", "stacks", job_id, "--seconds", 1, "--json", status=1).stdout)
        assert [(culprit["name"], culprit["pid"]) for culprit in found["culprits"]] == [("rank 0", trainer)]
        assert {"the controller", "engine 0"} < {process["name"] for process in found["processes"]}
        assert [job["id"] for job in running(laptop)] == [job_id]
    finally:
        os.kill(trainer, signal.SIGKILL)
    until(lambda: f"Job '{job_id}' failed" in log.read_text())
    assert cause() == "native_crash"
    assert "has ended" in laptop.run("relax", "stacks", job_id, status=2).stderr


def test_it_gives_up_after_three_failures_with_a_report_of_each(laptop):
    script = laptop.script("run-broken.sh", "relax submit -- python3 -c 'import not_installed'")
    reports, messages = validate(laptop, script, "--fix", "cat >> given", status=1)
    assert [(report["attempt"], report["cause"]) for report in reports] == [(n, "import_error") for n in (1, 2, 3)]
    assert len({report["job_id"] for report in reports}) == 3
    assert [json.loads(line) for line in (laptop.cwd / "given").read_text().splitlines()] == reports[:2]
    assert "gave up after 3 failed attempts" in messages


def test_a_silent_job_is_called_stalled_and_stopped(laptop):
    script = laptop.script("run-hung.sh", "relax submit -- sh -c 'printf \"step %d loss 0.5\\n\" 1; sleep 600'")
    (report,), _ = validate(laptop, script, "--stall-after", 8, "--attempts", 1, status=1)
    assert report["cause"] == "stalled"
    assert running(laptop) == []


def test_a_script_that_submits_nothing_is_not_run_again(laptop):
    (report,), messages = validate(laptop, laptop.script("run-typo.sh", "rleax submit"), status=1)
    assert report["job_id"] is None and "rleax: command not found" in report["line"]
    assert "no --fix command was given" in messages
