"""Each cause is provoked in a real run of the torch engine, and must get its name."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from relax.backends.torch import engine, sampling
from relax.backends.torch.engine import TorchEngine
from relax.backends.torch.scoring import LogProbModel
from relax.config.settings import Settings
from relax.explain.gap import explain_gap
from relax.record import Run
from tests.explain.gap_runs import DOWN, train, with_config
from tests.tiny import save_tiny_model


def on_the_way(monkeypatch, change):
    """The engine gets `change(name, tensor, the first version of it)` in place of each tensor."""
    load, first = TorchEngine.load_tensors, {}

    async def load_changed(self, weights, *, share=False):
        await load(self, [(name, change(name, t, first.setdefault(name, t.clone()))) for name, t in weights])

    monkeypatch.setattr(TorchEngine, "load_tensors", load_changed)


def with_engine_model(monkeypatch, change):
    load = engine.load_model
    monkeypatch.setattr(engine, "load_model", lambda name, *others: change(lambda name=name: load(name, *others)))


@pytest.fixture(scope="module")
def experts_model(tmp_path_factory):
    """Its routers nearly tie, and one expert makes much of a token's state, as in no healthy dense model."""
    folder = tmp_path_factory.mktemp("experts")
    save_tiny_model(folder, "qwen3_moe", num_experts=8, num_experts_per_tok=1)
    model = engine.load_model(str(folder), Settings(), torch.float32).requires_grad_(False)
    for layer in model.model.layers:
        layer.mlp.gate.weight.copy_(layer.mlp.gate.weight[:1] + 0.02 * layer.mlp.gate.weight)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("dtype", "least", "most"), [("float32", 1e-7, 1e-5), ("bfloat16", 1e-3, 0.05)])
def test_a_healthy_run_is_rounding_of_the_size_that_its_dtype_has(tiny_model, tmp_path, dtype, least, most):
    run = train(tmp_path, tiny_model, dtype=dtype, rollout_temperature=0.7, rollout_top_p=0.8)
    for step in (None, 1, 2, 3):
        found = explain_gap(run, step)
        assert (found.cause, found.is_fault) == ("rounding", False)
        assert least < found.facts["rounding"]["mean"] < most
        assert dtype in found.summary


@pytest.mark.parametrize(
    "options", [{"weight_decay": 0.5}, {"lora_rank": 4, "lr": 1e-2}, {"dtype": "bfloat16", "lr": 1e-2}], ids=str
)
def test_the_last_step_has_its_weights_though_only_the_final_checkpoint_is_kept(tiny_model, tmp_path, options):
    found = explain_gap(train(tmp_path, tiny_model, steps=4, **options), 4)
    assert (found.cause, found.facts["reference_version"]) == ("rounding", 3)
    assert found.facts["engine_to_reference"]["mean"] < (0.03 if "dtype" in options else 1e-5)


@pytest.mark.parametrize("options", [{}, {"global_batch_size": 4}, {"dtype": "bfloat16", "lr": 1e-2}], ids=str)
def test_an_engine_that_takes_no_update_is_stale(tiny_model, tmp_path, monkeypatch, options):
    on_the_way(monkeypatch, lambda name, tensor, first: first)
    found = explain_gap(train(tmp_path, tiny_model, steps=6, **options), 5 if "global_batch_size" in options else None)
    assert (found.cause, found.facts["engine_version"], found.facts["tensors"]) == ("stale_weights", 0, [])


@pytest.mark.parametrize(
    "tensors",
    [
        [DOWN],
        ["model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.up_proj.weight"],
        ["model.embed_tokens.weight"],
    ],
    ids=len,
)
def test_stale_tensors_are_named(tiny_model, tmp_path, monkeypatch, tensors):
    on_the_way(monkeypatch, lambda name, tensor, first: first if name in tensors else tensor)
    found = explain_gap(train(tmp_path, tiny_model, steps=5), None)
    tied = ["lm_head.weight"] * ("model.embed_tokens.weight" in tensors)
    assert (found.cause, sorted(found.facts["tensors"])) == ("stale_weights", sorted(tensors + tied))


@pytest.mark.parametrize("modules", [["7.mlp.down_proj"], ["3.mlp.up_proj", "8.mlp.down_proj"]], ids=len)
def test_stale_tensors_are_told_from_a_hundred_with_similar_effects(tmp_path, monkeypatch, modules):
    tensors = [f"model.layers.{module}.weight" for module in modules]
    on_the_way(monkeypatch, lambda name, tensor, first: first if name in tensors else tensor)
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=12)
    found = explain_gap(train(tmp_path, model, steps=2, lr=1e-4, rollout_max_response_len=8), 2)
    assert (found.cause, found.facts["tensors"]) == ("stale_weights", tensors)


