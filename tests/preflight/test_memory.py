"""`relax check --gpu-memory-gb`, and what `relax train` makes of the same estimate."""

import functools
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from relax.backends.models import load_config
from relax.cli import given_job
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.preflight.memory import check_memory, layers, verdict
from relax.preflight.memory.job import Job
from relax.preflight.memory.stages import policy_engine
from relax.preflight.memory.trainer import host_bytes, trainer_memory
from relax.preflight.script import read_script
from relax.training.layout import plan_layout
from tests.preflight.commands import DENSE, MOE, ROOT, SCRIPTS, write_rows

GIB = 2**30
LARGE, HUGE = SCRIPTS / "run-qwen3-32B-32xgpu.sh", SCRIPTS / "run-deepseek-V3-128xgpu.sh"


@functools.cache
def submitted(script):
    return read_script(script)


@pytest.fixture(autouse=True)
def _each_script_is_run_once(monkeypatch):
    """Running one takes seconds, and these tests only add flags to what it submits."""
    monkeypatch.setattr(given_job, "read_script", lambda script, _: replace(submitted(script), folder=Path.cwd()))


def shape(name):
    return load_config(str(ROOT / "scripts" / "models" / f"{name}.json"))


def on_gpus(gpus, **options):
    placed = {"resource": {"actor": (1, gpus), "rollout": (1, gpus)}, "colocate": True}
    return Settings(**{"train_backend": "megatron", "rollout_backend": "sglang", **placed, **options})


def job(name, settings):
    return Job.of(settings, shape(name), plan_layout(settings, 0), 1)


def judged(name, settings, *, running):
    return check_memory(settings, shape(name), plan_layout(settings, 0), 1024, here=running, running=running)


def advice(refusal):
    return shlex.split(re.search(r"The smallest change that would fit: (.*)", refusal)[1])


OTHER_SCRIPTS = sorted(file for file in SCRIPTS.parent.glob("*/*gpu*.sh") if file.parent != SCRIPTS)


@pytest.mark.parametrize("script", OTHER_SCRIPTS, ids=lambda script: script.stem)
def test_every_shipped_gpu_script_fits_80_gb_with_room_to_spare(relax, script):
    """test_gpu_scripts.py holds those for text to the same."""
    report = relax.report("check", script, "--gpu-memory-gb", 80)
    assert all(word in report["Memory"] for word in ("training: ", "rollout: ", "weight sync", "counted by running"))
    assert "Warning" not in report


def test_the_32b_script_is_refused_on_16_gb_with_sums_that_add_up_and_a_change_that_fits(relax):
    refusal = relax.refusal("check", LARGE, "--gpu-memory-gb", 16)
    assert "cannot fit a GPU of 16 GB" in refusal and "--skip-memory-check" in refusal
    sums = re.findall(r"(training|rollout|weight sync): ([\d.]+) GiB.* = (.*)", refusal)
    assert len(sums) == 3
    for _, total, parts in sums:
        assert sum(float(part.split()[-1]) for part in parts.split(" + ")) == pytest.approx(float(total), abs=0.3)
    assert "probably does not fit" not in str(relax.report("check", LARGE, "--gpu-memory-gb", 16, *advice(refusal)))


@pytest.mark.parametrize(
    ("script", "flags", "wanted"),
    [
        (MOE, "--no-optimizer-cpu-offload --gpu-memory-gb 64", "--optimizer-cpu-offload"),
        (LARGE, "--rollout-num-gpus-per-engine 1 --gpu-memory-gb 80", "--rollout-num-gpus-per-engine 2"),
        (HUGE, "--rollout-num-gpus-per-engine 8 --gpu-memory-gb 80", "--rollout-num-gpus-per-engine 32"),
        (DENSE, "--sglang-mem-fraction-static 0.99 --gpu-memory-gb 80", "--sglang-mem-fraction-static 0.8"),
    ],
)
def test_one_bad_flag_gets_one_flag_as_its_remedy(relax, script, flags, wanted):
    assert advice(relax.refusal("check", script, *flags.split())) == wanted.split()
    assert "Warning" not in relax.report("check", script, *flags.split(), *wanted.split())


