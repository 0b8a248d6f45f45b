"""`relax check` and `relax migrate` on scripts of our own, in the styles of slime, verl and the earlier Relax."""

import sys
from pathlib import Path

import pytest
import yaml

from relax.cli.given_job import given_job
from relax.cli.main import main
from relax.config.flags import Parser
from tests.preflight.commands import ROOT

# Qwen3-30B-A3B, under a name that has no shipped config.
SHAPE = """
MODEL_ARGS=(--swiglu --disable-bias-linear --qk-layernorm --group-query-attention --num-query-groups 4
  --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 32 --kv-channels 128
  --normalization RMSNorm --norm-epsilon 1e-6 --position-embedding-type rope --rotary-base 1000000
  --untie-embeddings-and-output-weights --vocab-size 151936 --num-experts 128 --moe-router-topk 8
  --moe-ffn-hidden-size 768 --moe-layer-freq '[1]*48' --moe-router-score-function softmax --moe-aux-loss-coeff 0)
"""
SLIME = """
pkill -9 sglang; ray stop --force; sleep 30
set -ex
pip install -e /nowhere/slime
hf download team/Mine-30B --local-dir /nowhere/Mine-30B
source /nowhere/slime/scripts/models/mine.sh
ray start --head --num-gpus 8
ray job submit --address http://127.0.0.1:8265 --runtime-env-json '{"env_vars": {"NCCL_NVLS_ENABLE": "1"}}' \\
  -- python3 train.py --actor-num-nodes 2 --actor-num-gpus-per-node 4 --colocate "${MODEL_ARGS[@]}" \\
  --hf-checkpoint /nowhere/Mine-30B --ref-load /nowhere/Mine-30B_torch_dist --load /nowhere/out --save /nowhere/out \\
  --prompt-data /nowhere/sums.jsonl --input-key prompt --label-key label --apply-chat-template --rm-type deepscaler \\
  --num-rollout 100 --rollout-batch-size 16 --n-samples-per-prompt 8 --num-steps-per-rollout 4 --balance-data \\
  --rollout-max-response-len 4096 --over-sampling-batch-size 32 --advantage-estimator gspo --eps-clip 4e-4 \\
  --dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std \\
  --lr 1e-6 --lr-warmup-fraction 0.1 --tensor-model-parallel-size 2 --expert-model-parallel-size 8 \\
  --expert-tensor-parallel-size 1 --use-dynamic-batch-size --max-tokens-per-gpu 8192 --rollout-num-gpus-per-engine 4 \\
  --attention-dropout 0.0 --hidden-dropout 0.0 --wandb-key 0123456789abcdef0123
"""
VERL = """
set -x
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.model.path=Qwen/Qwen3-4B \\
  data.train_files=/nowhere/gsm8k/train.parquet data.val_files=/nowhere/gsm8k/test.parquet data.train_batch_size=64 \\
  data.max_prompt_length=256 data.max_response_length=1024 data.filter_overlong_prompts=True data.truncation='error' \\
  actor_rollout_ref.actor.optim.lr=3e-6 actor_rollout_ref.actor.ppo_mini_batch_size=16 actor_rollout_ref.rollout.n=5 \\
  actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.actor.kl_loss_coef=0.002 \\
  actor_rollout_ref.actor.fsdp_config.param_offload=False actor_rollout_ref.rollout.name=vllm \\
  trainer.logger='["console"]' trainer.n_gpus_per_node=4 trainer.nnodes=2 trainer.test_freq=5 \\
  trainer.total_epochs=3 "$@"
"""
EARLIER = """
source "${MODEL_CONFIG_DIR}/qwen3-vl-4B.sh"
ray job submit -- python3 -m relax.entrypoints.train "${MODEL_ARGS[@]}" --fully-async --max-staleness 2 \\
  --resource '{"actor": [1, 4], "rollout": [1, 2], "reference": [1, 1], "actor_fwd": [1, 1], "advantages": [1, 0]}' \\
  --ref-actor-config '{"tensor_model_parallel_size": 1}' --hf-checkpoint /nowhere/Qwen3-VL-4B-Instruct \\
  --prompt-data /nowhere/pictures.parquet --use-streaming-dataset --multimodal-keys '{"image": "image"}' \\
  --apply-chat-template --rm-type openr1mm --tensor-model-parallel-size 2 --partial-rollout \\
  --partial-rollout-max-aborted-count 3 --use-tis \\
  --custom-tis-function-path relax.backends.megatron.loss.icepop_function
"""


@pytest.fixture
def script(relax, monkeypatch):
    """Writes a script into a checkout that has a model file."""
    monkeypatch.setenv("WANDB_API_KEY", "")
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("scripts/models").mkdir(parents=True)

    def write(text, shape=SHAPE):
        if text is not EARLIER:
            Path("scripts/models/mine.sh").write_text(shape)
        Path("scripts/run.sh").write_text(text)
        return "scripts/run.sh"

    return write


