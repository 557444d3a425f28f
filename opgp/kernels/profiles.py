"""Profiles φ(t) = E exp(-x t), for a random x ≥ 0 that is not always zero.

Each gives a strictly positive definite kernel when t is a squared distance in a Hilbert space. All
have φ(0) = 1 and finite gradients there. Their parameters are learned unless frozen.
"""

import gpytorch
import torch
from gpytorch.constraints import Interval
from torch import Tensor, nn

from .._utils.arrays import ArrayLike
from .parameters import Constrained, add_parameter
from .radial.bessel import matern

__all__ = [
    "Cauchy",
    "Gaussian",
    "Laplace",
    "Matern",
    "Mixture",
    "PoweredExponential",
    "Product",
    "Profile",
    "RationalQuadratic",
]


def power(t: Tensor, exponent: Tensor | float) -> Tensor:
    """t^exponent for t ≥ 0, with zero gradient at zero."""
    zero = t == 0
    safe = t.masked_fill(zero, 1)
    raised = safe.pow(exponent) if isinstance(exponent, float) else (safe.log() * exponent).exp()
    return raised.masked_fill(zero, 0)


def decay(t: Tensor) -> Tensor:
    """exp(-t), kept clear of subnormal numbers."""
    return t.neg().clamp_min(-90).exp()


class Profile(gpytorch.Module):
    def __mul__(self, other: "Profile") -> "Product":
        return Product(self, other)


class Gaussian(Profile):
    """exp(-t)."""

    def forward(self, t: Tensor) -> Tensor:
        return decay(t)


class Laplace(Profile):
    """exp(-√t)."""

    def forward(self, t: Tensor) -> Tensor:
        return decay(power(t, 0.5))


class PoweredExponential(Profile):
    """exp(-t^α), for 0 < α ≤ 1."""

    alpha = Constrained()

    def __init__(self, alpha: float = 0.75) -> None:
        super().__init__()
        add_parameter(self, "alpha", value=alpha, constraint=Interval(0, 1))

    def forward(self, t: Tensor) -> Tensor:
        return decay(power(t, self.alpha.to(t)))


class RationalQuadratic(Profile):
    """(1 + t)^-β, for β > 0."""

    beta = Constrained()

    def __init__(self, beta: float = 1.0) -> None:
        super().__init__()
        add_parameter(self, "beta", value=beta)

    def forward(self, t: Tensor) -> Tensor:
        return decay(self.beta.to(t) * t.log1p())


class Cauchy(RationalQuadratic):
    """(1 + t^α)^-β, for 0 < α ≤ 1 and β > 0."""

    alpha = Constrained()

    def __init__(self, alpha: float = 0.75, beta: float = 1.0) -> None:
        super().__init__(beta)
        add_parameter(self, "alpha", value=alpha, constraint=Interval(0, 1))

    def forward(self, t: Tensor) -> Tensor:
        return super().forward(power(t, self.alpha.to(t)))


class Matern(Profile):
    """2^(1-ν) z^ν K_ν(z) / Γ(ν) at z = √(2νt), for any ν > 0."""

    nu = Constrained()

    def __init__(self, nu: float = 2.5) -> None:
        super().__init__()
        add_parameter(self, "nu", value=nu)

    def forward(self, t: Tensor) -> Tensor:
        nu = self.nu.to(t)
        return matern(2 * nu * t, nu)


class Mixture(Profile):
    """Σ w_i φ_i(t / s_i), with positive `weights` scaled to sum to 1, and `scales` s."""

    weights = Constrained()
    scales = Constrained()

    def __init__(
        self, *profiles: Profile, weights: ArrayLike | None = None, scales: ArrayLike | None = None
    ) -> None:
        super().__init__()
        self.profiles = _checked(profiles)
        count = len(profiles)
        apart = 4.0 ** (torch.arange(count) - (count - 1) / 2)
        add_parameter(self, "weights", count, value=1.0 if weights is None else weights)
        add_parameter(self, "scales", count, value=apart if scales is None else scales)

    def forward(self, t: Tensor) -> Tensor:
        weights, scales = self.weights.to(t), self.scales.to(t)
        parts = zip(self.profiles, weights / weights.sum(), scales, strict=True)
        return torch.stack([w * profile(t / s) for profile, w, s in parts]).sum(0)


class Product(Profile):
    """φ1(t) φ2(t) ..., also written `first * second`."""

    def __init__(self, *profiles: Profile) -> None:
        super().__init__()
        self.profiles = _checked(profiles)

    def forward(self, t: Tensor) -> Tensor:
        return torch.stack([profile(t) for profile in self.profiles]).prod(0)


def _checked(profiles: tuple[Profile, ...]) -> nn.ModuleList:
    if not profiles or not all(isinstance(profile, Profile) for profile in profiles):
        raise TypeError("profiles must be one or more objects of opgp.kernels.profiles.")
    return nn.ModuleList(profiles)
