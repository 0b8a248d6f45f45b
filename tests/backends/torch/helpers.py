"""Batches to train on, and what plain transformers makes of them."""

import numpy as np
import torch

from relax.algorithms.objective import Objective
from relax.backends.protocols import Rank
from relax.backends.torch.trainer import TorchTrainer
from relax.config.settings import Settings
from relax.sample import Trajectory
from tests.families import stock_class
from tests.tiny import EOS


def make_trainer(model, **settings):
    return TorchTrainer(Settings(hf_checkpoint=model, **settings), Rank())


def stock_model(folder):
    return stock_class(folder).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def random_batch(seed=0):
    """Three groups under one system prompt, with equal responses, equal openings, and a gap in the targets."""
    rng = np.random.default_rng(seed)
    system, batch = rng.integers(0, 256, 7), []
    for group, size in enumerate((4, 3, 4)):
        prompt = np.concatenate([system, rng.integers(0, 256, rng.integers(1, 30))])
        responses = [np.append(rng.integers(0, 256, rng.integers(0, 40)), EOS) for _ in range(size)]
        responses[1] = responses[0] if group else np.concatenate([responses[0], [5, 6, 7, 8]])
        for response in responses:
            targets = np.arange(len(prompt), len(prompt) + len(response))
            if len(targets) > 20:
                targets = np.delete(targets, slice(5, 9))
            fields = {"advantages": np.full(len(targets), rng.normal(), np.float32)}
            batch.append(Trajectory(np.concatenate([prompt, response]), targets, fields, group=group))
    total = sum(len(t.targets) for t in batch)
    for t in batch:
        t.fields["weights"] = np.full(len(t.targets), 1 / total, np.float32)
    return batch


def padded_scores(model, batch, temperature=1.0):
    """Log-probs and entropy of the targets, from one right-padded forward."""
    width = max(len(t.tokens) for t in batch)
    ids = torch.tensor(np.array([np.pad(t.tokens, (0, width - len(t.tokens)), constant_values=EOS) for t in batch]))
    mask = torch.arange(width) < torch.tensor([len(t.tokens) for t in batch])[:, None]
    logits = model(input_ids=ids, attention_mask=mask.long(), use_cache=False).logits[:, :-1] / temperature
    policy = torch.distributions.Categorical(logits=logits)
    log_probs, entropy = policy.log_prob(ids[:, 1:]), policy.entropy()
    return tuple([values[i, t.targets - 1] for i, t in enumerate(batch)] for values in (log_probs, entropy))


def update(trainer, batch, lr, **settings):
    return trainer.update(batch, Objective(Settings(**settings)), lr)
