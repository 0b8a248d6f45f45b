"""A head without GPUs and two workers with three logical GPUs each, in network namespaces. The last test ends one."""

import contextlib
import json
import sys
from pathlib import Path

import psutil
import pytest

from relax.backends.sglang.command import interpreter
from tests.backends.sglang.helpers import require_sglang, settings_for
from tests.jobs.hosts import ENTRYPOINTS, Network, namespaces_refused, until
from tests.runtime.jobs import Job
from tests.tiny import save_tiny_model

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
            host.run("mount", "-t", "tmpfs", "none", "/dev/shm")  # By this SGLang tells nodes apart.
            script = host.script("idle.sh", "echo formed; sleep inf")
            host.start("bash", ENTRYPOINTS / "spmd-multinode.sh", script, output=network.folder / f"{rank}.log")
            hosts[f"10.77.0.{rank + 1}"] = host
        until(lambda: "formed" in (network.folder / "0.log").read_text().splitlines(), 300)
        yield hosts


def placed(hosts, *layouts):
    script = Path(__file__).with_name("placements.py")
    output = hosts["10.77.0.1"].run(sys.executable, script, *map(json.dumps, layouts), RAY_ADDRESS="10.77.0.1").stdout
    return map(json.loads, output.splitlines())


def servers_on(host):
    return [process for process in host.processes() if process.info["name"].startswith("sglang::")]


def test_gpus_are_separate_or_shared_and_a_tensor_parallel_group_stays_on_one_node(hosts):
    pairs = {"train_backend": "megatron", "rollout_backend": "sglang", "tensor_model_parallel_size": 2}
    layouts = [
        pairs | {"resource": {"actor": [1, 4], "rollout": [1, 2]}},
        pairs | {"resource": {"actor": [1, 4], "rollout": [1, 4]}, "colocate": True, "rollout_num_gpus_per_engine": 2},
        pairs | {"resource": {"actor": [1, 6], "rollout": [1, 0]}},
    ]
    separate, shared, impossible = placed(hosts, *layouts)

    assert len({gpu for placement in separate["ranks"] + separate["engines"] for gpu in placement}) == 6
    for layout in (separate, shared):
        assert [placement[0].partition("/")[0] for placement in layout["ranks"]] == ["10.77.0.2"] * 2 + [
            "10.77.0.3"
        ] * 2
    ranks = [placement[0] for placement in shared["ranks"]]
    assert shared["engines"] == [ranks[:2], ranks[2:]]
    assert "groups of 2, each on one node, but the cluster has nodes with 0, 3, 3 GPUs" in impossible


def test_an_engine_larger_than_a_node_takes_whole_nodes(hosts):
    job = {"rollout_backend": "sglang", "rollout_num_gpus_per_engine": 6}
    judge = {"rollout_backend": "sglang", "genrm_model_path": "judge", "genrm_num_gpus_per_engine": 6}
    colocated = job | {"resource": {"actor": [1, 6], "rollout": [1, 6]}, "colocate": True}
    apart, shared, rollout_only, train_only, judged, uneven = placed(
        hosts,
        job | {"resource": {"actor": [1, 0], "rollout": [1, 6]}},
        colocated,
        colocated | {"debug_rollout_only": True, "weight_sync": "shared"},
        colocated | {"load_debug_rollout_data": "batches"},
        judge | {"resource": {"actor": [1, 0], "rollout": [1, 0], "genrm": [1, 6]}},
        job | {"resource": {"actor": [1, 0], "rollout": [1, 4]}, "rollout_num_gpus_per_engine": 4},
    )
    every_gpu = [f"10.77.0.{node}/{gpu}" for node in (2, 3) for gpu in range(3)]
    assert [sorted(gpus) for gpus in apart["engines"] + shared["engines"] + judged["judges"]] == [every_gpu] * 3
    assert shared["engines"] == [[gpu for (gpu,) in shared["ranks"]]]
    assert (rollout_only["ranks"], rollout_only["engines"]) == ([], apart["engines"])
    assert (train_only["ranks"], train_only["engines"]) == (shared["ranks"], [])
    assert "4 is more than a node's 3 GPUs, so it must be a whole number of nodes" in uneven


def test_an_engine_on_two_nodes_trains_and_fails_as_a_whole(hosts, tmp_path):
    require_sglang()
    shape = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16, "tie_word_embeddings": False}
    head, model = hosts["10.77.0.1"], save_tiny_model(tmp_path / "model", "qwen3_moe", **shape)
    flags = (
        '--num-rollout 4 --resource {"actor":[1,0],"rollout":[1,6]} --rollout-num-gpus-per-engine 6 '
        "--train-backend torch --rollout-backend sglang --sglang-enable-dp-attention --sglang-dp-size 2 "
        "--max-engine-replacements 0"
    )
    environment = {name: str(value) for name, value in head.variables.items()} | {"RAY_ADDRESS": "10.77.0.1"}
    with Job(model, tmp_path, flags).allow(2) as job:
        job.start("--sglang-python", interpreter(settings_for(), "cpu"), prefix=head.prefix, env=environment).reach(2)
        assert max(row["logprob_gap_max"] for row in job.steps()) < 1e-4
        assert "error" not in job.log.lower()
        (engine,) = job.events("engine_started")
        first, (second,) = engine["node"], engine["other_nodes"]
        assert servers_on(hosts[first])
        frozen = next(process for process in servers_on(hosts[second]) if "sched" in process.info["name"])
        frozen.suspend()
        asked = head.run("relax", "stacks", job.run_dir, "--seconds", 1, "--json", status=1, RAY_ADDRESS="10.77.0.1")
        (culprit,) = json.loads(asked.stdout)["culprits"]
        assert culprit["name"].startswith("engine 0's sglang::scheduler") and culprit["node"] == second
        frozen.kill()
        job.finish(1)
    assert f"it lost its node rank 1 on {second}: The SGLang server died" in job.log
    until(lambda: not servers_on(hosts[first]) + servers_on(hosts[second]))


def test_a_colocated_run_goes_on_when_its_node_is_lost(hosts, tiny_model, tmp_path):
    head = hosts["10.77.0.1"]
    flags = '--num-rollout 4 --save-interval 1 --colocate --resource {"actor":[1,1],"rollout":[1,1]}'
    environment = {name: str(value) for name, value in head.variables.items()} | {"RAY_ADDRESS": "10.77.0.1"}
    with Job(tiny_model, tmp_path, f"{flags} --train-backend torch --rollout-backend torch").allow(2) as job:
        job.start(prefix=head.prefix, env=environment).until(lambda: job.events("checkpoint")[1:])
        (lost,) = job.events("trainer_started")[0]["nodes"]
        stacks = head.run("relax", "stacks", job.run_dir, "--seconds", 2, "--json", "--address", "10.77.0.1").stdout
        nodes = {process["name"]: process["node"] for process in json.loads(stacks)["processes"]}
        assert [nodes[name] for name in ("the controller", "rank 0", "engine 0")] == ["10.77.0.1", lost, lost]
        for process in hosts[lost].processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        job.finish()
    trainer, engine = job.events("trainer_started")[-1], job.events("engine_started")[-1]
    assert (trainer["nodes"], trainer["gpus"]) == ([engine["node"]], [engine["gpus"]])
    assert engine["node"] != lost
    assert [row["step"] for row in job.steps()] == [1, 2, 3, 4]
    assert max(row["logprob_gap_max"] for row in job.steps()) < 1e-3
