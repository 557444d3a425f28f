"""Estimators for scikit-learn's pipelines and searches. They take and return NumPy arrays."""

from typing import Any, Literal, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel, MaternKernel
from narwhals.dependencies import is_into_dataframe
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from ._utils.arrays import ArrayLike, spread
from ._utils.modules import independent_copy
from .data.columns import HOW_TO_MARK, columns_of, is_categorical
from .data.observations import Observations
from .data.schema import Schema
from .fitting import fit
from .kernel_ridge import ridge
from .kernel_ridge.single import weighted
from .kernels import Separable
from .kernels.categorical import with_categories
from .kernels.stock import is_scalar
from .solvers import Solver

__all__ = ["GaussianProcessClassifier", "GaussianProcessRegressor", "RidgeRegressor"]

_TARGETS = {"ensure_2d": False, "dtype": np.float64, "ensure_all_finite": "allow-nan"}


def _weights(sample_weight: ArrayLike | None, n: int) -> np.ndarray:
    """One weight for each of n rows, from None, a number or an array."""
    weights = np.asarray(1.0 if sample_weight is None else sample_weight, dtype=np.float64)
    if weights.shape not in ((), (n,)):
        raise ValueError(f"sample_weight must have shape ({n},), not {weights.shape}.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight must be finite and not negative.")
    if not weights.any():
        raise ValueError("Every sample weight is zero; at least one must be positive.")
    return np.broadcast_to(weights, n)


def _by_output(values: torch.Tensor, axes: int) -> np.ndarray:
    """`values`, without the axis that follows the first `axes` if it holds a single output."""
    return (values.squeeze(axes) if values.ndim > axes else values).numpy(force=True)


class _Estimator(BaseEstimator):
    def _training_data(
        self, X: ArrayLike, y: ArrayLike, checks: dict[str, Any] = _TARGETS
    ) -> tuple[np.ndarray, np.ndarray]:
        """A table with categorical columns is read as `opgp.fit` reads it, with codes for those."""
        columns = columns_of(X, "X") if is_into_dataframe(X) else None
        if columns and any(map(is_categorical, columns.values())):
            validate_data(self, X, y, skip_check_array=True)
            self.schema_ = Schema.of(X, None, None)
            x, y = self.schema_.points(X), check_array(y, input_name="y", **checks)
        else:
            try:
                x, y = validate_data(
                    self, X, y, validate_separately=({"dtype": np.float64}, checks)
                )
            except ValueError as error:
                if columns and "could not convert string" in str(error):
                    raise ValueError(f"A column holds text: {error}. {HOW_TO_MARK}") from error
                raise
            self.schema_ = Schema()
        check_consistent_length(x, y)
        return x, y

    def _new_points(self, X: ArrayLike) -> ArrayLike:
        check_is_fitted(self)
        if self.schema_.inputs is None:
            return validate_data(self, X, dtype=np.float64, reset=False)
        validate_data(self, X, skip_check_array=True, reset=False)
        return torch.as_tensor(self.schema_.points(X))


