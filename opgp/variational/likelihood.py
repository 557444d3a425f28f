"""GPyTorch's likelihoods on rows of several outputs, with gaps."""

import math
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods import (
    FixedNoiseGaussianLikelihood,
    GaussianLikelihood,
    Likelihood,
    SoftmaxLikelihood,
    _GaussianLikelihoodBase,
    _OneDimensionalLikelihood,
)
from linear_operator.operators import DiagLinearOperator, LinearOperator
from torch import Tensor
from torch.distributions import Categorical, Distribution

from .._utils.arrays import first_index, pack
from .._utils.guards import guarded
from ..linalg.matrices import cholesky, diagonal, identity, semidefinite_root, white_noise
from ..operators import noise_blocks
from .law import PredictedCovariance


def gaussian_noise(likelihood: Likelihood, n: int, tasks: int, **options: Any) -> LinearOperator:
    """The noise of a Gaussian likelihood on real values (n, tasks)."""
    shape = [n, tasks]
    if isinstance(likelihood, GaussianLikelihood | FixedNoiseGaussianLikelihood):
        shape = [n * tasks]  # these know of one output only
        options = {name: value.flatten() for name, value in options.items()}
    noise = likelihood._shaped_noise_covar(torch.Size(shape), **options)
    fits = noise.shape == (n * tasks, n * tasks) and not noise.dtype.is_complex
    if not fits or noise_blocks(noise, tasks) is None:
        raise ValueError(
            f"The noise of this {type(likelihood).__name__} does not fit {n} rows of {tasks} real "
            "values. A complex output counts as two, and known variances are passed as noise=."
        )
    return noise


def _rows(law: MultivariateNormal) -> Tensor:
    """The mean, (..., n, tasks)."""
    return law.mean if isinstance(law, MultitaskMultivariateNormal) else law.mean[..., None]


def _blocks(law: MultivariateNormal) -> Tensor:
    """The covariance at each point, (..., n, tasks, tasks)."""
    if isinstance(covariance := law.lazy_covariance_matrix, PredictedCovariance):
        return covariance.blocks()
    if isinstance(law, MultitaskMultivariateNormal):
        return law.to_data_independent_dist(jitter_val=0.0).covariance_matrix
    return law.variance[..., None, None]


def _gaussian(y: Tensor, law: MultivariateNormal, noise: LinearOperator, expected: bool) -> Tensor:
    """E log N(y | f, noise) of each row's observed values if `expected`, and else log E N."""
    mean = _rows(law)
    y, tasks = y.reshape(mean.shape).to(mean.dtype), mean.shape[-1]
    seen, blocks = ~y.isnan(), noise_blocks(noise, tasks).to(mean.dtype)  # type: ignore[union-attr]
    errors, constant = (y.nan_to_num() - mean) * seen, math.log(2 * math.pi)
    if expected and isinstance(noise, DiagLinearOperator):
        squares = errors.square() + law.lazy_covariance_matrix.diagonal().reshape(y.shape)
        return (
            -((squares / diagonal(blocks) + diagonal(blocks).log() + constant) * seen).sum(-1) / 2
        )
    both, moments = seen[..., None] & seen[..., None, :], errors[..., None] * errors[..., None, :]
    if expected:
        moments = moments + _blocks(law) * both
    else:
        blocks = blocks + _blocks(law)
    factor = cholesky(blocks if seen.all() else blocks.where(both, identity(tasks, blocks)))
    quadratic = (torch.cholesky_inverse(factor) * moments).sum((-2, -1))
    return -(quadratic + ((2 * diagonal(factor).log() + constant) * seen).sum(-1)) / 2


