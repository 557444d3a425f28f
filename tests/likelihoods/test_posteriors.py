"""Expectation propagation and its predictions, against importance sampling with SciPy's laws."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel
from scipy import integrate, stats

import opgp
from opgp import kernels, likelihoods, solvers
from opgp.solvers import sites
from tests.reference import assert_close

X, NEW = np.array([0.0, 0.3, 0.7, 1.1, 1.2, 2.0]), np.array([0.5, 2.6])
EXPOSURE, TRIALS = np.array([1, 2, 0.5, 1, 3, 1]), np.array([3, 5, 2, 8, 4, 6])


class Gamma(likelihoods.Likelihood):
    link, support = "log", "positive"

    def log_density(self, y, f):
        return 3 * np.log(3) - np.log(2) + 2 * y.log() - 3 * f - 3 * y * (-f).exp()


class Logistic(likelihoods.Likelihood):
    def log_density(self, y, f):
        z = (y - f).abs() / 0.3
        return -z - 2 * (-z).exp().log1p() - np.log(0.3)


class Geometric(likelihoods.Likelihood):
    link, support = "log", "counts"

    def log_density(self, y, f):
        return y * f - (y + 1) * torch.nn.functional.softplus(f)


def having(likelihood, **values):
    likelihood = likelihood.double()
    for name, value in values.items():
        setattr(likelihood, name, value)
    return likelihood


def censored(y, f):
    law = stats.norm(f, 0.4)
    return np.where(y <= -0.2, law.logcdf(-0.2), np.where(y >= 1, law.logsf(1), law.logpdf(y)))


MEASURED, COUNTS = [0.2, 0.5, 1.6, 0.7, 0.9, -0.8], [0, 3, 1, 4, 9, 0]
CASES = {
    # the likelihood, y, SciPy's law of y given f and a setting, the settings, and those of new rows
    "Bernoulli": ("bernoulli", [0, 0, 1, 1, 0, 1], lambda f, s: stats.bernoulli(stats.norm.cdf(f))),
    "separable": ("bernoulli", [0, 0, 0, 1, 1, 1], lambda f, s: stats.bernoulli(stats.norm.cdf(f))),
    "binomial": (
        likelihoods.Binomial(TRIALS),
        [0, 2, 2, 7, 3, 1],
        lambda f, s: stats.binom(s, stats.norm.cdf(f)),
        TRIALS,
        {"trials": 7},
    ),
    "Poisson": (
        likelihoods.Poisson(EXPOSURE),
        COUNTS,
        lambda f, s: stats.poisson(s * np.exp(f)),
        EXPOSURE,
        {"exposure": 4.0},
    ),
    "zeros": ("poisson", 6 * [0], lambda f, s: stats.poisson(np.exp(f))),
    "negative binomial": (
        having(likelihoods.NegativeBinomial(), dispersion=0.5),
        COUNTS,
        lambda f, s: stats.nbinom(2, 2 / (2 + np.exp(f))),
    ),
    "Student": (
        having(likelihoods.StudentT(), scale=0.4),
        MEASURED,
        lambda f, s: stats.t(4, f, 0.4),
    ),
    "censored": (
        having(likelihoods.Censored(-0.2, 1.0), scale=0.4),
        MEASURED,
        lambda f, s: stats.norm(f, 0.4),
    ),
    "own, positive": (
        Gamma(),
        [0.4, 1, 2.5, 3, 1.2, 0.2],
        lambda f, s: stats.gamma(3, 0, np.exp(f) / 3),
    ),
    "own, real": (Logistic(), MEASURED, lambda f, s: stats.logistic(f, 0.3)),
    "own, counts": (Geometric(), COUNTS, lambda f, s: stats.nbinom(1, 1 / (1 + np.exp(f)))),
}
LINKS = {"identity": lambda f: f, "log": np.exp, "probit": stats.norm.cdf}


def gram(x):
    r = 3**0.5 * abs(x[:, None] - x) / 0.9
    return (1 + r) * np.exp(-r)


def model_of(x, y, likelihood, coupling=((1.2,),), **options):
    kernel = kernels.Separable(having(MaternKernel(1.5), lengthscale=0.9), np.array(coupling))
    return opgp.ExactModel(opgp.Observations(x, y), kernel, likelihood=likelihood, **options)


def prior_draws(covariance, count=200_000):
    return np.random.default_rng(0).multivariate_normal(
        np.zeros(len(covariance)), covariance, count
    )


def log_of(law, y):
    return law.logpmf(y) if hasattr(law.dist, "logpmf") else law.logpdf(y)


def weighed(logs):
    weights = np.exp(logs - logs.max())
    return weights / weights.sum(), np.log(weights.mean()) + logs.max()


def assert_law(law, draws, weights):
    mean = weights @ draws
    deviation = (weights @ (draws - mean) ** 2) ** 0.5
    assert (abs(law.mean.numpy().ravel() - mean) < 0.1 * deviation).all()
    np.testing.assert_allclose(law.stddev.numpy().ravel(), deviation, 0.1)


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_the_posterior_and_the_evidence(name):
    likelihood, y, law, settings, _ = (*CASES[name], 1, {})[:5]
    model, f = model_of(X, y, likelihood), prior_draws(1.2 * gram(np.r_[X, NEW]))
    y = np.array(y)
    each = censored(y, f[:, :6]) if name == "censored" else log_of(law(f[:, :6], settings), y)
    weights, evidence = weighed(each.sum(1))
    assert_law(model.predict(np.r_[X, NEW]).latent, f, weights)
    assert model.log_prob().item() == pytest.approx(evidence, abs=0.06)
    assert "expectation propagation" in str(model.report)
    left_out = [evidence - weighed(each.sum(1) - each[:, i])[1] for i in range(6)]
    np.testing.assert_allclose(model.loo().log_density(y), left_out, atol=0.08)


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_predictions_follow_from_the_latent_law(name):
    likelihood, y, law, _, given = (*CASES[name], 1, {})[:5]
    model, random = model_of(X, y, likelihood), np.random.default_rng(1)
    level, new = model.predict(NEW), model.predict(NEW, noisy=True, **given)
    f = random.multivariate_normal(
        level.latent.mean.numpy(), level.latent.covariance.numpy(), 200_000
    )
    conditional = law(f, next(iter(given.values()), 1))
    values, levels = conditional.rvs(random_state=random), LINKS[model.likelihoods[0].link](f)
    for found, draws in (level, levels), (new, values):
        scale = draws.std(0)
        assert (abs(found.mean.numpy() - draws.mean(0)) < 0.01 * scale).all()
        np.testing.assert_allclose(found.stddev, scale, 0.06)
        if found is level or "own" not in name:
            np.testing.assert_allclose(
                found.covariance[0, 1], np.cov(draws.T)[0, 1], atol=0.01 * scale.prod()
            )
        for bound, share in zip((*found.interval(0.8), found.median), (0.1, 0.9, 0.5), strict=True):
            assert ((draws < bound.numpy()).mean(0) < share + 0.005).all()
            assert ((draws <= bound.numpy()).mean(0) > share - 0.005).all()
        own = found.sample(1500, generator=torch.Generator().manual_seed(0)).numpy()
        assert stats.ks_2samp(own[:, 1], draws[:20_000, 1]).pvalue > 1e-3
    seen = values[0]
    each = censored(seen, f) if name == "censored" else log_of(conditional, seen)
    np.testing.assert_allclose(new.log_density(seen), np.log(np.exp(each).mean(0)), atol=0.02)


@torch.no_grad()
def test_a_mixed_table_with_gaps():
    y = np.array([[0.3, 1, 2], [-0.9, np.nan, 0], [np.nan, 0, 1], [1.1, 1, np.nan]])
    coupling = np.array([[1, 0.7, -0.4], [0.7, 1, -0.2], [-0.4, -0.2, 0.6]])
    model = model_of(X[:4], y, ["gaussian", "bernoulli", "poisson"], coupling)
    model.learned_noise.covariance.matrix = [[0.2]]
    f = prior_draws(np.kron(gram(X[:4]), coupling)).reshape(-1, 4, 3)
    laws = stats.norm(f[..., 0], 0.2**0.5), stats.bernoulli(stats.norm.cdf(f[..., 1]))
    laws += (stats.poisson(np.exp(f[..., 2])),)
    weights, evidence = weighed(
        sum(np.nansum(log_of(law, y[:, j]), 1) for j, law in enumerate(laws))
    )
    law = model.predict(X[:4])
    assert_law(law.latent, f.reshape(len(f), -1), weights)
    assert model.log_prob().item() == pytest.approx(evidence, abs=0.05)
    g = (
        np.random.default_rng(0)
        .multivariate_normal(
            law.latent.mean.numpy().ravel(), law.latent.covariance.numpy().reshape(12, 12), 200_000
        )
        .reshape(-1, 4, 3)
    )
    linked = np.stack([g[..., 0], stats.norm.cdf(g[..., 1]), np.exp(g[..., 2])], -1)
    np.testing.assert_allclose(
        law.covariance.reshape(12, 12), np.cov(linked.reshape(-1, 12).T), atol=0.006
    )
    assert_close(law.point_covariance, law.covariance.diagonal(0, 0, 2).movedim(-1, 0))
    filled, gaps = model.fill(), np.isnan(y)
    assert_close(filled.mean[~gaps], y[~gaps])
    assert_close(filled.mean[gaps], model.predict(X[:4], noisy=True).mean[gaps])
    assert not filled.variance[~gaps].any() and filled.variance[gaps].all()


@torch.no_grad()
def test_classes():
    y, coupling = np.array([2, 2, 0, 2, 1, 0]), np.array([[1.5, -0.6], [-0.6, 1.0]])
    model = model_of(X, y, "classes", coupling)
    f = prior_draws(np.kron(gram(np.r_[X, NEW]), coupling)).reshape(-1, 8, 2)
    first, second = stats.norm.cdf(f).transpose(2, 0, 1)
    chances = np.stack([(1 - first) * second, (1 - first) * (1 - second), first], -1)
    each = np.log(chances[:, range(6), y])
    weights, evidence = weighed(each.sum(1))
    law = model.predict(np.r_[X, NEW])
    assert_law(law, chances.reshape(len(f), -1), weights)
    assert_close(law.mean.sum(1), np.ones(8))
    left_out = [evidence - weighed(each.sum(1) - each[:, i])[1] for i in range(6)]
    np.testing.assert_allclose(model.loo().log_density(y), left_out, atol=0.03)
    draws = model.predict(NEW, noisy=True).sample(4000)
    assert (draws.sum(-1) == 1).all()
    np.testing.assert_allclose(draws.mean(0), law.mean[6:], atol=0.03)


@pytest.mark.parametrize(
    ("y", "mean", "variance"),
    [(0, 10, 0.1), (0, 0, 400), (1000, -5, 0.1), (1e9, 3, 100), (3, 1, 1e-8)],
)
def test_counts_far_from_their_prior(y, mean, variance):
    """With one value, expectation propagation has the exact moments."""
    law = model_of([0.0], [y], "poisson", [[variance]], mean=mean).predict([0.0]).latent
    centre, unit = law.mean.item(), law.stddev.item()

    def density(z, power):
        step = unit * z
        log = y * step - np.exp(centre) * np.expm1(min(step, 100))
        return z**power * np.exp(log - step * (step + 2 * (centre - mean)) / (2 * variance))

    mass, first, second = (integrate.quad(density, -12, 12, (k,), limit=200)[0] for k in range(3))
    assert abs(first / mass) < 0.01 and second / mass == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("gap", [1, 2, 4, 8, 1e4])
@pytest.mark.parametrize("df", [1, 4])
def test_student_with_two_modes_settles(gap, df):
    x, y = [0, 0.01, 0.02, 0.03, 1.5, 3], [0, gap, 0.05, gap + 0.1, -gap, 0]
    law = model_of(x, y, having(likelihoods.StudentT(df), scale=0.1)).predict([0.015, 1.5])
    assert law.variance.isfinite().all() and -0.1 < law.mean[0] < gap + 0.2


def test_the_gradient_of_the_evidence():
    y = np.column_stack([COUNTS, [0, 0, 1, 1, 0, 1], MEASURED])
    each = ["negative-binomial", "bernoulli", likelihoods.Censored(0.3)]
    kernel = kernels.Separable(MaternKernel(), opgp.Covariance(3)).double()
    model = opgp.ExactModel(opgp.Observations(X, y), kernel, likelihood=each)
    leaves = list(model.parameters())
    for leaf, slope in zip(leaves, torch.autograd.grad(model.log_prob(), leaves), strict=True):
        step, values = 1e-2 * torch.rand_like(leaf), []
        for change in step, -2 * step, step:
            leaf.data += change
            values.append(model.log_prob().item())
        assert (values[0] - values[1]) / 2 == pytest.approx((slope * step).sum().item(), abs=1e-4)


@torch.no_grad()
def test_all_exact_solvers_and_layouts_agree():
    random = np.random.default_rng(0)
    x = random.uniform(0, 9, 25).repeat(2)
    y = np.column_stack([random.poisson(np.exp(np.sin(x))), np.sin(x) > random.normal(size=50)])
    y = np.where(random.random(y.shape) < 0.2, np.nan, y)
    options = ["poisson", "bernoulli"], [[1, 0.5], [0.5, 1]]
    dense = model_of(x, y, *options, solver=solvers.Dense())
    others = [model_of(x, y, *options, solver=solver) for solver in (None, solvers.StateSpace())]
    rows, columns = np.nonzero(~np.isnan(y))
    long = opgp.Observations(x[rows], y[rows, columns], directions=np.eye(2)[columns])
    others.append(opgp.ExactModel(long, dense.kernel, likelihood=options[0]))
    others.append(model_of(x[:30], y[:30], *options).update(x[30:], y[30:]))
    assert "state space" in others[1].report.solver
    for other in others:
        assert_close(other.predict(NEW).mean, dense.predict(NEW).mean, 1e-3)
        assert_close(other.log_prob(), dense.log_prob(), 1e-5)
    picked = others[2].predict(NEW, noisy=True, directions=np.eye(2)[::-1].copy())
    assert_close(picked.variance, dense.predict(NEW, noisy=True).variance[[0, 1], [1, 0]], 1e-3)


def test_failure_to_settle_raises(monkeypatch):
    monkeypatch.setattr(sites, "_SWEEPS", 1)
    with pytest.raises(solvers.NotConverged, match="did not settle"):
        model_of(X, COUNTS, "poisson").predict(NEW)
