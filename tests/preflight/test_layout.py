import pytest

from relax.config.settings import Settings
from relax.errors import UsageError
from relax.training.layout import Layout, plan_layout

GPU = {"train_backend": "megatron", "rollout_backend": "sglang"}
TP2 = GPU | {"tensor_model_parallel_size": 2}


def gpus(actor, rollout):
    return {"resource": {"actor": (1, actor), "rollout": (1, rollout)}}


# Layout(ranks, trainer on GPUs, engines, GPUs an engine, colocated, block), and the GPUs that it takes.
@pytest.mark.parametrize(
    ("settings", "available", "layout", "total"),
    [
        ({}, 0, Layout(1, False, 1, 0, False, 1), 0),
        ({"colocate": True}, 0, Layout(1, False, 1, 0, False, 1), 0),
        ({}, 1, Layout(1, True, 1, 1, True, 1), 1),
        ({}, 8, Layout(1, True, 1, 1, False, 1), 2),
        (TP2 | {"pipeline_model_parallel_size": 2}, 0, Layout(4, False, 1, 0, False, 2), 0),
        (TP2, 2, Layout(2, True, 2, 1, True, 2), 2),
        (TP2 | {"resource": {"actor": (4, 0), "rollout": (3, 0)}}, 8, Layout(4, False, 3, 0, False, 2), 0),
        (TP2 | gpus(4, 4), 0, Layout(4, True, 4, 1, False, 2), 8),
        (TP2 | gpus(8, 8) | {"colocate": True, "rollout_num_gpus_per_engine": 4}, 0, Layout(8, True, 2, 4, True, 4), 8),
        (TP2 | {"resource": {"actor": (1, 8)}, "colocate": True}, 0, Layout(8, True, 8, 1, True, 2), 8),
        (gpus(2, 1), 0, Layout(2, True, 1, 1, False, 1), 3),
        (gpus(2, 1) | {"algorithm": "dpo"}, 0, Layout(2, True, 0, 0, False, 1), 2),
        ({"algorithm": "ppo", "resource": {"actor": (1, 2), "critic": (1, 2)}}, 0, Layout(4, True, 1, 1, False, 1), 5),
        ({"genrm_model_path": "j"}, 2, Layout(1, True, 1, 1, True, 1, (("genrm", 1, 1),)), 2),
        ({"genrm_model_path": "j"}, 1, Layout(1, True, 1, 1, True, 1, (("genrm", 1, 0),)), 1),
        (GPU | gpus(2, 8) | {"sglang_urls": ["http://a:1", "http://b:1"]}, 0, Layout(2, True, 2, 0, False, 1), 2),
    ],
)
def test_each_role_gets_its_processes_and_gpus(settings, available, layout, total):
    planned = plan_layout(Settings(**settings), available)
    assert (planned, planned.gpus) == (layout, total)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_model_parallel_size": 2}, "need --train-backend megatron"),
        (gpus(2, 1) | {"algorithm": "ppo"}, "ppo needs a critic, but --resource has none"),
        ({"resource": {"genrm": (1, 1)}}, "genrm, which a run has only with rollouts and --genrm-model-path"),
        (gpus(1, 2) | {"rollout_num_gpus_per_engine": 2}, "needs --rollout-backend sglang"),
        (GPU | gpus(8, 8) | {"rollout_num_gpus_per_engine": 3}, "3 does not divide the 8 rollout GPUs"),
        (GPU | gpus(4, 8) | {"colocate": True}, "8 rollout GPUs must fit in the actor's 4"),
        (GPU | gpus(6, 4) | {"colocate": True, "rollout_num_gpus_per_engine": 4}, "must divide the actor's 6"),
        ({"resource": {"critic": (1, 1)}}, "critic, which grpo does not have"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        plan_layout(Settings(**settings), 0)