@pytest.fixture
def migrate(relax, capsys):
    def run(*words, status=0):
        assert main(["migrate", *map(str, words)]) == status, capsys.readouterr().err
        out, run.err = capsys.readouterr()
        Path("job.yaml").write_text(out)
        return yaml.safe_load(out)

    return run


def settings_of(*words):
    with given_job(list(map(str, words)), Parser("", "", "")) as job:
        job.translation.obstacles.raise_if_any()
        return job.settings.model_dump()


def test_a_script_of_slimes_passes_with_its_flags_for_the_model(relax, script):
    report = relax.report("check", script(SLIME))
    assert "qwen3_moe, about 30.5B parameters" in report["Model"] and "both trainers" in report["Architecture"]
    assert "128 samples a step, in 4 updates of 32" in report["Batch"]
    assert report["Placement"].startswith("8 trainer ranks on GPUs, 2 engines on 4 GPUs each; 8 GPUs in all")
    assert "The shape flags" in report["Stood in"] and "relax migrate" in report["To run it"]


def test_a_script_of_slimes_migrates_with_slimes_defaults_and_without_its_key(script, migrate):
    job = migrate(script(SLIME))
    expected = {
        "algorithm": "gspo",
        "global_batch_size": 32,
        "resource": {"actor": [1, 8], "rollout": [1, 8]},
        "dynamic_sampling_filter_path": "nonzero_std",
        "lr_warmup_fraction": 0.1,
        "weight_decay": 0.01,
        "lr_decay_style": "linear",
        "eps_clip_high": 4e-4,
    }
    assert {name: job[name] for name in expected} == expected and "ref_load" not in job
    text = Path("job.yaml").read_text()
    assert "# --num-steps-per-rollout 4" in text and "--balance-data" in text and "NCCL_NVLS_ENABLE" in text
    assert "WANDB_API_KEY" in text and "0123456789abcdef" not in text + migrate.err
    assert settings_of("job.yaml") == settings_of("scripts/run.sh")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("train.py --actor", "train_async.py --rollout-num-gpus 4 --actor", {"max_staleness": 1}),
        ("--colocate", "--rollout-num-gpus 16", {"resource": {"actor": [1, 8], "rollout": [1, 16]}}),
        ("--balance-data", "--rollout-max-context-len 5000", {"rollout_max_prompt_len": 904}),
        (
            "--balance-data",
            "--rollout-function-path slime.rollout.fully_async_rollout.generate_rollout_fully_async",
            {"fully_async": True},
        ),
        (
            "--hf-checkpoint /nowhere/Mine-30B",
            "--hf-checkpoint /nowhere/Mine-30B-FP8",
            {"hf_checkpoint": "/nowhere/Mine-30B"},
        ),
    ],
)
def test_what_is_arithmetic_is_translated(script, migrate, old, new, expected):
    job = migrate(script(SLIME.replace(old, new)))
    assert {name: job[name] for name in expected} == expected


def test_an_sft_script_of_slimes_trains_on_its_messages(script, migrate, tiny_model):
    import relax

    rows = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}\n' * 4
    Path("chats.jsonl").write_text(rows)
    job = migrate(
        script(
            f"ray job submit -- python3 train_async.py --actor-num-nodes 1 --hf-checkpoint {tiny_model} --num-epoch 2 "
            "--rollout-function-path slime.rollout.sft_rollout.generate_rollout --prompt-data chats.jsonl --lr 1e-2 "
            "--input-key messages --rollout-batch-size 2 --loss-type sft_loss --calculate-per-token-loss "
            "--disable-compute-advantages-and-returns --debug-train-only"
        )
    )
    assert job["algorithm"] == "sft" and job["resource"] == {"actor": [1, 8]}
    losses = [row["loss"] for row in relax.train(**job | {"resource": {}, "train_backend": "torch"}).steps()]
    assert len(losses) == 4 and losses[-1] < losses[0]


