"""Gaussian and log-normal laws as BoTorch's posteriors."""

import torch
from botorch.posteriors import GPyTorchPosterior, TransformedPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import (
    CholLinearOperator,
    DenseLinearOperator,
    TriangularLinearOperator,
)
from torch import Tensor


class _ByOutput(MultitaskMultivariateNormal):
    def log_prob(self, value: Tensor) -> Tensor:
        """GPyTorch reshapes `value`, (..., m, d), where this order needs it transposed."""
        return MultivariateNormal.log_prob(self, value.mT.flatten(-2))


class GaussianPosterior(GPyTorchPosterior):
    """Given by a mean, (..., m, d), and a triangular root of the covariance, (..., md, md).

    The root is point-major, so the draws at the first points do not change when more points are
    appended. The noisy improvement functions rely on that.
    """

    def __init__(self, mean: Tensor, root: Tensor) -> None:
        mean = mean.expand(*torch.broadcast_shapes(mean.shape[:-2], root.shape[:-2]), -1, -1)
        lazy = CholLinearOperator(TriangularLinearOperator(root.expand(*mean.shape[:-2], -1, -1)))
        law = MultivariateNormal if mean.shape[-1] == 1 else MultitaskMultivariateNormal
        super().__init__(law(mean.squeeze(-1), lazy))
        self._root = root

    @property
    def mvn(self) -> MultivariateNormal:
        """The same law with its covariance ordered by output, as entropy search reads it."""
        mean = self.mean
        if mean.shape[-1] == 1:
            return self.distribution
        rows = self._root.unflatten(-2, mean.shape[-2:]).transpose(-3, -2).flatten(-3, -2)
        covariance = DenseLinearOperator((rows @ rows.mT).expand(*mean.shape[:-2], -1, -1))
        return _ByOutput(mean, covariance, interleaved=False)

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        """Base samples that the batches share are multiplied by all the roots at once."""
        mean, count = self.mean, len(sample_shape)
        batch = slice(count, count + mean.ndim - 2)
        sizes = zip(base_samples.shape[batch], base_samples.stride()[batch], strict=True)
        if any(size > 1 and stride for size, stride in sizes):
            return super().rsample_from_base_samples(sample_shape, base_samples)
        shared = base_samples[(slice(None),) * count + (0,) * (mean.ndim - 2)]
        draws = shared.reshape(sample_shape.numel(), -1) @ self._root.flatten(end_dim=-2).T
        padding = (1,) * (mean.ndim - self._root.ndim)
        return mean + draws.view(*sample_shape, *padding, *self._root.shape[:-2], *mean.shape[-2:])


def exponential(posterior: GaussianPosterior) -> TransformedPosterior:
    """The law of exp(g), for g with that law."""
    return TransformedPosterior(
        posterior,
        sample_transform=torch.exp,
        mean_transform=lambda mean, variance: (mean + variance / 2).exp(),
        variance_transform=lambda mean, variance: variance.expm1() * (2 * mean + variance).exp(),
    )