def test_a_close_fit_is_a_warning_and_so_is_an_overruled_refusal(relax):
    needed = float(re.search(r"training: ([\d.]+)", relax.report("check", MOE, "--gpu-memory-gb", 80)["Memory"])[1])
    assert "training is close to its limit" in relax.report("check", MOE, "--gpu-memory-gb", needed * 1.06)["Warning"]
    overruled = relax.report("check", MOE, "--gpu-memory-gb", needed * 0.9, "--skip-memory-check")
    assert "training probably does not fit" in overruled["Warning"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu-memory-gb 0", "--gpu-memory-gb"),
        ("--gpu-memory-gb 80G", "--gpu-memory-gb"),
        ("--gpu-memory-gb nan", "--gpu-memory-gb"),
        ("--gpu-memory-gb 0.5", "No change of layout would fit"),
        ("--gpu-memory-gb 80 --sglang-mem-fraction-static 70", "takes a share above 0 and up to 1, but got '70'"),
        ("--gpu-memory-gb 80 --tensor-model-parallel-size 3", "The parallel layout does not fit"),
    ],
)
def test_bad_input_is_named(relax, flags, message):
    assert message in relax.refusal("check", DENSE, *flags.split())


@pytest.mark.parametrize(("name", "weights"), [("qwen3-4B", 4.02e9), ("qwen3-30B-A3B", 30.5e9)])
def test_the_state_follows_the_published_number_of_weights(name, weights):
    """A weight takes 2 bytes, its gradient 4, and the optimizer 12, which data-parallel ranks share."""
    one, four = (sum(trainer_memory(job(name, on_gpus(gpus))).state.values()) for gpus in (1, 4))
    assert one == pytest.approx(18 * weights, rel=0.01) and four == pytest.approx(9 * weights, rel=0.01)


@pytest.mark.parametrize(
    ("name", "gpus", "token"),
    [
        ("qwen3-32B", 4, 64 * 2 * 2 * 128 * 2),  # 64 layers, and 2 of the 8 key-value heads.
        ("qwen3-32B", 16, 64 * 2 * 128 * 2),  # Two ranks hold the same head.
        ("deepseek-V3", 64, 70_272),  # Its authors' figure. Every rank holds the latents.
    ],
)
def test_the_kv_cache_of_a_token(name, gpus, token):
    assert policy_engine(job(name, on_gpus(gpus, rollout_num_gpus_per_engine=gpus)), 80 * GIB).token == token


def test_training_refuses_only_what_certainly_cannot_fit_and_runs_no_layer(monkeypatch):
    monkeypatch.setattr(verdict, "local_gpu_bytes", lambda: 79 * GIB)
    long = on_gpus(8, rollout_max_response_len=100_000)
    with pytest.raises(UsageError, match="cannot fit a GPU of 80 GB"):
        judged("qwen3-4B", long.replace(gpu_memory_gb=80), running=False)
    monkeypatch.setattr(layers, "probe", lambda *_: pytest.fail("a layer was run"))
    assert "training probably does not fit" in dict(judged("qwen3-4B", long, running=True))["Warning"]

    unsplit = on_gpus(8, rollout_num_gpus_per_engine=8)  # 6 bytes for each of 32.8B weights, on every GPU.
    with pytest.raises(UsageError, match=r"(?s)this machine's GPUs of 79.0 GiB.*in training:.*--tensor-model-par"):
        judged("qwen3-32B", unsplit, running=True)
    assert "Warning" in dict(judged("qwen3-32B", unsplit.replace(skip_memory_check=True), running=True))


