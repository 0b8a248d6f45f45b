import numpy as np
import pytest

from relax.backends.megatron.microbatch import Packer
from relax.sample import Trajectory


def groups_of_eight(seed, count=16):
    rng, batch = np.random.default_rng(seed), []
    for _ in range(count):
        prompt = rng.integers(0, 1000, rng.integers(50, 300))
        for length in np.minimum(rng.lognormal(4.5, 1, 8).astype(int) + 1, 1500):
            tokens = np.concatenate([prompt, rng.integers(0, 1000, length)])
            batch.append(Trajectory(tokens, np.arange(len(prompt), len(tokens))))
    return batch


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("share", "imbalance"), [(False, 1.02), (True, 1.2)])
def test_ranks_get_equal_work_in_equally_many_micro_batches_within_the_budget(seed, share, imbalance):
    batch, packers = groups_of_eight(seed), [Packer(share, dp=4, dp_rank=rank) for rank in range(4)]
    plans = [packer.plan(batch, 2000, 12) for packer in packers]
    assert sorted(index for plan in plans for members in plan for index in members) == list(range(len(batch)))
    assert len(set(map(len, plans))) == 1
    assert max(len(members) for plan in plans for members in plan) <= 12
    sizes = np.array([[len(packers[0].pack(batch, members).tokens) for members in plan] for plan in plans])
    assert sizes.max() <= 2000
    assert sizes.sum(1).max() < imbalance * sizes.sum(1).mean()


def test_context_parallel_ranks_hold_megatrons_chunks():
    """Of 2 x CP chunks, rank r has r and the r-th from the end. Zeros pad each sequence to a multiple of them."""
    batch = [Trajectory(np.arange(11, 20), np.array([1, 8])), Trajectory(np.arange(21, 25), np.array([3]))]
    first, second = (Packer(False, cp=2, cp_rank=rank).pack(batch, [0, 1]) for rank in range(2))
    assert first.bounds.tolist() == second.bounds.tolist() == [0, 8, 12]
    assert (first.tokens.tolist(), second.tokens.tolist()) == ([11, 12, 17, 18, 21, 0], [13, 14, 15, 16, 22, 23])
    assert (first.tokens[first.rows].tolist(), first.labels.tolist(), first.slots.tolist()) == (
        [11, 18],
        [12, 19],
        [0, 1],
    )
    assert (second.tokens[second.rows].tolist(), second.labels.tolist(), second.slots.tolist()) == ([23], [24], [2])
