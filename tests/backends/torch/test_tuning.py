"""LoRA, and the options that save memory without changing the result."""

import asyncio
import json
import math
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification

import relax
from relax.backends.export import export_model
from relax.backends.learner import Learner
from relax.backends.protocols import Rank, Request, Sampling
from relax.backends.torch.engine import TorchEngine
from relax.checkpoint.identity import identity_of
from relax.checkpoint.store import CheckpointStore
from relax.cli.main import main
from relax.config.settings import Settings
from relax.errors import UsageError
from relax.sample import Trajectory
from tests.backends.torch.helpers import make_trainer, padded_scores, random_batch, stock_model, update
from tests.runs import write_rows
from tests.tiny import save_tiny_model


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("option", ["activation_checkpointing", "activation_offload", "optimizer_in_backward"])
def test_saving_memory_changes_no_update(tiny_model, option, dtype):
    found = []
    for options in ({}, {option: True}):
        trainer = make_trainer(tiny_model, clip_grad=0, adam_eps=1e-4, weight_decay=0.1, dtype=dtype, **options)
        norms = [update(trainer, random_batch(), 1e-3).grad_norm for _ in range(2)]
        found.append((norms, trainer.optimizer.masters))
    torch.testing.assert_close(found[1], found[0], atol=1e-5, rtol=1e-5)


def test_checkpointing_holds_fewer_activations_and_stepping_in_backward_no_gradients(tiny_model):
    def held(**options):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            update(make_trainer(tiny_model, **options), random_batch(), 0)
        return sum(sizes)

    assert held(activation_checkpointing=True) < held() / 2
    trainer, alive = make_trainer(tiny_model, clip_grad=0, optimizer_in_backward=True), []
    parameters = list(trainer.model.parameters())
    parameters[0].register_hook(lambda _: alive.append(sum(p.grad is not None for p in parameters)))
    update(trainer, random_batch(), 1e-3)
    assert alive == [0]


def trained_adapter(model, **options):
    settings = Settings(
        hf_checkpoint=model, lora_rank=4, lora_alpha=12, use_kl_loss=True, weight_sync_bucket_mb=1, **options
    )
    learner = Learner(settings, Rank())
    for _ in range(2):
        update(learner.policy, random_batch(), 1e-2)
    return settings, learner


def saved(learner, settings, folder):
    store = CheckpointStore(folder)
    learner.save(staged := store.staging())
    return store.commit(staged, 1, {"identity": identity_of(settings, type(folder)(settings.hf_checkpoint), None)})


def test_an_adapter_is_saved_alone_loads_in_peft_and_merges_on_export(tiny_model, tmp_path):
    (settings, learner), batch = trained_adapter(tiny_model), random_batch()
    checkpoint = saved(learner, settings, tmp_path)
    assert sorted(f.name for f in (checkpoint / "model").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    export_model(checkpoint, tmp_path / "merged")
    ours, reference = (np.concatenate(learner.policy.log_probs(batch, reference=off)) for off in (False, True))
    adapted = PeftModel.from_pretrained(stock_model(tiny_model), checkpoint / "model")
    for found, model in (
        (ours, adapted),
        (ours, stock_model(tmp_path / "merged")),
        (reference, stock_model(tiny_model)),
    ):
        assert found == pytest.approx(torch.cat(padded_scores(model, batch)[0]).detach().numpy(), abs=1e-4)
    assert np.abs(ours - reference).max() > 0.1 and learner.policy._reference is None
    with pytest.raises(UsageError, match="is not the model that the adapter"):
        export_model(checkpoint, tmp_path / "wrong", save_tiny_model(tmp_path / "other", seed=1))
    assert not (tmp_path / "wrong").exists()


def test_a_reward_models_adapter_keeps_its_head(tiny_model, tmp_path):
    settings, learner = trained_adapter(tiny_model, algorithm="reward")
    export_model(saved(learner, settings, tmp_path), tmp_path / "merged")
    (score,) = learner.policy.log_probs([Trajectory(np.array([5, 6, 7, 0]), np.array([3]))])
    stock = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    assert score[0] == pytest.approx(stock(torch.tensor([[5, 6, 7]])).logits.item(), abs=1e-4)


def test_only_the_adapter_goes_to_a_torch_engine_and_all_is_merged_for_sglang(tiny_model):
    settings, learner = trained_adapter(tiny_model, lora_target_modules=["q_proj", "down_proj"])
    assert {name.split(".", 4)[4] for name, _ in learner.policy.named_weights()} == {
        f"{layer}.lora_{half}" for layer in ("q_proj", "down_proj") for half in "AB"
    }

    async def scenario():
        engine = TorchEngine(settings, 0)
        for version in (1, 2):  # The second must not add to the first.
            await engine.begin_update()
            await engine.load_tensors(learner.policy.named_weights())
            await engine.finish_update(version)
        return engine, await engine.generate([Request([1, 2, 3], [0], Sampling(8))])

    engine, [[completion]] = asyncio.run(scenario())
    (expected,) = learner.policy.log_probs([Trajectory(np.array([1, 2, 3, *completion.tokens]), np.arange(3, 11))])
    assert completion.log_probs == pytest.approx(expected, abs=1e-4)
    _, merged = trained_adapter(tiny_model, lora_target_modules=["q_proj", "down_proj"], rollout_backend="sglang")
    torch.testing.assert_close(dict(merged.policy.named_weights()), dict(engine.model.named_parameters()))
    with pytest.raises(UsageError, match="are: down_proj, gate_proj"):
        make_trainer(tiny_model, lora_rank=2, lora_target_modules=["query"])


def test_a_run_is_scored_alike_after_its_model_has_moved(tiny_model, tmp_path, capsys):
    model, run = shutil.copytree(tiny_model, tmp_path / "model"), str(tmp_path / "run")
    rows = write_rows(
        tmp_path / "pairs.jsonl", [{"prompt": f"Say {n}:", "chosen": "a", "rejected": "b"} for n in range(4)]
    )
    job = {"algorithm": "dpo", "lora_rank": 2, "lr": 1e-2, "num_rollout": 2, "rollout_batch_size": 4}
    relax.train(hf_checkpoint=str(model), prompt_data=rows, run_dir=run, **job)

    def scored(*flags, status=0):
        capsys.readouterr()
        assert main(["eval", run, *flags]) == status
        return capsys.readouterr()

    before = json.loads(scored().out)
    assert before["eval.eval.loss"] < math.log(2) - 0.01  # That is the loss of the model without its adapter.
    moved = model.rename(tmp_path / "moved")
    assert "Say where it is with --lora-base" in scored(status=2).err
    assert json.loads(scored("--lora-base", str(moved)).out) == before
