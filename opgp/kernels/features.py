"""Kernels as finite sums of features, so that a draw is a function."""

import math
from collections.abc import Callable

import torch
from gpytorch.kernels import (
    AdditiveKernel,
    Kernel,
    MaternKernel,
    ProductKernel,
    RBFKernel,
    ScaleKernel,
)
from torch import Tensor

from ..linalg.matrices import mm, on_outputs, semidefinite_root, white_noise
from ..linalg.terms import FactoredTerm, Noise, total
from .algebra import Congruence, Modulated, OperatorKernel, Scaled, Sum, Warped
from .scalar import active
from .separable import Separable
from .stock import Stock, is_scalar

Draws = Callable[[Tensor], Tensor]
"""Maps points (m, p) to the values of some draws there, (m, d, count)."""

Waves = list[tuple[Tensor, Tensor]]
"""A stationary kernel as a sum of variance · mean cos(ωᵀ(s - t)), for frequencies ω (p, F)."""


class FeatureSampler:
    """Prior draws: exact for factored terms, and by random Fourier features for stationary ones.

    Args:
        features: the number of frequencies for each scalar kernel, or None if none may be needed.
    """

    def __init__(
        self, features: int | None, noise: Noise, generator: torch.Generator | None
    ) -> None:
        self.features, self.noise, self.generator = features, noise, generator

    def draws(self, kernel: OperatorKernel, point: Tensor) -> Draws:
        """`point` is any one input, (1, p)."""
        inner = self._draws(kernel, active(kernel, point)[0])
        return lambda x: inner(active(kernel, x)[0])

    def _draws(self, kernel: OperatorKernel, point: Tensor) -> Draws:
        if isinstance(kernel, Sum):
            parts = [self.draws(part, point) for part in kernel.kernels]
            return lambda x: total(part(x) for part in parts)
        if isinstance(kernel, Warped):
            warped = self.draws(kernel.kernel, kernel.features(point))
            return lambda x: warped(kernel.features(x))
        if isinstance(kernel, Scaled):
            unit = self.draws(kernel.kernel, point)
            return lambda x: kernel.factor.to(x).sqrt() * unit(x)
        if isinstance(kernel, Congruence):
            inner = self.draws(kernel.kernel, point)
            return lambda x: on_outputs(kernel.matrix(x.dtype).mH, inner(x))
        terms = kernel.structure(point, point)
        if len(terms) == 1 and isinstance(terms[0], FactoredTerm):
            weights = self.noise(terms[0].left.shape[-1])
            return lambda x: mm(kernel.structure(x, point)[0].tensors[0], weights)
        if self.features is None:
            raise ValueError(
                f"Paths of {type(kernel).__name__} are approximate, so name the approximation: "
                "features=count for a stationary kernel, or anchors=points for any."
            )
        waves, coupling = self._separable(kernel, point)
        root = semidefinite_root(coupling)
        omega = torch.cat([frequencies for _, frequencies in waves], 1)
        sizes = torch.cat([(v / self.features).sqrt().expand(self.features) for v, _ in waves])
        weights = (
            on_outputs(root, self.noise(2 * len(sizes), len(root))) * sizes.repeat(2)[:, None, None]
        )

        def evaluate(x: Tensor) -> Tensor:
            angles = (x - point) @ omega
            values = mm(torch.cat([angles.cos(), angles.sin()], 1), weights.flatten(1))
            return values.unflatten(1, weights.shape[1:])

        return evaluate

    def _separable(self, kernel: OperatorKernel, point: Tensor) -> tuple[Waves, Tensor]:
        if isinstance(kernel, Separable):
            return self._waves(kernel.base_kernel, point), kernel.coupling(point.dtype)
        if isinstance(kernel, Stock) and is_scalar(kernel.kernel, point):
            return self._waves(kernel.kernel, point), point.new_ones(1, 1)
        if isinstance(kernel, Modulated) and kernel.kernel.active_dims is None:
            waves, coupling = self._separable(kernel.kernel, point)
            return _product(waves, self._waves(kernel.scalar_kernel, point)), coupling
        raise _not_stationary(kernel)

    def _waves(self, kernel: Kernel, point: Tensor, selected: bool = False) -> Waves:
        if kernel.active_dims is not None and not selected:
            rows = kernel.active_dims.to(point.device)
            return [
                (
                    variance,
                    omega.new_zeros(point.shape[1], omega.shape[1]).index_add(0, rows, omega),
                )
                for variance, omega in self._waves(kernel, point[:, rows], selected=True)
            ]
        if type(kernel) is ScaleKernel:
            waves = self._waves(kernel.base_kernel, point, selected=True)
            return [(kernel.outputscale * variance, omega) for variance, omega in waves]
        if type(kernel) in (AdditiveKernel, ProductKernel):
            waves, *others = (self._waves(part, point) for part in kernel.kernels)
            for other in others:
                waves = waves + other if type(kernel) is AdditiveKernel else _product(waves, other)
            return waves
        if type(kernel) not in (MaternKernel, RBFKernel):
            raise _not_stationary(kernel)
        assert self.features is not None
        omega = white_noise(point.shape[1], self.features, like=point, generator=self.generator)
        if (nu := getattr(kernel, "nu", math.inf)) < math.inf:  # Student's t with 2ν degrees
            chi = white_noise(round(2 * nu), self.features, like=point, generator=self.generator)
            omega = omega * chi.square().mean(0).rsqrt()
        return [(point.new_ones(()), omega / kernel.lengthscale.to(point).T)]


def _product(first: Waves, second: Waves) -> Waves:
    return [(v * w, a + b) for v, a in first for w, b in second]


def _not_stationary(kernel: Kernel) -> ValueError:
    return ValueError(
        f"features= serves Matérn and RBF kernels and their combinations, not "
        f"{type(kernel).__name__}. Pass anchors=points instead."
    )
