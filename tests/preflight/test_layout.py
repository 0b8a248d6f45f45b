import pytest

from relax.config.settings import Settings
from relax.errors import UsageError
from relax.training.layout import Layout, plan_layout

GPU = {"train_backend": "megatron", "rollout_backend": "sglang"}
TP2 = GPU | {"tensor_model_parallel_size": 2}
SAMPLING, REPLAYING = {"debug_rollout_only": True}, {"load_debug_rollout_data": "batches"}
SHARED_AND_JUDGED = {"colocate": True, "genrm_model_path": "j", "resource": {"actor": (1, 8), "genrm": (1, 1)}}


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
        (SAMPLING, 0, Layout(0, False, 1, 0, False, 1), 0),
        (SAMPLING, 1, Layout(0, False, 1, 1, False, 1), 1),
        (TP2 | gpus(4, 2) | SAMPLING, 0, Layout(0, False, 2, 1, False, 1), 2),
        (TP2 | SHARED_AND_JUDGED | SAMPLING, 0, Layout(0, False, 8, 1, False, 1, (("genrm", 1, 1),)), 9),
        (TP2 | gpus(4, 2) | REPLAYING, 0, Layout(4, True, 0, 0, False, 2), 4),
        (TP2 | SHARED_AND_JUDGED | REPLAYING, 0, Layout(8, True, 0, 0, False, 2), 8),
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
        (GPU | gpus(8, 24) | {"rollout_num_gpus_per_engine": 12}, "whole number of nodes, such as 8 or 16"),
        (GPU | gpus(8, 8) | {"rollout_num_gpus_per_engine": 8, "gpus_per_node": 6}, "more than a node's 6 GPUs"),
        (
            GPU | {"genrm_model_path": "j", "genrm_num_gpus_per_engine": 12, "resource": {"genrm": (1, 12)}},
            "--genrm-num-gpus-per-engine 12 is more than a node's 8",
        ),
        (
            GPU | gpus(8, 16) | {"rollout_num_gpus_per_engine": 16, "weight_sync": "shared"},
            "--weight-sync shared reaches only the trainer's first node",
        ),
        ({"resource": {"critic": (1, 1)}}, "critic, which grpo does not have"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        plan_layout(Settings(**settings), 0)


@pytest.mark.parametrize(
    ("settings", "available", "engines"),
    [
        ({}, 0, "2 engines on 16 GPUs each over 2 nodes;"),
        ({"gpus_per_node": 4}, 0, "2 engines on 16 GPUs each over 4 nodes;"),
        ({}, 16, "2 engines on 16 GPUs each;"),
    ],
)
def test_an_engine_larger_than_a_node_spans_several(settings, available, engines):
    job = Settings(**GPU, **gpus(32, 32), **settings, colocate=True, rollout_num_gpus_per_engine=16)
    assert engines in str(plan_layout(job, available))
