"""The default fit on ordinary data with a known truth, over a few seeds each."""

import numpy as np
import pytest
from gpytorch.kernels import MaternKernel

import opgp

SEEDS = range(100, 103)


def judge(make, **options):
    """The models, the root mean squared error and the coverage of the function."""
    models, errors, covered = [], [], []
    for seed in SEEDS:
        x, y, new, truth = make(np.random.default_rng(seed))
        models.append(opgp.fit(x, y, **options))
        law = models[-1].predict(new)
        scored, miss = ~np.isnan(truth), law.mean.numpy() - truth
        errors.append(np.mean(abs(miss[scored]) ** 2))
        covered.append(np.mean((abs(miss) < 1.96 * law.stddev.numpy())[scored]))
    return models, np.mean(errors) ** 0.5, np.mean(covered)


def sampled(function, n, noise, p=1, spoil=lambda x, y: (x, y)):
    def make(rng):
        x, new = rng.random((n, p)), rng.uniform(0.03, 0.97, (100, p))
        y = function(x) + noise * rng.normal(size=function(x).shape)
        return *spoil(x, y), new, function(new)

    return make


def wave(x):
    return np.sin(7 * x[:, 0])


def pair(x):
    return np.c_[np.sin(5 * x[:, 0]) + x[:, 1], np.cos(4 * x[:, 1]) * x[:, 0]]


def test_outputs_that_depend_on_different_columns():
    def function(x):
        return np.c_[300 * np.sin(8 * x[:, 0]), 300 * np.cos(6 * x[:, 2])]

    models, error, coverage = judge(sampled(function, 45, 5.0, p=3))
    assert error < 3.5
    assert coverage > 0.88
    assert all(isinstance(model.kernel, opgp.kernels.OwnKernels) for model in models)


def test_two_fidelities():
    def function(x):
        cheap = np.sin(11 * x) * x
        return np.c_[cheap, 40 * cheap + 15 * x]

    def make(rng):
        x, new = np.linspace(0, 1, 22) + rng.uniform(-0.01, 0.01, 22), np.linspace(0.03, 0.97, 50)
        y = function(x)
        y[np.arange(22) % 4 != 0, 1] = np.nan
        return x, y, new, function(new) * [np.nan, 1]

    _, error, coverage = judge(make)
    assert error < 0.3
    assert coverage > 0.88


def test_outputs_that_never_overlap_borrow_no_certainty():
    def make(rng):
        x = np.linspace(0, 12, 50)
        truth = np.sin(x[:, None] * rng.uniform(1, 2, 2) + rng.uniform(0, 6, 2))
        hidden = (x < 6)[:, None] ^ [True, False]
        y = np.where(hidden, np.nan, truth + 0.1 * rng.normal(size=(50, 2)))
        return x, y, x, np.where(hidden, truth, np.nan)

    assert judge(make)[2] > 0.85


def test_noise_is_not_taken_for_signal():
    _, error, coverage = judge(sampled(lambda x: 7 + 0 * x[:, 0], 120, 2.0))
    assert error < 0.45
    assert coverage > 0.88


def test_stated_noise_is_believed():
    _, error, coverage = judge(sampled(wave, 14, 0.003), noise=0.003**2)
    assert error < 0.03
    assert coverage > 0.88


@pytest.mark.parametrize("kernel", [None, MaternKernel()])
def test_gross_outliers_are_set_aside(kernel):
    def spoil(x, y):
        return x, y + np.r_[1e5, 7, -4, np.zeros(len(y) - 3)]

    models, error, coverage = judge(sampled(wave, 60, 0.05, spoil=spoil), kernel=kernel)
    assert all(model.outliers.nonzero().flatten().tolist() == [0, 1, 2] for model in models)
    assert error < 0.035
    assert coverage > 0.85


def test_a_gaussian_likelihood_keeps_every_value():
    x = np.linspace(0, 1, 40)
    model = opgp.fit(x, np.sin(7 * x) + 9 * (np.arange(40) == 9), likelihood="gaussian")
    assert not model.outliers.any()
    assert type(model.likelihood.covariance) is opgp.Covariance
    with pytest.raises(ValueError, match="likelihood must be"):
        opgp.fit(x, x, likelihood="laplace")


@pytest.mark.parametrize("n", [16, 30])
def test_exact_values_of_a_steep_function_are_no_outliers(n):
    def function(x):
        return (6 * x[:, 0] - 2) ** 2 * np.sin(12 * x[:, 0] - 4) + np.exp(3 * x[:, 1])

    assert not any(model.outliers.any() for model in judge(sampled(function, n, 0, p=2))[0])


@pytest.mark.parametrize("shape", ["peak", "jump"])
def test_a_local_feature_is_kept_and_covered(shape):
    def function(x):
        peak = 4 * np.exp(-(((x - 0.3) / 0.02) ** 2))
        return x**2 + (peak if shape == "peak" else 2.0 * (x > 0.3))

    def make(rng):
        x, new = np.linspace(0, 1, 110), np.linspace(0.22, 0.38, 60)
        return x, function(x) + 0.05 * rng.normal(size=110), new, function(new)

    models, _, coverage = judge(make)
    assert not any(model.outliers.any() for model in models)
    assert all("bump" in model.search.chosen for model in models)
    assert coverage > 0.8


def test_noise_that_grows():
    def make(rng):
        x, new = rng.random(140), np.linspace(0.75, 0.97, 40)
        y = np.sin(9 * x) + 0.5 * np.exp(-4 * x) * rng.normal(size=140)
        return x, y, new, np.sin(9 * new)

    models, error, coverage = judge(make)
    assert error < 0.015
    assert coverage > 0.85
    for model in models:
        added = model.predict([0.1, 0.9], noisy=True).variance - model.predict([0.1, 0.9]).variance
        np.testing.assert_allclose(added.sqrt(), 0.5 * np.exp([-0.4, -3.6]), 0.6)


