"""A prediction as one of GPyTorch's distributions, without its joint covariance."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import LinearOperator
from torch import Tensor

from .._utils.arrays import pack
from ..linalg.matrices import diagonal, real_form
from ..operators import BlockOperator, noise_blocks
from ..process.prediction import Prediction


class PredictedCovariance(LinearOperator):
    """The covariance of a prediction's real parts, (..., n, tasks), plus blocks of noise.

    Its diagonal and its diagonal blocks take memory linear in n. Other uses form all of it.
    """

    def __init__(self, mean: Tensor, *noise: Tensor, prediction: Prediction) -> None:
        super().__init__(mean, *noise, prediction=prediction)
        self.mean, self.noise, self.prediction = mean, noise, prediction
        self.is_doubled = prediction.mean.is_complex()

    def blocks(self) -> Tensor:
        """The covariance at each point, (..., n, tasks, tasks)."""
        d = self.mean.shape[-1] // (1 + self.is_doubled)
        blocks = self.prediction.point_covariance.reshape(*self.mean.shape[:-1], d, d)
        return sum(self.noise, real_form(blocks) / 2 if self.is_doubled else blocks)

    def _diagonal(self) -> Tensor:
        variance = self.prediction.variance
        variance = torch.stack([variance / 2] * 2, -1) if self.is_doubled else variance
        return sum(map(diagonal, self.noise), variance.reshape(self.mean.shape)).flatten(-2)

    @cached_property
    def joint(self) -> BlockOperator:
        joint = self.prediction.distribution.lazy_covariance_matrix
        return joint.add_noise(sum(self.noise)) if self.noise else joint

    def __add__(self, other: Any) -> LinearOperator:
        if (blocks := noise_blocks(other, self.mean.shape[-1])) is None:
            return self.joint + other
        return PredictedCovariance(*self._args, blocks, prediction=self.prediction)

    def _size(self) -> torch.Size:
        return torch.Size([*self.mean.shape[:-2], *2 * [self.mean.shape[-2:].numel()]])

    def evaluate_kernel(self) -> "PredictedCovariance":
        return self

    _transpose_nonbatch = evaluate_kernel


def _on_joint(name: str) -> Callable:
    return lambda self, *args, **kwargs: getattr(self.joint, name)(*args, **kwargs)


for _name in (
    *("_matmul", "_getitem", "_get_indices", "_cholesky", "_expand_batch", "_mul_constant"),
    *("to_dense", "representation", "representation_tree", "detach", "clone", "to", "type"),
    *("solve", "inv_quad", "inv_quad_logdet", "root_decomposition", "root_inv_decomposition"),
    *("zero_mean_mvn_samples", "add_diagonal", "_unsqueeze_batch", "_permute_batch", "repeat"),
):
    setattr(PredictedCovariance, _name, _on_joint(_name))


def as_law(prediction: Prediction) -> MultivariateNormal:
    """Of (n,) values for one real output, and otherwise of (n, d), or (n, 2d) if complex."""
    mean = pack(prediction.mean).flatten(-1 - len(prediction.output_shape))
    covariance = PredictedCovariance(mean, prediction=prediction)
    if mean.shape[-1] == 1:
        return MultivariateNormal(mean[..., 0], covariance)
    return MultitaskMultivariateNormal(mean, covariance)
