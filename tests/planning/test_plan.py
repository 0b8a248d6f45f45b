"""`relax plan`, held to `relax check`."""

import json
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.preflight.commands import ROOT, relax

__all__ = ["relax"]

SHAPES = ROOT / "scripts" / "models"
# The fewest GPUs worth drawing for each.
MODELS = {"qwen3-4B": 1, "qwen3-32B": 8, "qwen3-30B-A3B": 8, "qwen3.5-9B": 4, "gpt-oss-20B": 8, "glm-4.5-Air": 32}
EXTRAS = ["", "--algorithm ppo", "--use-kl-loss --kl-loss-coef 0.1", "--lora-rank 16", "--max-staleness 1"]
EXTRAS += ["--algorithm sft", "--gpus-per-node 4", "--train-backend torch"]
LENGTHS = "--rollout-max-prompt-len 2048 --rollout-max-response-len 8192 --rollout-batch-size 32"
DENSE = f"qwen3-4B --gpus 8 --gpu-memory-gb 80 {LENGTHS}"


def planned(relax, words):
    status, out, err = relax._run(["plan", *words.split(), "--json"])
    assert status == 0, err
    return json.loads(out)["layouts"]


def checked(relax, name, *flags):
    stand_ins = ["--model-config", SHAPES / f"{name}.json", "--hf-checkpoint", "/nowhere/model"]
    Path("job.yaml").write_text("prompt_data: /nowhere/data/rows.jsonl\nrm_type: exact\n")
    return relax.report("check", "job.yaml", *stand_ins, *flags)


def value(layout, flag):
    return layout["flags"][layout["flags"].index(flag) + 1]


@pytest.mark.parametrize("seed", range(16))
def test_every_layout_that_is_printed_passes_check(relax, seed):
    draw = random.Random(seed)
    name = draw.choice(list(MODELS))
    gpus = MODELS[name] * draw.choice([2, 3, 4, 8])
    flags = ["--gpu-memory-gb", draw.choice([48, 80, 141]), "--rollout-max-prompt-len", draw.choice([512, 4096])]
    flags += ["--rollout-max-response-len", draw.choice([1024, 8192, 20_000])]
    flags += ["--rollout-batch-size", draw.choice([8, 64]), *EXTRAS[seed % len(EXTRAS)].split()]
    layouts = planned(relax, f"{name} --gpus {gpus} {' '.join(map(str, flags))}")
    steps = [layout["seconds"]["step"] for layout in layouts]
    assert steps == sorted(steps) and steps[0] > 0
    for layout in layouts:
        report = checked(relax, name, *flags, *layout["flags"])
        assert f"{gpus} GPUs in all" in report["Placement"] and report["Placement"].strip() == layout["placement"]
        for stage in layout["memory"]:
            assert f"{stage['stage']}: {stage['bytes'] / 2**30:.1f} GiB" in report["Memory"]


def test_a_671b_model_gets_engines_that_span_nodes(relax):
    (best,) = planned(relax, f"deepseek-V3 --gpus 128 --gpu-memory-gb 80 {LENGTHS} --top 1")
    assert int(value(best, "--rollout-num-gpus-per-engine")) >= 32  # 1.34 TB of weights fill more than 16 GPUs.
    assert "Warning" not in checked(relax, "deepseek-V3", "--gpu-memory-gb", 80, *LENGTHS.split(), *best["flags"])


def test_the_text_has_flags_for_a_shell_both_placements_and_what_it_rests_on(relax):
    status, out, _ = relax._run(["plan", *DENSE.split()])
    flags = [shlex.split(line) for line in re.findall(r"(?m)^ +Flags +(.*)", out)]
    assert status == 0 and flags == [layout["flags"] for layout in planned(relax, DENSE)]
    assert sorted("--colocate" in each for each in flags) == [False, True, True]
    assert all(words in out for words in ("with --max-staleness 1", "450 TFLOP/s", "8,192", "training: "))


