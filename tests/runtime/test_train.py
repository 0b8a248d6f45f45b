"""`relax train` from end to end, on its own private cluster."""

import json
import re
import subprocess
import sys

import psutil
import pytest
import requests
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from relax.record import Run
from tests.forked import relax
from tests.runtime.jobs import ROWS, Job, without_timings
from tests.runtime.rewards import letters

pytestmark = pytest.mark.cluster

STEPS = 12


@pytest.fixture(scope="module")
def healthy(tiny_model, tmp_path_factory):
    """A whole run, with what was seen of its routes and sockets on the way."""
    folder = tmp_path_factory.mktemp("healthy")
    flags = f"--num-rollout {STEPS} --global-batch-size 8 --rollout-temperature 0.7 --use-kl-loss --entropy-coef 0.001"
    flags += " --kl-target 0.01 --kl-horizon 40"
    held_out = ("--eval-prompt-data", "own", str(folder / "rows.jsonl"), "--eval-interval", "5")
    with Job(tiny_model, folder, flags).allow(STEPS - 1) as job:
        job.arguments += held_out
        job.start("--save-hf", str(folder / "hf"), prefix=())
        job.reach(STEPS - 1)
        urls = job.events("routes")[0]
        actor = psutil.Process(job.events("trainer_started")[0]["pids"][0])
        with open(actor.environ()["RAY_AUTH_TOKEN_PATH"]) as file:  # noqa: PTH123
            job.token = file.read().strip()

        def ask(method, url, token, **body):
            return requests.request(method, url, headers={"Authorization": f"Bearer {token}"}, timeout=60, **body)

        routes = [
            ("GET", urls["trainer"] + "/status"),
            ("GET", urls["rollout"] + "/engines"),
            ("POST", urls["rollout"] + "/engines"),
        ]
        job.answers = {
            token: [ask(*route, token).status_code for route in routes] for token in ("", "wrong", job.token)
        }
        job.bad_bodies = [
            ask(*routes[2], job.token, data=data).status_code for data in ("{", '{"count": 0}', "1" * 70_000)
        ]
        job.addresses = {
            c.laddr.ip for p in job.descendants() if p.is_running() for c in p.net_connections() if c.status == "LISTEN"
        }
        job.libraries = {area.path for area in psutil.Process(job.process.pid).memory_maps()}
        yield job.finish()


def test_it_learns_and_the_engine_keeps_up_with_the_trainer(healthy):
    rows = [json.loads(line) for line in relax("metrics", healthy.run_dir).stdout.splitlines()]
    assert [row["step"] for row in rows] == list(range(STEPS + 1))
    assert [row["step"] for row in rows if "eval.own.pass@1" in row] == [0, 5, 10, STEPS]
    assert sum(row["reward_mean"] for row in rows[-3:]) > sum(row["reward_mean"] for row in rows[1:4]) + 0.3
    assert max(row["logprob_gap_max"] for row in rows[1:]) < 1e-3
    assert rows[1]["kl_mean"] < 1e-6 < 1e-2 < rows[-1]["kl_mean"]


WITHOUT_RAY = "import sys; sys.modules['ray'] = None; from relax.cli.main import main; sys.exit(main())"


def test_in_process_and_without_ray_it_ends_with_the_same_bytes(healthy, tmp_path):
    words = ["train", *healthy.arguments, "--in-process", "--run-dir", tmp_path]
    done = subprocess.run([sys.executable, "-c", WITHOUT_RAY, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name in ("model/model.safetensors", "optimizer.safetensors"):
        ours, theirs = (run / f"checkpoints/step-{STEPS:06d}" / name for run in (tmp_path, healthy.run_dir))
        assert ours.read_bytes() == theirs.read_bytes()
    ours, theirs = (Run.open(run).steps() for run in (tmp_path, healthy.run_dir))
    assert without_timings(ours) == without_timings(theirs)
    assert [set(row) for row in ours] == [set(row) for row in theirs]
    assert ours[-1]["kl_scale"] > 1.5


def test_a_healthy_log_has_one_line_a_step_and_nothing_alarming(healthy):
    log = healthy.log.replace(str(healthy.folder), "")
    assert len(re.findall(r"(?im)^.*step\s+[0-9]", log)) == STEPS
    assert not re.findall(r"(?im)^.*(?:error|traceback|exception|cuda|oom).*$", log)


def test_the_cluster_is_private_and_gone_afterwards(healthy):
    assert healthy.answers == {"": [401] * 3, "wrong": [401] * 3, healthy.token: [200, 200, 400]}
    assert healthy.bad_bodies == [400, 400, 413]
    assert {address.removeprefix("::ffff:") for address in healthy.addresses} <= {"127.0.0.1", "::1"}
    assert not healthy.survivors()
    assert not [f for f in healthy.folder.rglob("*") if f.is_file() and healthy.token.encode() in f.read_bytes()]


def test_the_controller_loads_no_torch(healthy):
    assert [path for path in healthy.libraries if "tokenizers" in path]
    assert not [path for path in healthy.libraries if "libtorch" in path]


def test_the_export_scores_in_stock_transformers_what_eval_reported(healthy):
    out = healthy.folder / "exported"
    assert relax("export", healthy.run_dir, out).returncode == 0
    reported = json.loads(relax("eval", healthy.run_dir).stdout)["eval.own.reward_mean"]
    model, tokenizer, rewards = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out), []
    for row in range(ROWS):
        prompt = torch.tensor([tokenizer.encode(f"Say {'a' * row}:")])
        tokens = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :].tolist()
        text = tokenizer.decode([token for token in tokens if token != tokenizer.eos_token_id])
        rewards.append(letters(None, type("Sample", (), {"response": text})))
    assert reported == pytest.approx(sum(rewards) / ROWS) == healthy.steps()[-1]["eval.own.reward_mean"]
    assert reported > 0
    assert (out / "model.safetensors").read_bytes() == (healthy.folder / "hf" / "model.safetensors").read_bytes()


def test_a_changed_setting_is_refused_by_name_and_nothing_is_lost(healthy):
    result = relax("train", *healthy.arguments, "--seed", "9", "--num-rollout", "99")
    assert (result.returncode, "--seed was 1234 and is now 9" in result.stderr) == (2, True)
    assert len(healthy.steps()) == STEPS


def test_a_failing_reward_is_left_out_and_then_stops_the_run_with_its_traceback(tiny_model, tmp_path):
    with Job(tiny_model, tmp_path, "--num-rollout 5", reward="raises_later").start("--in-process") as job:
        job.finish(status=1)
    assert [row["reward_fault_frac"] for row in job.steps()] == [1 / 16]
    assert 'return sample.metadata["no such key"]' in job.log
    assert "relax/runtime" not in job.log
    assert not job.survivors()
