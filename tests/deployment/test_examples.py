import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from relax.jobs.pod import Pod

ROOT = Path(__file__).parents[2]
SLURM = ROOT / "scripts/training/hpc/slurm.sh"
DOCKERFILES = sorted(ROOT.glob("docker/Dockerfile.*"))
SCHEMAS = yaml.safe_load(Path(__file__).with_name("operators.yaml").read_text())


def manifest(name):
    return yaml.safe_load((ROOT / "docker/kubernetes" / name).read_text())


def pods(name):
    spec = manifest(name)["spec"]
    if "pytorchReplicaSpecs" in spec:
        return [group["template"]["spec"] for group in spec["pytorchReplicaSpecs"].values()]
    return [group["template"]["spec"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]


def test_dockerfiles_pass_hadolint():
    hadolint = shutil.which("hadolint", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    done = subprocess.run([hadolint, *DOCKERFILES], capture_output=True, text=True)
    assert (len(DOCKERFILES), done.returncode, done.stdout) == (2, 0, "")


def test_the_build_context_has_what_an_install_needs():
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert kept >= {"pyproject.toml", "constraints.txt", "README.md", "LICENSE", "relax", "scripts", "configs"}
    assert all((ROOT / name).exists() for name in kept)


@pytest.mark.parametrize("name", ["pytorchjob.yaml", "raycluster.yaml"])
def test_manifests_fit_their_schemas(name):
    jsonschema.validate(manifest(name), SCHEMAS[manifest(name)["kind"]])
    for spec in pods(name):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "x"}, "spec": spec}
        kubernetes_validate.validate(pod, "1.34", strict=True)
        (container,) = spec["containers"]
        assert {mount["name"] for mount in container["volumeMounts"]} == {volume["name"] for volume in spec["volumes"]}
        (token,) = [variable for variable in container["env"] if variable["name"] == "RAY_AUTH_TOKEN"]
        assert "secretKeyRef" in token["valueFrom"]


def test_manifests_agree_with_the_repository():
    assert f"ray=={manifest('raycluster.yaml')['spec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    _, entrypoint, script, _, python = pods("pytorchjob.yaml")[0]["containers"][0]["command"]
    assert (ROOT / entrypoint).is_file()
    assert (ROOT / script).is_file()
    assert f"venv {Path(python).parents[1]} " in (ROOT / "docker/Dockerfile.cuda").read_text()
    groups = manifest("pytorchjob.yaml")["spec"]["pytorchReplicaSpecs"].values()
    assert script.endswith(f"-{8 * sum(group['replicas'] for group in groups)}xgpu.sh")


def test_the_slurm_script_gives_every_node_what_the_entrypoint_needs(tmp_path, monkeypatch):
    srun = tmp_path / "srun"
    code = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    srun.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{code}" "$@"\n')
    srun.chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "gpu[07-10]", "SLURM_NNODES": "4", "MASTER_ADDR": "stale"}
    given = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), **slurm}
    command = ["bash", "-x", SLURM, "run.sh", "--system-prompt", "a b"]
    done = subprocess.run(command, cwd=ROOT, env=given, capture_output=True, text=True, check=True)
    arguments, environment = json.loads(done.stdout)
    assert arguments[-5:] == ["bash", "scripts/entrypoint/spmd-multinode.sh", "run.sh", "--system-prompt", "a b"]
    assert len(environment["RAY_AUTH_TOKEN"]) == 64
    assert environment["RAY_AUTH_TOKEN"] not in done.stderr
    monkeypatch.setattr(os, "environ", environment | {"SLURM_NODEID": "2"})
    pod = Pod.from_environment()
    assert (pod.master, pod.count, pod.is_head()) == ("gpu07", 4, False)


def test_the_slurm_script_explains_a_wrong_start(tmp_path):
    done = subprocess.run(["bash", SLURM, "run.sh"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr[:5]) == (2, "usage")
