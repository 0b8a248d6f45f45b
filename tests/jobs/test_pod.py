import pytest

from relax.errors import UsageError
from relax.jobs import network, pod
from relax.jobs.pod import Pod

DNS = {"job-master-0": ["10.0.0.1"], "ray-head.ml.svc": ["10.0.0.1"], "10.0.0.1": ["10.0.0.1"]}
DNS["127.0.0.1"] = ["127.0.0.1"]


@pytest.fixture
def pod_at(monkeypatch):
    def make(ip, **variables):
        others = ("MASTER_ADDR", "POD_NAME", "HOST_IP", "RANK", "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")
        for name in (*pod.COUNT_VARIABLES, *pod.RANK_VARIABLES, *others):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(network, "resolve", lambda host: DNS.get(host, []))
        monkeypatch.setattr(network, "own_addresses", lambda: {"127.0.0.1", ip})
        return Pod.from_environment()

    return make


@pytest.mark.parametrize(
    "ip, variables, is_head",
    [
        ("10.0.0.1", {"MASTER_ADDR": "pod-0", "POD_NAME": "pod-0"}, True),
        ("10.0.0.1", {"MASTER_ADDR": "pod-0.job.ml.svc.cluster.local", "POD_NAME": "pod-0"}, True),
        ("10.0.0.1", {"MASTER_ADDR": "POD-0", "POD_NAME": "pod-0.job.ml.svc"}, True),
        ("10.0.0.1", {"MASTER_ADDR": "10.0.0.1", "POD_NAME": "pod-0"}, True),
        ("10.0.0.1", {"MASTER_ADDR": "ray-head.ml.svc", "POD_NAME": "pod-7f9c"}, True),
        ("10.0.0.1", {"MASTER_ADDR": "job-master-0", "POD_NAME": "10.0.0.1"}, True),
        ("10.0.0.2", {"MASTER_ADDR": "10.0.0.1", "POD_NAME": "10.0.0.2"}, False),
        ("10.0.0.2", {"MASTER_ADDR": "job-master-0", "POD_NAME": "job-master-01"}, False),
        # With host networking, or the machine's address in HOST_IP, a worker shares it with the head.
        ("10.0.0.2", {"MASTER_ADDR": "10.0.0.1", "POD_NAME": "pod-1", "HOST_IP": "10.0.0.1"}, False),
        ("10.0.0.2", {"MASTER_ADDR": "127.0.0.1", "POD_NAME": "pod-1", "HOST_IP": "127.0.0.2"}, False),
        ("10.0.0.2", {"MASTER_ADDR": "not-in-dns-yet", "POD_NAME": "pod-1"}, None),
        ("10.0.0.1", {"MASTER_ADDR": "localhost", "PET_NODE_RANK": 0}, True),
        ("10.0.0.1", {"MASTER_ADDR": "job-master-0", "SLURM_NODEID": 1}, False),
        ("10.0.0.2", {"MASTER_ADDR": "job-master-0", "RANK": 1}, False),
        ("10.0.0.2", {"MASTER_ADDR": "job-master-0", "POD_NAME": "pod-1", "RANK": 0}, False),
    ],
)
def test_head_or_worker(pod_at, ip, variables, is_head):
    assert pod_at(ip, WORLD_SIZE=2, **variables).is_head() is is_head


def test_pods_are_counted_rather_than_processes(pod_at):
    assert pod_at("10.0.0.1", MASTER_ADDR="a", WORLD_SIZE=16, PET_NNODES=2).count == 2


@pytest.mark.parametrize("nodes, first", [("gpu[07-09,12],cpu3", "gpu07"), ("a,b", "a"), ("r[1-2]n[3,5]", "r1n3")])
def test_under_slurm_the_head_is_the_first_host(pod_at, nodes, first):
    assert pod_at("10.0.0.1", SLURM_JOB_NODELIST=nodes, SLURM_NNODES=2, SLURM_NODEID=0).master == first


@pytest.mark.parametrize(
    "variables, message",
    [
        ({"WORLD_SIZE": 2}, "MASTER_ADDR is not set"),
        ({"MASTER_ADDR": "a"}, "WORLD_SIZE is not set"),
        ({"MASTER_ADDR": "a", "WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number"),
        ({"MASTER_ADDR": "a", "PET_NNODES": 2, "PET_NODE_RANK": 2}, "PET_NODE_RANK must be .* from 0 to 1"),
    ],
)
def test_missing_and_bad_variables_are_named(pod_at, variables, message):
    with pytest.raises(UsageError, match=message):
        pod_at("10.0.0.1", **variables)
