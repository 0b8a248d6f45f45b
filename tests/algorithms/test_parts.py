import math

import numpy as np
import pytest
import torch

from relax.algorithms import advantages
from relax.algorithms.interface import LossInputs
from relax.algorithms.kl import ESTIMATORS
from relax.algorithms.objective import Objective
from relax.algorithms.schedules import kl_adjustment, learning_rate
from relax.config.settings import Settings
from relax.sample import Trajectory


def group_relative(rewards, groups, scale=True):
    batch = [Trajectory(np.zeros(2), np.ones(1), reward=r, group=g) for r, g in zip(rewards, groups, strict=True)]
    return advantages.group_relative(batch, Settings(disable_grpo_std_normalization=not scale))


def test_one_right_answer_in_four_gives_bounded_advantages():
    assert group_relative([1, 0, 0, 0], [0] * 4) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert group_relative([1, 0, 0, 0], [0] * 4, scale=False) == pytest.approx([0.75, -0.25, -0.25, -0.25])


@pytest.mark.parametrize("rewards", [[0.35] * 7, np.full(7, 0.35, np.float32), [0.1 + 0.2, 0.3, 0.3], [0, 0]])
def test_equal_rewards_give_exactly_zero(rewards):
    assert not group_relative(rewards, [5] * len(rewards)).any()


def test_uneven_interleaved_groups_each_centre_on_zero_and_a_singleton_gets_zero():
    groups = np.random.default_rng(0).permutation([0] * 4 + [1] * 3 + [2] * 4 + [3])
    advantages = group_relative(10 * groups + np.random.default_rng(1).random(12), groups)
    for group in range(3):
        assert advantages[groups == group].mean() == pytest.approx(0, abs=1e-9)
        assert advantages[groups == group].std(ddof=1) == pytest.approx(1, abs=1e-4)
    assert advantages[groups == 3] == 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("k1", [0.5, -30]),
        ("k2", [0.125, 450]),
        ("k3", [0.1065307, 1.06864746e13]),
        ("abs", [0.5, 30]),
        ("low_var_kl", [0.1065307, 10]),
    ],
)
def test_kl_estimators(name, expected):
    assert ESTIMATORS[name](torch.tensor([0.5, -30.0])).tolist() == pytest.approx(expected, rel=1e-5)


def loss_and_gradient(probs, settings, **fields):
    log_probs = torch.tensor(probs).log().requires_grad_()
    tensors = {name: torch.tensor(values) for name, values in ({"weights": [1.0] * len(probs)} | fields).items()}
    tensors = {name: tensor.log() if name.endswith("log_probs") else tensor for name, tensor in tensors.items()}
    loss = Objective(Settings(**settings))(LossInputs(log_probs, torch.full((len(probs),), 2.0), [len(probs)], tensors))
    loss.backward()
    return pytest.approx(loss.item(), abs=1e-6), pytest.approx(log_probs.grad.tolist(), abs=1e-6)


def test_clipping_stops_the_gradient_only_in_the_direction_of_the_advantage():
    # Ratios 1.5, 1.5, 0.5, 0.5 and 1.25, against bounds of 0.8 and 1.28.
    probs, advantages = [0.3, 0.3, 0.1, 0.1, 0.25], [1.0, -1.0, 1.0, -1.0, 1.0]
    found = loss_and_gradient(probs, {"eps_clip_high": 0.28}, old_log_probs=[0.2] * 5, advantages=advantages)
    assert found == (-1.28 + 1.5 - 0.5 + 0.8 - 1.25, [0, 1.5, -0.5, 0, -1.25])


@pytest.mark.parametrize(("mode", "weights"), [("truncate", [2, 0.8, 0.5]), ("mask", [0, 0.8, 0])])
def test_importance_weights(mode, weights):
    settings = {"use_tis": True, "tis_mode": mode, "tis_clip_low": 0.5}
    found = loss_and_gradient([0.4, 0.4, 0.1], settings, rollout_log_probs=[0.1, 0.5, 0.5], advantages=[1.0] * 3)
    assert found == (-sum(weights), [-weight for weight in weights])


def test_stale_samples_are_tapered_by_default():
    ratios, advantages = [4, 1.5, 0.2] * 2, [1.0] * 3 + [-1.0] * 3
    probs = [0.1 * ratio for ratio in ratios]
    found = loss_and_gradient(probs, {"max_staleness": 2}, rollout_log_probs=[0.1] * 6, advantages=advantages)
    assert found == (-2.3, [-2, -1.5, -1, 1, 1, 0.2])


def test_kl_and_entropy_terms():
    settings = {"use_kl_loss": True, "kl_loss_coef": 0.1, "entropy_coef": 0.01}
    found = loss_and_gradient([0.4], settings, ref_log_probs=[0.2], advantages=[0.0], weights=[0.5])
    assert found == (0.5 * (0.1 * math.log(2) ** 2 / 2 - 0.02), [0.05 * math.log(2)])


@pytest.mark.parametrize(
    ("style", "after"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_learning_rate(style, after):
    settings = Settings(lr=1, lr_decay_style=style, lr_warmup_iters=2)
    assert [learning_rate(settings, update, 6) for update in range(6)] == pytest.approx([0.5, 1, *after], abs=1e-6)


def test_adaptive_kl():
    factors = [kl_adjustment(kl, 0.1, 100, 1000) for kl in (5, 0.11, 0, math.nan)]
    assert factors == pytest.approx([1.02, 1.01, 0.98, 1])
