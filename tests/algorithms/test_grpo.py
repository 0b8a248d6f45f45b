"""A whole step against GRPO written out on padded transformers, with nothing shared, packed or skipped."""

from dataclasses import replace

import pytest
import torch

from relax.algorithms.step import train_step
from relax.backends.protocols import Rank
from relax.backends.torch.trainer import TorchTrainer
from relax.config.settings import Settings
from tests.backends.torch.helpers import padded_scores, random_batch, stock_model
from tests.tiny import save_tiny_model

REWARDS = [1.0, 0.0, 0.5, 0.0, 0.35, 0.35, 0.35, 0.0, 1.0, 1.0, 0.2]
GROUP_SIZES = [4, 3, 4]


def plain_grpo(model, reference, batch, s):
    with torch.no_grad():
        old, ref = padded_scores(model, batch)[0], padded_scores(reference, batch)[0]
    rewards = torch.tensor(REWARDS).double() - s.kl_coef * torch.stack(
        [(o - r).sum() for o, r in zip(old, ref, strict=True)]
    )
    advantages = torch.cat([(g - g.mean()) / (g.std() + 1e-6) for g in rewards.split(GROUP_SIZES)]).float()
    adam = torch.optim.AdamW(model.parameters(), s.lr, eps=s.adam_eps, weight_decay=0)
    for part in torch.arange(len(batch)).tensor_split(s.updates_per_step):
        new, losses = padded_scores(model, batch)[0], []
        for i in part:
            ratio = (new[i] - old[i]).exp()
            loss = torch.maximum(-advantages[i] * ratio, -advantages[i] * ratio.clamp(0.8, 1.2))
            losses.append(loss + s.use_kl_loss * s.kl_loss_coef * (new[i] - ref[i]) ** 2 / 2)
        adam.zero_grad()
        (torch.cat(losses) if s.calculate_per_token_loss else torch.stack([x.mean() for x in losses])).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
    return advantages.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"calculate_per_token_loss": True, "max_tokens_per_gpu": 70},
        {"global_batch_size": 4, "micro_batch_size": 2},
        {"use_kl_loss": True, "kl_loss_coef": 0.1, "kl_coef": 0.01, "global_batch_size": 6},
    ],
    ids=str,
)
def test_a_step_equals_plain_grpo(tiny_model, tmp_path, options):
    reference = save_tiny_model(tmp_path, seed=1)
    sizes = {"rollout_batch_size": 3, "n_samples_per_prompt": 4}
    settings = Settings(hf_checkpoint=tiny_model, ref_load=reference, lr=3e-3, adam_eps=1e-3, **sizes, **options)
    model, batch, trainer = stock_model(tiny_model), random_batch(), TorchTrainer(settings, Rank())
    with torch.no_grad():
        sampled = [values.numpy() for values in padded_scores(model, batch)[0]]
    # The engine's log-probs of tokens from older weights must not count as a gap.
    batch = [
        replace(t, reward=r, fields={"rollout_log_probs": lp}) for t, r, lp in zip(batch, REWARDS, sampled, strict=True)
    ]
    if not options:
        batch[0].on_policy_from = 1
        sampled[0][0] -= 1

    result = train_step(trainer, batch, settings, 1)

    assert result.advantages == pytest.approx(plain_grpo(model, stock_model(reference), batch, settings), abs=1e-4)
    torch.testing.assert_close(dict(trainer.named_weights()), dict(model.named_parameters()), atol=1e-5, rtol=0)
    metrics, tokens = result.metrics, [len(t.targets) for t in batch]
    assert metrics["logprob_gap_max"] < 1e-4
    assert metrics["trained_tokens"] == sum(tokens) - (0 if settings.use_kl_loss else sum(tokens[4:7]))
    assert (metrics["ratio_p95"] != 1) == (settings.updates_per_step > 1)
    assert ("kl_mean" in metrics) == settings.needs_reference


@pytest.mark.parametrize("use_rollout_logprobs", [False, True])
def test_the_clip_fraction_counts_the_tokens_that_the_loss_clips(tiny_model, use_rollout_logprobs):
    """The engine gives each first token e^-1 of the trainer's probability, which is beyond the upper bound."""
    sizes = {"rollout_batch_size": 3, "n_samples_per_prompt": 4, "entropy_coef": 0.01}
    settings = Settings(hf_checkpoint=tiny_model, use_rollout_logprobs=use_rollout_logprobs, **sizes)
    batch = random_batch()
    with torch.no_grad():
        sampled = [values.numpy() for values in padded_scores(stock_model(tiny_model), batch)[0]]
    for t, reward, values in zip(batch, REWARDS, sampled, strict=True):
        values[0] -= 1
        t.reward, t.fields = reward, {"rollout_log_probs": values}

    metrics = train_step(TorchTrainer(settings, Rank()), batch, settings, 1).metrics

    above_their_groups_mean = 4
    expected = use_rollout_logprobs * above_their_groups_mean / sum(map(len, sampled))
    assert metrics["clip_fraction"] == pytest.approx(expected)
    assert metrics["logprob_gap_max"] == pytest.approx(1, abs=1e-4)
