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
    """The base class of profiles. A subclass defines `forward`, and `*` multiplies two.

    Calling a profile on a tensor of squared distances t ≥ 0 gives φ(t), in the same shape.

    Examples:
        >>> import torch
        >>> from opgp.kernels import profiles
        >>> profiles.Gaussian()(torch.zeros(2, 3)).shape
        torch.Size([2, 3])
    """

    def __mul__(self, other: "Profile") -> "Product":
        return Product(self, other)


class Gaussian(Profile):
    """exp(-t).

    Examples:
        >>> import torch
        >>> from opgp.kernels import profiles
        >>> round(profiles.Gaussian()(torch.tensor(4.0)).item(), 3)
        0.018
    """

    def forward(self, t: Tensor) -> Tensor:
        return decay(t)


class Laplace(Profile):
    """exp(-√t).

    Examples:
        >>> import torch
        >>> from opgp.kernels import profiles
        >>> round(profiles.Laplace()(torch.tensor(4.0)).item(), 3)
        0.135
    """

    def forward(self, t: Tensor) -> Tensor:
        return decay(power(t, 0.5))


class PoweredExponential(Profile):
    """exp(-t^α), for 0 < α ≤ 1.

    Args:
        alpha: the starting value of α, which is learned and can be assigned.

    Raises:
        ValueError: if α is outside (0, 1].

    Examples:
        >>> import torch
        >>> from opgp.kernels import profiles
        >>> round(profiles.PoweredExponential(0.5)(torch.tensor(4.0)).item(), 3)
        0.135
    """

    alpha = Constrained()

    def __init__(self, alpha: float = 0.75) -> None:
        super().__init__()
        add_parameter(self, "alpha", value=alpha, constraint=Interval(0, 1))

    def forward(self, t: Tensor) -> Tensor:
        return decay(power(t, self.alpha.to(t)))


class RationalQuadratic(Profile):
    """(1 + t)^-β, for β > 0.

    Args:
        beta: the starting value of β, which is learned and can be assigned.

    Raises:
        ValueError: if β is not positive.

    Examples:
        >>> import torch
        >>> from opgp.kernels import profiles
        >>> round(profiles.RationalQuadratic(2.0)(torch.tensor(4.0)).item(), 3)
        0.04
    """

    beta = Constrained()

    def __init__(self, beta: float = 1.0) -> None:
        super().__init__()
        add_parameter(self, "beta", value=beta)

    def forward(self, t: Tensor) -> Tensor:
        return decay(self.beta.to(t) * t.log1p())


class Cauchy(RationalQuadratic):
    """(1 + t^α)^-β, for 0 < α ≤ 1 and β > 0.

    Args:
        alpha: the starting value of α, which is learned and can be assigned.
        beta: the starting value of β, which is learned and can be assigned.

    Raises:
        ValueError: if α is outside (0, 1], or β is not positive.

    Examples:
        >>> import torch
        >>> from opgp.kernels import profiles
        >>> round(profiles.Cauchy(0.5, 1.0)(torch.tensor(4.0)).item(), 3)
        0.333
    """

    alpha = Constrained()

    def __init__(self, alpha: float = 0.75, beta: float = 1.0) -> None:
        super().__init__(beta)
        add_parameter(self, "alpha", value=alpha, constraint=Interval(0, 1))

    def forward(self, t: Tensor) -> Tensor:
        return super().forward(power(t, self.alpha.to(t)))


class Matern(Profile):
    """2^(1-ν) z^ν K_ν(z) / Γ(ν) at z = √(2νt), for any ν > 0.

    Args:
        nu: the starting value of ν, which is learned and can be assigned.

    Raises:
        ValueError: if ν is not positive.

    Examples:
        >>> import torch
        >>> from opgp.kernels import profiles
        >>> round(profiles.Matern(0.5)(torch.tensor(4.0)).item(), 3)
        0.135
    """

    nu = Constrained()

    def __init__(self, nu: float = 2.5) -> None:
        super().__init__()
        add_parameter(self, "nu", value=nu)

    def forward(self, t: Tensor) -> Tensor:
        nu = self.nu.to(t)
        return matern(2 * nu * t, nu)


class Mixture(Profile):
    """Σ w_i φ_i(t / s_i), with positive `weights` scaled to sum to 1, and `scales` s.

    Args:
        *profiles: the k profiles φ_i.
        weights: their starting weights, (k,), equal by default.
        scales: their starting scales, (k,). By default each is 4 times the last, centred on 1.

    Raises:
        TypeError: if there is no profile, or something else is among them.
        ValueError: if a weight or a scale is not positive.

    Examples:
        >>> from opgp.kernels import profiles
        >>> mixture = profiles.Mixture(profiles.Gaussian(), profiles.Laplace())
        >>> [round(scale, 3) for scale in mixture.scales.tolist()]
        [0.5, 2.0]
    """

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
    """φ1(t) φ2(t) ..., also written `first * second`.

    Args:
        *profiles: the factors.

    Raises:
        TypeError: if there is no profile, or something else is among them.

    Examples:
        >>> import torch
        >>> from opgp.kernels import profiles
        >>> product = profiles.Gaussian() * profiles.Laplace()
        >>> round(product(torch.tensor(1.0)).item(), 3)
        0.135
    """

    def __init__(self, *profiles: Profile) -> None:
        super().__init__()
        self.profiles = _checked(profiles)

    def forward(self, t: Tensor) -> Tensor:
        return torch.stack([profile(t) for profile in self.profiles]).prod(0)


def _checked(profiles: tuple[Profile, ...]) -> nn.ModuleList:
    if not profiles or not all(isinstance(profile, Profile) for profile in profiles):
        raise TypeError("profiles must be one or more objects of opgp.kernels.profiles.")
    return nn.ModuleList(profiles)
