"""One engine as two real servers, with --nnodes 2 on loopback, against transformers."""

import os
from unittest.mock import patch

import pytest
import torch

from relax.backends.models import load_config
from relax.backends.sglang.connect import Owned
from relax.backends.sglang.engine import SGLangEngine
from relax.backends.sglang.span import Span, free_ports
from relax.backends.sync.disk import DiskBucket
from relax.backends.sync.transport import Entry
from relax.errors import RelaxError
from tests.backends.sglang.helpers import (
    PROMPT,
    Policy,
    assert_a_tensor_that_the_server_skips_is_named,
    require_sglang,
    sample,
    settings_for,
)
from tests.tiny import save_tiny_model


def test_each_node_gets_its_rank_and_the_first_nodes_address():
    spans = Span.over(["fd00::1", "fd00::2", "fd00::3"], 20000)
    assert " ".join(spans[2].server_flags()) == "--nnodes 3 --node-rank 2 --dist-init-addr [fd00::1]:20000"
    assert (Span().server_flags(), Span().server_variables()) == ([], {})


def test_gloo_listens_at_the_nodes_address_unless_the_user_chose(monkeypatch):
    span = Span.over(["10.0.0.1", "127.0.0.1"], 20000)[1]
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert span.server_variables() == {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    assert span.server_variables()["GLOO_SOCKET_IFNAME"] == "ib0"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    require_sglang()
    # Wide enough for its weights to fill several buckets.
    shape = {"tie_word_embeddings": False, "moe_intermediate_size": 512}
    return save_tiny_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", **shape)


@pytest.fixture(scope="module")
def engine(model, run):
    settings, spans = settings_for(model), Span.over(["127.0.0.1"] * 2, free_ports())
    with patch.dict(os.environ, spans[1].as_variable()):
        follower = Owned(settings, load_config(model), 0, updated=True).server
    try:
        with patch.dict(os.environ, spans[0].as_variable()):
            engine = SGLangEngine(settings, 0)
        yield engine
        run(engine.close())
    finally:
        follower.stop()


@pytest.fixture(scope="module")
def policy(model, tmp_path_factory):
    return Policy(model, tmp_path_factory.mktemp("scratch"))


@pytest.mark.cluster
def test_greedy_tokens_and_their_log_probs_are_those_of_transformers(engine, policy, run):
    (found,) = run(sample(engine, 24, temperature=0))
    expected = policy.forward([*PROMPT, *found.tokens]).logits[0, len(PROMPT) - 1 : -1].argmax(-1)
    assert found.tokens.tolist() == expected.tolist()
    assert policy.gap(found) < 1e-4


@pytest.mark.cluster
def test_a_tensor_that_no_rank_gets_is_named(engine, policy, run):
    run(assert_a_tensor_that_the_server_skips_is_named(engine, policy, "model.norm.weight"))


@pytest.mark.parametrize("mode", ["shared", "collective", "disk"])
@pytest.mark.cluster
def test_an_update_by_any_transport_reaches_both_nodes(engine, policy, run, mode):
    stale = run(sample(engine, count=3))
    run(policy.update(engine, mode))
    assert max(map(policy.gap, run(sample(engine, count=3)))) < 1e-4 < 0.02 < max(map(policy.gap, stale))


@pytest.mark.cluster
def test_a_bucket_that_does_not_arrive_leaves_no_rank_waiting(engine, policy, run, tmp_path):
    run(engine.begin_update())
    lost = DiskBucket((Entry("model.norm.weight", torch.float32, (64,), 0),), str(tmp_path))
    with pytest.raises(RelaxError, match="rank 0 got no bucket: An engine cannot see"):
        run(engine.load_weights(lost))
    run(policy.update(engine))
    assert policy.gap(run(sample(engine))[0]) < 1e-4
