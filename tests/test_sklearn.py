import numpy as np
import pandas as pd
import pytest
from gpytorch.kernels import MaternKernel, RBFKernel
from sklearn import gaussian_process
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.validation import has_fit_parameter

import opgp
from opgp.sklearn import GaussianProcessClassifier, GaussianProcessRegressor, RidgeRegressor
from tests.reference import assert_close

RNG = np.random.default_rng(0)
X = RNG.uniform(size=(60, 2))
Y = np.sin(4 * X) + 0.05 * RNG.normal(size=(60, 2))
GAPPY = np.where(RNG.uniform(size=Y.shape) < 0.2, np.nan, Y)


@pytest.mark.parametrize(
    "estimator",
    [GaussianProcessRegressor(), RidgeRegressor(), GaussianProcessClassifier(average=False)],
    ids=lambda estimator: type(estimator).__name__,
)
def test_check_estimator(estimator):
    assert check_estimator(estimator, on_skip=None)


def test_predictions_are_those_of_fit():
    law = opgp.fit(X, GAPPY, kernel=RBFKernel()).predict(X[:3])
    estimator = GaussianProcessRegressor(RBFKernel()).fit(X, GAPPY)
    mean, deviation = estimator.predict(X[:3], return_std=True)
    assert_close(mean, law.mean)
    assert_close(deviation, law.stddev)
    assert_close(estimator.predict(X[:3], return_cov=True)[1][..., 1], law.covariance[:, 1, :, 1])
    assert_close(estimator.sample_y(X[:3], 4000).std(-1), deviation, 0.1)


def test_ridge_is_scikit_learns_on_independent_outputs():
    kernel = RBFKernel().double()
    kernel.lengthscale = 0.5
    ours = RidgeRegressor(kernel, alpha=0.3, fit_intercept=False).fit(X, Y)
    assert_close(
        ours.predict(X), KernelRidge(0.3, kernel="rbf", gamma=2).fit(X, Y).predict(X), 1e-7
    )


def test_pipelines_and_searches_with_gaps():
    pipeline = make_pipeline(StandardScaler(), GaussianProcessRegressor())
    grid = {"gaussianprocessregressor__kernel": [MaternKernel(0.5), RBFKernel()]}
    noise = {"gaussianprocessregressor__noise": np.full(60, 1e-3)}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, GAPPY, **noise)
    assert search.best_score_ > 0.9
    assert search.predict(
        X[:2],
    ).shape == (2, 2)
    assert cross_val_score(RidgeRegressor(alpha=0.01), X, GAPPY, cv=3).min() > 0.9


def test_noise_is_matched_by_name():
    y, noise = pd.DataFrame(Y, columns=["b", "a"]), pd.Series({"a": 0.5, "b": 0.001})
    estimator = GaussianProcessRegressor(RBFKernel(), noise=noise).fit(X, y)
    assert estimator.model_.data.noise.tolist() == [[0.001, 0.5]]


@pytest.mark.parametrize("m", [1, 3])
@pytest.mark.parametrize("y", [Y[:12, 0], Y[:12, :1], Y[:12]], ids=["(n,)", "(n, 1)", "(n, 2)"])
def test_shapes_are_those_of_scikit_learns_estimators(y, m):
    def shapes(process, ridge):
        process.fit(X[:12], y)
        results = [process.predict(X[:m]), process.sample_y(X[:m]), process.sample_y(X[:m], 4)]
        results += process.predict(X[:m], return_std=True) + process.predict(X[:m], return_cov=True)
        return [result.shape for result in (*results, ridge.fit(X[:12], y).predict(X[:m]))]

    theirs = gaussian_process.GaussianProcessRegressor(alpha=0.1, optimizer=None), KernelRidge()
    assert shapes(GaussianProcessRegressor(RBFKernel()), RidgeRegressor()) == shapes(*theirs)


@pytest.mark.parametrize("weights", [2.5, RNG.uniform(size=60) * (X[:, 0] > 0.2)], ids=["one", "n"])
def test_weights_are_those_of_kernel_ridge(weights):
    kernel = RBFKernel().double()
    kernel.lengthscale = 0.5
    ours = RidgeRegressor(kernel, alpha=0.3, fit_intercept=False).fit(X, Y, sample_weight=weights)
    theirs = KernelRidge(0.3, kernel="rbf", gamma=2).fit(X, Y, sample_weight=weights)
    assert_close(ours.predict(X), theirs.predict(X), 1e-7)


def on_curves():
    coupling = opgp.kernels.Integral(opgp.kernels.Grid([0.0, 3.0]), RBFKernel())
    return opgp.kernels.Separable(RBFKernel(), coupling)


@pytest.mark.parametrize("kernel", [None, on_curves()], ids=["default", "curves"])
def test_whole_weights_are_repeated_rows(kernel):
    counts = np.arange(60) % 4
    weighted = RidgeRegressor(kernel).fit(X, GAPPY, sample_weight=counts)
    repeated = RidgeRegressor(kernel).fit(X.repeat(counts, 0), GAPPY.repeat(counts, 0))
    assert_close(weighted.predict(X), repeated.predict(X))


@pytest.mark.parametrize("weights", [-1.0, np.nan, 0.0, np.ones(59), np.ones((60, 1))])
def test_bad_weights_are_named(weights):
    with pytest.raises(ValueError, match=r"sample.weight"):
        RidgeRegressor().fit(X, Y, sample_weight=weights)


def test_the_process_takes_weights_only_if_scikit_learns_does():
    pair = GaussianProcessRegressor(), gaussian_process.GaussianProcessRegressor()
    ours, theirs = (has_fit_parameter(estimator, "sample_weight") for estimator in pair)
    assert ours == theirs


def test_outliers_and_the_average_can_be_turned_off():
    x, y = X[:20, :1], Y[:20, 0] + 20 * (np.arange(20) == 4)
    default = GaussianProcessRegressor(RBFKernel()).fit(x, y).model_
    assert default.outliers[4] and default.average is not None
    plain = GaussianProcessRegressor(RBFKernel(), likelihood="gaussian", average=False).fit(x, y)
    assert not plain.model_.outliers.any() and plain.model_.average is None
