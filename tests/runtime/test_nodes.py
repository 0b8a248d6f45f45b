"""A head without GPUs and two workers with three logical GPUs each, in network namespaces. The last test ends one."""

import contextlib
import json
import sys
from pathlib import Path

import psutil
import pytest

from tests.jobs.hosts import ENTRYPOINTS, Network, namespaces_refused, until
from tests.runtime.jobs import Job

pytestmark = pytest.mark.cluster

# Ray would otherwise take half a minute to believe that a node is dead.
IMPATIENT = {"RAY_health_check_period_ms": 1000, "RAY_health_check_failure_threshold": 3}


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    if reason := namespaces_refused():
        pytest.skip(reason)
    with contextlib.closing(Network(tmp_path_factory.mktemp("nodes"))) as network:
        shared = {"MASTER_ADDR": "10.77.0.1", "WORLD_SIZE": 3, "RAY_AUTH_TOKEN": "shared", **IMPATIENT}
        hosts = {}
        for rank in range(3):
            host = network.host(f"pod-{rank}", rank + 1, NODE_RANK=rank, NUM_GPUS=3 * bool(rank), **shared)
            script = host.script("idle.sh", "echo formed; sleep inf")
            host.start("bash", ENTRYPOINTS / "spmd-multinode.sh", script, output=network.folder / f"{rank}.log")
            hosts[f"10.77.0.{rank + 1}"] = host
        until(lambda: "formed" in (network.folder / "0.log").read_text().splitlines(), 300)
        yield hosts


def test_gpus_are_separate_or_shared_and_a_tensor_parallel_group_stays_on_one_node(hosts):
    pairs = {"train_backend": "megatron", "rollout_backend": "sglang", "tensor_model_parallel_size": 2}
    layouts = [
        pairs | {"resource": {"actor": [1, 4], "rollout": [1, 2]}},
        pairs | {"resource": {"actor": [1, 4], "rollout": [1, 4]}, "colocate": True, "rollout_num_gpus_per_engine": 2},
        pairs | {"resource": {"actor": [1, 6], "rollout": [1, 0]}},
    ]
    script = Path(__file__).with_name("placements.py")
    output = hosts["10.77.0.1"].run(sys.executable, script, *map(json.dumps, layouts), RAY_ADDRESS="10.77.0.1").stdout
    separate, shared, impossible = map(json.loads, output.splitlines())

    assert len({gpu for placement in separate["ranks"] + separate["engines"] for gpu in placement}) == 6
    for layout in (separate, shared):
        assert [placement[0].partition("/")[0] for placement in layout["ranks"]] == ["10.77.0.2"] * 2 + [
            "10.77.0.3"
        ] * 2
    ranks = [placement[0] for placement in shared["ranks"]]
    assert shared["engines"] == [ranks[:2], ranks[2:]]
    assert "groups of 2, each on one node, but the cluster has nodes with 0, 3, 3 GPUs" in impossible


def test_a_colocated_run_goes_on_when_its_node_is_lost(hosts, tiny_model, tmp_path):
    head = hosts["10.77.0.1"]
    flags = '--num-rollout 4 --save-interval 1 --colocate --resource {"actor":[1,1],"rollout":[1,1]}'
    environment = {name: str(value) for name, value in head.variables.items()} | {"RAY_ADDRESS": "10.77.0.1"}
    with Job(tiny_model, tmp_path, f"{flags} --train-backend torch --rollout-backend torch").allow(2) as job:
        job.start(prefix=head.prefix, env=environment).until(lambda: job.events("checkpoint")[1:])
        (lost,) = job.events("trainer_started")[0]["nodes"]
        for process in hosts[lost].processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        job.finish()
    trainer, engine = job.events("trainer_started")[-1], job.events("engine_started")[-1]
    assert (trainer["nodes"], trainer["gpus"]) == ([engine["node"]], [engine["gpus"]])
    assert engine["node"] != lost
    assert [row["step"] for row in job.steps()] == [1, 2, 3, 4]
    assert max(row["logprob_gap_max"] for row in job.steps()) < 1e-3
