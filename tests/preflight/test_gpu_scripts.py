"""`relax check` on run scripts whose model and data are on another machine."""

import shutil
from pathlib import Path

import pytest

from tests.preflight.commands import DENSE, ROOT, SCRIPTS, write_rows

CONFIG = ROOT / "scripts" / "models" / "qwen3-4B.json"
# The parameter counts are those of the published checkpoints' language models.
SHIPPED = {
    "run-qwen3-4B-8xgpu.sh": ("4.0B", "8 GPUs in all, shared in turn"),
    "run-qwen3-4B-8xgpu-async.sh": ("4.0B", "4 trainer ranks on GPUs, 4 engines on 1 GPU each; 8 GPUs in all\n"),
    "run-qwen3-30B-A3B-8xgpu.sh": ("30.5B", "8 GPUs in all"),
    "run-qwen3-32B-32xgpu.sh": ("32.8B", "32 GPUs in all"),
    "run-qwen3.5-9B-8xgpu.sh": ("9.0B", "8 GPUs in all"),
    "run-qwen3.5-35B-A3B-8xgpu.sh": ("34.7B", "8 GPUs in all"),
    "run-glm-4.5-Air-32xgpu.sh": ("106.9B", "32 GPUs in all"),
    "run-gpt-oss-20B-8xgpu.sh": ("20.9B", "8 GPUs in all"),
    "run-deepseek-V3-128xgpu.sh": ("671.0B", "128 GPUs in all"),
}


@pytest.mark.parametrize("name", sorted(file.name for file in SCRIPTS.glob("*gpu*.sh")))
def test_every_shipped_gpu_script_passes_and_says_what_was_stood_in(relax, name):
    report = relax.report("check", SCRIPTS / name, "--gpu-memory-gb", 80)
    assert "on a GPU of 80 GB" in report["Memory"] and "counted by running" in report["Memory"]
    size, placement = SHIPPED[name]
    assert f"about {size} parameters" in report["Model"] and placement in report["Placement"]
    assert all(word in report["Stood in"] for word in ("config", "tokenizer", "dapo-math-17k.jsonl", "aime-2024.jsonl"))
    assert "training data" not in report.get("Held out", "")  # The made-up rows of both are the same.
    assert "weights" in report["Not checked"] and "Warning" not in report
    assert not list(Path().iterdir())


def test_an_older_script_needs_no_rewrite_and_takes_flags_that_it_does_not_pass_on(relax):
    report = relax.report("check", Path(__file__).with_name("older_run_script.sh"), "--global-batch-size", 64)
    assert "256 samples a step, in 4 updates of 64" in report["Batch"]
    assert "TP 4 x PP 1 x CP 2 x DP 1" in report["Megatron"] and "EP 8" in report["Megatron"]
    assert "8 GPUs an engine" in report["SGLang"] and "--ref-load" in report["Not checked"]
    assert report["Run"] == "/nowhere/exps/trained\n" and not list(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor-model-parallel-size 3", "These would work:\n  --tensor-model-parallel-size"),
        ("--pipeline-model-parallel-size 8 --tensor-model-parallel-size 1", "does not divide the 36 layers"),
        ("--num-layers 28", "--num-layers 28, but config.json has num_hidden_layers 36"),
        ("--prompt-data /nowhere/typed.jsonl", "/nowhere/typed.jsonl: there is no such file"),
        ("--hf-checkpoint /nowhere/Qwen3-4B", "does not exist. If it is on another machine, give"),
        ("--model-config absent.json", "absent.json is not a file"),
    ],
)
def test_stand_ins_hide_no_fault(relax, flags, message):
    assert message in relax.refusal("check", DENSE, *flags.split())


def test_nothing_is_stood_in_for_in_a_folder_that_the_user_named(relax, monkeypatch, tmp_path):
    monkeypatch.setenv("MODEL_DIR", "/nowhere")
    assert "/nowhere/Qwen3-4B does not exist" in relax.refusal("check", DENSE)
    monkeypatch.setenv("DATA_DIR", str(tmp_path))
    assert "dapo-math-17k.jsonl: there is no such file" in relax.refusal("check", "--model-config", CONFIG, DENSE)


def test_a_real_tokenizer_and_real_data_are_used_where_they_are_given(relax, tiny_model):
    flags = ["--hf-checkpoint", tiny_model, "--prompt-data", write_rows("mine.jsonl"), "--eval-interval", 0]
    report = relax.report("check", DENSE, "--model-config", CONFIG, *flags)
    assert report["Data"].startswith("10 rows") and "4.0B" in report["Model"]
    assert report["Stood in"].count("\n") == 1


def test_a_gpu_job_needs_no_weights_to_be_checked(relax, tiny_model):
    shutil.copytree(tiny_model, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = ["--hf-checkpoint", "model", "--prompt-data", write_rows("a.jsonl"), "--rm-type", "exact"]
    flags += ["--rollout-max-response-len", 8]
    assert "weights" in relax.report("check", *flags, "--resource", '{"actor": [1, 2]}')["Not checked"]
    assert "lacks its weights" in relax.refusal("check", *flags)


def test_training_takes_neither_a_script_nor_a_stand_in(relax):
    assert "Run it with bash" in relax.refusal("train", DENSE)
    assert "no setting --model-config" in relax.refusal("train", "--model-config", CONFIG)


@pytest.mark.parametrize(
    ("name", "placement"),
    [
        (
            "genrm/run-qwen3-4B-8xgpu-genrm.sh",
            "on 2 GPUs each, 1 genrm replica on 2 GPUs each; 8 GPUs in all",
        ),
        ("multimodal/run-qwen3-vl-4B-8xgpu.sh", "8 trainer ranks on GPUs, 8 engines on 1 GPU each; 8 GPUs in all"),
        ("multimodal/run-qwen3-vl-30B-A3B-8xgpu.sh", "8 trainer ranks on GPUs, 2 engines on 4 GPUs each"),
        ("multimodal/run-qwen3-omni-30B-A3B-16xgpu.sh", "16 trainer ranks on GPUs, 4 engines on 4 GPUs each"),
        ("multimodal/run-qwen3.5-9B-8xgpu-video.sh", "8 trainer ranks on GPUs, 8 engines on 1 GPU each"),
        ("multimodal/run-qwen3.5-9B-8xgpu.sh", "8 trainer ranks on GPUs, 8 engines on 1 GPU each; 8 GPUs in all"),
    ],
)
def test_the_scripts_for_a_judge_and_for_media_pass(relax, name, placement):
    assert placement in relax.report("check", SCRIPTS.parent / name)["Placement"]
