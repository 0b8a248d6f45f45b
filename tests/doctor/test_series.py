import numpy as np
import pytest

from relax.doctor.series import Series, bend


def series(values, window=4):
    return Series("x", np.arange(1.0, len(values) + 1), np.array(values, dtype=float), window)


@pytest.mark.parametrize("seed", range(5))
def test_bend_agrees_with_fitting_every_knot_by_least_squares(seed):
    x = np.arange(60.0)
    values = -0.02 * x + 0.1 * np.maximum(x - 37, 0) + np.random.default_rng(seed).normal(0, 0.2, 60)
    misfit = {
        knot: np.linalg.lstsq(np.c_[np.ones(60), x, np.maximum(x - knot, 0)], values, rcond=None)[1][0]
        for knot in range(1, 59)
    }
    assert bend(values) == min(misfit, key=misfit.get) + 1


def test_level_and_mean_look_back_only():
    values = np.random.default_rng(0).normal(size=30)
    windows = np.lib.stride_tricks.sliding_window_view(values, 6)
    assert series(values, 6).level[5:] == pytest.approx(np.median(windows, axis=1))
    assert series(values, 6).mean[5:] == pytest.approx(windows.mean(axis=1))


@pytest.mark.parametrize(
    ("values", "onset"),
    [([0] * 40 + [1] * 20, 40), ([0] * 40 + list(np.linspace(0.05, 1, 20)), 40), ([1] * 10, 0), ([0] + [1] * 9, 1)],
    ids=["jump", "ramp", "from the first step", "from the second"],
)
def test_onset_is_where_the_move_began(values, onset):
    x = series(values)
    assert x.onset(x.stretch(x.level > 0.7)) == onset


def test_a_bad_start_that_was_put_right_is_no_stretch():
    x = series([1] * 20 + [0] * 20)
    assert x.stretch(x.level > 0.5) is None