def test_a_trend_and_a_season_are_forecast():
    def function(t):
        return 0.4 * t + 5 * np.sin(2 * np.pi * t / 7) + 2 * np.cos(4 * np.pi * t / 7)

    def make(rng):
        t, new = np.arange(90.0), np.arange(90.0, 118)
        return 738_000 + t, function(t) + rng.normal(size=90), 738_000 + new, function(new)

    _, error, coverage = judge(make)
    assert error < 1
    assert coverage > 0.88


SPOILS = {
    "a far input": lambda x, y: (np.r_[x, [[0.5, 1e6]]], np.r_[y, y[:1]]),
    "pasted rows": lambda x, y: (np.r_[x, x[:20]], np.r_[y, y[:20]]),
    "a total": lambda x, y: (x, np.c_[y, (y @ [1, 3]).round(5)]),
}


@pytest.mark.parametrize("name", SPOILS)
def test_a_spoiled_table_gives_the_clean_answer(name):
    x, y, new, truth = sampled(pair, 40, 0.1, p=2)(np.random.default_rng(0))
    clean, spoiled = (opgp.fit(*table).predict(new) for table in [(x, y), SPOILS[name](x, y)])
    errors = [np.linalg.norm(law.mean.numpy()[:, :2] - truth) for law in (clean, spoiled)]
    assert errors[1] < 1.25 * errors[0]
    assert 0.8 < spoiled.stddev[:, :2].mean() / clean.stddev.mean() < 1.25


def test_rounded_replicates_are_not_taken_for_copies():
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 15).repeat(4)
    model = opgp.fit(x, (300 * x**2 + rng.normal(size=60)).round(), kernel=MaternKernel())
    assert model.aside is None


@pytest.mark.parametrize("n", [5, 10])
def test_few_points_get_honest_error_bars(n):
    shares = {True: [], False: []}
    for seed in range(12):
        x, y, new, truth = sampled(wave, n, 0.2)(np.random.default_rng(seed))
        for average, found in shares.items():
            law = opgp.fit(x, y, kernel=MaternKernel(), average=average).predict(new)
            found.append(np.mean(abs(law.mean.numpy() - truth) < 1.96 * law.stddev.numpy()))
    assert np.mean(shares[True]) > max(0.88, np.mean(shares[False]))


def test_an_average_collapses_where_the_data_pin_the_model_down():
    x, y, _, _ = sampled(pair, 300, 0.05, p=2)(np.random.default_rng(0))
    assert opgp.fit(x, y, kernel=MaternKernel(ard_num_dims=2)).average is None
    assert opgp.fit(x[:12], y[:12], kernel=MaternKernel(ard_num_dims=2)).average is not None


@pytest.mark.parametrize("n", [16, 28])
@pytest.mark.parametrize(
    "function", [lambda x: 1 / (x + 0.02), lambda x: np.exp(8 * x), np.sqrt, lambda x: x > 0.4]
)
def test_a_steep_end_or_a_jump_is_no_outlier(function, n):
    x = np.linspace(0, 1, n)
    assert not opgp.fit(x, function(x)).outliers.any()


def test_one_slip_among_few_rows():
    x = np.linspace(0, 6, 14)
    y = 20 + 3 * np.sin(x) + 0.3 * np.random.default_rng(0).normal(size=14)
    y[7] *= 10
    assert opgp.fit(x, y).outliers.nonzero().tolist() == [[7]]


@pytest.mark.parametrize(("n", "step", "mean"), [(21, 4, "linear"), (41, 8, None)])
def test_exact_fidelities(n, step, mean):
    def function(x):
        dear = (6 * x - 2) ** 2 * np.sin(12 * x - 4)
        return np.c_[dear / 2 + 10 * x - 10, dear]

    x, new = np.linspace(0, 1, n), np.linspace(0, 1, 77)
    y = function(x)
    y[np.arange(n) % step != 0, 1] = np.nan
    law = opgp.fit(x, y, mean=mean).predict(new)
    miss = abs(law.mean.numpy() - function(new))[:, 1]
    assert miss.max() < 0.1
    assert np.mean(miss < 1.96 * law.stddev.numpy()[:, 1]) > 0.88


@pytest.mark.parametrize(("n", "columns"), [(36, 1), (120, 2)])
def test_a_season_is_found_in_three_cycles_and_beside_another_column(n, columns):
    rng, t = np.random.default_rng(0), np.arange(n + 12.0)
    x, truth = np.c_[t, rng.random(n + 12)][:, :columns], 100 + t + 10 * np.sin(2 * np.pi * t / 12)
    law = opgp.fit(x[:n], truth[:n] + rng.normal(size=n)).predict(x[n:])
    assert np.sqrt(np.mean((law.mean.numpy() - truth[n:]) ** 2)) < 2


def test_counts_that_tie_are_neither_copies_nor_free_of_noise():
    rng = np.random.default_rng(0)
    x = rng.integers(3, size=(200, 4)).astype(float)
    y = rng.poisson(0.05 + 0.6 * (x.sum(1) > 5)).astype(float)
    model = opgp.fit(x, y, kernel=MaternKernel())
    assert model.aside is None
    assert model.likelihood.covariance.matrix.item() > 1 / 12
    assert abs(model.predict(x).mean.mean() - y.mean()) < 0.03