@guarded
class MultiOutputLikelihood(Likelihood):
    """Any GPyTorch likelihood, made right for rows of several outputs with gaps.

    It gives GPyTorch's objectives one number for each row, and differs from `likelihood` in this:

    - NaN in y is a gap, whatever `observation_nan_policy` says. Complex y is taken as it is.
    - Gaussian noise keeps its correlations, where GPyTorch's objectives read only its diagonal.
    - A likelihood of one value, such as the Bernoulli or Student's t, is summed over the outputs.
    - Any other, such as the softmax, sees `num_likelihood_samples` draws of each row that keep the
      correlations of its outputs.

    Args:
        likelihood: a GPyTorch likelihood or an `opgp.GaussianNoise`. Its parameters are shared.

    Raises:
        TypeError: if `likelihood` is not a likelihood.
        ValueError: when it is used, if y or the noise does not fit the model's outputs, or y is
            infinite.

    Examples:
        >>> import gpytorch, opgp, torch
        >>> kernel = opgp.kernels.Separable(gpytorch.kernels.RBFKernel(), opgp.Covariance(2))
        >>> model = opgp.VariationalModel(kernel, torch.rand(5, 1))
        >>> likelihood = opgp.MultiOutputLikelihood(gpytorch.likelihoods.BernoulliLikelihood())
        >>> y = torch.tensor([[1.0, 0.0], [torch.nan, 1.0]])
        >>> likelihood.expected_log_prob(y, model(torch.rand(2, 1))).round().tolist()
        [-2.0, -1.0]
    """

    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__()
        if not isinstance(likelihood, Likelihood):
            raise TypeError(
                f"likelihood must be one of GPyTorch's, not {type(likelihood).__name__}."
            )
        self.base: Any = likelihood.base if type(likelihood) is type(self) else likelihood

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Distribution:
        if not isinstance(self.base, SoftmaxLikelihood):
            return self.base.forward(function_samples, *args, **kwargs)
        # Row by row, as it transposes a batch that has as many rows as outputs.
        return Categorical(
            logits=self.base.forward(function_samples[..., None, :]).logits[..., 0, :]
        )

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kw: Any) -> Distribution:
        law = function_dist
        if isinstance(self.base, _GaussianLikelihoodBase):
            noise = gaussian_noise(self.base, *_rows(law).shape[-2:], **kw)
            return type(law)(law.mean, law.lazy_covariance_matrix + noise)
        if self.base.has_analytic_marginal:
            return self.base.marginal(law, *args, **kw)
        mean, count = _rows(law), gpytorch.settings.num_likelihood_samples.value()
        draws = semidefinite_root(_blocks(law)) @ white_noise(
            *mean.shape, count, like=mean, generator=None
        )
        return self.forward(
            law.mean + draws.movedim(-1, 0).reshape(-1, *law.mean.shape), *args, **kw
        )

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """The mean of log p(y | f) for each row, which `VariationalELBO` sums.

        Args:
            observations: y, shaped like the model's outputs, with NaN for gaps; or class labels.
            function_dist: `model(x)` at n points.
            *args: passed to the likelihood.
            **kwargs: the same, such as the `noise` of a `FixedNoiseGaussianLikelihood`.

        Returns:
            A tensor (n,), which is zero for a row of gaps.
        """
        return self._by_row(observations, function_dist, True, args, kwargs)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """The log predictive density of each row, which `PredictiveLogLikelihood` sums.

        It is the joint density of the row. For a likelihood of one value, though, it is the sum of
        the outputs' own log densities.

        Args:
            observations: y, shaped like the model's outputs, with NaN for gaps; or class labels.
            function_dist: `model(x)` at n points.
            *args: passed to the likelihood.
            **kwargs: the same, such as the `noise` of a `FixedNoiseGaussianLikelihood`.

        Returns:
            A tensor (n,), which is zero for a row of gaps.
        """
        return self._by_row(observations, function_dist, False, args, kwargs)

    def _by_row(
        self, y: Tensor, law: MultivariateNormal, expected: bool, args: tuple, options: dict
    ) -> Tensor:
        base, shape = self.base, _rows(law).shape
        if y.isinf().any():
            raise ValueError(f"y{first_index(y.isinf())} is infinite; use NaN to leave it out.")
        by_value = isinstance(base, _GaussianLikelihoodBase | _OneDimensionalLikelihood)
        given = f"{'complex' if y.is_complex() else 'real'} of shape {tuple(y.shape)}"
        if y.is_complex():  # a gap in either part is one in both
            y = pack(y).masked_fill(y.isnan()[..., None], torch.nan).flatten(len(shape) - 1)
        misfit = y.shape[: len(shape) - 1] != shape[:-1]
        if misfit or (by_value and y.shape[len(shape) - 1 :].numel() != shape[-1]):
            raise ValueError(
                f"y is {given}, but the model gives {tuple(shape)} real values, of which a "
                "complex output counts as two."
            )
        if isinstance(base, _GaussianLikelihoodBase):
            return _gaussian(y, law, gaussian_noise(base, *shape[-2:], **options), expected)
        y = y.reshape(law.mean.shape) if by_value else y
        if (gaps := y.isnan()).any():  # an observed value lies where the density is finite
            y = y.where(~gaps, y.new_zeros(()) if gaps.all() else y[~gaps][0])
        if by_value:
            method = base.expected_log_prob if expected else base.log_marginal
            return method(y, law, *args, **options).masked_fill(gaps, 0).reshape(shape).sum(-1)
        draws = self.marginal(law, *args, **options).log_prob(y)
        if draws.shape[1:] != gaps.shape:  # the row has one density
            gaps, some = (test(gaps.flatten(len(shape) - 1), -1) for test in (torch.all, torch.any))
            if (gaps != some).any():
                raise ValueError(f"{type(base).__name__} cannot leave out a part of a row of y.")
        draws = draws.masked_fill(gaps, 0).reshape(len(draws), *shape[:-1], -1).sum(-1)
        return draws.mean(0) if expected else draws.logsumexp(0) - math.log(len(draws))
