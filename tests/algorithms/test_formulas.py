"""Each loss and advantage against TRL's own code, or against the formula written out in plain Python."""

import math
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from relax import functional
from relax.algorithms import advantages, parts
from relax.algorithms.interface import LossInputs
from relax.algorithms.objective import Objective
from relax.algorithms.penalties import length_penalty
from relax.algorithms.schedules import learning_rates
from relax.algorithms.updates import plan_updates
from relax.config.registry import ALGORITHMS
from relax.config.settings import Settings
from relax.errors import RelaxError
from relax.sample import Trajectory

LIMIT = 9


def random_batch(seed, settings, size=6):
    """Trajectories that carry every field, and the policy's log-probs of them."""
    rng, batch = np.random.default_rng(seed), []
    for index in range(size):
        length = 1 if settings.algorithm_spec.trains_scorer else int(rng.integers(1, LIMIT + 1))
        now = -rng.exponential(1, length)
        near = {f"{name}_log_probs": now + rng.normal(0, 0.3, length) for name in ("old", "ref", "rollout")}
        fields = near | {"now": now, "advantages": np.full(length, rng.normal()), "scores": np.full(length, index % 3)}
        fields = {name: values.astype(np.float32) for name, values in fields.items()}
        batch.append(Trajectory(np.zeros(length + 1), np.arange(1, length + 1), fields, group=index // 2))
    (batch,) = plan_updates(batch, [], settings)
    return batch, [torch.tensor(t.fields["now"], requires_grad=True) for t in batch]


def share(settings, batch, now):
    return Objective(settings)(LossInputs.of(batch, torch.cat(now), torch.cat(now).exp()))


def with_gradient(loss, now):
    return loss.detach(), torch.cat(torch.autograd.grad(loss, now))


def padded(batch, name):
    return pad_sequence([torch.tensor(t.fields[name]) for t in batch], batch_first=True)


class Anything(SimpleNamespace):
    def __getattr__(self, name):
        return None


def trl_grpo(batch, now, **options):
    from trl import GRPOTrainer

    mask, log_probs = (padded(batch, "weights") > 0).long(), pad_sequence(now, batch_first=True)
    accelerator = Anything(num_processes=1, gather=lambda x: x, reduce=lambda x, **_: x, gather_for_metrics=lambda x: x)
    own = {"importance_sampling_level": "token", "epsilon_low": 0.2, "epsilon_high": 0.2, "beta": 0.0} | options
    trainer = Anything(
        _get_per_token_logps_and_entropies=lambda *_, **__: (log_probs, torch.zeros_like(log_probs), None),
        args=Anything(sapo_temperature_pos=1.0, sapo_temperature_neg=1.05, steps_per_generation=1),
        model=Anything(training=True),
        accelerator=accelerator,
        top_entropy_quantile=1.0,
        current_gradient_accumulation_steps=1,
        max_completion_length=LIMIT,
        _metrics=defaultdict(lambda: defaultdict(list)),
        **own,
    )
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask)
    inputs |= {"advantages": padded(batch, "advantages")[:, 0], "num_items_in_batch": mask.sum()}
    inputs |= {f"{name}_per_token_logps": padded(batch, f"{name}_log_probs") for name in ("old", "ref")}
    return GRPOTrainer._compute_loss(trainer, None, inputs)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"algorithm": "grpo"}, {"loss_type": "grpo"}),
        ({"use_kl_loss": True, "kl_loss_type": "k3", "kl_loss_coef": 0.3}, {"loss_type": "grpo", "beta": 0.3}),
        ({"algorithm": "dr_grpo"}, {"loss_type": "dr_grpo"}),
        ({"algorithm": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ({"algorithm": "ppo"}, {"loss_type": "bnpo"}),
        (
            {"algorithm": "gspo", "eps_clip": 0.05, "eps_clip_high": 0.1},
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_low": 0.05, "epsilon_high": 0.1},
        ),
        ({"algorithm": "cispo", "eps_clip_high": 0.3}, {"loss_type": "cispo", "epsilon_high": 1.3}),
        ({"algorithm": "sapo"}, {"loss_type": "sapo"}),
    ],
    ids=lambda options: str(options.get("algorithm", "")),
)
def test_the_grpo_family_equals_trl(ours, theirs, seed):
    settings = Settings(rollout_max_response_len=LIMIT, **ours)
    batch, now = random_batch(seed, settings)
    expected = with_gradient(trl_grpo(batch, now, **theirs), now)
    torch.testing.assert_close(with_gradient(share(settings, batch, now), now), expected)


def _margins(batch, now, reference=True):
    sums = torch.stack([x.sum() - reference * t.fields["ref_log_probs"].sum() for t, x in zip(batch, now, strict=True)])
    return sums[0::2] - sums[1::2]


