"""One run is stopped in every way, one after the other, with secrets planted in it."""

import contextlib
import json
import os
import shutil
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from relax.checkpoint.store import CheckpointStore
from relax.record import Run
from tests.forked import relax
from tests.runtime.jobs import REWARDS, Job

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1500)]

STEPS = 9
SYSTEM_PROMPT = 'Reply as {"key": "your answer"}, password: none'
VARIABLES = {
    "PGPASSWORD": "hunter2",
    "DB_PASS": "swordfish",
    "MY_API_KEY": "mk-31415926",
    "DATABASE_URL": "postgres://me:tiger-77@db/main?sslkey=27182818abc",
}
SECRETS = ["hunter2", "swordfish", "mk-31415926", "tiger-77", "27182818abc", "judge-pw-1", "q-16180339", "ak-14142135"]
STATUSES = {"ctrl-c": 130, "sighup": 129, "reward": 1, "judge": 1, "solved": 1}
ON_RAY = ("ctrl-c", "reward")
"""The run changes its runtime between the stops."""


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if not self.server.is_dead():
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "Verdict: Yes"}}]}).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size, is_dead = 64, staticmethod(lambda: False)


@pytest.fixture(scope="module")
def judge():
    with Server(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@contextlib.contextmanager
def job_in(folder, model, judge, *more):
    flags = f"--num-rollout {STEPS} --global-batch-size 8 --lr-decay-style cosine --genrm-model-path judge"
    flags += " --dynamic-sampling-filter-path nonzero_std --max-filtered-groups 8 --rm-max-fault-share 0"
    with Job(model, folder, flags) as job:
        reward = shutil.copy(REWARDS, folder)
        place = job.arguments.index("--custom-rm-path")
        job.arguments[place : place + 2] = ["--rm-weights", json.dumps({f"{reward}:breakable": 1, "genrm": 0.5})]
        job.arguments += ["--genrm-url", f"http://me:judge-pw-1@127.0.0.1:{judge.server_port}/v1?key=q-16180339"]
        job.arguments += ["--algorithm-args", '{"api_key": "ak-14142135"}', "--system-prompt", SYSTEM_PROMPT, *more]
        yield job


@pytest.fixture(scope="module")
def unbroken(tiny_model, judge, tmp_path_factory):
    timer = ("--save-minutes", "0.0001", "--keep-checkpoints", "99")
    with job_in(tmp_path_factory.mktemp("unbroken"), tiny_model, judge, *timer) as job:
        return job.start("--in-process", env=os.environ | {"no_proxy": "127.0.0.1"}).finish()


@pytest.fixture(scope="module")
def stopped(tiny_model, judge, tmp_path_factory):
    environment = os.environ | VARIABLES | {"no_proxy": "127.0.0.1"}
    with job_in(tmp_path_factory.mktemp("stopped"), tiny_model, judge) as job:
        job.ends, fault = {}, job.folder / "fault"
        for way in STATUSES:
            step = len(job.steps()) + 1
            if way in ("reward", "solved"):
                fault.write_text(f"{way} {step}")
            # A step's line is logged before the next begins, so the judge dies between two steps.
            judge.is_dead = lambda way=way, step=step: way == "judge" and f"\nstep {step}/" in job.log
            job.allow(step).start(*["--in-process"] * (way not in ON_RAY), env=environment).reach(step)
            job.descendants()
            if way == "ctrl-c":
                job.second = job.process.pid, relax("train", *job.arguments)
            if way in ("ctrl-c", "sighup"):
                os.killpg(job.process.pid, signal.SIGINT if way == "ctrl-c" else signal.SIGHUP)
            else:
                job.allow(STEPS)
            status = job.process.wait(300)
            saved = CheckpointStore(job.run_dir).latest()
            job.ends[way] = status, saved, len(job.steps()), job.log.splitlines()[-1], job.survivors()
            fault.unlink(missing_ok=True)
        (job.folder / REWARDS.name).write_text(REWARDS.read_text() + "# An edit.\n")
        return job.start("--in-process", env=environment).finish()


@pytest.mark.parametrize("way", STATUSES)
def test_a_stop_keeps_the_last_whole_step_and_says_so(stopped, way):
    status, saved, steps, last_line, survivors = stopped.ends[way]
    assert (status, saved and saved.step, survivors) == (STATUSES[way], steps, []), stopped.log
    assert last_line == f"Kept {saved.folder}. To go on from it, run the same command."


def test_the_resumed_run_ends_with_the_weights_of_an_unbroken_one(stopped, unbroken):
    assert stopped.weights() == unbroken.weights()
    assert stopped.log.count("\nstep ") == STEPS and "withdrawn" not in stopped.log
    assert [
        cause for cause in ("ValueError: refused", "judge is down", "all dropped") if cause not in stopped.log
    ] == []


def test_a_second_process_is_refused(stopped):
    pid, second = stopped.second
    assert (second.returncode, str(pid) in second.stderr) == (2, True)


def test_an_edit_of_the_reward_is_recorded(stopped):
    assert len(stopped.events("reward_changed")) == stopped.log.count("The reward has changed") == 1


def test_the_clock_saves_too(unbroken):
    assert {1, STEPS} <= set(CheckpointStore(unbroken.run_dir).folders())


def test_no_secret_reaches_an_output_or_a_file(stopped, monkeypatch):
    monkeypatch.chdir(stopped.folder)
    commands = [("triage", stopped.folder / "log"), *((name, stopped.run_dir) for name in ("show", "doctor", "report"))]
    results = [relax(*command) for command in commands]
    written = [file.read_bytes() for file in stopped.folder.rglob("*") if file.is_file()]
    everything = b"".join(written) + "".join(result.stdout + result.stderr for result in results).encode()
    assert "connecting with" in stopped.log and list(stopped.folder.rglob("*.html"))
    assert [secret for secret in SECRETS if secret.encode() in everything] == []


def test_stored_settings_read_back_as_they_ran(stopped):
    for settings in (
        Run.open(stopped.run_dir).settings,
        yaml.safe_load((stopped.run_dir / "settings.yaml").read_text()),
    ):
        assert settings["system_prompt"] == SYSTEM_PROMPT
        assert settings["rm_weights"] == {f"{stopped.folder / REWARDS.name}:breakable": 1, "genrm": 0.5}
