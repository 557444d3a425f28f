"""Learned noise, and the distributions through which GPyTorch's training loop reaches opgp."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import (
    GaussianLikelihood,
    Likelihood,
    MultitaskGaussianLikelihood,
    _GaussianLikelihoodBase,
)
from linear_operator import LinearOperator
from linear_operator.operators import ConstantDiagLinearOperator, KroneckerProductLinearOperator
from torch import Tensor, nn

from .._utils.guards import guarded
from ..data.layout import Layout
from ..data.limits import MAX_CORRELATED, require_at_most
from ..data.observations import NoiseSource, Observations
from ..kernels import Coupling, Covariance, Lattice, OrthogonalMixing, OwnKernels
from ..linalg.matrices import real_form
from ..operators import BlockOperator, noise_blocks
from ..solvers import Automatic
from ..solvers.problem import Problem
from ..variational import MultiOutputLikelihood
from .moments import FEWER_OUTPUTS, Moments


@guarded
class GaussianNoise(_GaussianLikelihoodBase):
    """Learned noise on H, drawn anew for each row, on top of any known noise of the data.

    Args:
        covariance: an `opgp.Covariance` or other coupling of the d outputs, or None to add nothing.

    Examples:
        >>> import opgp
        >>> likelihood = opgp.GaussianNoise(opgp.Covariance(2))
        >>> likelihood.covariance.matrix.shape
        torch.Size([2, 2])
    """

    def __init__(self, covariance: Coupling | None) -> None:
        super().__init__(noise_covar=covariance)

    @property
    def covariance(self) -> Coupling | None:
        """The coupling whose `matrix` is the (d, d) noise covariance, or None."""
        return self.noise_covar

    def _shaped_noise_covar(self, shape: torch.Size, *params: Any, **kwargs: Any) -> LinearOperator:
        """I ⊗ Σ for values (n, d); for complex ones, (n, 2d), its real form."""
        assert self.covariance is not None
        matrix = self.covariance.matrix
        n, tasks = (shape[0], 1) if len(shape) == 1 else shape[-2:]
        matrix = matrix if tasks == len(matrix) else real_form(matrix) / 2
        return KroneckerProductLinearOperator(
            ConstantDiagLinearOperator(matrix.new_ones(1), n), matrix
        )

    def expected_log_prob(
        self, target: Tensor, input: MultivariateNormal, *args: Any, **kw: Any
    ) -> Tensor:
        # GPyTorch's own would drop the correlations, here and in `log_marginal`.
        return MultiOutputLikelihood(self).expected_log_prob(target, input, *args, **kw)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kw: Any
    ) -> Tensor:
        return MultiOutputLikelihood(self).log_marginal(observations, function_dist, *args, **kw)

    def marginal(
        self, function_dist: MultivariateNormal, *args: Any, **kw: Any
    ) -> MultivariateNormal:
        """Adds the noise to a Gaussian law. Calling the likelihood on a law does this.

        Args:
            function_dist: the law of the values, (n,) or (n, d); if complex, of their parts,
                (n, 2d).
            *args: ignored.
            **kw: ignored.

        Returns:
            The law of the observations, of the same type and shape.
        """
        if self.covariance is None:
            return function_dist
        mean, covariance = function_dist.mean, function_dist.lazy_covariance_matrix
        if isinstance(covariance, TargetCovariance):
            sources = (*covariance.data.sources, NoiseSource(self.covariance))
            return type(function_dist)(mean, covariance.with_data(sources=sources))
        noise = self._shaped_noise_covar(function_dist.event_shape)
        return type(function_dist)(mean, covariance.evaluate_kernel() + noise)


def noise_for(kernel: nn.Module, data: Observations, is_complex: bool) -> Coupling:
    """The noise to learn beside `kernel`: a full covariance, unless a coupling names another.

    It is diagonal if each row holds one output, as nothing then shows their correlation.
    """
    d, single = data.d, data.values.shape[1] == 1
    alone = single and data.directions is not None and data.unmixed
    named = (
        part.noise()
        for part in kernel.modules()
        if isinstance(part, Coupling | OrthogonalMixing | Lattice | OwnKernels) and part.d == d
    )
    if (own := next((noise for noise in named if noise is not None), None)) is not None:
        return own
    require_correlatable(d)
    return Covariance(d, diagonal=True) if alone else Covariance(d, complex=is_complex)


def require_correlatable(d: int) -> None:
    require_at_most(d, MAX_CORRELATED, "outputs with a learned covariance", FEWER_OUTPUTS)


class StockNoise(nn.Module):
    """The (d, d) noise covariance of one of GPyTorch's Gaussian likelihoods."""

    def __init__(self, likelihood: _GaussianLikelihoodBase, shape: torch.Size) -> None:
        super().__init__()
        self.likelihood, self.shape = likelihood, shape

    def forward(self, dtype: torch.dtype) -> Tensor:
        return self.likelihood._shaped_noise_covar(self.shape).to_dense().to(dtype)