def _rloo(batch, now):
    ratio = torch.stack([(x.sum() - t.fields["old_log_probs"].sum()).exp() for t, x in zip(batch, now, strict=True)])
    advantage = padded(batch, "advantages")[:, 0]
    return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


def _smoothed(logits, smoothing):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, 1 - smoothing))


def _token_by_token(batch, now, base="old_log_probs", dual=math.inf):
    """The clipped loss, with the dual clip of Ye et al., "Mastering Complex Control in MOBA Games"."""
    means = []
    for t, log_probs in zip(batch, now, strict=True):
        advantage, ratios = float(t.fields["advantages"][0]), (log_probs - torch.tensor(t.fields[base])).exp()
        means.append(-advantage * (ratios.clamp(max=1.2) if advantage > 0 else ratios.clamp(0.8, dual)).mean())
    return torch.stack(means).mean()


WRITTEN_OUT = [
    ({"eps_clip_c": 1.1}, lambda batch, now: _token_by_token(batch, now, dual=1.1)),
    ({"use_rollout_logprobs": True}, lambda batch, now: _token_by_token(batch, now, "rollout_log_probs")),
    ({"algorithm": "sft"}, lambda batch, now: -torch.cat(now).mean()),
    ({"algorithm": "dpo"}, lambda batch, now: -F.logsigmoid(0.1 * _margins(batch, now)).mean()),
    ({"algorithm": "dpo", "label_smoothing": 0.2, "dpo_beta": 2}, lambda b, now: _smoothed(2 * _margins(b, now), 0.2)),
    ({"algorithm": "dpo", "policy_loss": "rso", "dpo_beta": 3}, lambda b, now: F.relu(1 - 3 * _margins(b, now)).mean()),
    ({"algorithm": "reward"}, lambda batch, now: _smoothed(_margins(batch, now, False), 0)),
    (
        {"algorithm": "reward", "policy_loss": "scored"},
        lambda b, now: F.mse_loss(torch.cat(now), padded(b, "scores")[:, 0]),
    ),
    ({"algorithm": "rloo"}, _rloo),
    (
        {"algorithm": "opmd", "opmd_tau": 0.5},
        lambda b, now: -torch.cat([t.fields["advantages"][0] * x for t, x in zip(b, now, strict=True)]).mean() / 1.5,
    ),
]


@pytest.mark.parametrize(
    ("options", "formula"), WRITTEN_OUT, ids=lambda o: "-".join(map(str, o.values())) if isinstance(o, dict) else ""
)
def test_the_other_losses_equal_their_formulas(options, formula):
    batch, now = random_batch(0, settings := Settings(**options))
    torch.testing.assert_close(with_gradient(share(settings, batch, now), now), with_gradient(formula(batch, now), now))


def test_the_value_loss_takes_the_worse_of_the_clipped_and_the_plain_error():
    # From 0.5 the first has moved too far toward its return, and the second away from its own.
    fields = {"values": [0.5, 0.5], "returns": [2.0, 0.0], "weights": [0.5, 0.5]}
    batch = [Trajectory(np.zeros(3), np.arange(1, 3), {k: np.float32(v) for k, v in fields.items()})]
    now = [torch.tensor([1.5, 1.0], requires_grad=True)]
    loss, gradient = with_gradient(share(Settings(algorithm="reward", policy_loss="value"), batch, now), now)
    assert (float(loss), gradient.tolist()) == (pytest.approx((1.3**2 + 1) / 4), [0, 0.5])


def test_mix_normalises_rollouts_and_expert_rows_each_over_their_own_tokens():
    settings = Settings(algorithm="mix", mix_mu=0.3)
    batch, now = random_batch(0, settings)
    for index, t in enumerate(batch):
        t.fields["expert"] = np.full(len(t.targets), index >= 4, np.float32)
    expected = 0.7 * trl_grpo(batch[:4], now[:4], loss_type="bnpo") - 0.3 * torch.cat(now[4:]).mean()
    torch.testing.assert_close(share(settings, plan_updates(batch[:4], batch[4:], settings)[0], now), expected)


def verl_loss(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode="token-mean", config=None):
    ratio, clip = torch.exp(log_prob - old_log_prob), config.get("clip_ratio_low", config.clip_ratio)
    losses = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + config.clip_ratio_high))
    return (losses * response_mask).sum() / response_mask.sum(), {"some": "metrics"}


def renamed(lp, advantages, power):
    return -advantages * lp * power


def averaged(log_probs):
    return -log_probs.mean()


