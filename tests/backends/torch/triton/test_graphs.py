"""Decoding by replay. Without a GPU, a recording of the step's operations stands in for the CUDA graph."""

import asyncio
import logging

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from relax.backends.protocols import Request, Sampling
from relax.backends.torch.triton import decode_batch, graphs
from tests.backends.torch.helpers import stock_model
from tests.backends.torch.test_engine import make_engine, stock_gap, tokens, trajectories
from tests.backends.torch.triton.helpers import DEVICE, triton_engine
from tests.tiny import save_tiny_model

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
aten = torch.ops.aten
NEED_THE_HOST = (aten._local_scalar_dense, aten.nonzero, aten.lift_fresh, aten.equal, aten.masked_select)


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it keeps each operation with the memory that it used, and none of the Python between them."""

    def __init__(self, step):
        super().__init__()
        self.calls, launch = [], InterpretedFunction.run

        def record_launch(*arguments, **options):
            with _disable_current_modes():
                self._keep(launch, arguments, options, launch(*arguments, **options))

        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(InterpretedFunction, "run", record_launch)
            step()

    def _keep(self, function, *tensors):
        self.calls.append((function, *tree_map_only(torch.Tensor, torch.Tensor.detach, tensors)))

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket in NEED_THE_HOST:
            raise RuntimeError(f"{function} needs the host")
        result = function(*arguments, **options or {})
        self._keep(function, arguments, options or {}, result)
        return result

    def __call__(self):
        for function, arguments, options, kept in self.calls:
            for old, new in zip(tree_leaves(kept), tree_leaves(function(*arguments, **options)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def captures(monkeypatch, no_trial):
    monkeypatch.setattr(decode_batch, "STEPS", 3)
    monkeypatch.setattr(decode_batch, "FEWEST_ROWS", 4)
    captured, capture, start = [], graphs.Graphs._capture, graphs.Graphs.__init__
    if DEVICE.type == "cpu":
        monkeypatch.setattr(graphs.Graphs, "__init__", lambda self, _: start(self, torch.device("cuda")))
        monkeypatch.setattr(graphs, "refuse_if_it_syncs", Recording)
        capture = lambda _, step: Recording(step)  # noqa: E731
    monkeypatch.setattr(graphs.Graphs, "_capture", lambda *arguments: captured.append(1) or capture(*arguments))
    return captured


def test_replays_follow_new_rows_a_new_cache_and_new_weights(tmp_path, captures):
    first, second = (save_tiny_model(tmp_path / str(seed), "qwen3", seed, **SMALL) for seed in (0, 1))
    engine, stops = triton_engine(first), tuple(range(25))
    asked = [
        Request(list(range(78)), [1, 2], Sampling(8, stop_token_ids=stops)),
        Request([7], [3], Sampling(5, 0, stop_token_ids=stops)),
    ]

    def check(folder):
        groups = asyncio.run(engine.generate(asked))
        assert tokens(groups) == tokens(asyncio.run(make_engine(folder).generate(asked)))
        assert stock_gap(folder, trajectories(asked, groups)) < 1e-4
        return groups

    assert {completion.finish for group in check(first) for completion in group} == {"stop", "length"}
    assert len(captures) == 1

    async def update():
        await engine.offload(keep_weights=True)
        await engine.begin_update()
        await engine.load_tensors(stock_model(second).to(DEVICE).named_parameters(), share=True)
        await engine.finish_update(1)

    asyncio.run(update())
    check(second)
    assert len(captures) == 2


def test_layers_that_need_the_host_decode_without_graphs(tmp_path, captures, caplog):
    folder, asked = save_tiny_model(tmp_path, "gpt2", n_layer=1, n_head=1), [Request([1, 2], [0], Sampling(3))]
    engine = triton_engine(folder)
    engine.model.transformer.ln_f.register_forward_hook(lambda _, inputs, output: output + 0 * output.sum().item())
    with caplog.at_level(logging.INFO, "relax"):
        assert stock_gap(folder, trajectories(asked, asyncio.run(engine.generate(asked)))) < 1e-4
    assert "without CUDA graphs" in caplog.text and not captures


@pytest.mark.parametrize(
    ("rows", "padded"), [(1, 16), (17, 32), (33, 48), (65, 96), (128, 128), (129, 192), (256, 256)]
)
def test_batch_sizes_are_rounded_up_to_few_shapes(rows, padded):
    assert decode_batch._padded(rows, 16) == padded