class TargetCovariance(LinearOperator):
    """The prior covariance of the training targets, not yet evaluated.

    A likelihood adds noise to it, and `log_prob` then takes the same path as
    `GaussianProcess.log_prob`, gaps and directions included. Other uses evaluate it.
    """

    def __init__(
        self,
        mean: Tensor,
        *,
        data: Observations,
        problem: Callable[[Observations], Problem],
        density: Callable[[Observations, Tensor], Tensor],
    ) -> None:
        super().__init__(mean, data=data, problem=problem, density=density)
        self.data, self.problem, self.density = data, problem, density

    def with_data(self, **changes: Any) -> "TargetCovariance":
        return TargetCovariance(
            *self._args, **{**self._kwargs, "data": self.data.replace(**changes)}
        )

    def __add__(self, other: Any) -> LinearOperator:
        data = self.data
        plain = data.directions is None and self.shape[-1] == data.y.numel()
        if not plain or (blocks := noise_blocks(other, data.d)) is None:
            return self.evaluate_kernel() + other
        known = data.noise_covariance
        return self.with_data(noise_covariance=blocks if known is None else known + blocks)

    @cached_property
    def _evaluated(self) -> BlockOperator:
        data = self.data.replace(layout=Layout.plain(self.data.x, self.data.d))
        system = Automatic().matrix_system(self.problem(data))
        operator = BlockOperator.of(system.terms, system.noise)
        return operator if operator.shape == self.shape else operator.real_form() * 0.5

    def evaluate_kernel(self) -> BlockOperator:
        return self._evaluated

    def _size(self) -> torch.Size:
        return torch.Size(2 * [self._args[0].numel()])

    def _transpose_nonbatch(self) -> "TargetCovariance":
        return self


def _delegate(name: str) -> Callable:
    return lambda self, *args, **kwargs: getattr(self.evaluate_kernel(), name)(*args, **kwargs)


for _name in (
    *("_matmul", "_diagonal", "_getitem", "_get_indices", "_cholesky", "_expand_batch", "to_dense"),
    *("representation", "representation_tree", "solve", "inv_quad", "inv_quad_logdet"),
    *("root_decomposition", "root_inv_decomposition", "zero_mean_mvn_samples", "add_diagonal"),
):
    setattr(TargetCovariance, _name, _delegate(_name))


class _ExactDensity(MultivariateNormal):
    def log_prob(self, value: Tensor) -> Tensor:
        covariance = self.lazy_covariance_matrix
        if isinstance(covariance, TargetCovariance):
            return covariance.density(covariance.data, value)
        return super().log_prob(value)


class ScalarTargets(_ExactDensity):
    """The prior law of a one-dimensional y."""


class VectorTargets(_ExactDensity, MultitaskMultivariateNormal):
    """The prior law of y, (n, q); of its real and imaginary parts, (n, 2q), if complex."""


def default_noise(
    kernel: Kernel, data: Observations, dtype: torch.dtype, is_complex: bool
) -> GaussianNoise:
    """It starts at a tenth of each output's variance."""
    covariance = noise_for(kernel, data, is_complex).to(data.x.device, dtype)
    covariance.start(torch.diag(0.1 * Moments.of(data).variances))
    return GaussianNoise(covariance)


def check_likelihood(likelihood: Likelihood, data: Observations, is_complex: bool) -> None:
    if isinstance(likelihood, GaussianNoise):
        return
    if data.directions is None and not is_complex:
        if type(likelihood) is GaussianLikelihood and data.y.ndim == 1:
            return
        if isinstance(likelihood, MultitaskGaussianLikelihood) and data.y.shape[1:] == (
            likelihood.num_tasks,
        ):
            return
    raise TypeError(
        f"likelihood={type(likelihood).__name__} does not go with {data!r}. Use "
        "opgp.GaussianNoise(opgp.Covariance(d)), or for real y without directions "
        "MultitaskGaussianLikelihood(d) or, if y is 1-D, GaussianLikelihood(). "
        "Known variances go in Observations(noise=...)."
    )
