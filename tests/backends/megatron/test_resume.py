import json

import pytest

from relax.errors import UsageError
from tests.backends.megatron.expected import distance, from_transformers, run, updates
from tests.backends.megatron.ranks import fail_to_save_then_go_on, layout, on_ranks, weights
from tests.backends.torch.helpers import random_batch, stock_model


@pytest.mark.parametrize(
    ("name", "options"), [("llama", layout(pp=2, ranks=4)), ("moe", layout(tp=2, ep=2, etp=1, dtype="bfloat16"))]
)
def test_resuming_at_the_same_layout_is_bit_exact(models, tmp_path, name, options):
    first, rest = updates(random_batch(), 1), [*updates(random_batch(1), 2), weights]
    *_, last, unbroken = run(models(name), [*first, ("save", tmp_path), *rest], **options)[0]
    *_, again, resumed = run(models(name, seed=1), [("load", tmp_path), *rest], **options)[0]
    assert (again.loss, again.grad_norm, again.weight_update_ratio) == (
        last.loss,
        last.grad_norm,
        last.weight_update_ratio,
    )
    assert distance(resumed, unbroken) == 0


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("llama", [layout(tp=2), layout(ranks=3), layout(pp=2, optimizer_cpu_offload=True)]),
        ("moe", [layout(ep=2), layout(tp=2), layout(cp=2)]),
    ],
)
def test_the_optimizer_survives_a_change_of_layout_at_every_update(models, tmp_path, name, layouts):
    load = []
    for number, options in enumerate(layouts):
        folder = tmp_path / str(number)
        found = run(models(name), [*load, *updates(random_batch(), 1), ("save", folder), weights], **options)[0][-1]
        load = [("load", folder)]
    assert distance(found, from_transformers(models(name))[1]) < 1e-5


@pytest.mark.parametrize(
    ("stamp", "message"),
    [
        (None, "is not a checkpoint of --train-backend megatron"),
        ("{", "megatron.json is damaged"),
        (json.dumps({"format": 2, "steps": 1}), "has format 2, and this version of Relax reads 1"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_is_refused(models, tmp_path, stamp, message):
    if stamp:
        (tmp_path / "optimizer").mkdir()
        (tmp_path / "optimizer" / "megatron.json").write_text(stamp)
    with pytest.raises(UsageError, match=message):
        run(models("llama"), [("load", tmp_path)])


def test_a_save_that_fails_on_one_rank_fails_on_all_and_leaves_them_in_step(models, tmp_path):
    for count in range(2, 10):
        (tmp_path / "model" / f"model-00002-of-{count:05d}.safetensors").mkdir(parents=True)
    expected = {name: parameter.detach() for name, parameter in stock_model(models("llama")).named_parameters()}
    for message, found in on_ranks(fail_to_save_then_go_on, tmp_path, hf_checkpoint=models("llama"), **layout(tp=2)):
        assert message.startswith(f"rank 1 cannot write to {tmp_path / 'model'}")
        assert distance(found, expected) == 0
