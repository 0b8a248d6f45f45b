"""The C kernels as this processor builds them, as one with wider vectors would, and the path without them."""

import asyncio
import logging
import shutil

import numpy as np
import pytest
import torch

from relax.backends.packing import Pack
from relax.backends.protocols import Request, Sampling
from relax.backends.torch.native import library
from relax.backends.torch.native.attention import NativeAttention
from relax.backends.torch.native.gate import gated, gated_backward
from tests.backends.torch.helpers import make_trainer, random_batch, stock_model
from tests.backends.torch.test_engine import STOPS, make_engine, stock_gap, trajectories
from tests.backends.torch.test_trainer import gradients, stock_gradients
from tests.tiny import save_tiny_model

COMPILERS = {"native": "cc", "wide": "cc -DLANES=16", "none": "/no/such/cc"}
CAN_BUILD = shutil.which("cc") and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@pytest.fixture(params=COMPILERS)
def kernels(request, monkeypatch, tmp_path_factory):
    if request.param != "none" and not CAN_BUILD:
        pytest.skip("needs cc and AVX2")
    monkeypatch.setenv("CC", COMPILERS[request.param])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))
    threads = torch.get_num_threads()
    library._kernels.cache_clear()
    assert bool(library.kernels_for()) == (request.param != "none")
    yield library.kernels_for()
    library._kernels.cache_clear()
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [
        ("llama", {"attention_bias": True, "head_dim": 64}),
        ("qwen2", {"head_dim": 48}),
        ("qwen3", {"head_dim": 128}),
        ("qwen3_moe", {}),
    ],
)
def test_generation_and_gradient_match_transformers(kernels, tmp_path, model_type, shape):
    """41 rows that end one by one fill every width of panel, and 300 keys are more than one stretch."""
    folder, sampling = save_tiny_model(tmp_path, model_type, **shape), Sampling(20, stop_token_ids=STOPS)
    asked = [
        Request([7 * i % 250 for i in range(length)], list(range(length, length + count)), sampling)
        for length, count in ((1, 30), (300, 2), (17, 9))
    ]
    assert stock_gap(folder, trajectories(asked, asyncio.run(make_engine(folder).generate(asked)))) < 1e-4
    expected = stock_gradients(stock_model(folder), random_batch())
    torch.testing.assert_close(gradients(make_trainer(folder), random_batch()), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kernels", ["native", "wide"], indirect=True)
@pytest.mark.parametrize("seed", range(6))
def test_attention_over_a_random_tree_equals_the_formula_on_any_number_of_threads(kernels, seed):
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    pack = Pack.of([rng.integers(0, 2, rng.integers(1, 3 + 15 * seed)) for _ in range(1 + 3 * seed)])
    size, visible = len(pack.tokens), torch.zeros(len(pack.tokens), len(pack.tokens), dtype=torch.bool)
    for path in pack.paths:
        visible[np.ix_(path, path)] |= torch.ones(len(path), len(path), dtype=torch.bool).tril()
    *inputs, upstream = (torch.randn(size, heads, 32, generator=generator).requires_grad_() for heads in (6, 2, 2, 6))

    query, key, value = (x.double().repeat_interleave(6 // x.shape[1], 1) for x in inputs)
    weights = (torch.einsum("qhd,khd->hqk", query, key) * 0.4).masked_fill(~visible, -torch.inf).softmax(-1)
    expected, found = torch.einsum("hqk,khd->qhd", weights, value).float(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        out = NativeAttention(pack, kernels)(*inputs, 0.4)
        found.append((out, *torch.autograd.grad(out, inputs, upstream)))
    torch.testing.assert_close(found[0], found[1], atol=0, rtol=0)
    torch.testing.assert_close(
        found[0], (expected, *torch.autograd.grad(expected, inputs, upstream)), atol=3e-5, rtol=0
    )


def test_the_gate_is_precise_over_the_whole_range_and_keeps_nan(kernels):
    gate = torch.cat([torch.linspace(-120, 120, 1597), torch.tensor([torch.nan, 1e30, 0])]).view(-1, 16)
    up, upstream = torch.full_like(gate, 0.7), torch.full_like(gate, -1.5)
    exact = [x.double().requires_grad_() for x in (gate, up)]
    output = exact[0] * exact[0].sigmoid() * exact[1]
    expected = [x.float() for x in (output, output, *torch.autograd.grad(output, exact, upstream.double()))]
    found = [gated(gate, up), *gated_backward(gate, up, upstream)]
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=2e-6, equal_nan=True)


@pytest.mark.parametrize("kernels", ["native"], indirect=True)
def test_a_cache_that_cannot_be_written_costs_only_a_compilation(kernels, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    library._kernels.cache_clear()
    assert library.kernels_for(64) and not library.kernels_for(64, 24)


@pytest.mark.parametrize("kernels", ["none"], indirect=True)
def test_the_log_says_when_they_are_off(kernels, caplog):
    library._kernels.cache_clear()
    with caplog.at_level(logging.INFO, "relax"):
        library.kernels_for()
    assert "CPU kernels are off" in caplog.text