@pytest.mark.parametrize(
    ("tensor", "damage", "change"),
    [(DOWN, "all zeros", torch.zeros_like), ("model.layers.0.self_attn.o_proj.weight", "transposed", torch.t)],
)
def test_a_damaged_tensor_is_named(tiny_model, tmp_path, monkeypatch, tensor, damage, change):
    on_the_way(monkeypatch, lambda name, value, first: change(value) if name == tensor else value)
    found = explain_gap(train(tmp_path, tiny_model, steps=1), None)
    assert (found.cause, found.facts["damage"]) == ("damaged_weights", damage)
    # An MLP adds nothing, whichever of its matrices is zero, or the norm before it.
    same = ["mlp.up_proj", "mlp.gate_proj", "post_attention_layernorm"] * (tensor == DOWN)
    expected = [[tensor], *([f"model.layers.1.{name}.weight"] for name in same)]
    assert sorted([found.facts["tensors"], *found.facts["alternatives"]]) == sorted(expected)


@pytest.mark.parametrize(
    ("function", "turn", "kind", "dtype"),
    [
        ("strips_the_third_prompt", 3, "added", "bfloat16"),
        ("sends_a_newline_more", 2, "dropped", "float32"),
        ("sends_text", 2, "encoded_again", "float32"),
        ("replaces_a_token", 2, "replaced", "float32"),
        ("shifts_the_log_probs", 1, "shifted", "float32"),
    ],
)
def test_changed_tokens_are_named_with_their_turn(tiny_model, tmp_path, function, turn, kind, dtype):
    path = f"tests.explain.gap_runs.{function}"
    found = explain_gap(train(tmp_path, tiny_model, steps=1, custom_generate_function_path=path, dtype=dtype), None)
    assert (found.cause, found.facts["turn"], found.facts["changes"][0]["kind"]) == ("changed_tokens", turn, kind)


def test_one_changed_sample_among_64_is_found(tiny_model, tmp_path):
    options = {"custom_generate_function_path": "tests.explain.gap_runs.spoils_one_sample", "n_samples_per_prompt": 32}
    found = explain_gap(train(tmp_path, tiny_model, steps=1, **options), None)
    assert [(change["sample"], change["turn"]) for change in found.facts["changes"]] == [(37, 3)]


def test_a_temperature_that_is_applied_twice_is_measured(tiny_model, tmp_path, monkeypatch):
    sample = sampling._sample_alike
    monkeypatch.setattr(sampling, "_sample_alike", lambda logits, *others: sample(logits / 0.75, *others))
    found = explain_gap(train(tmp_path, tiny_model, steps=1, rollout_temperature=0.75, kernels="torch"), None)
    assert (found.cause, found.facts["engine_temperature"]) == ("temperature", pytest.approx(0.75**2, abs=1e-4))


@pytest.mark.parametrize(("top_p", "top_k", "told"), [(0.8, 50, True), (1.0, 20, False), (0.9, -1, False)])
def test_log_probs_that_are_renormalised_name_the_cut(tiny_model, tmp_path, monkeypatch, top_p, top_k, told):
    sample, warpers = sampling._sample_alike, [TopKLogitsWarper(top_k)] if top_k > 0 else []

    def renormalised(logits, options, uniform):
        cut = LogitsProcessorList([*warpers, TopPLogitsWarper(top_p)])(None, logits)
        return sample(cut, replace(options, top_p=1.0, top_k=-1), uniform)

    monkeypatch.setattr(sampling, "_sample_alike", renormalised)
    options = {"rollout_top_p": top_p, "rollout_top_k": top_k} if told else {}
    found = explain_gap(train(tmp_path, tiny_model, steps=1, kernels="torch", **options), None)
    assert (found.cause, found.facts["top_p"], found.facts["top_k"]) == ("truncated_sampling", top_p, top_k)