@pytest.mark.parametrize(
    ("half", "kept", "absent"),
    [("debug_rollout_only", "rollout", "training"), ("debug_train_only", "training", "rollout")],
)
def test_half_a_job_is_judged_by_that_half(half, kept, absent):
    settings = on_gpus(8, gpu_memory_gb=80).model_copy(update={half: True})
    stages = [text.partition(":")[0] for _, text in judged("qwen3-4B", settings, running=False)]
    assert kept in stages and absent not in stages


def test_a_judge_that_cannot_fit_is_refused_and_one_of_unknown_size_is_noted():
    roles = {"actor": (1, 8), "rollout": (1, 8), "genrm": (1, 1)}
    settings = on_gpus(8, resource=roles, gpu_memory_gb=80, genrm_model_path="/nowhere/GLM-4.5-Air")
    with pytest.raises(UsageError, match=r"(?s)in judge:.*--genrm-num-gpus-per-engine 4"):
        judged("qwen3-4B", settings, running=False)
    unknown = settings.replace(genrm_model_path="/nowhere/judge")
    assert "--genrm-model-path is not checked" in str(judged("qwen3-4B", unknown, running=False))


def test_the_torch_trainer_is_counted_on_the_kernels_that_a_gpu_would_take():
    settings = on_gpus(8, train_backend="torch", rollout_backend="torch", gpu_memory_gb=80)
    assert "counted by running" in str(judged("qwen3-4B", settings, running=False))
    with pytest.raises(UsageError, match="With --rollout-backend sglang, an engine can have several"):
        judged("glm-4.5-Air", settings, running=False)


def test_a_job_without_resource_is_judged_on_the_gpus_that_it_would_take(relax):
    """On a laptop it would run on the CPU, but whoever names a GPU's size is asking about GPUs."""
    Path("job.yaml").write_text(
        "prompt_data: /nowhere/data/rows.jsonl\nrm_type: exact\nhf_checkpoint: /nowhere/model\n"
    )
    words = ["check", "job.yaml", "--model-config", ROOT / "scripts" / "models" / "qwen3-4B.json", "--gpu-memory-gb"]
    report = relax.report(*words, 141)
    assert "has no --resource" in report["Note"] and "training: " in report["Memory"]
    assert "give --rollout-max-prompt-len" in report["Note"]  # Its prompts were made up.
    refusal = relax.refusal(*words, 48)  # 18 bytes for each of 4B weights.
    assert "error: the job cannot fit a GPU of 48 GB" in refusal and "(1 GPU in all)" in refusal
    assert "Warning" not in relax.report(*words, 48, *advice(refusal))


@pytest.mark.parametrize(
    ("resource", "running", "reason"),
    [({"actor": (1, 0)}, False, "--resource gives no role a GPU"), ({}, True, "this job runs on the CPU")],
)
def test_a_job_on_the_cpu_is_told_that_the_size_of_a_gpu_checks_nothing(resource, running, reason):
    report = judged("qwen3-4B", Settings(resource=resource, gpu_memory_gb=0.1), running=running)
    assert ("Warning", f"--gpu-memory-gb has nothing to check, since {reason}") in report


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, 8 * 2 + 12), ({"colocate": False}, 0), ({"colocate": False, "optimizer_cpu_offload": True}, 8)],
)
def test_the_hosts_memory_for_each_weight(options, size):
    """Eight colocated ranks each move their bf16 copy, and between them the optimizer. Offloading moves the moments."""
    assert host_bytes(job("qwen3-4B", on_gpus(8, **options))) == pytest.approx(size * 4.02e9, rel=0.01)


def test_relax_train_is_refused_before_ray_starts(relax, tiny_model):
    job = ["--hf-checkpoint", tiny_model, "--prompt-data", write_rows("rows.jsonl"), "--rm-type", "exact"]
    job += ["--train-backend", "torch", "--rollout-backend", "torch", "--rollout-max-response-len", 8]
    job += ["--resource", '{"actor": [1, 1], "rollout": [1, 1]}', "--gpu-memory-gb", 0.0001]
    assert "relax: error: the job cannot fit " in relax.refusal("train", *job)
