"""The daily loop, on a cluster that local.sh started."""

import json
import os
import signal
import socket
import stat
import subprocess
import sys
import urllib.request

import psutil
import pytest

from tests.jobs.hosts import ENTRYPOINTS, STAND_INS, alive, announced, facts, free_port, until, without_rays_line

pytestmark = pytest.mark.cluster

RAY_JOB = ENTRYPOINTS / "ray-job.sh"


def test_local_sh_leaves_a_private_token_that_rays_own_cli_finds(laptop):
    assert stat.S_IMODE((laptop.home / ".ray" / "auth_token").stat().st_mode) == 0o600
    until(lambda: "Active" in laptop.run("ray", "status", f"--address={laptop.address}").stdout)


def test_sourcing_local_sh_reuses_the_head_and_exports_the_contract(laptop):
    names = "RELAX_ENTRYPOINT_MODE RAY_ADDRESS MODEL_CONFIG_DIR RUNTIME_ENV_JSON"
    script = f'source "{ENTRYPOINTS}/local.sh"; printenv {names}; echo "$-"'
    done = laptop.run("bash", "-xc", script, "-", "down", HF_TOKEN="hf_hush")
    mode, address, shapes, runtime_env, options = done.stdout.splitlines()
    assert (mode, address, shapes) == ("local", laptop.address, str(ENTRYPOINTS.parent / "models"))
    assert json.loads(runtime_env)["env_vars"]["MASTER_ADDR"] == "127.0.0.1"
    assert "e" not in options and "u" not in options
    assert laptop.token not in done.stderr and "hf_hush" not in done.stderr


@pytest.mark.parametrize("address", ["{address}", "http://127.0.0.1:{dashboard}"])
@pytest.mark.parametrize("token, message", [("wrong", "refused our auth token"), (None, "wants an auth token")])
def test_a_wrong_or_missing_token_is_explained(laptop, tmp_path, address, token, message):
    address = address.format(address=laptop.address, dashboard=laptop.variables["DASHBOARD_PORT"])
    done = laptop.run("relax", "status", "--address", address, status=1, RAY_AUTH_TOKEN=token, HOME=tmp_path)
    assert message in done.stderr and "Traceback" not in done.stderr


def test_a_driver_is_told_of_a_wrong_token_or_a_silent_address(laptop):
    join = [sys.executable, "-c", "from relax.jobs.connection import connect\nwith connect(None): pass"]
    wrong = laptop.run(*join, status=1, RAY_ADDRESS=laptop.address, RAY_AUTH_TOKEN="wrong")
    assert "refused our auth token" in wrong.stderr
    assert "no Ray cluster answers" in laptop.run(*join, status=1, RAY_ADDRESS=f"127.0.0.1:{free_port()}").stderr


def test_a_port_that_someone_else_holds_is_neither_used_nor_freed(laptop):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert "left alone" in laptop.run("relax", "cluster", "down", status=1, GCS_PORT=port).stderr
        taken = laptop.run("relax", "cluster", "up", status=1, GCS_PORT=free_port(), DASHBOARD_PORT=port)
        assert f"port {port} is already in use" in taken.stderr


PROBE = """
import json, os, sys
files = sorted(os.path.join(folder, name)[2:] for folder, _, names in os.walk(".") for name in names)
print("FACTS", json.dumps({"argv": sys.argv[1:], "files": files, "env": dict(os.environ)}), flush=True)
sys.stdout.buffer.write(b"not text: \\xff\\xfe\\rno newline")
sys.exit(7)
"""


def test_a_job_gets_its_files_variables_and_arguments_and_gives_its_status(laptop, tmp_path):
    kept = ["probe.py", "pkg/runs/code.py"]
    dropped = [".venv/x", "env2/pyvenv.cfg", "runs/a/x", "m/model.safetensors", "o[1]/run.json", "o[1]/metrics.jsonl"]
    for name in kept + dropped:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(PROBE)
    script = laptop.script("run-probe.sh", 'relax submit --name probe -- python3 probe.py "$@"')
    arguments = ["--resource", '{"actor": [1, 0]}', "it's $HOME; `true`", "", "--rm-url", "http://me:pa$HOME@judge"]
    variables = {"NCCL_DEBUG": 'a "quoted" \\ value', "HF_TOKEN": "hf_hush", "MINE": "yes", "NOT_MINE": "no"}
    variables |= {"RELAX_FORWARD_ENV": "MINE", "WORKING_DIR": tmp_path, "RAY_ADDRESS": laptop.address}
    variables |= {"http_proxy": f"http://127.0.0.1:{free_port()}", "RAY_AUTH_TOKEN": laptop.token}

    done = laptop.run("bash", "-x", RAY_JOB, script, *arguments, status=7, **variables)

    job_id, log = announced(done.stdout)
    assert log.parent == laptop.cwd / "log" and log.name.startswith("probe-")
    assert b"not text: \xff\xfe\rno newline\nJob '" in log.read_bytes()
    seen = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("FACTS "))[6:])
    assert seen["argv"] == arguments and seen["files"] == sorted(kept)
    assert (seen["env"]["NCCL_DEBUG"], seen["env"]["MINE"]) == (variables["NCCL_DEBUG"], "yes")
    assert not {"HF_TOKEN", "NOT_MINE"} & set(seen["env"])
    assert "Not forwarded, as secret: HF_TOKEN" in done.stderr
    assert "hf_hush" not in done.stdout + done.stderr and laptop.token not in done.stdout + done.stderr
    state = json.loads(laptop.run("relax", "status", job_id, "--json", status=1).stdout)
    assert "pa$HOME" not in state["entrypoint"]
    assert b"pa$HOME" not in next(line for line in log.read_bytes().splitlines() if b"Running entrypoint" in line)
    assert (state["status"], state["exit_code"]) == ("FAILED", 7)


