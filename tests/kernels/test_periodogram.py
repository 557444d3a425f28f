"""`periods` finds seasons that are there, and seldom any others."""

import numpy as np
import pytest

from opgp.kernels.periodogram import periods


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def wave(t, period):
    return np.sin(2 * np.pi * t / period)


def lengths(*args, **options):
    return [found.length for found in periods(*args, **options) if found.gain > 0]


def smooth(rng, t, length):
    angles = t[:, None] * rng.normal(0, 1 / length, 100) + rng.uniform(0, 7, 100)
    return np.cos(angles) @ rng.normal(size=100) / 7


TIMES = {
    "even": lambda rng: np.arange(300.0),
    "random": lambda rng: np.sort(rng.uniform(0, 300, 300)),
    "weekdays": lambda rng: np.flatnonzero(np.arange(300) % 7 < 5).astype(float),
}
BACKGROUNDS = {
    "white": lambda rng, t: rng.normal(size=len(t)),
    "walk": lambda rng, t: np.cumsum(rng.normal(size=len(t)) * np.diff(t, prepend=0) ** 0.5),
    "smooth": lambda rng, t: smooth(rng, t, 15) + 0.1 * rng.normal(size=len(t)),
    "noiseless": lambda rng, t: smooth(rng, t, 30),
    "shared": lambda rng, t: rng.normal(size=(len(t), 1)) + 0.1 * rng.normal(size=(len(t), 5)),
}


@pytest.mark.parametrize("times", TIMES)
@pytest.mark.parametrize("background", BACKGROUNDS)
def test_it_seldom_claims_a_season_that_is_not_there_and_finds_one_that_is(background, times, rng):
    gains = []
    for _ in range(30):
        t = TIMES[times](rng)
        y = BACKGROUNDS[background](rng, t)
        gains.append(periods(t, y)[0].gain)
    assert np.mean(np.array(gains) > 0) <= 0.1
    assert max(gains) < 5
    assert lengths(t, (y.T + 3 * wave(t, 12.3)).T) == pytest.approx([12.3], rel=0.01)


def test_a_fundamental_is_preferred_and_its_harmonics_are_explained(rng):
    t = np.arange(240.0)
    y = wave(t, 24) + 3 * wave(t, 12) + 0.5 * rng.normal(size=240)
    assert lengths(t, y, 3) == pytest.approx([24], rel=0.01)
    assert lengths(t, y, 3, harmonics=1) == pytest.approx([12, 24], rel=0.01)
    sawtooth = t % 30 + 0.3 * rng.normal(size=240)
    assert lengths(t, sawtooth, 3) == pytest.approx([30], rel=0.01)


def test_a_day_is_not_lost_among_the_harmonics_of_a_week(rng):
    t = np.arange(24 * 56.0)
    y = wave(t, 24) + (t % 168 > 120) + 0.3 * rng.normal(size=len(t))
    assert sorted(lengths(t, y, 3)) == pytest.approx([24, 168], rel=0.01)
    assert lengths(t, y, 2, known=[168]) == pytest.approx([24], rel=0.01)


def test_order_units_gaps_repeats_and_a_far_point_do_not_matter(rng):
    t = np.r_[rng.permutation(200), np.arange(50), 1e9]
    season = np.exp(2j * np.pi * t / 9.4) + 0.3 * rng.normal(size=251)
    y = np.column_stack([1e9 * rng.normal(size=251), 1e-9 * season, np.ones(251), t * np.nan])
    y[rng.uniform(size=y.shape) < 0.1] = np.nan
    assert lengths(1.7e9 + 60 * t, y, 2) == pytest.approx([60 * 9.4], rel=0.01)


def test_a_long_gap_does_not_move_the_peak(rng):
    t = np.r_[np.linspace(0, 3, 50), np.linspace(7, 10, 50)]
    for phase in rng.uniform(size=10):
        y = t + wave(t + phase, 0.97) + 0.1 * rng.normal(size=100)
        assert periods(t, y)[0].length == pytest.approx(0.97, rel=0.01)


def test_no_period_is_shorter_than_two_spacings(rng):
    t = np.arange(100.0)
    found = periods(t, wave(t, 1.25) + 0.1 * rng.normal(size=100), 5)
    assert min(period.length for period in found) > 2
    assert found[0].length == pytest.approx(5, rel=0.01)  # the alias of 1.25


def test_two_cycles_show_no_gain_but_are_returned(rng):
    t = np.linspace(0, 2.2, 100)
    ((length, gain),) = periods(t, wave(t, 1) + 0.1 * rng.normal(size=100))
    assert length == pytest.approx(1, rel=0.1)
    assert gain < 1


@pytest.mark.parametrize("y", [[], [1.0, 2, 0], np.zeros(20), 3 + np.arange(20), [np.nan] * 20])
def test_there_may_be_no_peak(y):
    assert periods(np.arange(len(y)), y) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.ones((9, 2))}, "one column"),
        ({"y": np.ones(8)}, "a row of finite values"),
        ({"y": np.full(9, np.inf)}, "a row of finite values"),
        ({"count": -1}, "count"),
        ({"known": [0.0]}, "known periods"),
    ],
)
def test_errors_name_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        periods(**{"x": np.arange(9), "y": np.ones(9), **arguments})