def test_one_report_lists_all_that_is_in_the_way(relax, script, migrate, capsys):
    flags = ["--enable-mtp-training", "--made-up", "3", "--hidden-dropout", "0.1", "--num-steps-per-rollout", "3"]
    assert main(["check", script(SLIME), *flags, "--tensor-model-parallel-size", "3"]) == 2
    out, err = capsys.readouterr()
    for part in ("multi-token prediction", "no setting --made-up", "dropout makes", "not 3 equal", "parallel layout"):
        assert part in err
    assert "both trainers" in out and err.count("relax: error: ") == 1

    job = migrate("scripts/run.sh", *flags, status=1)
    lost = {"enable_mtp_training", "made_up", "hidden_dropout", "num_steps_per_rollout"}
    assert {name.partition(".")[2] for name in job if "." in name} == lost
    assert relax.refusal("train", "job.yaml").count("was not carried over") == len(lost)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--spec slime_plugins.models.glm5.glm5 get_spec", "sparse attention"),
        ("--ref-load /nowhere/Other-7B_torch_dist", "by its name it is not Mine-30B"),
        ("--rollout-function-path mine.rollout", "a rollout of your own is"),
        ("--loss-type custom_loss", "write the loss as a --policy-loss"),
        ("--normalize-advantages", "does not whiten"),
        ("--partial-rollout --max-staleness 4 --partial-rollout-max-aborted-count 3", "--max-staleness from 1 to 3"),
    ],
)
def test_what_would_change_the_result_is_never_dropped(relax, script, migrate, flags, message):
    assert message in relax.refusal("check", script(SLIME), *flags.split())
    migrate("scripts/run.sh", *flags.split(), status=1)
    assert message in migrate.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--moe-router-topk 6", "--moe-router-topk 6"),
        ("--moe-router-score-function sigmoid", "--moe-router-score-function sigmoid"),
        ("--multi-latent-attention", "--multi-latent-attention"),
        ("--attention-output-gate", "--attention-output-gate"),
    ],
)
def test_shape_flags_are_checked_against_the_config(relax, script, flags, message):
    config = ROOT / "scripts" / "models" / "qwen3-30B-A3B.json"
    assert message in relax.refusal("check", "--model-config", config, script(SLIME), *flags.split())


def test_a_scripts_own_code_is_found_on_its_python_path(relax, script):
    Path("own").mkdir()
    Path("own/my_scoring.py").write_text("def score(args, sample): return 1")
    Path("own/my_turns.py").write_text("from slime.utils.http_utils import post")
    script(SLIME.replace('"NCCL_NVLS_ENABLE": "1"', '"PYTHONPATH": "/nowhere:own"'))
    assert (
        "my_scoring.score" in relax.report("check", "scripts/run.sh", "--custom-rm-path", "my_scoring.score")["Reward"]
    )
    refusal = relax.refusal("check", "scripts/run.sh", "--custom-generate-function-path", "my_turns.generate")
    assert "my_turns.py, which imports slime. Port it" in refusal


def test_a_script_of_the_earlier_relax_passes(relax, script, migrate):
    report = relax.report("check", script(EARLIER))
    assert "qwen3_vl" in report["Model"] and "openr1mm" in report["Reward"]
    job = migrate("scripts/run.sh")
    assert (job["tis_mode"], job["max_staleness"]) == ("mask", 2)


def test_a_script_of_verls_migrates_with_verls_defaults(script, migrate):
    job = migrate(script(VERL))
    expected = {
        "algorithm": "grpo",
        "rollout_batch_size": 64,
        "n_samples_per_prompt": 5,
        "global_batch_size": 80,
        "resource": {"actor": [1, 8], "rollout": [1, 8]},
        "colocate": True,
        "train_backend": "torch",
        "lr": 3e-6,
        "kl_loss_coef": 0.002,
        "kl_loss_type": "low_var_kl",
        "loss_aggregation": "token",
        "eps_clip_c": 3.0,
        "weight_decay": 0.01,
        "eval_prompt_data": {"gsm8k": "/nowhere/gsm8k/test.parquet"},
        "eval_interval": 5,
        "num_epoch": 3,
    }
    assert {name: job[name] for name in expected} == expected
    assert settings_of("job.yaml") == settings_of("scripts/run.sh")


def test_verls_ppo_gets_a_critic(script, migrate):
    words = ("algorithm.adv_estimator=gae", "critic.optim.lr=2e-5", "trainer.critic_warmup=4")
    job = migrate(script(VERL), *words)
    assert (job["algorithm"], job["critic_lr"], job["num_critic_only_steps"], job["lambd"]) == ("ppo", 2e-5, 3, 1)
    assert "critic" in job["resource"]


def test_a_key_of_verls_that_we_lack_is_listed(script, migrate):
    job = migrate(script(VERL), "data.truncation=left", "+algorithm.made_up=1", status=1)
    assert {name for name in job if "." in name} == {
        "not_carried_over.data.truncation",
        "not_carried_over.algorithm.made_up",
    }


@pytest.mark.parametrize("path", sorted((ROOT / "scripts" / "training").rglob("run-*.sh")), ids=lambda path: path.name)
def test_a_shipped_script_migrates_to_the_same_settings(migrate, path):
    job, ours, theirs = migrate(path), settings_of("job.yaml"), settings_of(path)
    if "cpu" in path.name:  # These put the time in the run's name.
        theirs["run_dir"] = job["run_dir"]
    assert ours == theirs
