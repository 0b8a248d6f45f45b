import itertools
import random

import pytest

from relax.rollout.buffer import Buffer


@pytest.mark.parametrize("seed", range(200))
def test_any_order_of_finishing_keeps_the_bounds_and_never_jams(seed):
    rng = random.Random(seed)
    size, staleness, surplus, steps = rng.randint(1, 5), rng.randint(0, 3), rng.choice([0, 0, 3]), rng.randint(1, 12)
    buffer, indices = Buffer(size, staleness, steps, surplus), itertools.count()
    begun_under, running, trained, dropped, expired = {}, [], [], [], []

    def fill():
        for index in itertools.islice(indices, buffer.vacancies()):
            buffer.begin(index)
            begun_under[index] = buffer.version
            running.append(index)
        assert len(buffer.due) <= (staleness + 1) * size + surplus

    def finish_one():
        # Often the newest, so that old groups straggle.
        index = running.pop(rng.choice([-1, -1, rng.randrange(len(running))]))
        if rng.random() < 0.2:
            buffer.remove(index)
            dropped.append(index)
            fill()
        else:
            buffer.finished[index] = f"group {index}"

    for step in range(1, steps + 1):
        buffer.version = step - 1
        fill()
        while not (result := buffer.take()):
            finish_one()  # With nothing running, this would be a deadlock, and raises.
        assert len(result[0]) == size
        assert all(step - 1 - begun_under[index] <= staleness for index in result[0])
        trained += result[0]
        expired += result[1]
        running[:] = [index for index in running if index not in result[1]]
        for _ in range(rng.randint(0, len(running))):  # While the trainer works.
            finish_one()

    assert sorted(trained + dropped + expired) == list(begun_under)
    assert surplus or not expired


def test_quick_groups_overtake_a_slow_one_until_it_is_due():
    buffer = Buffer(batch_size=1, staleness=1, last_step=9)
    buffer.begin(0), buffer.begin(1)
    buffer.finished[1] = "quick"
    assert buffer.take() == ({1: "quick"}, [])
    buffer.version = 1
    buffer.begin(2)
    buffer.finished[2] = "quick too"
    assert buffer.take() is None
    buffer.finished[0] = "slow"
    assert buffer.take() == ({0: "slow"}, [])


def test_unfinished_surplus_is_carried_over_and_finished_surplus_is_not():
    buffer = Buffer(batch_size=1, staleness=0, last_step=9, surplus=2, carries_over=True)
    for index in range(buffer.vacancies()):
        buffer.begin(index)
    buffer.finished |= {1: "quick", 2: "quick too"}
    assert buffer.take() == ({1: "quick"}, [2]) and buffer.vacancies() == 0
    buffer.version = 1
    buffer.finished[0] = "slow"
    assert buffer.vacancies() == 2 and buffer.take() == ({0: "slow"}, [])
