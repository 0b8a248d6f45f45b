from dataclasses import replace

import numpy as np
import pytest
import torch

from relax.algorithms.interface import LossInputs
from relax.backends.megatron.families import for_megatron
from relax.backends.megatron.replay import with_checked_routes
from relax.backends.models import load_config
from relax.errors import RelaxError
from tests.backends.megatron.expected import LOSS, run, updates
from tests.backends.megatron.ranks import layout
from tests.backends.torch.helpers import padded_scores, random_batch, stock_model


def routed_batch():
    """Routes that no router would choose, and that differ between the samples of one prompt."""
    rng = np.random.default_rng(0)
    draw = lambda t: rng.random((len(t.tokens) - 1, 2, 4)).argsort()[..., :2].astype(np.int16)  # noqa: E731
    return [replace(t, routed_experts=draw(t)) for t in random_batch()]


def forced_scores(model, trajectory):
    """Transformers' log-probs and entropy for one trajectory, with its routers overruled."""
    routes = torch.tensor(np.concatenate([trajectory.routed_experts, trajectory.routed_experts[:1]])).long()

    def overrule(layer):
        def hook(router, inputs, output):
            weights = output[0].softmax(-1).gather(1, routes[:, layer])
            return output[0], weights / weights.sum(1, True) if router.norm_topk_prob else weights, routes[:, layer]

        return hook

    layers = enumerate(model.model.layers)
    hooks = [layer.mlp.gate.register_forward_hook(overrule(i)) for i, layer in layers if hasattr(layer.mlp, "gate")]
    scores = padded_scores(model, [trajectory], 0.7)
    for hook in hooks:
        hook.remove()
    return [values[0] for values in scores]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("moe", layout(pp=2, recompute_granularity="full")),
        ("moe", layout(pp=2, recompute_granularity="selective", recompute_modules=["moe"])),
        ("mixed", layout(tp=2, cp=2, ep=2, etp=1)),
    ],
)
def test_the_engines_experts_are_used_forward_and_backward(models, name, options):
    batch, model = routed_batch(), stock_model(models(name))
    unforced = torch.cat(padded_scores(model, batch, 0.7)[0]).detach().numpy()
    log_probs, entropy = map(torch.cat, zip(*(forced_scores(model, t) for t in batch), strict=True))
    LOSS(LossInputs.of(batch, log_probs, entropy)).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert np.abs(log_probs.detach().numpy() - unforced).max() > 0.1

    steps = [("log_probs", batch), ("log_probs", batch, {"reference": True}), *updates(batch, 1)]
    policy, reference, update = run(models(name), steps, use_rollout_routing_replay=True, use_kl_loss=True, **options)[
        0
    ]
    np.testing.assert_allclose(np.concatenate(policy), log_probs.detach(), atol=2e-5)
    np.testing.assert_allclose(np.concatenate(reference), unforced, atol=2e-5)
    np.testing.assert_allclose(update.grad_norm, norm, rtol=1e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda routes: None, "has no record of the engine's experts"),
        (lambda routes: routes[1:], "has routes of shape"),
        (lambda routes: routes + 1, "names an expert outside 0 to 3"),
        (np.zeros_like, "sends a token to the same expert twice"),
    ],
)
def test_bad_routes_are_refused(models, damage, message):
    batch = routed_batch()
    batch[2].routed_experts = damage(batch[2].routed_experts)
    with pytest.raises(RelaxError, match=f"trajectory 2 of the batch {message}"):
        with_checked_routes(batch, for_megatron(load_config(models("moe"))))
