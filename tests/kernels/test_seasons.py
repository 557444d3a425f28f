"""Trends and seasons: their formulas, their starts and their fits."""

import math

import numpy as np
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch.kernels import MaternKernel, ScaleKernel

import opgp
from opgp import kernels
from opgp.kernels import Season, Trend
from opgp.kernels.start import start_periods
from tests.catalogue import normal, points, seasonal
from tests.reference import assert_close, assert_draws, season, trend


def wave(t, period):
    return torch.sin(math.tau * t / period)


def test_a_season_has_its_formula_at_unix_times():
    kernel, s, t = (
        Season(86_400.1, smoothness=0.8),
        1.7e9 + 1e6 * normal(5, 1),
        1.7e9 + normal(4, 1),
    )
    assert_close(kernel(s, t).to_dense(), season(s, t, 86_400.1, 0.8, 6), 1e-11)
    assert_close(kernel(s, diag=True), torch.ones(5))
    assert (kernel.name, Trend().name) == ("season", "trend")


def test_a_batch_of_seasons():
    kernel, t = Season([0.3, 0.7], harmonics=3, batch_shape=torch.Size([2])), normal(4, 1)
    expected = torch.stack([season(t, t, period, 1.5, 3) for period in (0.3, 0.7)])
    assert_close(kernel(t).to_dense(), expected)


def test_a_trend_takes_its_centre_and_spread_from_the_fit_and_keeps_them():
    x = points(20) * torch.tensor([1e3, 1.0]) + torch.tensor([5e6, 2000.0])
    kernel = opgp.fit(x, normal(20), kernel=Trend()).kernel.base_kernel
    expected = trend(x, x, x.mean(0), x.std(0, correction=0))
    assert_close(kernel(x).to_dense(), expected)
    fresh = Trend()
    fresh.load_state_dict(kernel.state_dict())
    assert_close(fresh(x).to_dense(), expected)
    again = opgp.fit(x[:9], normal(9), kernel=kernel).kernel.base_kernel
    assert_close(again(x).to_dense(), expected)


def test_a_subclass_that_replaces_forward_is_evaluated_by_it():
    class Doubled(Season):
        def forward(self, x1, x2, **params):
            return 2 * super().forward(x1, x2, **params)

    t = normal(4, 1)
    values = kernels.as_operator_kernel(Doubled(0.3)).gram(t).to_dense()
    assert_close(values, 2 * season(t, t, 0.3, 1.5, 6))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Season(-1.0), "period must lie in"),
        (lambda: Season(smoothness=0), "smoothness must lie in"),
        (lambda: Season(harmonics=2.5), "harmonics must be a whole number"),
        (lambda: opgp.fit(points(9), normal(9), kernel=Season()), "active_dims"),
        (lambda: Trend(spread=[1.0, 0.0]), "spread must be a positive"),
        (lambda: Trend(centre=math.nan), "centre must be a finite"),
        (lambda: Trend([0.0, 1, 2])(points(3)).to_dense(), "2 columns, but the centre"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("complex", [False, True])
@torch.no_grad()
def test_paths_are_exact_for_a_fixed_season_and_take_features_for_a_drifting_one(complex):
    t, prior = normal(4, 1), opgp.GaussianProcess(Trend(1.0, 2.0) + Season(0.7), complex=complex)
    expected = trend(t, t, 1.0, 2.0) + season(t, t, 0.7, 1.5, 6)
    assert_draws(prior.sample_paths(20_000)(t), 0, expected)
    (kernel, gram), x = seasonal(1, complex), points(4)
    assert_draws(opgp.GaussianProcess(kernel).sample_paths(1000, features=500)(x), 0, gram(x, x))
    with pytest.raises(ValueError, match="name the approximation"):
        opgp.GaussianProcess(kernel).sample_paths()(x)


@pytest.mark.parametrize(
    ("kind", "cycle"),
    [
        (Season, lambda k: k.period),
        (stock.PeriodicKernel, lambda k: k.period_length),
        (stock.CosineKernel, lambda k: 2 * k.period_length),
    ],
)
def test_periods_start_at_successive_peaks_despite_a_trend(kind, cycle):
    t = torch.linspace(0, 6, 300).double()[:, None]
    y = 30 * t + 3 * wave(t, 0.1) + 2 * wave(t, 0.73) + normal(300, 1)
    first, second = kind(), kind()
    kernel = ScaleKernel(first * MaternKernel()) + second
    kernel.active_dims = torch.tensor([1])
    start_periods(kernel.double(), torch.cat([normal(300, 1), t], 1), y)
    assert [cycle(k).item() for k in (first, second)] == pytest.approx([0.1, 0.73], rel=0.02)
    third = kind().double()
    start_periods(third + first, t, y)  # a period that is set counts as taken
    assert cycle(third).item() == pytest.approx(0.73, rel=0.02)


def test_spectral_mixtures_start_at_the_season_and_give_the_trend_a_spare_component():
    t = torch.linspace(0, 6, 200).double()[:, None]
    y = 30 * (t - 3) + wave(t, 0.5) + 0.1 * normal(200, 1)
    for count, expected in (1, [2.0]), (2, [2.0, 0.0]):
        ours, theirs = kernels.SpectralMixture(1, count), stock.SpectralMixtureKernel(count)
        ours.double().inspect(t, y)
        start_periods(theirs.double(), t, y)
        assert (ours.peaks.flatten() / math.tau).tolist() == pytest.approx(expected, abs=0.03)
        assert theirs.mixture_means.flatten().tolist() == pytest.approx(expected, abs=0.03)


def test_a_forecast_does_not_depend_on_the_units_or_the_origin_of_time():
    def truth(t):
        return 2 + 10 * t + 3 * wave(t, 0.1) + wave(t, 0.05)

    t, new = torch.linspace(0, 1, 120).double(), torch.linspace(1, 1.3, 30).double()
    y, kernel = truth(t) + 0.5 * normal(120), ScaleKernel(Trend()) + Season()
    years, seconds = (
        opgp.fit(origin + unit * t, y, kernel=kernel).predict(origin + unit * new)
        for origin, unit in [(2010, 1), (1.3e9, 3e7)]
    )
    assert_close(years.mean, seconds.mean, 1e-3)
    assert (years.mean - truth(new)).std() < 0.4
    assert ((years.mean - truth(new)).abs() < 4 * years.stddev).all()


@pytest.mark.parametrize("n", [2, 7])
def test_a_season_fits_where_there_is_no_peak(n):
    law = opgp.fit(1e6 * np.arange(n), np.ones(n), kernel=Season()).predict([3e6])
    assert law.mean.item() == pytest.approx(1, abs=0.01)