def test_a_config_value_that_differs_is_named(tiny_model, tmp_path, monkeypatch):
    other = with_config(tiny_model, tmp_path / "other", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    with_engine_model(monkeypatch, lambda load: load(other))
    found = explain_gap(train(tmp_path, tiny_model, steps=1), None)
    assert found.cause == "config"
    assert found.facts["differences"] == {"rope_parameters.rope_theta": {"engine": 5e5, "trainer": 1e4}}


def test_experts_that_rounding_changes_are_named_and_replay_mends_it(experts_model, tmp_path, monkeypatch):
    def route_in_float32(router, states):
        logits = states.flatten(0, -2).float() @ router.weight.float().T
        return logits, torch.ones_like(states.flatten(0, -2)[:, :1]), logits.argmax(-1, keepdim=True)

    def with_exact_routers(load):
        model = load()
        for layer in model.model.layers:
            layer.mlp.gate.forward = partial(route_in_float32, layer.mlp.gate)
        return model

    with_engine_model(monkeypatch, with_exact_routers)
    options = {"steps": 1, "dtype": "bfloat16", "kernels": "torch"}
    found = explain_gap(train(tmp_path / "free", experts_model, **options), None)
    assert (found.cause, found.facts["replayed"]) == ("expert_routing", False)
    mended = explain_gap(train(tmp_path / "replayed", experts_model, use_rollout_routing_replay=True, **options), None)
    assert mended.cause == "rounding"
    assert mended.facts["recorded_gap"]["mean"] < found.facts["recorded_gap"]["mean"] / 3


def test_experts_that_are_recorded_for_the_wrong_tokens_are_named(experts_model, tmp_path, monkeypatch):
    completion = engine._completion
    monkeypatch.setattr(
        engine, "_completion", lambda row: replace(completion(row), routed_experts=np.roll(row.experts, 1, 0))
    )
    found = explain_gap(train(tmp_path, experts_model, steps=1, use_rollout_routing_replay=True), None)
    assert (found.cause, found.facts["replayed"]) == ("expert_routing", True)


@pytest.mark.parametrize(("layer", "module"), [(2, "mlp"), (1, "self_attn"), (None, None)])
def test_the_first_layer_that_diverges_is_named(tmp_path, monkeypatch, layer, module):
    def with_a_wrong_kernel(load):
        model = load()
        if module == "mlp":
            for each in model.model.layers[layer:]:
                each.mlp.act_fn = torch.nn.ReLU()
        elif module:
            model.model.layers[layer].self_attn.scaling *= 1.1
        else:
            model.model.norm.variance_epsilon = 0.01
        return model

    with_engine_model(monkeypatch, with_a_wrong_kernel)
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=4)
    found = explain_gap(train(tmp_path, model, steps=1, kernels="torch"), None)
    assert (found.cause, found.facts["layer"], found.facts["module"]) == ("layer", layer, module)


def test_a_trainer_that_forgets_the_temperature_is_blamed(tiny_model, tmp_path, monkeypatch):
    create = LogProbModel.__init__
    monkeypatch.setattr(LogProbModel, "__init__", lambda self, network, _, **options: create(self, network, 1.0))
    assert explain_gap(train(tmp_path, tiny_model, steps=1, rollout_temperature=0.7), None).cause == "trainer"


def test_a_gap_that_no_experiment_accounts_for_gets_no_name(tiny_model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        on_the_way(patch, lambda name, tensor, first: tensor + 0.05 * torch.randn_like(tensor) * (name == DOWN))
        noisy = train(tmp_path / "noisy", tiny_model, steps=2)
    path = "tests.explain.gap_runs.sends_a_secret_hint"
    hinted = train(tmp_path / "hinted", tiny_model, steps=1, custom_generate_function_path=path)
    for run in (noisy, hinted):
        found = explain_gap(run, None)
        assert (found.cause, found.is_fault) == ("unexplained", True)
        assert found.summary.startswith("No experiment accounts for the gap")
        assert "it does not repeat the gap" in found.as_text()
    assert "in turn 2" in found.as_text()


def test_stale_tokens_of_an_asynchronous_run_are_no_gap(tiny_model, tmp_path):
    run = train(tmp_path, tiny_model, steps=4, max_staleness=1, partial_rollout=True, save_interval=1)
    assert Run.open(run).columns()["staleness_max"][-3:].max() == 1
    assert explain_gap(run, None).cause == "rounding"


def test_a_step_is_judged_by_the_settings_that_it_ran_with(tiny_model, tmp_path):
    train(tmp_path, tiny_model, steps=1, rollout_temperature=0.6)
    run = train(tmp_path, tiny_model, steps=2)
    assert all(explain_gap(run, step).facts["engine_to_reference"]["max"] < 1e-4 for step in (1, 2))


def test_a_run_that_began_with_load_has_its_first_weights_there(tiny_model, tmp_path):
    first = train(tmp_path / "first", tiny_model, steps=2)
    found = explain_gap(train(tmp_path / "second", tiny_model, steps=6, load=str(first)), 3)
    assert found.facts["reference_version"] == 2
    assert found.facts["engine_to_reference"]["max"] < 1e-4