class _Regressor(MultiOutputMixin, RegressorMixin, _Estimator):
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R², averaged over the outputs, on the values of y that are not NaN.

        Args:
            X: points, (m, p).
            y: the true values, (m,) or (m, d), with NaN for gaps.
            sample_weight: None, a number, or a weight for each row, (m,).

        Returns:
            The average over the outputs that have at least two values, or NaN if none has.

        Raises:
            ValueError: if a shape does not fit, a weight is negative, or all weights are zero.
        """
        found = self.predict(X)
        found, truth = (v.reshape(len(v), -1).T for v in (found, check_array(y, **_TARGETS)))
        if found.shape != truth.shape:
            raise ValueError(f"y must have shape {found.T.shape}, not {truth.T.shape}.")
        weights = _weights(sample_weight, truth.shape[1])
        scores = [
            r2_score(values[seen], estimates[seen], sample_weight=weights[seen])
            for values, estimates, seen in zip(truth, found, ~np.isnan(truth), strict=True)
            if seen.sum() > 1 and weights[seen].any()
        ]
        return float(np.mean(scores)) if scores else np.nan


class GaussianProcessRegressor(_Regressor):
    """`opgp.fit` as an estimator. y is (n,) or (n, d), with NaN for gaps.

    The arguments are those of `opgp.fit`. `output_transform` is its `transform`, a name that
    scikit-learn keeps for transformers.

    Like scikit-learn's own Gaussian process, it treats y of shape (n, 1) as (n,), and it takes no
    `sample_weight`. The known variances `noise` say how much each row counts.

    Args:
        kernel: a scalar or operator-valued kernel, of which a copy is trained. By default a few are
            compared.
        mean: a constant, function, module or "linear"; by default as for `opgp.fit`.
        noise: known variances, in the units of y². Those that vary by row are better passed to
            `fit`.
        excess_noise: whether to learn a noise covariance on top of the known noise.
        likelihood: None lets the noise vary with X and sets gross outliers aside, where the data
            call for that. "gaussian" does neither. Others, such as "poisson", are as for
            `opgp.fit`.
        average: whether predictions average over the plausible kernels and hyperparameters.
        output_transform: "log" to model log y.
        solver: one from `opgp.solvers`; by default the cheapest exact one.
        max_steps: the limit on the optimiser's steps, as for `opgp.fit`.

    Attributes:
        model_: the fitted `ExactModel`.
        schema_: the columns of X, if it was a table with categorical ones.

    Examples:
        >>> import opgp
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp.sklearn import GaussianProcessRegressor
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [0.0, 0.8, 0.9, 0.1]
        >>> regressor = GaussianProcessRegressor(RBFKernel()).fit(X, y)
        >>> mean, deviation = regressor.predict([[0.5], [1.5]], return_std=True)
        >>> mean.shape, deviation.shape
        ((2,), (2,))
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        mean: Any = None,
        noise: ArrayLike | None = None,
        excess_noise: bool = True,
        likelihood: Any = None,
        average: bool = True,
        output_transform: Literal["log"] | None = None,
        solver: Solver | None = None,
        max_steps: int = 1000,
    ) -> None:
        self.kernel, self.mean, self.noise, self.excess_noise = kernel, mean, noise, excess_noise
        self.likelihood, self.average = likelihood, average
        self.output_transform, self.solver, self.max_steps = output_transform, solver, max_steps

    def fit(self, X: ArrayLike, y: ArrayLike, noise: ArrayLike | None = None) -> Self:
        """Learns the model, and keeps it as `model_`.

        Args:
            X: points, (n, p).
            y: values, (n,) or (n, d), with NaN for gaps.
            noise: known variances for each row or value, which a search splits with X. They replace
                the constructor's `noise`.

        Returns:
            This estimator.

        Raises:
            ValueError: if X is not finite, y is infinite, or their lengths differ; and as
                `opgp.fit` does.
        """
        noise = self.noise if noise is None else noise
        if noise is not None:  # matched by name while y has names
            noise = Schema.of(None, y, None).arrays(np.zeros(len(y)), y, noise, None).noise
        x, y = self._training_data(X, y)
        self.model_ = fit(
            x if self.schema_.inputs is None else X,
            y,
            kernel=self.kernel,
            mean=self.mean,
            noise=noise,
            excess_noise=self.excess_noise,
            likelihood=self.likelihood,
            average=self.average,
            transform=self.output_transform,
            solver=self.solver,
            max_steps=self.max_steps,
        )
        return self

    def predict(
        self, X: ArrayLike, return_std: bool = False, return_cov: bool = False, noisy: bool = False
    ) -> Any:
        """Predicts at new points. With one output, every result lacks the axis d.

        Args:
            X: points, (m, p).
            return_std: whether to return the standard deviations too.
            return_cov: whether to return each output's covariance between the points too.
            noisy: whether to describe new observations, in place of the function itself.

        Returns:
            The mean, (m, d); or a pair of it and the deviations, (m, d), or the covariances,
            (m, m, d).

        Raises:
            ValueError: if both are requested, or X has other columns than in `fit`.
            NotFittedError: if `fit` has not been called.
        """
        if return_std and return_cov:
            raise ValueError("At most one of return_std and return_cov can be requested.")
        x = self._new_points(X)
        law = self.model_.predict(x, noisy=noisy)
        mean = _by_output(law.mean, 1)
        if return_cov:
            joint = law.covariance
            return mean, _by_output(joint.diagonal(0, 1, 3) if joint.ndim > 2 else joint, 2)
        return (mean, _by_output(law.stddev, 1)) if return_std else mean

    def sample_y(self, X: ArrayLike, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Draws the function jointly at X.

        Args:
            X: points, (m, p).
            n_samples: the number of draws.
            random_state: a seed, a `numpy.random.RandomState`, or None for NumPy's global one.

        Returns:
            An array (m, d, n_samples), or (m, n_samples) for one output.

        Raises:
            NotFittedError: if `fit` has not been called.
        """
        x, seed = self._new_points(X), int(check_random_state(random_state).randint(2**31))
        draws = self.model_.predict(x).sample(
            n_samples, generator=torch.Generator().manual_seed(seed)
        )
        return np.moveaxis(_by_output(draws, 2), 0, -1)


class GaussianProcessClassifier(ClassifierMixin, _Estimator):
    """`opgp.fit` with `likelihood="classes"` as an estimator, for two classes or more.

    Args:
        kernel: a scalar kernel, of which a copy is trained. By default a few are compared.
        average: whether predictions average over the plausible kernels and hyperparameters.
        max_steps: the limit on the optimiser's steps, as for `opgp.fit`.

    Attributes:
        classes_: the labels, in the order of the columns of `predict_proba`.
        model_: the fitted `ExactModel`, whose classes are numbered as in `classes_`.
        schema_: the columns of X, if it was a table with categorical ones.

    Examples:
        >>> from opgp.sklearn import GaussianProcessClassifier
        >>> X, y = [[0.0], [1.0], [2.0], [3.0], [4.0], [5.0]], list("aaabbb")
        >>> GaussianProcessClassifier().fit(X, y).predict([[0.5], [4.5]]).tolist()
        ['a', 'b']
    """

    def __init__(
        self, kernel: Kernel | None = None, *, average: bool = True, max_steps: int = 1000
    ) -> None:
        self.kernel, self.average, self.max_steps = kernel, average, max_steps

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Learns the model, and keeps it as `model_`.

        Args:
            X: points, (n, p).
            y: labels, (n,).

        Returns:
            This estimator.

        Raises:
            ValueError: if X is not finite, or y is continuous or has only one class; and as
                `opgp.fit` does.
        """
        x, y = self._training_data(X, y, {"ensure_2d": False, "dtype": None})
        check_classification_targets(y := column_or_1d(y, warn=True))
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, and at least two are needed.")
        self.model_ = fit(
            x if self.schema_.inputs is None else X,
            codes,
            kernel=self.kernel,
            likelihood="classes",
            average=self.average,
            max_steps=self.max_steps,
        )
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probability of each class.

        Args:
            X: points, (m, p).

        Returns:
            (m, classes), with rows that sum to 1.

        Raises:
            ValueError: if X has other columns than in `fit`.
            NotFittedError: if `fit` has not been called.
        """
        x = self._new_points(X)
        return self.model_.predict(x).mean.numpy(force=True)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The likeliest class.

        Args:
            X: points, (m, p).

        Returns:
            Labels, (m,).

        Raises:
            ValueError: if X has other columns than in `fit`.
            NotFittedError: if `fit` has not been called.
        """
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


class RidgeRegressor(_Regressor):
    """`opgp.ridge` as an estimator. y is (n,) or (n, d), with NaN for gaps. Nothing is learned.

    Args:
        kernel: operator-valued, or scalar for the same on each output. By default Matérn-5/2.
        alpha: the penalty.
        lengthscale: of the default kernel, as a multiple of √p deviations of each column. A
            categorical column counts as having deviation 1.
        fit_intercept: whether to take each output's mean out first.
        solver: an exact solver from `opgp.solvers`; by default the cheapest.

    Attributes:
        ridge_: the fit of y less `intercept_`.
        intercept_: each output's weighted mean, (d,) or (); zero without `fit_intercept`.
        schema_: the columns of X, if it was a table with categorical ones.

    Examples:
        >>> import opgp
        >>> from opgp.sklearn import RidgeRegressor
        >>> regressor = RidgeRegressor(alpha=0.1).fit([[0.0], [1.0]], [[0.0, 1.0], [1.0, 3.0]])
        >>> regressor.predict([[0.5]]).round(6).tolist()
        [[0.5, 2.0]]
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        alpha: float = 1.0,
        lengthscale: float = 1.0,
        fit_intercept: bool = True,
        solver: Solver | None = None,
    ) -> None:
        self.kernel, self.alpha, self.lengthscale = kernel, alpha, lengthscale
        self.fit_intercept, self.solver = fit_intercept, solver

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Minimises Σ_i w_i ‖y_i - F(x_i)‖² + alpha ‖F‖², as `KernelRidge` does.

        Args:
            X: points, (n, p).
            y: values, (n,) or (n, d), with NaN for gaps.
            sample_weight: w, a number or (n,). A row of weight k counts as k rows, in the intercept
                and the default lengthscales too.

        Returns:
            This estimator.

        Raises:
            ValueError: if a weight is negative or all are zero, or `lengthscale` is not positive.
        """
        x, y = self._training_data(X, y)
        weights = _weights(sample_weight, len(x))
        x, y, weights = (values[weights > 0] for values in (x, y, weights))
        data = Observations(x, y)
        if not 0 < self.lengthscale < np.inf:
            raise ValueError(f"lengthscale must be positive, not {self.lengthscale}.")
        if self.kernel is None:
            kernel = MaternKernel(ard_num_dims=x.shape[1]).double()
            shifted = x - x[:1]  # so that a constant column has a deviation of exactly zero
            deviations = _mean((shifted - _mean(shifted, weights)) ** 2, weights) ** 0.5
            scales = data.x.new_tensor(deviations)
            scales = scales.where(scales > 0, spread(data.x))
            scales[[i for i, name in enumerate(self.schema_.categorical) if name]] = 1
            kernel.lengthscale = self.lengthscale * x.shape[1] ** 0.5 * scales
        else:
            kernel = independent_copy(self.kernel)
        kernel = with_categories(kernel, self.schema_.categorical)
        if is_scalar(kernel, data.x):
            kernel = Separable(kernel, np.eye(data.d))
        centre = _mean(y, weights) * self.fit_intercept
        centred = Observations(x, y - centre)
        if sample_weight is not None:
            centred = _reweighted(weighted(kernel, centred), data.x.new_tensor(weights))
        self.ridge_ = ridge(kernel, centred, penalty=self.alpha, solver=self.solver)
        self.intercept_ = np.asarray(centre)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predicts at new points.

        Args:
            X: points, (m, p).

        Returns:
            F(X) plus the intercept, (m,) or (m, d) as y was. As in `KernelRidge`, d may be 1.

        Raises:
            NotFittedError: if `fit` has not been called.
        """
        x = self._new_points(X)
        return self.ridge_.predict(x).numpy(force=True) + self.intercept_


def _mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted mean of each column, over what is not NaN. It is zero for an empty column."""
    total = weights @ ~np.isnan(values)
    return weights @ np.nan_to_num(values) / np.where(total > 0, total, 1)


def _reweighted(data: Observations, weights: torch.Tensor) -> Observations:
    """`data`, with the noise of each row divided by its weight."""
    noise, covariance = data.noise, data.noise_covariance
    return Observations(
        data.x,
        data.y,
        noise=None if noise is None else noise / weights[:, None],
        noise_covariance=None if covariance is None else covariance / weights[:, None, None],
    )
