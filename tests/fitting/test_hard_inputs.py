"""Fits whose right answer is known, on inputs that strain the arithmetic or the search."""

import numpy as np
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch.constraints import GreaterThan, Interval, LessThan
from gpytorch.means import ConstantMean
from gpytorch.priors import GammaPrior, LogNormalPrior, UniformPrior

import opgp
from opgp.solvers import Inducing
from tests.catalogue import normal, points
from tests.reference import assert_close


def forrester(x):
    return (6 * x - 2) ** 2 * np.sin(12 * x - 4)


def covered(law, truth):
    lower, upper = (bound.numpy() for bound in law.interval())
    return ((lower <= truth) & (truth <= upper)).mean()


def log_normal(seed, n=200):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=n)
    median = np.exp(1 + np.sin(5 * x))
    variance = median**2 * np.exp(0.25) * np.expm1(0.25)
    return x, median * np.exp(0.5 * rng.normal(size=n)), variance, median


@pytest.mark.parametrize("how", ["fit", "update", "by hand"])
def test_known_noise_leaves_a_log_fit_unbiased(how):
    biases, shares = [], []
    for seed in range(8):
        x, y, variance, median = log_normal(seed)
        if how == "by hand":
            base = stock.RBFKernel()
            base.lengthscale = 0.3
            data, nothing = opgp.Observations(x, y, noise=variance), opgp.GaussianNoise(None)
            model = opgp.ExactModel(data, base, likelihood=nothing, transform="log")
        else:
            n = 200 if how == "fit" else 60
            options = {"kernel": stock.MaternKernel(), "transform": "log"}
            model = opgp.fit(x[:n], y[:n], noise=variance[:n], **options)
            model = model if n == 200 else model.update(x[n:], y[n:], noise=variance[n:])
        with torch.no_grad():
            law = model.predict(x)
            biases.append(np.log(law.median.numpy() / median).mean())
            shares.append(covered(law, median))
    assert abs(np.mean(biases)) < 0.04
    assert np.mean(shares) > 0.88


def test_known_noise_of_new_values_is_converted_at_their_median():
    x, y, variance, _ = log_normal(0)
    model = opgp.fit(x, y, noise=variance, transform="log", excess_noise=False)
    plain = model.predict(x)
    wanted = plain.median**2 * np.exp(0.25) * np.expm1(0.25)
    added = model.predict(x, noise=wanted).log.variance - plain.log.variance
    assert_close(added, torch.full_like(added, 0.25))


def ripples(n=1200):
    x = points(n)
    return x, (25 * x[:, 0]).sin() * (20 * x[:, 1]).cos() + 0.1 * normal(n)


@pytest.mark.parametrize("count", [16, 64])
def test_too_few_inducing_points_are_refused(count):
    x, y = ripples()
    with pytest.raises(ValueError, match="too few points"):
        opgp.fit(x, y, kernel=stock.RBFKernel(), solver=Inducing(count))


def test_inducing_takes_as_many_points_as_it_needs():
    x = points(1100)[:, 0]
    truth = (800 * x).sin()
    y, kernel = truth + 0.1 * normal(1100), stock.RBFKernel()
    model = opgp.fit(x[:900], y[:900], kernel=kernel, solver=Inducing())
    law, exact = (m.predict(x[900:]) for m in (model, opgp.fit(x[:900], y[:900], kernel=kernel)))
    assert model.solver.points > 256
    assert (law.mean - truth[900:]).norm() < 1.2 * (exact.mean - truth[900:]).norm()
    assert covered(law, truth[900:].numpy()) > 0.9


def test_single_precision_that_merges_times_is_refused():
    t = 1.7e9 + 20 * torch.arange(21_600, dtype=torch.float64)
    y, kernel = (t / 200).sin() + 0.1 * normal(len(t)), stock.MaternKernel(1.5)
    for attempt in (
        lambda: opgp.fit(t, y, kernel=kernel, dtype=torch.float32),
        lambda: opgp.fit(t.float(), y, kernel=kernel),
        lambda: opgp.fit(torch.stack([t, t % 3], 1), y, kernel=kernel, dtype=torch.float32),
        lambda: opgp.fit(t[:99], y[:99], kernel=kernel).predict(t[:9].float()),
        lambda: opgp.ExactModel(opgp.Observations(t, y), kernel).float(),
    ):
        with pytest.raises(ValueError, match=r"Column \[0\] of x is too fine"):
            attempt()
    many = torch.rand(300_000, 2, dtype=torch.float64)
    assert opgp.ExactModel(opgp.Observations(many, many), kernel).float().data.x.shape == many.shape