def test_a_loss_with_verls_names_and_padding_runs_unchanged():
    settings = Settings(policy_loss=f"{__file__}:verl_loss", calculate_per_token_loss=True, eps_clip_high=0.28)
    batch, now = random_batch(1, settings)
    whole = [padded(batch, "old_log_probs"), pad_sequence(now, batch_first=True), padded(batch, "advantages")]
    config = type("Config", (dict,), {"clip_ratio": 0.2, "clip_ratio_high": 0.28})()
    expected, _ = verl_loss(*whole, padded(batch, "weights") > 0, config=config)
    torch.testing.assert_close(with_gradient(share(settings, batch, now), now), with_gradient(expected, now))


def test_a_key_map_and_arguments_reach_a_users_loss_and_a_mean_is_refused():
    own = {"loss_key_map": {"lp": "log_probs"}, "algorithm_args": {"power": 0.5}}
    batch, now = random_batch(1, settings := Settings(algorithm="opmd"))
    users = Settings(algorithm="opmd", policy_loss=f"{__file__}:renamed", **own)
    torch.testing.assert_close(share(users, batch, now), share(settings, batch, now))
    with pytest.raises(RelaxError, match="one value for each"):
        share(Settings(policy_loss=f"{__file__}:averaged"), batch, now)


@pytest.mark.parametrize(
    "options",
    [{"algorithm": name} for name in ALGORITHMS] + [{"policy_loss": f"{__file__}:verl_loss"}],
    ids=[*ALGORITHMS, "verl"],
)
def test_no_split_of_an_update_changes_its_loss_or_gradient(options):
    settings = Settings(use_kl_loss=True, entropy_coef=0.1, use_tis=True, **options)
    for seed in range(10):
        batch, now = random_batch(seed, settings, size=12)
        cuts = np.random.default_rng(seed).permutation([i for i, t in enumerate(batch) if i and not t.bound])[:3]
        pieces = np.split(np.arange(12), sorted(cuts))
        total = sum(share(settings, [batch[i] for i in piece], [now[i] for i in piece]) for piece in pieces)
        torch.testing.assert_close(with_gradient(total, now), with_gradient(share(settings, batch, now), now))


def advantages_of(batch, **options):
    settings = Settings(**options)
    return parts.call(parts.part(settings, "advantage_fn"), settings, {"batch": batch})


def episode(reward, length=1, group=0, sample=None, **fields):
    fields = {name: np.float32(values) for name, values in fields.items()}
    return Trajectory(np.zeros(length + 1), np.arange(1, length + 1), fields, reward=reward, group=group, sample=sample)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"algorithm": "dr_grpo"}, [2, -1, -1]),
        ({"algorithm": "rloo"}, [3, -1.5, -1.5]),
        ({"algorithm": "opmd"}, [2, -1, -1]),
        (
            {"algorithm": "opmd", "opmd_baseline": "logavgexp", "opmd_tau": 2},
            [reward - 2 * math.log((math.exp(1.5) + 2) / 3) for reward in (3, 0, 0)],
        ),
    ],
)
def test_advantages_within_a_group(options, expected):
    batch = [episode(3), episode(0), episode(7, group=1), episode(0)]
    assert advantages_of(batch, **options) == pytest.approx([*expected[:2], 0, expected[2]])


def test_an_episode_in_three_pieces_counts_once_in_its_group_and_in_the_loss():
    batch = [episode(1, length, sample=5) for length in (1, 2, 1)] + [episode(0, 2, sample=6)]
    assert advantages_of(batch, algorithm="dr_grpo").tolist() == [0.5, 0.5, 0.5, -0.5]
    (update,) = plan_updates(batch, [], Settings())
    assert [t.fields["weights"].tolist() for t in update] == [[1 / 8], [1 / 8] * 2, [1 / 8], [1 / 4] * 2]


@pytest.mark.parametrize(("algorithm", "gamma", "lambd"), [("ppo", 1, 0.95), ("ppo", 0.9, 0), ("reinforce_pp", 0.9, 1)])
def test_gae_and_returns_equal_the_backward_recursion(algorithm, gamma, lambd):
    rng, batch, raw = np.random.default_rng(0), [], []
    for length in (1, 2, 7, 33):
        values, kl, reward = rng.normal(size=length) * (algorithm == "ppo"), rng.random(length) / 10, rng.normal()
        batch.append(episode(reward, length, values=values, kl_penalty=kl))
        running, found = 0.0, []
        for t in reversed(range(length)):
            following = reward if t == length - 1 else gamma * values[t + 1]
            running = following - kl[t] - values[t] + gamma * lambd * running
            found.insert(0, running)
        raw += found
        returns = advantages.with_returns(batch[-1], Settings(gamma=gamma, lambd=lambd)).fields["returns"]
        assert returns == pytest.approx(values + found, abs=1e-5)
    found = np.concatenate(advantages_of(batch, algorithm=algorithm, gamma=gamma, lambd=lambd))
    assert found == pytest.approx((raw - np.mean(raw)) / np.std(raw, ddof=1), abs=1e-5)


