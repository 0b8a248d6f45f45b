"""Causes that are provoked on one real SGLang server, in bfloat16, so that each must be told from its rounding."""

import asyncio
import contextlib
import time

import pytest
import requests
import torch

from relax.backends.sglang import command
from relax.backends.sglang.inspection import ServerReader
from relax.backends.sglang.server import Server
from relax.backends.torch.trainer import TorchTrainer
from relax.explain.gap import explain_gap
from tests.backends.sglang.helpers import require_sglang, settings_for
from tests.explain import gap_runs
from tests.explain.gap_runs import DOWN, contents, with_config

pytestmark = pytest.mark.cluster

FLAGS = "--device cpu --dtype bfloat16 --attention-backend torch_native --max-total-tokens 4096 --sleep-on-idle"


@pytest.fixture(scope="module")
def url(tiny_model):
    """Its log-probs are from before the temperature, which only a temperature other than 1 shows."""
    require_sglang()
    environment = command.server_environment(settings_for(), "cpu", 1, 1) | {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}
    flags = ["--model-path", tiny_model, *FLAGS.split()]
    server = Server(command.interpreter(settings_for(), "cpu"), flags, environment)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SGLANG_API_KEY", server.key)
            while True:
                server.raise_if_dead("while starting", grace=0)
                with contextlib.suppress(requests.ConnectionError):
                    if requests.get(f"{server.url}/health", timeout=60).ok:
                        break
                time.sleep(0.5)
            yield server.url
    finally:
        server.stop()


@pytest.fixture
def train(url, tiny_model, tmp_path):
    def train(model=tiny_model, steps=1, **options):
        engine = {"rollout_backend": "sglang", "sglang_urls": [url], "weight_sync": "disk", "dtype": "bfloat16"}
        return gap_runs.train(tmp_path, model, steps, **engine | options)

    return train


def send_changed(monkeypatch, change):
    """The server gets `change(tensor, the first version of it)` in place of one tensor."""
    weights, first = TorchTrainer.named_weights, {}

    def changed(self):
        for name, tensor in weights(self):
            yield name, change(tensor, first.setdefault(name, tensor.clone())) if name == DOWN else tensor

    monkeypatch.setattr(TorchTrainer, "named_weights", changed)


def state_of(url):
    async def read():
        server = await ServerReader.open(url)
        return server.label, await server.checksums()

    return asyncio.run(read())


def test_a_healthy_run_is_rounding(train):
    found = explain_gap(train(steps=2), None)
    assert (found.cause, found.is_fault) == ("rounding", False)
    assert 0.3 < found.facts["recorded_gap"]["mean"] / found.facts["rounding"]["mean"] < 3


def test_log_probs_from_before_the_temperature_are_named(train):
    found = explain_gap(train(rollout_temperature=0.7), None)
    assert (found.cause, found.facts["engine_temperature"]) == ("temperature", 1)
    assert "SGLANG_RETURN_ORIGINAL_LOGPROB" in found.advice


def test_a_tensor_that_takes_no_update_is_named(train, monkeypatch):
    send_changed(monkeypatch, lambda tensor, first: first)
    found = explain_gap(train(steps=3, lr=1e-2), None)
    assert (found.cause, found.facts["tensors"], found.facts["engine_version"]) == ("stale_weights", [DOWN], 0)


def test_a_tensor_with_noise_in_it_is_named_and_neither_run_nor_server_is_changed(train, url, monkeypatch):
    noise = 0.05 * torch.randn(64, 96, generator=torch.Generator().manual_seed(0))
    send_changed(monkeypatch, lambda tensor, first: (tensor + noise).to(tensor.dtype))
    run = train()
    before = contents(run), state_of(url)
    found = explain_gap(run, None)
    assert (found.cause, found.facts["tensors"], found.facts["server"]) == ("damaged_weights", [DOWN], url)
    assert (contents(run), state_of(url)) == before


def test_a_server_with_another_config_is_named(train, tiny_model, tmp_path):
    model = with_config(tiny_model, tmp_path / "other", rope_parameters={"rope_type": "default", "rope_theta": 300.0})
    found = explain_gap(train(model), None)
    assert found.facts["differences"] == {"rope_parameters.rope_theta": {"engine": 1e4, "trainer": 300}}
    assert (found.cause, found.summary.startswith("The server at")) == ("config", True)


def test_a_server_with_another_dtype_is_named(train):
    found = explain_gap(train(dtype="float32"), None)
    assert (found.cause, found.facts["differences"]) == (
        "config",
        {"dtype": {"engine": "bfloat16", "trainer": "float32"}},
    )


def test_a_token_that_never_reached_the_server_is_named_with_its_turn(train):
    found = explain_gap(train(custom_generate_function_path="tests.explain.gap_runs.strips_the_third_prompt"), None)
    assert (found.cause, found.facts["turn"], found.facts["changes"][0]["kind"]) == ("changed_tokens", 3, "added")
