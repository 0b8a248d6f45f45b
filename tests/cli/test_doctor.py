import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from relax.cli.main import main
from relax.record import Recorder


@pytest.fixture
def relax(capsys):
    def run(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def sick(tmp_path, relax):
    assert relax("synth", tmp_path / "sick", "--fault", "kl_blowup", "--steps", 100)[0] == 0
    return tmp_path / "sick"


@pytest.fixture
def hook():
    """A webhook that answers with the statuses in `.script`, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = server.script.pop(0) if server.script else 200
            server.taken += [body] * (status == 200)
            self.send_response(status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.taken, server.url = [], [], f"http://127.0.0.1:{server.server_port}/s3cret"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_json_has_the_public_fields_and_a_critical_finding_gives_status_1(relax, sick):
    status, out, _ = relax("doctor", sick, "--json")
    (finding,) = json.loads(out)
    assert (status, finding["signature_id"], finding["severity"]) == (1, "KL_BLOWUP", "critical")
    assert all(finding[name] for name in ("first_step", "confidence", "explanation", "evidence", "suggested_actions"))


def test_a_warning_or_no_finding_gives_status_0(relax, sick):
    status, out, _ = relax("doctor", sick, "--threshold", "kl=2")
    assert status == 0 and "WARNING KL_BLOWUP" in out
    status, out, _ = relax("doctor", sick, "--threshold", "kl=9")
    assert status == 0 and out.startswith("sick: steps 1 to 100; 18 of 18 signatures judged; no findings.\n")
    assert "KL_BLOWUP" not in out


def test_the_list_of_thresholds_is_a_thresholds_file(relax, sick, tmp_path):
    file = tmp_path / "limits.yaml"
    file.write_text(relax("doctor", "--list-thresholds")[1].replace("\nkl: 0.5", "\nkl: 9"))
    assert relax("doctor", sick, "--thresholds", file)[0] == 0
    assert relax("doctor", sick, "--thresholds", file, "--threshold", "kl=0.5")[0] == 1


@pytest.mark.parametrize("steps", [0, 3])
def test_what_was_not_judged_stays_out_of_the_json(relax, tmp_path, steps):
    with Recorder(tmp_path) as recorder:
        for step in range(steps):
            recorder.log_step(step + 1, {"kl_mean": 0.1})
    status, out, err = relax("doctor", tmp_path, "--json")
    assert (status, json.loads(out)) == (0, [])
    assert "KL_BLOWUP: " in err and "0 of 18 signatures judged" in relax("doctor", tmp_path)[1]


def test_a_newer_format_is_refused_by_version(relax, sick):
    manifest = sick / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    for command in ("doctor", "watch"):
        status, _, err = relax(command, sick)
        assert status == 2 and "version 99" in err


def test_model_output_stays_text(relax, tmp_path):
    with Recorder(tmp_path) as recorder:
        for step in range(1, 9):
            recorder.log_step(step, {"reward_std": 0.0})
            recorder.log_samples(step, [{"response": "\x1b[2J[bold]hi\nCRITICAL", "reward": float("nan")}])
    out = relax("doctor", tmp_path)[1]
    assert "\x1b" not in out and r"\x1b[2J[bold]hi CRITICAL" in out
    assert "NaN" not in relax("doctor", tmp_path, "--json")[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("doctor", "name the run directory"),
        ("doctor {run}/absent", "no such directory"),
        ("doctor {run} --threshold kl", "NAME=VALUE"),
        ("doctor {run} --threshold kl=lots", "threshold kl is 'lots'"),
        ("doctor {run} --threshold kl=nan", "finite"),
        ("doctor {run} --threshold truncaton=0.5", "Did you mean truncation?"),
        ("doctor {run} --thresholds {run}/absent.yaml", "cannot read"),
        ("doctor {run} --thresholds {run}/metrics.jsonl", "metrics.jsonl, line 2: not valid YAML"),
        ("watch {run} --interval 0", "--interval"),
        ("watch {run} --webhook chat", "http://"),
        ("synth {run}", "already exists"),
        ("synth {run}/new --fault kl_blowp", "Did you mean KL_BLOWUP?"),
        ("synth {run}/new --steps 0", "--steps"),
        ("synth {run}/new --onset 50", "--onset"),
    ],
)
def test_bad_usage_is_explained(relax, sick, words, message):
    status, out, err = relax(*(word.format(run=sick) for word in words.split()))
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize(
    ("text", "message"),
    [("kl: 9\nkl: 0.1\n", "line 2: kl was already given on line 1"), ("kl: 9\ntruncation: 40\n", "line 2: doctor")],
)
def test_a_mistake_in_a_thresholds_file_is_named_with_its_line(relax, sick, tmp_path, text, message):
    (file := tmp_path / "limits.yaml").write_text(text)
    status, _, err = relax("doctor", sick, "--thresholds", file)
    assert status == 2 and message in err


def test_watch_follows_a_growing_run_and_posts_each_finding_once(tmp_path, hook):
    run = tmp_path / "<!channel>"
    command = [sys.executable, "-m", "relax", "watch", run, "--wait", "--json", "--interval", "0.05"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--webhook", hook.url], **pipes) as watcher:
        try:
            assert "Waiting" in watcher.stderr.readline()
            with Recorder(run) as recorder:
                for step in range(1, 41):
                    recorder.log_step(step, {"entropy_mean": 1.0 if step <= 20 else 0.01})
                    recorder.log_samples(step, [{"response": "private words", "reward": 0}])
                    if step == 30:
                        recorder.flush()
                        assert json.loads(watcher.stdout.readline())["first_step"] == 21
            assert watcher.communicate(timeout=60)[0] == ""
        finally:
            watcher.kill()
    assert watcher.returncode == 1
    assert [message["event"] for message in hook.taken] == ["finding", "end"]
    assert hook.taken[0]["text"].startswith("&lt;!channel&gt;: critical ENTROPY_COLLAPSE")
    assert "private words" not in json.dumps(hook.taken)


def test_a_busy_webhook_is_tried_again(relax, sick, hook, monkeypatch):
    monkeypatch.setenv("RELAX_WEBHOOK_URL", hook.url)
    hook.script = [503, 429]
    err = relax("watch", sick)[2]
    assert [message["event"] for message in hook.taken] == ["finding", "end"]
    assert "HTTP 503" in err and "s3cret" not in err


def test_a_webhook_that_hangs_up_loses_no_finding_and_shows_no_secret(relax, sick, hook):
    hook.RequestHandlerClass.do_POST = lambda handler: None
    status, out, err = relax("watch", sick, "--webhook", hook.url)
    assert status == 1 and "KL_BLOWUP" in out
    assert "never reached the webhook: 2" in err and "s3cret" not in err


def test_watch_reports_a_run_that_died(relax, tmp_path, hook):
    script = "import os, sys; from relax.record import Recorder; Recorder(sys.argv[1]).flush(); os._exit(9)"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=False)
    assert relax("watch", tmp_path, "--webhook", hook.url)[0] == 1
    assert [message["status"] for message in hook.taken] == ["died"]