def test_without_waiting_the_log_keeps_filling_until_the_job_is_stopped(laptop):
    gate = laptop.cwd / "gate"
    job = "echo early; until test -e gate; do sleep 0.1; done; echo late; sleep 600"
    script = laptop.script("run-slow.sh", f"relax submit -- sh -c '{job}'")
    job_id, log = announced(laptop.run("bash", RAY_JOB, script, RAY_NO_WAIT=1).stdout)
    until(lambda: "\nearly\n" in log.read_text())
    (copier,) = [p for p in psutil.process_iter(["cmdline"]) if str(log) in (p.info["cmdline"] or [])]
    gate.touch()
    until(lambda: without_rays_line(log.read_bytes()).endswith(b"\nearly\nlate\n"))
    assert laptop.run("relax", "stop", job_id).stdout == f"{job_id} STOPPED\n"
    until(lambda: not alive(copier.pid))
    assert log.read_text().count("\nearly\n") == 1
    assert log.read_text() in laptop.run("ray", "job", "logs", f"--address={laptop.address}", job_id).stdout


def test_a_script_that_calls_rays_cli_gets_an_id_a_log_and_the_jobs_status(laptop):
    script = laptop.script(
        "run-older.sh",
        'ray job submit --address=http://127.0.0.1:1 --runtime-env-json="$RUNTIME_ENV_JSON" '
        "-- sh -c 'echo at $MASTER_ADDR; exit 3' | tee /dev/null",
    )
    job_id, log = announced(laptop.run("bash", RAY_JOB, script, status=3).stdout)
    assert job_id.startswith("raysubmit_") and log.name.startswith("older-")
    assert "\nat 127.0.0.1\n" in log.read_text()


def marked(mark):
    found = psutil.process_iter(["environ"])
    return [p for p in found if (p.info["environ"] or {}).get("RELAX_OWNER") == mark["RELAX_OWNER"] and alive(p.pid)]


def test_after_kill_9_the_next_submit_removes_what_was_ours_and_nothing_else(laptop):
    def start(*arguments, **variables):
        command = ["relax", "submit", "--no-wait", "--", "python3", STAND_INS, *arguments]
        return announced(laptop.run(*command, **variables).stdout)

    # The job that will be killed comes first, so that Serve's shared actors are of its making.
    _, victim_log = start("tenant", laptop.serve_port, RELAX_FAULTHANDLER_INTERVAL_SEC=1)
    victim = facts(victim_log)
    neighbour_id, neighbour_log = start("tenant")
    strangers_app = laptop.run(sys.executable, STAND_INS, "stranger", laptop.serve_port, RAY_ADDRESS=laptop.address)
    strangers_url = json.loads(strangers_app.stdout.rpartition("FACTS ")[2].splitlines()[0])["url"]
    here = f"--address={laptop.address}"  # Other tests' clusters may be running on this machine.
    laptop.run("ray", "job", "submit", here, "--no-wait", "--submission-id", "theirs", "--", "sleep", "600")
    neighbour = facts(neighbour_log)
    # The same job id, on another cluster.
    elsewhere = {"RELAX_OWNER": "0" * 56 + ":" + victim["mark"]["RELAX_OWNER"].partition(":")[2]}
    bystander = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], env=elsewhere)
    try:
        dumps = [line for line in victim_log.read_text().splitlines() if "Stacks, every 1 s:" in line]
        assert dumps and all("(Engine pid=" in line for line in dumps)

        for url in (strangers_url, victim["url"]):
            urllib.request.urlopen(url)
        until(lambda: f"hello from {victim['app']}" in victim_log.read_text())
        assert "hello from relax-rollout\n" not in victim_log.read_text()
        assert victim_log.read_text().count("engine of") == 1

        os.kill(victim["pid"], signal.SIGKILL)
        until(lambda: "failed" in victim_log.read_text().splitlines()[-1])
        listed = laptop.run("relax", "cleanup", "--dry-run").stdout
        assert victim["app"] in listed and victim["group"] in listed and "(sglang::schedul" in listed
        assert neighbour["group"] not in listed
        assert urllib.request.urlopen(victim["url"]).status == 200

        done = laptop.run("relax", "submit", "--", "echo", "the next job")

        assert "\nthe next job\n" in done.stdout
        assert all(f"Removed {kind}" in done.stderr for kind in ("Serve app", "placement group", "process"))
        assert marked(victim["mark"]) == []
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.urlopen(victim["url"])
        assert urllib.request.urlopen(strangers_url).status == 200
        assert bystander.poll() is None and any("sglang" in p.name() for p in marked(neighbour["mark"]))
        jobs = json.loads(laptop.run("relax", "status", "--json").stdout)["jobs"]
        assert {job["id"] for job in jobs if job["status"] == "RUNNING"} == {"theirs", neighbour_id}
        groups = json.loads(laptop.run("ray", "list", "placement-groups", here, "--format", "json").stdout)
        assert {row["name"] for row in groups if row["state"] == "CREATED"} == {"relax-actor", neighbour["group"]}
    finally:
        bystander.kill()
        laptop.run("relax", "stop", neighbour_id)
        laptop.run("relax", "stop", "theirs")
    assert marked(neighbour["mark"]) == []
