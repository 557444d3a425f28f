"""A sparse variational process for GPyTorch's training loop."""

import math
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood, _GaussianLikelihoodBase
from torch import Tensor

from .._utils.arrays import ArrayLike
from .._utils.guards import guarded
from .._utils.modules import evaluating, snapshot
from ..kernels import as_operator_kernel
from ..kernels.algebra import Warped
from ..kernels.means import MeanLike, as_mean
from ..linalg.decoupled import sole_separable
from ..linalg.terms import common_dtype
from ..operators import noise_blocks
from ..process.latent import Latent, Readout
from ..process.prediction import Prediction
from .latent import InducedLatent
from .law import as_law
from .likelihood import MultiOutputLikelihood, gaussian_noise
from .values import LearnedValues, Strategy


@guarded
class VariationalModel(gpytorch.models.ApproximateGP):
    """A process that trains on minibatches, with `gpytorch.mlls.VariationalELBO`.

    It learns a Gaussian law of the d outputs at M inducing points, which starts as the prior
    (Hensman, Fusi and Lawrence, 2013). It holds no data and scales nothing.

    For a separable kernel that law is d independent (M, M) blocks in a learned basis of the
    outputs, and a step on n rows takes d M² (n + M) operations. That holds the exact posterior of
    complete rows with shared Gaussian noise. With gaps the best mean is still the same as under a
    full covariance, but the variances are not. Any other kernel has a full covariance, and takes
    d³ M² (n + M) operations.

    Args:
        kernel: an operator-valued kernel, or any GPyTorch kernel. Its parameters are shared.
        inducing_points: M points like x, (M,) or (M, p). They are copied.
        mean: None for zero; a fixed constant, () or (d,); or a function or module that maps (n, p)
            to (n, d) or (n,).
        complex: makes it circular complex even though the kernel is real.
        full_covariance: learns a full (Md, Md) covariance for a separable kernel too, at d times
            the cost.
        learn_inducing_locations: whether the inducing points are a parameter. Measures never are.

    It computes at the highest precision among the inducing points and the parameters.

    Raises:
        TypeError: if `kernel` is not a kernel, or `inducing_points` does not hold points.
        ValueError: if `inducing_points` is empty, not finite or a single number, or the kernel has
            a batch shape.
        MemoryError: if the covariance of the inducing values does not fit.

    Examples:
        >>> import gpytorch, opgp, torch
        >>> x, y = torch.rand(100, 3), torch.randn(100, 2)
        >>> kernel = opgp.kernels.Separable(gpytorch.kernels.RBFKernel(), opgp.Covariance(2))
        >>> model = opgp.VariationalModel(kernel, x[:10])
        >>> likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(2)
        >>> elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=100)
        >>> (-elbo(model(x[:32]), y[:32])).backward()
        >>> model.predict(x[:5]).mean.shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        kernel: Kernel,
        inducing_points: ArrayLike,
        *,
        mean: MeanLike = None,
        complex: bool = False,
        full_covariance: bool = False,
        learn_inducing_locations: bool = True,
    ) -> None:
        kernel = as_operator_kernel(kernel)
        if isinstance(inducing_points, int):
            raise ValueError(f"inducing_points are points, such as x[:{inducing_points}].")
        z = kernel.encode(inducing_points, "inducing_points").detach()
        if not len(z):
            raise ValueError("inducing_points is empty.")
        z = z.to(common_dtype([z, *kernel.parameters()]).to_real(), copy=True)
        space = kernel.output_space(z)
        with torch.no_grad(), evaluating(kernel):
            full = full_covariance or sole_separable(kernel.terms(z[:1], z[:1])) is None
        like = z.new_empty(0, dtype=z.dtype.to_complex() if complex or space.complex else z.dtype)
        values = LearnedValues(len(z), space.d, like, full=full)
        learned = learn_inducing_locations and not kernel.ragged
        super().__init__(Strategy(z, values, learned=learned))
        self.kernel, self.mean = kernel, as_mean(mean)

    @property
    def inducing_points(self) -> Tensor:
        """The inducing points, (M, p), as the kernel encodes them."""
        return self.variational_strategy.inducing_points

    def __call__(self, *args: Any, **kwargs: Any) -> MultivariateNormal:
        return torch.nn.Module.__call__(self, *args, **kwargs)

    def forward(self, x: ArrayLike, prior: bool = False) -> MultivariateNormal:
        """The law of f(x), for GPyTorch's likelihoods and objectives. Calling the model gives it.

        Its joint covariance is formed only if it is asked for, which no objective does.

        Args:
            x: n points, (n,) or (n, p), or batches of them, (..., n, p).
            prior: whether to give the prior in place of the learned law.

        Returns:
            A `MultitaskMultivariateNormal` of (n, d) values, or a `MultivariateNormal` of (n,) for
            one real output. If complex, it is of their (re, im) pairs, (n, 2d).

        Raises:
            ValueError: if x is not finite or has other columns than the inducing points.
            NotPositiveDefinite: if the kernel is not finite and positive on the inducing points.
        """
        model = self if self.training else snapshot(self, linked=torch.is_grad_enabled())
        return as_law(model._predict(x, prior=prior))

    def predict(self, x: ArrayLike, *, likelihood: Likelihood | None = None) -> Prediction:
        """The law of f(x). It is the same in both modes, and later training does not change it.

        Args:
            x: m points, (m,) or (m, p), or batches of them, (..., m, p).
            likelihood: a Gaussian likelihood, to predict new observations with its noise.

        Returns:
            A `Prediction` of (m, d) values, or of (m,) for one output.

        Raises:
            TypeError: if `likelihood` is not Gaussian.
            ValueError: if x is not finite or has other columns than the inducing points, or the
                noise does not fit the outputs.
        """
        base = likelihood.base if isinstance(likelihood, MultiOutputLikelihood) else likelihood
        if base is not None and not isinstance(base, _GaussianLikelihoodBase):
            raise TypeError(
                f"likelihood must be Gaussian, not {type(base).__name__}. For the law of other "
                "observations, call likelihood(model(x))."
            )
        return snapshot(self, linked=torch.is_grad_enabled())._predict(x, base)

    def _predict(
        self, x: ArrayLike, likelihood: Likelihood | None = None, prior: bool = False
    ) -> Prediction:
        kernel, z = self.kernel, self.inducing_points
        z = z.to(common_dtype([z, *self.parameters()]).to_real())
        points = kernel.encode(x, batched=True).to(z).clone()
        if points.shape[-1] != z.shape[1] and not kernel.ragged:
            raise ValueError(f"x has {points.shape[-1]} columns, but inducing_points {z.shape[1]}.")
        points, batch = points.flatten(end_dim=-2), tuple(points.shape[:-1])
        values = self.variational_strategy.values.forward(z.dtype)
        d, dtype = values.mean.shape[1], values.mean.dtype
        mean, shape = self.mean.at(points, d), kernel.output_shape or (d,)
        while type(kernel) is Warped:  # one pass, in which dropout and batch statistics agree
            both = kernel.features(torch.cat([z, points]))
            kernel, z, points = kernel.kernel, both[: len(z)], both[len(z) :]
        latent = Latent([kernel], points, None)
        if not prior:
            latent = InducedLatent([kernel], points, None, z=z, values=values)
        noise = None if likelihood is None else _noise(likelihood, d, dtype)
        readout = Readout(latent, None, noise, batch if batch[1:] else None)
        return readout.predict(mean, dtype, shape if math.prod(shape) > 1 else ())


def _noise(likelihood: Likelihood, d: int, dtype: torch.dtype) -> Tensor:
    """The covariance of the noise in a row, (1, d, d). If complex, E ε ε*."""
    tasks = d * (1 + dtype.is_complex)
    blocks: Any = noise_blocks(gaussian_noise(likelihood, 1, tasks), tasks)
    if not dtype.is_complex:
        return blocks.to(dtype)
    (rr, ri), (ir, ii) = blocks.reshape(1, d, 2, d, 2).permute(2, 4, 0, 1, 3)
    return torch.complex(rr + ii, ir - ri).to(dtype)
