"""A fitted model for BoTorch's acquisition functions."""

import copy
from typing import Any, NamedTuple

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import FantasizeMixin
from botorch.models.model import Model as BaseModel
from botorch.posteriors import GPyTorchPosterior, Posterior, TransformedPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import CholLinearOperator, TriangularLinearOperator
from torch import Tensor

from ._utils.arrays import require_finite, some
from .linalg.matrices import half_solve, semidefinite_root
from .linalg.terms import flatten
from .models.exact import ExactModel
from .models.transforms import log_variances
from .process.latent import Latent, matching_points
from .solvers.base import Conditioning
from .solvers.problem import noise_matrix

__all__ = ["Model"]


class _Fantasies(NamedTuple):
    """Further observations, each with batch axes of its own, on the modelled scale."""

    x: Tensor  # (..., n, p)
    y: Tensor  # (..., n, d)
    noise: Tensor  # (..., n, d), on top of the learned


def _joined(first: Tensor, second: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    return torch.cat([first.expand(*batch, -1, -1), second.expand(*batch, -1, -1)], -2)


class _Posterior(GPyTorchPosterior):
    """Given by a root of the covariance, which multiplies shared base samples all at once."""

    def __init__(self, mean: Tensor, root: Tensor) -> None:
        lazy = CholLinearOperator(TriangularLinearOperator(root.expand(*mean.shape[:-2], -1, -1)))
        single = mean.shape[-1] == 1
        super().__init__(
            MultivariateNormal(mean[..., 0], lazy)
            if single
            else MultitaskMultivariateNormal(mean, lazy)
        )
        self._root = root

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        mean, count = self.mean, len(sample_shape)
        batch = slice(count, count + mean.ndim - 2)
        sizes = zip(base_samples.shape[batch], base_samples.stride()[batch], strict=True)
        if any(size > 1 and stride for size, stride in sizes):
            return super().rsample_from_base_samples(sample_shape, base_samples)
        shared = base_samples[(slice(None),) * count + (0,) * (mean.ndim - 2)]
        draws = shared.reshape(sample_shape.numel(), -1) @ self._root.flatten(end_dim=-2).T
        padding = (1,) * (mean.ndim - self._root.ndim)
        return mean + draws.view(*sample_shape, *padding, *self._root.shape[:-2], *mean.shape[-2:])


class Model(BaseModel, FantasizeMixin):
    """A BoTorch model with d correlated outputs, in the units of x and y.

    Args:
        model: a real `ExactModel`, as from `opgp.fit`. Later training does not reach this one.
    """

    likelihood = None  # FantasizeMixin asks for it

    def __init__(self, model: ExactModel) -> None:
        super().__init__()
        if not isinstance(model, ExactModel):
            raise TypeError(
                f"model must be an ExactModel, as from opgp.fit, not {type(model).__name__}."
            )
        data = model.process.data
        assert data is not None
        with torch.no_grad():
            problem = model.prior.problem(data)
            if (
                model.complex
                or problem.noise_kernels
                or any(s.rows is not None for s in data.sources)
            ):
                raise ValueError(
                    "BoTorch needs real outputs, with noise that is drawn anew for each row."
                )
            model.process.conditioning()
            self.process, self.log = (
                model.process.snapshot().detach(),
                model.transform == "log",
            )
            variances = model.prior.predict(some(problem.x, 50)).variance
            self.variances = torch.nn.Buffer(variances.mean(0))
            learned = [noise_matrix(source, problem.dtype, data.d) for source in data.sources]
            self.noise = torch.nn.Buffer(sum(learned, 0 * self.variances.diag()))
            known = self.variances.new_zeros(1, data.d)
            if data.noise is not None:  # averaged over the values that bear on each output
                a = torch.eye(data.d).to(known) if data.directions is None else data.directions
                shares = a.square() * data.observed[..., None]
                known = (
                    known
                    + (
                        (shares * data.noise[..., None]).sum((0, 1)) / shares.sum((0, 1))
                    ).nan_to_num()
                )
            if data.noise_covariance is not None:
                known = known + data.noise_covariance.mean(0).diag()
            self.known_noise = torch.nn.Buffer(known)
        self.fantasies: _Fantasies | None = None
        self._given: Conditioning | None = None  # nothing here changes, so it is kept

    @property
    def num_outputs(self) -> int:
        return len(self.noise)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size() if self.fantasies is None else self.fantasies.y.shape[:-2]

    def _law(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Before any fantasies: the mean (..., m, d) and the covariance (..., md, md)."""
        if self._given is None:
            with torch.no_grad():
                self._given = self.process.conditioning()
        assert self._given is not None
        problem, (m, d) = self._given.problem, (x.shape[-2], self.num_outputs)
        require_finite(x, "X", "it must be finite")
        points = matching_points(x.flatten(end_dim=-2), problem.x, problem.kernel, "X")
        latent = Latent([problem.kernel], points, self._given)
        mean = problem.mean.at(points, d) + latent.mean()[..., 0]
        return mean.view(*x.shape[:-1], d), latent.covariance(m).reshape(
            *x.shape[:-2], m * d, m * d
        )

    def _apply(self, *args: Any, **kwargs: Any) -> "Model":
        self._given = None
        return super()._apply(*args, **kwargs)

    def _with_noise(self, covariance: Tensor, known: Tensor, m: int) -> Tensor:
        learned = torch.eye(m).to(self.noise).kron(self.noise)
        known = known.expand(*known.shape[:-2], m, self.num_outputs)
        return covariance + learned + torch.diag_embed(known.flatten(-2))

    def _root(self, covariance: Tensor, variances: Tensor) -> Tensor:
        """Rounding is relative to the prior's variances, so any jitter is too."""
        own = covariance.diagonal(dim1=-2, dim2=-1)
        return semidefinite_root(
            covariance, own.maximum(variances.repeat(own.shape[-1] // len(variances)))
        )

    def _conditioned(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.fantasies is None:
            return self._law(x)
        old, y, known = self.fantasies
        (n, d), (mean, covariance) = y.shape[-2:], self._law(_joined(old, x))
        before, after = slice(n * d), slice(n * d, None)
        root = self._root(
            self._with_noise(covariance[..., before, before], known, n), self.variances
        )
        link = half_solve(root, covariance[..., before, after])
        surprise = half_solve(root, (y - mean[..., :n, :]).flatten(-2)[..., None])
        shift = (link.mT @ surprise)[..., 0].unflatten(-1, (x.shape[-2], d))
        return mean[..., n:, :] + shift, covariance[..., after, after] - link.mT @ link

    def _modelled(self, noise: Tensor, values: Tensor) -> Tensor:
        """Variances of y as those of the modelled values."""
        return log_variances(noise.to(values), values.exp()) if self.log else noise.to(values)

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The joint law at X, (..., m, p), differentiable in X.

        `observation_noise` adds the learned noise, and with it either the variances given,
        (..., m, d), or the mean of those that came with the data.
        """
        (mean, covariance), m = self._conditioned(X.to(self.noise)), X.shape[-2]
        if isinstance(observation_noise, Tensor):
            covariance = self._with_noise(covariance, self._modelled(observation_noise, mean), m)
        elif observation_noise:
            covariance = self._with_noise(covariance, self.known_noise, m)
        variances: Tensor = self.variances
        if output_indices is not None:
            blocks = covariance.unflatten(-1, (m, -1)).unflatten(-3, (m, -1))
            covariance = flatten(blocks[..., output_indices, :, :][..., output_indices])
            mean, variances = mean[..., output_indices], variances[output_indices]
        result: Any = _Posterior(mean.to(X), self._root(covariance, variances).to(X))
        if self.log:
            result = TransformedPosterior(
                result,
                sample_transform=torch.exp,
                mean_transform=lambda mean, variance: (mean + variance / 2).exp(),
                variance_transform=lambda mean, variance: (
                    variance.expm1() * (2 * mean + variance).exp()
                ),
            )
        return result if posterior_transform is None else posterior_transform(result)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **_: Any
    ) -> "Model":
        """A model that has also seen Y, (..., n, d), at X, (..., n, p). Batch axes broadcast.

        It is meant for a few points. For real data, and for gaps, wrap `model.update` instead.
        """
        if Y.shape[-2:] != (X.shape[-2], self.num_outputs):
            wanted = X.shape[-2], self.num_outputs
            raise ValueError(f"Y must end in the shape {wanted}, not {tuple(Y.shape)}.")
        y = Y.to(self.noise).log() if self.log else Y.to(self.noise)
        require_finite(y, "log Y" if self.log else "Y", "for gaps, use ExactModel.update")
        known = self.known_noise if noise is None else self._modelled(noise, y)
        known = known.expand(*known.shape[:-2], *y.shape[-2:])
        y = y.expand(*torch.broadcast_shapes(X.shape[:-2], y.shape[:-2], self.batch_shape), -1, -1)
        new, result = _Fantasies(X.to(y), y, known), copy.copy(self)
        result.fantasies = (
            new if self.fantasies is None else _Fantasies(*map(_joined, self.fantasies, new))
        )
        return result
