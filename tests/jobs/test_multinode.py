"""Two pods and a third host, in network namespaces. The tests of `pods` run in order, and the last ends it."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.jobs.hosts import (
    CPU_SCRIPT,
    ENTRYPOINTS,
    ROOT,
    SMALL,
    STAND_INS,
    Host,
    Network,
    announced,
    facts,
    namespaces_refused,
    until,
)

pytestmark = pytest.mark.cluster

SPMD = ENTRYPOINTS / "spmd-multinode.sh"
RAY_JOB = ENTRYPOINTS / "ray-job.sh"
TOKEN = "a-secret-that-all-pods-share"


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    if reason := namespaces_refused():
        pytest.skip(reason)
    network = Network(tmp_path_factory.mktemp("network"))
    yield network
    network.close()


@pytest.fixture(scope="module")
def pods(network):
    shared = {"MASTER_ADDR": "pod-0.relax.svc", "WORLD_SIZE": 2, "RAY_AUTH_TOKEN": TOKEN, "NUM_GPUS": 1}
    pods = SimpleNamespace(
        head=network.host("pod-0", 1, POD_NAME="pod-0", **shared),
        worker=network.host("pod-1", 2, POD_NAME="pod-1", **shared),
        # Nothing listens at the proxy's address, so whatever went through it would fail.
        sessions=network.host(
            "desk", 3, RAY_ADDRESS="10.77.0.1", RAY_AUTH_TOKEN=TOKEN, http_proxy="http://127.0.0.1:9"
        ),
        head_log=network.folder / "head.log",
        worker_log=network.folder / "worker.log",
        finish=network.folder / "finish",
    )
    line = f"bash -x \"$0\" <(echo 'echo formed; until test -e {pods.finish}; do sleep 0.2; done; exit 5')"
    pods.worker_process = pods.worker.start("bash", "-c", line, SPMD, output=pods.worker_log)
    until(lambda: "Waiting: no head answers" in pods.worker_log.read_text())
    pods.head_process = pods.head.start("bash", "-c", line, SPMD, output=pods.head_log)
    until(lambda: "\nformed\n" in pods.head_log.read_text() or pods.head_process.poll() is not None)
    assert pods.head_process.poll() is None, pods.head_log.read_text()
    return pods


def events(run_dir, kind):
    rows = [json.loads(line) for line in (run_dir / "events.jsonl").read_text().splitlines()]
    return [row for row in rows if kind in row.values()]


def test_a_third_host_trains_with_the_trainer_and_an_engine_on_different_nodes(pods, network, tiny_model):
    run_dir = network.folder / "run"
    arguments = ["--hf-checkpoint", tiny_model, "--run-dir", run_dir, "--resource", '{"actor":[1,0],"rollout":[2,0]}']
    command = ["bash", "-x", RAY_JOB, CPU_SCRIPT, *SMALL, *arguments]
    done = pods.sessions.run(*command, WORKING_DIR=ROOT, RAY_NO_WAIT=1, NUM_ROLLOUT=2)
    job_id, log = announced(done.stdout)
    assert TOKEN not in done.stdout + done.stderr

    text = pods.sessions.run("relax", "logs", "--follow", job_id, status=None).stdout
    assert (
        "succeeded"
        in pods.sessions.run("ray", "job", "status", job_id, RAY_ADDRESS="10.77.0.1:6379", http_proxy=None).stdout
    ), text
    until(lambda: re.findall(r"step\s+([0-9]+)", log.read_text()) == ["1", "2"], 20)
    assert not re.findall(r"(?i).*(?:error|traceback|exception|CUDA|OOM).*", log.read_text())
    assert "10.77.0.1" in str(events(run_dir, "trainer_started"))
    assert "10.77.0.2" in str(events(run_dir, "engine_started"))


def test_a_job_that_asks_for_more_than_there_is_fails_with_the_numbers(pods, network, tiny_model):
    arguments = ["--hf-checkpoint", tiny_model, "--resource", '{"actor":[1,1],"rollout":[1,3]}']
    done = pods.sessions.run("bash", RAY_JOB, CPU_SCRIPT, *SMALL, *arguments, status=1)
    assert re.search(r"asks for 4 GPUs.*the cluster has 2", done.stdout)


def test_a_node_that_cannot_see_the_files_is_named(pods, network):
    model, run_dir = network.private / "model", network.private / "run"
    pods.head.run("mkdir", model)
    pods.worker.run("mkdir", run_dir)  # The same path, on its own disk.
    done = pods.head.run(sys.executable, STAND_INS, "look", model, run_dir, status=1, RAY_ADDRESS="10.77.0.1")
    assert f"node 10.77.0.2 cannot see the model at {model}" in done.stderr
    assert f"node 10.77.0.2 cannot see the run directory at {run_dir}" in done.stderr


def test_triage_names_a_disk_that_really_fills(pods, network, tiny_model):
    arguments = ["--hf-checkpoint", tiny_model, "--run-dir", network.small_disk / "run", "--save-interval", "1"]
    done = pods.sessions.run("relax", "validate", CPU_SCRIPT, "--", *SMALL, *arguments, "--max-restarts", "0", status=1)
    assert [json.loads(line)["cause"] for line in done.stdout.splitlines()] == ["disk_full"]


def test_cleanup_reaches_every_node(pods):
    _, log = announced(pods.sessions.run("relax", "submit", "--no-wait", "--", "python3", STAND_INS, "tenant").stdout)
    pods.head.run("kill", "-9", facts(log)["pid"])
    until(lambda: "failed" in log.read_text().splitlines()[-1])
    removed = pods.sessions.run("relax", "cleanup", "--address", "http://10.77.0.1:8265").stdout
    assert sorted(re.findall(r"removed process \d+ \(sglang\S*\) on ([\d.]+)", removed)) == ["10.77.0.1", "10.77.0.2"]
    assert not [
        process for pod in (pods.head, pods.worker) for process in pod.processes() if "sglang" in process.info["name"]
    ]


def test_the_worker_exits_when_the_head_does_and_nothing_stays(pods):
    pods.finish.touch()
    assert (pods.head_process.wait(60), pods.worker_process.wait(30)) == (5, 0)
    assert TOKEN not in pods.head_log.read_text() + pods.worker_log.read_text()
    for pod in (pods.head, pods.worker):
        assert sorted(process.info["name"] for process in pod.processes()) == ["bash", "sleep"]


def test_the_head_gives_up_with_a_count_of_who_is_missing(network):
    pod = network.host("lonely", 4, MASTER_ADDR="10.77.0.4", PET_NNODES=3, PET_NODE_RANK=0, WORLD_SIZE=24)
    done = pod.run("bash", SPMD, "/dev/null", status=1, RAY_AUTH_TOKEN=TOKEN, RELAX_CLUSTER_TIMEOUT_SEC=1)
    assert "1 of 3 nodes have joined (lonely-rank0); 2 missing: rank 1, 2" in done.stderr.splitlines()[-1]
    assert len(pod.processes()) == 2


def test_local_sh_serves_other_hosts_without_auth_if_asked_and_contacts_no_one(network):
    pod, sessions = network.host("solo", 5), network.host("visitor", 6, RAY_ADDRESS="10.77.0.5")
    trace, output = network.folder / "trace", network.folder / "solo.log"
    traced = shutil.which("strace") and subprocess.run(["strace", "-o", "/dev/null", "true"]).returncode == 0
    strace = ["strace", "-f", "--seccomp-bpf", "-o", trace, "-e", "trace=connect"] if traced else []
    started = pod.start(*strace, "bash", ENTRYPOINTS / "local.sh", output=output, RAY_AUTH_MODE="disabled")
    until(lambda: "10.77.0.5:6379" in output.read_text().splitlines())
    assert "whoever can reach this machine" in output.read_text() and not (pod.home / ".ray").exists()

    script = sessions.script("run.sh", "relax submit -- printenv MASTER_ADDR")
    assert "\n10.77.0.5\n" in sessions.run("bash", RAY_JOB, script, RAY_AUTH_TOKEN="of-another-cluster").stdout

    pod.run("relax", "cluster", "down")
    started.wait(30)
    until(lambda: len(pod.processes()) == 2, 5)
    if traced:
        # Ray learns its own address by connecting a UDP socket towards a public DNS server, which sends nothing.
        connects = re.sub(r'.*htons\(53\).*"(8\.8\.8\.8|2001:4860:4860::8888)".*', "", trace.read_text())
        contacted = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]+)"', connects))
        assert "10.77.0.5" in contacted and contacted <= {"10.77.0.5", "127.0.0.1", "::1"}


def test_a_pod_without_the_shared_secret_is_told_so(tmp_path):
    pod = Host(tmp_path, MASTER_ADDR="127.0.0.1", WORLD_SIZE=2)
    done = pod.run("bash", SPMD, "/dev/null", status=2)
    assert "RAY_AUTH_TOKEN" in done.stderr and not (pod.home / ".ray").exists()
