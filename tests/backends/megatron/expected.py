"""What three updates on one batch should give, from plain transformers and from the torch trainer."""

import functools

import numpy as np
import torch

from relax.algorithms.interface import LossInputs
from relax.algorithms.objective import Objective
from relax.config.settings import Settings
from tests.backends.megatron.ranks import calls, on_ranks, weights
from tests.backends.torch.helpers import make_trainer, padded_scores, random_batch, stock_model

LR = 1e-3
# Adam divides a gradient by its own size, so under a tiny epsilon rounding decides the step where one is near 0.
TRAINING = {
    "adam_eps": 1e-5,
    "adam_beta2": 0.98,
    "weight_decay": 0.1,
    "clip_grad": 0.5,
    "rollout_temperature": 0.7,
    "max_tokens_per_gpu": 100,
}
LOSS = Objective(Settings(entropy_coef=0.05))


def updates(batch, count=3):
    return [("update", batch, LOSS, LR)] * count


def run(folder, steps, **options):
    """The results of the steps on each rank."""
    return on_ranks(calls, steps, hf_checkpoint=folder, **(TRAINING | options))


@functools.cache
def from_transformers(folder, size=None):
    """Each update's loss, gradient norm, log-probs, entropy and relative change; then the weights."""
    model, batch, results = stock_model(folder), random_batch()[:size], []
    decays = {parameter: parameter.dim() > 1 and "bias" not in name for name, parameter in model.named_parameters()}
    matrices, vectors = ([parameter for parameter in decays if decays[parameter] == kind] for kind in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    adam = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.98), eps=1e-5)
    for _ in range(3):
        log_probs, entropy = map(torch.cat, padded_scores(model, batch, 0.7))
        loss = LOSS(LossInputs.of(batch, log_probs, entropy))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        before = torch.nn.utils.parameters_to_vector(model.parameters())
        adam.step()
        adam.zero_grad()
        change = (torch.nn.utils.parameters_to_vector(model.parameters()) - before).norm() / before.norm()
        results.append([value.detach().numpy() for value in (loss, norm, log_probs, entropy, change)])
    return results, {name: parameter.detach() for name, parameter in model.named_parameters()}


@functools.cache
def from_torch_trainer(folder, size=None):
    return calls(make_trainer(folder, **TRAINING), [*updates(random_batch()[:size]), weights])[-1]


def distance(found, expected):
    """The largest difference between two sets of weights, which must have the same names, order and shapes."""
    assert [(name, t.shape) for name, t in found.items()] == [(name, t.shape) for name, t in expected.items()]
    return float(np.max([(found[name].float() - tensor.float()).abs().max() for name, tensor in expected.items()]))


def assert_trains_alike(folder, size=None, **options):
    batch = random_batch()[:size]
    steps, final = from_transformers(folder, size)
    for *results, found in run(folder, [*updates(batch), weights], **options):
        for update, (loss, norm, log_probs, entropy, change) in zip(results, steps, strict=True):
            assert [len(values) for values in update.log_probs] == [len(t.targets) for t in batch]
            np.testing.assert_allclose(np.concatenate(update.log_probs), log_probs, atol=1e-4)
            np.testing.assert_allclose(np.concatenate(update.entropy), entropy, atol=1e-4)
            np.testing.assert_allclose([update.loss, update.grad_norm], [loss, norm], rtol=1e-4)
            np.testing.assert_allclose(update.weight_update_ratio, change, rtol=1e-3)
        distances = distance(found, from_torch_trainer(folder, size)), distance(found, final)
        assert max(distances) < 1e-5
    print(f"largest difference: {distances[0]:.1e} from the torch trainer, {distances[1]:.1e} from transformers")


def with_stacked_experts(sent):
    """Stacks the matrices that go to SGLang one by one, as transformers holds them."""
    sent = dict(sent)
    for stem in [
        name.removesuffix(".0.down_proj.weight") for name in sent if name.endswith(".experts.0.down_proj.weight")
    ]:
        count = sum(name.startswith(f"{stem}.") for name in sent) // 3
        for stack, kinds in (("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"])):
            experts = [torch.cat([sent.pop(f"{stem}.{n}.{kind}_proj.weight") for kind in kinds]) for n in range(count)]
            sent[f"{stem}.{stack}"] = torch.stack(experts)
    return sent