def test_the_times_lie_near_the_floors_that_arithmetic_and_bandwidth_set(relax):
    """Training takes 6 FLOPs a weight and token. Each step of decoding reads an engine's weights once."""
    flags = f"{DENSE} --n-samples-per-prompt 8 --colocate --rollout-num-gpus-per-engine 1 --top 1"
    seconds = planned(relax, flags)[0]["seconds"]
    training, rollout = 6 * 4.02e9 * 256 * (1024 + 4096) / (8 * 450e12), 8192 * 2 * 4.02e9 / 2.5e12
    assert training < seconds["training"] < 3 * training and rollout < seconds["rollout"] < 4 * rollout
    slower = planned(relax, f"{flags} --gpu-tflops 150")[0]["seconds"]
    shorter = planned(relax, f"{flags} --mean-response-len 1000")[0]["seconds"]
    assert slower["training"] > 2 * seconds["training"] > 4 * shorter["training"]


def test_memory_is_saved_only_where_it_is_short(relax):
    savers = {"--recompute-granularity", "--optimizer-cpu-offload"}
    assert not savers & set(planned(relax, f"{DENSE} --gpu-memory-gb 141")[0]["flags"])
    assert savers & set(planned(relax, f"{DENSE} --gpus 2 --gpu-memory-gb 40")[0]["flags"])


def test_a_flag_of_the_layout_that_is_given_is_kept(relax):
    given = "--no-colocate --tensor-model-parallel-size 2 --max-tokens-per-gpu 12000 --sglang-mem-fraction-static 0.66"
    for layout in planned(relax, f"{DENSE} {given} --recompute-granularity full"):
        assert "--colocate" not in layout["flags"] and value(layout, "--tensor-model-parallel-size") == "2"
        assert (
            value(layout, "--sglang-mem-fraction-static") == "0.66" and value(layout, "--max-tokens-per-gpu") == "12000"
        )
        assert value(layout, "--recompute-granularity") == "full"


def test_a_model_of_no_known_family_gets_the_torch_trainer(relax, tmp_path):
    config = json.loads((SHAPES / "qwen3-4B.json").read_text()) | {"model_type": "olmo2"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert {value(layout, "--train-backend") for layout in planned(relax, ". --gpus 8 --gpu-memory-gb 80")} == {"torch"}
    assert "olmo2" in relax.refusal("plan", ".", "--gpus", 8, "--gpu-memory-gb", 80, "--train-backend", "megatron")


def test_a_config_with_an_impossible_size_is_refused(relax):
    config = json.loads((SHAPES / "qwen3-4B.json").read_text()) | {"num_key_value_heads": 0}
    Path("config.json").write_text(json.dumps(config))
    assert "has num_key_value_heads 0" in relax.refusal("plan", ".", "--gpus", 8, "--gpu-memory-gb", 80)


def test_when_nothing_fits_it_names_a_number_of_gpus_that_does(relax):
    shutil.copy(SHAPES / "qwen3-32B.json", "config.json")
    refusal = relax.refusal("plan", "config.json", "--gpus", 2, "--gpu-memory-gb", 80)
    more = re.search(r"fits 2 GPUs of 80 GB. About (\d+) would do", refusal)[1]
    assert planned(relax, f"config.json --gpus {more} --gpu-memory-gb 80")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("qwen3-4B --gpu-memory-gb 80", "--gpus"),
        ("qwen3-4B --gpus 8", "such as --gpu-memory-gb 80"),
        ("qwen3-4B --gpus 0 --gpu-memory-gb 80", "--gpus: takes a whole number above 0"),
        ("qwen3-4B --gpus 2.5 --gpu-memory-gb 80", "but got '2.5'"),
        ("qwen3-4 --gpus 8 --gpu-memory-gb 80", "qwen3-4b"),
        ("/nowhere/qwen3-4B --gpus 8 --gpu-memory-gb 80", "does not exist"),
        (f"{DENSE} --gpu-tflops nan", "--gpu-tflops"),
        (f"{DENSE} --mean-response-len 9000", "above the longest response, of 8192"),
        (f'{DENSE} --resource {{"actor":[1,8]}}', "does not take --resource"),
        (f"{DENSE} --genrm-model-path judge", "Leave that model's GPUs out"),
        (f"{DENSE} --tensor-model-parallel-size 3", "--tensor-model-parallel-size 3"),
        (f"{DENSE} --gpu-memory-gb 1 --use-rollout-routing-replay", "has no experts"),
        (f'{DENSE} --multimodal-keys {{"image":"images"}}', "which a qwen3 model cannot take"),
    ],
)
def test_bad_input_is_named(relax, words, message):
    assert message in relax.refusal("plan", *words.split())