def test_distillation_favours_the_tokens_that_the_teacher_likes_more():
    batch = [episode(0, 2, ref_log_probs=[-1, -3], rollout_log_probs=[-2, -1])]
    assert advantages_of(batch, algorithm="distill")[0].tolist() == [1, -2]


def test_length_penalties():
    # DAPO's paper: nothing up to 16,384 tokens, and 1 at 20,480.
    dapo = Settings(algorithm="dapo", rollout_max_response_len=20_480)
    assert [length_penalty(dapo, n, False) for n in (1, 16_384, 18_432, 20_480)] == [0, 0, 0.5, 1]
    others = Settings(missing_eos_penalty=3, min_response_len=5, short_response_penalty=2)
    assert [length_penalty(others, *case) for case in ((5, False), (4, False), (512, True), (4, True))] == [0, 2, 3, 5]


def test_each_phase_has_a_schedule_of_its_own():
    s = Settings(num_rollout=4, sft_warmup_steps=2, sft_lr=8, lr=4, lr_decay_style="linear", global_batch_size=32)
    assert [learning_rates(s, step) for step in (1, 2, 3, 4)] == [[8], [4], [4, 3], [2, 1]]


def test_masked_statistics_see_nothing_of_the_padding():
    torch.manual_seed(0)
    values, mask = torch.randn(4, 6), torch.rand(4, 6) < 0.6
    kept, values = values[mask].numpy(), values.where(mask, torch.nan)
    found = [functional.masked_sum(values, mask), functional.masked_mean(values, mask.float())]
    found += [functional.masked_var(values, mask), functional.masked_var(values, mask, unbiased=False)]
    assert list(map(float, found)) == pytest.approx([kept.sum(), kept.mean(), kept.var(ddof=1), kept.var()], abs=1e-5)
    for shift, mean in ((True, 0), (False, kept.mean())):
        whitened = functional.masked_whiten(values, mask, shift_mean=shift)[mask]
        assert [float(whitened.mean()), float(whitened.std())] == pytest.approx([mean, 1], abs=1e-5)
    assert functional.masked_mean(torch.ones(2, 2), torch.tensor([[1, 0], [0, 0]]), dim=1).tolist() == [1, 0]
    with pytest.raises(ValueError, match="at least 2"):
        functional.masked_var(torch.ones(2), torch.tensor([1, 0]))
    assert functional.prefix_metrics({"loss": 1}, "actor") == {"actor/loss": 1}


def test_truncation_keeps_the_first_stop_token_and_log_probs_follow_the_temperature():
    tokens, kept = functional.truncate_at_stop_token(
        torch.tensor([[5, 2, 6, 2], [5, 6, 7, 8], [3, 3, 1, 1]]), [2, 3], 9
    )
    assert (tokens.tolist(), kept.sum(1).tolist()) == ([[5, 2, 9, 9], [5, 6, 7, 8], [3, 9, 9, 9]], [2, 4, 1])
    logits = torch.randn(3, 4, 10)
    expected = torch.distributions.Categorical(logits=logits / 0.7).log_prob(tokens)
    torch.testing.assert_close(functional.log_probs_from_logits(logits, tokens, 0.7, chunk_size=5), expected)


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [("sample", [[1 / 6, 1 / 6], [0, 0, 1 / 3], [0]]), ("token", [[1 / 3, 1 / 3], [0, 0, 1 / 3], [0]])],
)
def test_tokens_of_older_weights_can_be_masked(aggregation, expected):
    settings = Settings(partial_rollout=True, mask_offpolicy_in_partial_rollout=True, loss_aggregation=aggregation)
    shapes = ((2, 0), (3, 2), (1, 1))
    batch = [Trajectory(np.zeros(size + 1), np.arange(1, size + 1), on_policy_from=old) for size, old in shapes]
    (update,) = plan_updates(batch, [], settings)
    assert [t.fields["weights"].tolist() for t in update] == list(map(pytest.approx, expected))


def test_the_critic_may_have_a_warm_up_of_its_own():
    settings = Settings(
        algorithm="ppo", lr=1, critic_lr=8, lr_warmup_fraction=0.5, critic_lr_warmup_iters=4, num_rollout=4
    )
    assert [learning_rates(settings, step) for step in (1, 2, 3)] == [[0.5], [1], [1]]
    assert [learning_rates(settings.for_critic(), step) for step in (1, 2, 3)] == [[2], [4], [6]]