@pytest.mark.parametrize("seed", range(5))
def test_exact_values_at_two_fidelities(seed):
    x = np.random.default_rng(seed).uniform(size=24)
    y = np.column_stack([forrester(x), 0.5 * forrester(x) + 10 * x - 10])
    y[4:, 0], y[:4, 1] = np.nan, np.nan
    found = opgp.fit(x, y, excess_noise=False).predict(x).mean.numpy()
    assert np.nanmax(abs(found - y)) < 1e-3


@pytest.mark.parametrize("n", [25, 40, 80])
def test_error_bars_stay_above_rounding(n):
    x, new = np.linspace(0, 1, n), np.linspace(0, 1, 501)
    law = opgp.fit(x, forrester(x), excess_noise=False).predict(new)
    assert law.stddev.min() > 0
    assert covered(law, forrester(new)) > 0.9


def wave():
    x = torch.linspace(0, 1, 40, dtype=torch.float64)
    return x, (12 * x).sin() + 0.05 * normal(40)  # it wants a lengthscale near 0.2


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({"lengthscale_constraint": GreaterThan(2.0, transform=None)}, 2, np.inf),
        ({"lengthscale_constraint": LessThan(0.05, transform=None)}, 0, 0.05),
        ({"lengthscale_constraint": LessThan(0.05)}, 0, 0.05),
        ({"lengthscale_constraint": Interval(0.5, 0.7, transform=None)}, 0.5, 0.7),
        ({"lengthscale_constraint": GreaterThan(0.01, transform=None)}, 0.1, 0.3),
        (
            {
                "lengthscale_constraint": GreaterThan(0.025, transform=None, initial_value=0.2),
                "lengthscale_prior": LogNormalPrior(1.4, 1.7),
            },
            0.1,
            0.3,
        ),
        (
            {
                "lengthscale_constraint": GreaterThan(2.0, transform=None),
                "lengthscale_prior": GammaPrior(3.0, 6.0),
            },
            2,
            np.inf,
        ),
        ({"lengthscale_prior": UniformPrior(0.1, 1.0)}, 0.15, 0.3),
        ({"lengthscale_prior": UniformPrior(0.01, 0.05)}, 0.04, 0.05),
        ({"lengthscale_prior": UniformPrior(2.0, 3.0)}, 2, 3),
    ],
)
def test_bounds_hold(options, low, high):
    model = opgp.fit(*wave(), kernel=stock.RBFKernel(**options))
    assert low <= model.kernel.base_kernel.lengthscale.item() <= high + 1e-8


@pytest.mark.parametrize("span", [0.05, 1, 30])
def test_a_uniform_prior_holds_where_the_data_want_otherwise(span):
    x = span * points(40)[:, 0]
    kernel = stock.MaternKernel(lengthscale_prior=UniformPrior(0.1, 1.0))
    model = opgp.fit(x, x / span + 0.01 * normal(40), kernel=kernel)
    assert 0.1 <= model.kernel.base_kernel.lengthscale.item() <= 1


@pytest.mark.parametrize("scale", [1e160, 1e-160])
def test_extreme_units_are_named(scale):
    x, y = wave()
    with pytest.raises(ValueError, match=r"Column \[0\] of y reaches .* Change its unit"):
        opgp.fit(x, scale * y)


@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e100, "float64"), (1e-100, "float64"), (1e12, "float32")]
)
def test_units_within_the_limits_change_nothing(scale, dtype):
    x, y = points(30), normal(30, 1) / 10
    y, options = (4 * x).sin() + y, {"kernel": stock.MaternKernel(), "dtype": getattr(torch, dtype)}
    plain, scaled = (opgp.fit(s * x, s * y, **options).predict(s * x[:5]) for s in (1, scale))
    assert_close(scaled.mean / scale, plain.mean, 1e-2)
    assert_close(scaled.stddev / scale, plain.stddev, 1e-1)


def test_many_columns_take_few_kernel_evaluations():
    calls = []

    def counted(x):
        calls.append(len(x))
        assert len(calls) < 1000
        return x

    x = normal(100, 3) @ normal(3, 2000)
    kernel = opgp.kernels.Separable(stock.MaternKernel(ard_num_dims=2000), opgp.Covariance(1))
    truth = x[:, 0] / x[:, 0].std()
    model = opgp.fit(x[:80], truth[:80] + 0.1 * normal(80), kernel=kernel.warp(counted))
    assert (model.predict(x[80:]).mean - truth[80:]).square().mean().sqrt() < 0.15


