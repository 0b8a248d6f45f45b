import json
import os
import re
from pathlib import Path

import pytest

from relax.record import Run
from tests import forked
from tests.preflight.commands import DENSE, MOE, SCRIPT_VARIABLES, SCRIPTS, write_rows

REWARDS = """
import random

def breaks_on_an_answer(args, sample):
    return sample.metadata["weight"] if "boxed" in sample.response else 0.0

def noisy(args, sample):
    return random.random()

def drop_all(args, samples):
    return False
"""


def rehearse(folder, *words):
    environment = {name: value for name, value in os.environ.items() if name not in SCRIPT_VARIABLES}
    environment["RAY_ADDRESS"] = "ray://refused-if-it-were-read"
    done = forked.relax("rehearse", *words, cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
    assert not re.findall(r"(?im)^.*(?:error|traceback|exception|cuda|oom).*$", done.stderr.replace(str(folder), ""))
    return done.stdout


@pytest.mark.cluster
@pytest.mark.parametrize(("script", "layout"), [(DENSE, "TP 2 x PP 1 x CP 1 x DP 2"), (MOE, "experts at TP 1 x EP 2")])
def test_a_shipped_script_rehearses_from_its_shape_file(tmp_path, script, layout):
    pytest.importorskip("megatron")
    theirs = ["--save-hf", "export", "--load", "earlier", "--use-wandb"]
    report = rehearse(tmp_path, script, *theirs, "--keep-files", "kept")
    proved = "\n".join(re.findall(r"(?m)^Proved +(.*)", report))
    assert layout in proved and "the resume is exact" in proved and re.search(r"all \d+ weight tensors moved", proved)
    assert "gives 1 for stating the label, -1 for no answer" in proved
    assert re.search(r"(?m)^Memory +about \d\d\.\d GiB a trainer GPU", report)
    assert all(re.search(f"(?m)^{heading} ", report) for heading in ("Stood in", "Shrunk", "Not proved"))

    steps = [row for row in Run.open(tmp_path / "kept" / "run").steps() if row["step"]]
    assert [row["step"] for row in steps] == [1, 2, 3]
    assert all(row["grad_norm"] > 0 and row["logprob_gap_max"] < 1e-3 for row in steps)
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_an_asynchronous_job_rehearses_with_its_own_tokenizer_data_reward_and_filter(tmp_path, tiny_model):
    (tmp_path / "mine.py").write_text(REWARDS)
    flags = f"--hf-checkpoint {tiny_model} --prompt-data {write_rows(tmp_path / 'a.jsonl')} --fully-async --save run"
    flags += " --in-process"
    flags += " --custom-rm-path mine.py:noisy --dynamic-sampling-filter-path mine.py:drop_all"
    report = rehearse(tmp_path, *flags.split(), "--rollout-max-response-len", 64)
    assert "the resume works" in report and "depend on timing" in report and "Stood in" not in report
    assert re.search(r"would have dropped (\d+) of \1 groups", report) and not (tmp_path / "run").exists()


def test_a_reward_that_breaks_on_a_real_answer_fails_with_its_traceback_before_ray_starts(relax):
    Path("mine.py").write_text(REWARDS)
    message = relax.refusal("rehearse", DENSE, "--custom-rm-path", "mine.py:breaks_on_an_answer", status=1)
    assert 'mine.py", line 5, in breaks_on_an_answer' in message and "KeyError: 'weight'" in message
    assert "The data was a stand-in" in message


def test_an_impossible_layout_is_refused_at_full_size_though_its_capped_copy_would_run(relax):
    assert "3 does not divide the 128 experts" in relax.refusal("rehearse", MOE, "--expert-model-parallel-size", 3)


def test_files_are_kept_only_in_a_new_folder_outside_the_jobs(relax, tiny_model):
    job = f"--hf-checkpoint {tiny_model} --prompt-data {write_rows('a.jsonl')} --rm-type f1 --save run".split()
    job += ["--rollout-max-response-len", 8]
    assert "the job's own" in relax.refusal("rehearse", *job, "--keep-files", "run/rehearsal")
    assert "is not empty" in relax.refusal("rehearse", *job, "--keep-files", tiny_model)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("algorithm", "row"),
    [
        ("sft", {"completion": "Yes."}),
        ("dpo", {"chosen": "Yes.", "rejected": "No."}),
        ("reward", {"chosen": "Yes.", "rejected": "No."}),
    ],
)
def test_a_job_without_rollouts_rehearses(tmp_path, tiny_model, algorithm, row):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"prompt": f"Is {n} odd?"} | row) + "\n" for n in range(9)))
    flags = f"--algorithm {algorithm} --hf-checkpoint {tiny_model} --prompt-data a.jsonl --in-process"
    report = rehearse(tmp_path, *flags.split(), "--eval-prompt-data", "same", "a.jsonl")
    assert f"{algorithm} trains, evaluates and saves with torch on 1 rank" in report and "bit for bit" in report
    assert re.search(r"all \d+ weight tensors moved", report) and not re.search(r"(?m)^(Added|Proved.*engine)", report)


@pytest.mark.parametrize("name", sorted(file.name for file in (SCRIPTS.parent / "multimodal").glob("*gpu*.sh")))
def test_a_script_with_media_shrinks_to_a_model_that_takes_them(tmp_path, name):
    """In one process, which spares each a cluster. `python -m benchmarks.media rehearsals` runs them as they are."""
    pytest.importorskip("megatron")
    one = "--tensor-model-parallel-size 1 --expert-model-parallel-size 1 --rollout-num-gpus-per-engine 1 --in-process"
    script, resource = SCRIPTS.parent / "multimodal" / name, '{"actor": [1, 1], "rollout": [1, 1]}'
    report = rehearse(tmp_path, script, *one.split(), "--resource", resource)
    assert re.search(r"grpo trains with media .* and megatron on 1 rank", report) and "bit for bit" in report
    assert re.search(r"all \d+ weight tensors moved", report)


def test_each_source_and_held_out_set_is_shrunk_and_tried(tmp_path, roomy_model):
    recipe = SCRIPTS.parents[2] / "configs/recipes/maths_and_code.yaml"
    report = rehearse(tmp_path, recipe, "--hf-checkpoint", roomy_model, "--in-process")
    assert "response tokens 40 -> 16" in report and "bit for bit" in report
    assert "the reward of maths gives 1 for stating the label, 0 for no answer" in report
