"""Each kernel against its formula in float64, forward and backward, on sizes that fill no tile."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from relax.backends.packing import Pack
from relax.backends.torch.triton import head, norm, products, rope
from relax.backends.torch.triton.attention import HeadShape, Span, attend, store
from relax.backends.torch.triton.gate import Gate
from relax.backends.torch.triton.pack_attention import TritonPackAttention
from relax.backends.torch.triton.sampling import sample
from tests.backends.torch.triton.helpers import DEVICE, randn

pytestmark = pytest.mark.usefixtures("gpu_rounding")
HEADS = [(6, 2, 24), (7, 1, 16), (3, 3, 80)]
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def assert_matches(kernel, formula, *inputs):
    results = []
    for function, cast in ((kernel, torch.clone), (formula, torch.Tensor.double)):
        leaves = [cast(each).requires_grad_() for each in inputs]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        upstream = [randn(*out.shape, seed=n, dtype=inputs[0].dtype).to(out.dtype) for n, out in enumerate(outputs)]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    tolerance = 1e-5 if inputs[0].dtype == torch.float32 else 3e-2
    for index, (found, expected) in enumerate(zip(*results, strict=True)):
        assert found.shape == expected.shape
        assert (found - expected).abs().max() <= tolerance * expected.abs().max(), index


@both_dtypes
@pytest.mark.parametrize(("rows", "width"), [(1, 64), (75, 72), (3, 2100)])
def test_norm_with_residual(rows, width, dtype, monkeypatch):
    monkeypatch.setattr(norm, "PARTIAL_SUMS", 2)
    assert_matches(
        lambda x, update, weight: norm.AddNorm.apply(x, update, weight, 0.01),
        lambda x, update, weight: (x + update, F.rms_norm(x + update, (width,), weight, 0.01)),
        *randn(2, rows, width, dtype=dtype),
        randn(width, dtype=dtype),
    )


@both_dtypes
@pytest.mark.parametrize(("rows", "width"), [(1, 16), (45, 100), (2, 2100)])
def test_gate(rows, width, dtype):
    assert_matches(Gate.apply, lambda x: F.silu(x[:, :width]) * x[:, width:], 4 * randn(rows, 2 * width, dtype=dtype))


@both_dtypes
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "key_heads", "size"), HEADS)
def test_rope_with_the_norm_of_each_head(heads, key_heads, size, normed, dtype, monkeypatch):
    monkeypatch.setattr(rope, "PARTIAL_SUMS", 2)
    angles = 100 * randn(19, size // 2)

    def formula(joint, *gains):
        query, key, value = joint.unflatten(1, (-1, size)).split([heads, key_heads, key_heads], 1)
        if gains:
            query, key = (F.rms_norm(x, (size,), gain, 0.01) for x, gain in zip((query, key), gains, strict=True))
        return *apply_rotary_pos_emb(query, key, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)), value

    assert_matches(
        lambda joint, *gains: rope.SplitHeads.apply(
            joint, angles.cos(), angles.sin(), *gains or (None, None), 0.01, heads
        ),
        formula,
        randn(19, (heads + 2 * key_heads) * size, dtype=dtype),
        *randn(2, size, dtype=dtype)[: 2 * normed],
    )


@both_dtypes
@pytest.mark.parametrize(("heads", "key_heads", "size"), HEADS)
def test_attention_over_a_tree_of_sequences(heads, key_heads, size, dtype):
    trunk = np.arange(70)
    pack = Pack.of([trunk, trunk[:9], np.append(trunk[:66], [0] * 7), np.append(trunk[:5], [0] * 4), np.array([3])])
    count = len(pack.tokens)
    visible = torch.zeros(count, count, dtype=torch.bool)
    for path in pack.paths:
        visible[np.ix_(path, path)] |= torch.ones(len(path), len(path), dtype=torch.bool).tril()

    def formula(*inputs):
        query, key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in inputs)
        scores = (torch.einsum("qhd,khd->hqk", query, key) * 0.3).masked_fill(~visible.to(DEVICE), -torch.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)

    attention = TritonPackAttention(pack, HeadShape(heads, key_heads, size, dtype), DEVICE)
    inputs = (randn(count, n, size, seed=seed, dtype=dtype) for seed, n in enumerate((heads, key_heads, key_heads)))
    assert_matches(lambda *inputs: attention(*inputs, 0.3), formula, *inputs)


@pytest.mark.parametrize(("heads", "key_heads", "size"), HEADS)
def test_attention_over_scattered_pages_in_two_stages_equals_the_trainers_bit_for_bit(heads, key_heads, size):
    shape, length = HeadShape(heads, key_heads, size, torch.bfloat16), 139
    query, key, value = (
        randn(length, n, size, seed=s, dtype=shape.dtype) for s, n in enumerate((heads, key_heads, key_heads))
    )
    expected = TritonPackAttention(Pack.of([np.arange(length)]), shape, DEVICE)(query, key, value, 0.3)

    table, everywhere = (
        torch.tensor([[7, 2, 9, 1, 8, 3, 6, 4, 5]], dtype=torch.int32, device=DEVICE),
        torch.arange(length),
    )
    keys, values = torch.full((2, 10, key_heads, 16, size), torch.nan, dtype=shape.dtype, device=DEVICE)
    store(key, value, keys, values, (table[0].cpu()[everywhere // 16] * 16 + everywhere % 16).to(DEVICE))
    positions = torch.tensor([138, 64, 127], device=DEVICE)
    stages = [Span(0, 0, 3, last_key=64)], [Span(0, row, 1, first_key=64) for row in range(3)]
    spans = (torch.from_numpy(shape.tiled(stage)).to(DEVICE) for stage in stages)
    assert torch.equal(attend(query[positions], keys, values, 0.3, positions, table, *spans)[0], expected[positions])


@both_dtypes
def test_products_with_several_weights(dtype):
    weights = randn(150, 100, dtype=dtype), randn(7, 100, dtype=dtype)
    assert_matches(products.Linear.apply, lambda x, *w: x @ torch.cat(w).T, randn(3, 100, dtype=dtype), *weights)


def test_the_triton_product_covers_every_band_of_rows():
    inputs, weight = randn(1100, 70, dtype=torch.bfloat16), randn(130, 70, dtype=torch.bfloat16)
    found = products.triton_product(inputs, weight)
    torch.testing.assert_close(found, (inputs.double() @ weight.double().T).bfloat16())
    assert torch.equal(products.triton_product(inputs[-3:], weight), found[-3:])


@pytest.mark.parametrize("splits_at", [None, 16, 333])
def test_a_library_that_splits_its_sums_at_one_size_is_found_out(monkeypatch, splits_at):
    def library(inputs, weight):
        parts = torch.arange(64, device=DEVICE).chunk(2 if len(inputs) == splits_at else 1)
        sums = [sum(inputs[:, k, None].float() * weight[:, k].float() for k in part) for part in parts]
        return sum(sums).bfloat16()

    monkeypatch.setattr(products, "_library_product", library)
    assert products.library_is_invariant.__wrapped__(8, 64, torch.bfloat16, DEVICE) == (splits_at is None)


def test_stacking_copies_only_weights_that_lie_apart():
    whole = randn(9, 4)
    assert products.stacked([whole[2:5], whole[5:8]]).data_ptr() == whole[2].data_ptr()
    assert torch.equal(products.stacked([whole[2:5], whole[5:8]]), whole[2:8])
    assert torch.equal(products.stacked([whole[:2], whole[5:]]), whole[[0, 1, 5, 6, 7, 8]])


@both_dtypes
def test_log_probs_and_entropy_in_chunks_of_rows_and_tiles_of_the_vocabulary(dtype, monkeypatch):
    monkeypatch.setattr(head, "MOST_COLUMNS", 128)
    monkeypatch.setattr(products, "MOST_LOGITS", 16 * 300)
    tokens = torch.arange(19, device=DEVICE) * 83 % 300

    def formula(states, weight):
        policy = torch.distributions.Categorical(logits=states @ weight.T / 0.7)
        return policy.log_prob(tokens), policy.entropy()

    inputs = randn(19, 24, dtype=dtype), randn(300, 24, dtype=dtype) / 4
    assert_matches(lambda states, weight: head.Head.apply(states, weight, tokens, 0.7), formula, *inputs)


@pytest.mark.parametrize(("top_k", "top_p"), [(-1, 1.0), (1, 1.0), (5, 1.0), (500, 1.0), (-1, 0.6), (20, 0.7)])
def test_sampling_inverts_the_distribution_of_transformers(top_k, top_p, monkeypatch):
    monkeypatch.setattr(head, "MOST_COLUMNS", 128)
    logits, draws = 2 * randn(6, 200), torch.tensor([0, 0.1, 0.4, 0.6, 0.9, 0.99], device=DEVICE)
    tempered = kept = TemperatureLogitsWarper(0.8)(None, logits)
    kept = TopKLogitsWarper(top_k)(None, kept) if top_k > 0 else kept
    cumulative = TopPLogitsWarper(top_p)(None, kept).softmax(-1).cumsum(-1)
    expected = torch.searchsorted(cumulative, draws[:, None], right=True)
    tokens, log_probs = sample(logits, torch.tensor([[0.8, top_p, top_k]] * 6, device=DEVICE), draws)
    assert tokens.tolist() == expected[:, 0].tolist()
    torch.testing.assert_close(log_probs, tempered.log_softmax(-1).gather(1, expected)[:, 0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_greedy_rows_a_draw_past_the_end_and_logits_that_are_not_finite(monkeypatch):
    monkeypatch.setattr(head, "MOST_COLUMNS", 64)
    logits = randn(4, 200)
    logits[:3, [70, 150]], logits[2, :69], logits[3, 5] = 9, -torch.inf, torch.nan
    logits[1, 150] = 0
    options = torch.tensor([[0, 0.5, 3], [1, 1, -1], [1, 1, -1], [1, 1, -1]], device=DEVICE)
    tokens, log_probs = sample(logits, options, torch.tensor([0.9, 1.001, 0.8, 0.5], device=DEVICE))
    assert tokens[:3].tolist() == [70, 70, 150] and 0 <= tokens[3] < 200
    torch.testing.assert_close(log_probs, logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0], equal_nan=True)