@pytest.mark.parametrize(
    ("columns", "outputs", "options", "message"),
    [
        (2, 5000, {}, "limited to 2,000 outputs"),
        (2, 50_000, {}, "limited to 2,000 outputs"),
        (2, 50_000, {"kernel": stock.RBFKernel()}, "limited to 2,000 outputs"),
        (100_001, 1, {}, "limited to 100,000 columns"),
    ],
)
def test_data_past_the_limits_are_refused(columns, outputs, options, message):
    with pytest.raises(ValueError, match=message):
        opgp.fit(normal(30, columns), normal(30, outputs), **options)


def test_a_model_by_hand_has_the_limit_on_outputs():
    coupling = opgp.kernels.TensorProduct(opgp.Covariance(200), opgp.Covariance(200))
    data = opgp.Observations(points(3), normal(3, 200, 200))
    with pytest.raises(ValueError, match="limited to 10,000 outputs"):
        opgp.ExactModel(data, opgp.kernels.Separable(stock.RBFKernel(), coupling))


def test_what_cannot_fit_is_refused_before_its_start_is_sought():
    class Watched(opgp.kernels.Separable):
        def inspect(self, x, y):
            raise AssertionError("the data were searched for starting values")

    kernel = Watched(stock.PeriodicKernel(), opgp.Covariance(3))
    with pytest.raises(MemoryError, match="Inducing"):
        opgp.fit(normal(500_000, 3), normal(500_000, 3), kernel=kernel)


def test_single_precision_that_keeps_points_apart_is_accepted():
    places = (torch.tensor([47.5, -122.4]) + 0.2 * torch.rand(5000, 2)).float()
    shares = torch.stack([torch.rand(50), torch.randn(50, 4).softmax(1).sum(1)], 1)
    for x in places, shares:
        assert torch.equal(opgp.Observations(x, x[:, 0]).x, x)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("known", [False, True])
def test_too_few_inducing_points_are_noticed_through_noise(known, seed):
    rng = np.random.default_rng(seed)
    x, variances = rng.uniform(size=400), np.where(np.arange(400) % 10, 0.01, 100.0)
    y = np.sin(60 * x) + rng.normal(size=400) * (variances**0.5 if known else 1)
    options = {"kernel": stock.MaternKernel(), "noise": variances if known else None}
    with pytest.raises(ValueError, match="too few points"):
        opgp.fit(x, y, solver=Inducing(6), **options)
    assert opgp.fit(x, y, solver=Inducing(120), **options).search.converged


@pytest.mark.parametrize("start", [None, 3.0])
def test_a_bounded_prior_on_a_function_of_the_parameters(start):
    (x, y), noise = wave(), opgp.Covariance(1)
    noise.register_prior("prior", UniformPrior(2.0, 5.0), lambda module: module.matrix.diagonal())
    if start:
        noise.matrix = [[start]]
    options = {"kernel": stock.RBFKernel(), "excess_noise": False}
    model = opgp.fit(opgp.Observations(x, 5 * y, noise_covariance=noise), **options)
    assert 2 <= model.noise_modules[0].matrix.item() < 2.1
    assert model.log_prob() > opgp.fit(x, 5 * y, noise=2.0, **options).log_prob() - 1


def test_a_bounded_prior_on_the_lengthscale_of_a_child():
    kernel = stock.ScaleKernel(stock.RBFKernel())
    kernel.register_prior("prior", UniformPrior(2.0, 5.0), lambda k: k.base_kernel.lengthscale)
    assert 2 <= opgp.fit(*wave(), kernel=kernel).kernel.base_kernel.base_kernel.lengthscale <= 5


@pytest.mark.parametrize(("low", "high"), [(0.0, 10.0), (400.0, 500.0)])
def test_a_constrained_mean_far_from_the_data(low, high):
    (x, y), mean = wave(), ConstantMean(constant_constraint=Interval(low, high))
    model = opgp.fit(x, y + 300, kernel=stock.RBFKernel(), mean=mean)
    assert low <= model.mean.function.constant <= high
    assert (model.predict(x).mean - 300).abs().max() < 1.2  # the range of the data
