"""Against real TRL, on a tiny model."""

import math

import pytest

from relax.doctor import attach
from relax.errors import UsageError
from relax.record import Run


def length(completions, **_):
    return [len(completion[0]["content"]) / 10 for completion in completions]


def has_digit(completions, **_):
    return [float(any(letter.isdigit() for letter in completion[0]["content"])) for completion in completions]


@pytest.fixture
def make_trainer(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "1")  # Otherwise TRL reports each trainer to the Hub.
    monkeypatch.setenv("COMET_ERROR_TRACKING_ENABLE", "false")  # transformers imports Comet if it is installed.
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def make_trainer(kind="GRPO", rewards=(length, has_digit), **options):
        data = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": f"{i}?"}]} for i in range(4)])
        config = {
            "output_dir": str(tmp_path / "out"),
            "per_device_train_batch_size": 8,
            "per_device_eval_batch_size": 16,
            "num_generations": 4,
            "max_completion_length": 4,
            "generation_kwargs": {"forced_eos_token_id": 257},
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "use_cpu": True,
            "bf16": False,
            "disable_tqdm": True,
        }
        args = getattr(trl, f"{kind}Config")(**config | options)
        return getattr(trl, f"{kind}Trainer")(
            model=tiny_model, reward_funcs=list(rewards), args=args, train_dataset=data, eval_dataset=data
        )

    return make_trainer


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_the_recording_agrees_with_trl_s_own_log(make_trainer, tmp_path, kind):
    options = {"reward_weights": [1.0, 0.5], "eval_strategy": "steps", "eval_steps": 2, "beta": 0.1}
    trainer = make_trainer(kind, max_steps=3, **options)
    attach(trainer, tmp_path / "run", keep_samples="all")
    trainer.train()
    run, history = Run.open(tmp_path / "run"), trainer.state.log_history
    assert (run.status, run.settings["trainer"], run.settings["beta"]) == ("finished", f"{kind}Trainer", 0.1)
    assert [row["step"] for row in run.steps()] == [1, 2, 3]
    names = {"reward": "reward_mean", "kl": "kl_mean", "entropy": "entropy_mean", "grad_norm": "grad_norm"}
    names |= {"rewards/length/mean": "reward_component.length", "clip_ratio/region_mean": "clip_fraction"}
    for row, theirs in zip(run.steps(), [entry for entry in history if "reward" in entry], strict=True):
        assert {name: row[ours] for name, ours in names.items()} == {name: theirs[name] for name in names}
        samples = run.samples(row["step"])
        assert math.fsum(sample["reward"] for sample in samples) / 8 == pytest.approx(theirs["reward"])
        assert [sample["group"] for sample in samples] == [0] * 4 + [1] * 4
        assert all(s["reward_components"]["length"] == pytest.approx(len(s["response"]) / 10) for s in samples)
    assert run.steps()[1]["eval.eval.reward_mean"] == next(e["eval_reward"] for e in history if "eval_reward" in e)


def test_a_crash_is_recorded_and_a_resume_shows_each_step_once(make_trainer, tmp_path):
    def fragile(completions, trainer_state, **_):
        if trainer_state.global_step == 3:
            raise RuntimeError("the grader fell over")
        return length(completions)

    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    trainer = make_trainer(rewards=[fragile], **options)
    attach(trainer, tmp_path / "run")
    with pytest.raises(RuntimeError, match="fell over"):
        trainer.train()
    assert (Run.open(tmp_path / "run").status, len(Run.open(tmp_path / "run").steps())) == ("failed", 3)
    trainer = make_trainer(rewards=[length], **options)
    attach(trainer, tmp_path / "run")
    trainer.train(resume_from_checkpoint=True)
    steps = Run.open(tmp_path / "run").steps()
    assert [(row["step"], "reward_component.fragile" in row) for row in steps] == [(i, i < 3) for i in (1, 2, 3, 4)]


def test_halting_stops_training_and_keeps_a_checkpoint_from_before(make_trainer, tmp_path, caplog):
    def goes_flat(completions, trainer_state, **_):
        return [float(i % 4 == 0 and trainer_state.global_step < 20) for i in range(len(completions))]

    trainer = make_trainer(rewards=[goes_flat], max_steps=100, save_strategy="steps", save_steps=15, save_total_limit=1)
    attachment = attach(trainer, tmp_path / "run", halt=True)
    trainer.train()
    run, finding = Run.open(tmp_path / "run"), attachment.doctor.halt
    assert run.status == "halted" and 20 < trainer.state.global_step < 100
    assert finding.signature_id in ("REWARD_STD_DEATH", "DEGENERATE_GROUPS", "ADV_COLLAPSE")
    assert attachment.kept_checkpoint == tmp_path / "out/before-onset-15"
    trainer._save_checkpoint(trainer.model, None)  # As the end of an epoch might. It prunes the older one.
    assert (attachment.kept_checkpoint / "model.safetensors").is_file()
    assert not (tmp_path / "out/checkpoint-15").exists()
    assert str(attachment.kept_checkpoint) in caplog.text


def test_only_a_trainer_can_be_attached(tmp_path):
    with pytest.raises(UsageError, match="not str"):
        attach("model", tmp_path)
