"""Distances between measures: weighted samples of any sizes, or Gaussians."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import (
    AdditiveKernel,
    Kernel,
    MaternKernel,
    RBFKernel,
    ScaleKernel,
    SpectralMixtureKernel,
)
from torch import Tensor

from ..._utils.arrays import ArrayLike, as_covariance, as_inputs, as_tensor, correlation, some
from ...linalg.matrices import diagonal, identity, sandwich, semidefinite_root, slices
from ..scalar import squared_distances
from ..start import assign, has_open_lengthscale
from .bags import Bag, Measures, is_packed, pack_bags, unpack_bags
from .curves import from_inner_products, strictly_positive
from .embedding import any_kernel, inner_products, rbf_products, unit_gaussian
from .kernel import Distance, Verdict, typical


class OnMeasures(Distance):
    """x is a list whose items are samples (m,) or (m, p), `Bag`s, or torch normal distributions."""

    ragged = True

    def encode(self, x: ArrayLike, name: str = "x", *, batched: bool = False) -> Tensor:
        return pack_bags(x, name)

    def squares(self, first: Measures, second: Measures) -> Tensor:
        raise NotImplementedError

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        if not (len(x1) and len(x2) and x1.any()):  # a row of zeros only probes the shapes
            return x1.new_zeros(len(x1), len(x2))
        first = unpack_bags(x1)
        second = first if x2 is x1 else unpack_bags(x2)
        if (p := first.points.shape[2]) != (q := second.points.shape[2]):
            raise ValueError(f"Measures in {p} and in {q} dimensions cannot be compared.")
        return self.squares(first, second)


def _mmd(products: Callable[[Measures, Any], Tensor], first: Measures, second: Measures) -> Tensor:
    """`products` gives those between two lists of measures; with None, each one's with itself."""
    cross = products(first, second)
    norms = [diagonal(cross) if second is first else products(m, None) for m in (first, second)]
    return from_inner_products(norms[0], norms[1], cross)


def _mapped(matrix: Tensor, first: Measures, second: Measures) -> tuple[Measures, Measures]:
    """Both, centred alike and then multiplied by `matrix`."""
    centre = second.points[:, 0].detach().mean(0)

    def apply(m: Measures) -> Measures:
        points = ((m.points - centre) * (m.weights[..., None] != 0)) @ matrix.T
        spread = None if m.covariances is None else sandwich(matrix, m.covariances)
        return Measures(m.weights, points, spread)

    result = apply(first)
    return result, result if second is first else apply(second)


def _typical_square(x: Tensor) -> Tensor:
    """The median squared distance between atoms, plus their own variance."""
    measures = unpack_bags(x)
    atoms = some(measures.points[measures.weights > 0])
    squares = typical(squared_distances(atoms, atoms))
    if measures.covariances is None:
        return squares
    return squares + diagonal(measures.covariances[measures.weights > 0]).sum(1).median()


def _gaussian_mmd(
    matrix: Tensor, first: Measures, second: Measures, lengthscale: Tensor | None = None
) -> Tensor:
    """MMD² under exp(-½ ‖matrix (x - y)‖²). If `matrix` is diag(1 / lengthscale), pass that too."""
    a, b = _mapped(matrix if lengthscale is None else matrix.detach(), first, second)
    plain = all(m.covariances is None and not m.points.requires_grad for m in (a, b))
    if not plain or max(a.points.abs().max(), b.points.abs().max()) > 50:
        a, b = _mapped(matrix, first, second)
        return _mmd(partial(inner_products, unit_gaussian(a, b)), a, b)
    lengthscale = matrix.new_ones(1, 1) if lengthscale is None else lengthscale
    return _mmd(partial(rbf_products, lengthscale), a, b)


class MeanEmbedding(OnMeasures):
    """t = MMD² under `kernel`, diagonal terms included.

    x is a list whose items are samples (m,) or (m, p), `Bag`s, or torch normal distributions.

    Args:
        kernel: a scalar GPyTorch kernel on the atoms, whose parameters are learned. By default an
            RBF kernel whose lengthscale `fit` sets to the median distance between atoms and then
            holds, so that the distances are computed once. Gaussians need an RBF kernel.

    Raises:
        ValueError: on evaluation, if a sample is empty, the dimensions differ, or there are
            Gaussians and `kernel` is not a plain `RBFKernel`.

    Examples:
        >>> from opgp.kernels import Radial, distances
        >>> kernel = Radial(distances.MeanEmbedding())
        >>> kernel([[0.0, 1.0], [0.5, 1.5, 2.5]]).to_dense().shape
        torch.Size([2, 2])
    """

    def __init__(self, kernel: Kernel | None = None) -> None:
        super().__init__()
        self.kernel = RBFKernel().requires_grad_(False) if kernel is None else kernel
        self._is_default = kernel is None

    @property
    def characteristic(self) -> Verdict:
        strict = strictly_positive(self.kernel)
        return Verdict(strict.answer, f"Theorem 5.1: {strict.reason}")

    def start(self, x: Tensor) -> None:
        for part in self.kernel.modules():
            is_default = self._is_default and part is self.kernel
            if has_open_lengthscale(part) or (is_default and not part.raw_lengthscale.any()):
                assign(part, "raw_lengthscale", _typical_square(x).sqrt())

    def squares(self, first: Measures, second: Measures) -> Tensor:
        if type(self.kernel) is not RBFKernel or self.kernel.active_dims is not None:
            return _mmd(partial(inner_products, any_kernel(self.kernel)), first, second)
        lengthscale = self.kernel.lengthscale.to(first.points)
        matrix = identity(first.points.shape[2], lengthscale) / lengthscale
        return _gaussian_mmd(matrix, first, second, lengthscale)


class Fourier(OnMeasures):
    """t = E |μ̂(ω) - ν̂(ω)|², between characteristic functions.

    x is a list whose items are samples (m,) or (m, p), `Bag`s, or torch normal distributions.

    Args:
        covariance: Σ, for ω ~ N(0, Σ): a number or (p, p). It is an inverse squared lengthscale,
            and t is exactly the MMD² of exp(-½ (x - y)ᵀ Σ (x - y)). By default 1, which `fit`
            replaces by the inverse of the median squared distance between atoms.
        frequencies: (F, p), to average over these instead.

    Raises:
        ValueError: if `covariance` is not symmetric positive semidefinite, or, on evaluation, a
            sample is empty or the dimensions differ.

    Examples:
        >>> from opgp.kernels import distances
        >>> distance = distances.Fourier(1.0)
        >>> x = distance.encode([[0.0], [1.0]])
        >>> round(distance.matrix(x, x)[0, 1].item(), 3)
        0.787
    """

    def __init__(
        self, covariance: ArrayLike | None = None, *, frequencies: ArrayLike | None = None
    ) -> None:
        super().__init__()
        self._is_default, covariance = covariance is None, 1.0 if covariance is None else covariance
        matrix = as_covariance(torch.atleast_2d(as_tensor(covariance, "covariance")), "covariance")
        self.register_buffer("covariance", matrix)
        omega = None if frequencies is None else as_inputs(frequencies, "frequencies")
        self.register_buffer("frequencies", omega)

    @property
    def characteristic(self) -> Verdict:
        if self.frequencies is not None:
            return Verdict("no", "Theorem 5.3 fails: finitely many frequencies merge some measures")
        if torch.linalg.matrix_rank(correlation(self.covariance)) < len(self.covariance):
            return Verdict("no", "Theorem 5.3 fails: the frequencies do not fill the space")
        return Verdict("yes", "Theorem 5.3")

    def start(self, x: Tensor) -> None:
        if self._is_default:
            self.covariance.fill_(1 / _typical_square(x))
            self._is_default = False

    def _transform(self, m: Measures) -> Tensor:
        omega, parts = self.frequencies.to(m.points), []
        for rows in slices(len(m.points), 2**22 // (m.weights.shape[1] * len(omega))):
            sizes = m.weights[rows, :, None]
            if m.covariances is not None:
                sizes = sizes * (-((omega @ m.covariances[rows]) * omega).sum(-1) / 2).exp()
            angles = m.points[rows] @ omega.T
            parts.append(torch.cat([(sizes * f(angles)).sum(1) for f in (torch.cos, torch.sin)], 1))
        return torch.cat(parts) / len(omega) ** 0.5

    def squares(self, first: Measures, second: Measures) -> Tensor:
        p = first.points.shape[2]
        given = self.covariance if self.frequencies is None else self.frequencies
        if given.shape[1] != p and (self.frequencies is not None or given.numel() > 1):
            raise ValueError(f"The frequencies have {given.shape[1]} dimensions, but x has {p}.")
        if self.frequencies is not None:
            return squared_distances(self._transform(first), self._transform(second))
        root = semidefinite_root(self.covariance.to(first.points))
        return _gaussian_mmd(root.T if len(root) == p else root * identity(p, root), first, second)


class StationaryKernels(Fourier):
    """t = E (k1(h) - k2(h))² for lags h ~ N(0, Σ), between normalised stationary kernels.

    x is a list of RBF, Matérn or (if p is 1) spectral mixture kernels, scaled or summed, each of
    which is scaled to k(0) = 1. An item may also be a spectral measure, which is taken as it is.

    Args:
        covariance: Σ, (p, p), or a number if p is 1. By default 1, which `fit` replaces as for
            `Fourier`.
        frequencies: lags (F, p), to average over these instead. `covariance` still sets p.

    Raises:
        TypeError: on evaluation, if a kernel is of another kind.
        ValueError: if `covariance` is not symmetric positive semidefinite, or, on evaluation, a
            kernel does not act on all p dimensions.

    Examples:
        >>> from gpytorch.kernels import MaternKernel, RBFKernel
        >>> from opgp.kernels import Radial, distances
        >>> kernel = Radial(distances.StationaryKernels(1.0))
        >>> kernel([RBFKernel(), MaternKernel(1.5)]).to_dense().shape
        torch.Size([2, 2])
    """

    def encode(self, x: ArrayLike, name: str = "x", *, batched: bool = False) -> Tensor:
        if is_packed(x):
            return x
        p = len(self.covariance)
        return pack_bags([_spectral_measure(k, p) if isinstance(k, Kernel) else k for k in x], name)


@torch.no_grad()
def _spectral_measure(kernel: Kernel, p: int) -> Bag:
    weights, means, variances = _spectrum(kernel, p)
    return Bag(means, weights / weights.sum(), torch.diag_embed(variances))


def _spectrum(kernel: Kernel, p: int) -> tuple[Tensor, ...]:
    """As a mixture of Gaussians: weights (M,), means and variances (M, p)."""
    if type(kernel) is ScaleKernel:
        weights, means, variances = _spectrum(kernel.base_kernel, p)
        return kernel.outputscale * weights, means, variances
    if type(kernel) is AdditiveKernel:
        parts = [_spectrum(part, p) for part in kernel.kernels]
        return tuple(map(torch.cat, zip(*parts, strict=True)))
    if kernel.active_dims is not None or kernel.ard_num_dims not in (None, p):
        raise ValueError(f"The kernels of x must see all {p} dimensions of covariance.")
    if type(kernel) is SpectralMixtureKernel and p == 1:
        means = math.tau * kernel.mixture_means[:, 0].double()
        scales = math.tau * kernel.mixture_scales[:, 0].double()
        weights = kernel.mixture_weights.double().repeat(2) / 2
        return weights, torch.cat([means, -means]), scales.square().repeat(2, 1)
    if type(kernel) not in (RBFKernel, MaternKernel):
        raise TypeError(
            f"The spectral measure of {type(kernel).__name__} is not known; pass a Bag."
        )
    variances = kernel.lengthscale.double().expand(1, p) ** -2
    weights = variances.new_ones(1)
    if type(kernel) is MaternKernel:  # the variance is ν/G, for G ~ Gamma(ν); a rule in log G
        logs = torch.arange(-20 / kernel.nu, 4, 0.4).to(variances)
        weights = (kernel.nu * logs - logs.exp()).softmax(0)
        variances = variances * kernel.nu / logs.exp()[:, None]
    return weights, torch.zeros_like(variances), variances


class _Laplacian(Kernel):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x1: Tensor, x2: Tensor, **_: Any) -> Tensor:
        if x1.shape[-1] != 1 or (x1 < 0).any() or (x2 < 0).any():
            raise ValueError("A radial profile is a Bag of rates ≥ 0 with their weights.")
        return self.rate / (self.rate + x1 + x2.mT)


class RadialProfiles(MeanEmbedding):
    """t = ∫ (φ1 - φ2)² r exp(-r u) du, between profiles Σ p_i exp(-x_i u), each a `Bag(x, p)`.

    Args:
        rate: r, the rate at which the weight of the integral decays.

    Raises:
        ValueError: if `rate` is not positive and finite, or, on evaluation, the x_i of a profile
            are not single numbers ≥ 0.

    Examples:
        >>> from opgp.kernels import Bag, distances
        >>> distance = distances.RadialProfiles()
        >>> x = distance.encode([Bag([0.0], [1.0]), Bag([1.0], [1.0])])
        >>> round(distance.matrix(x, x)[0, 1].item(), 3)
        0.333
    """

    characteristic = Verdict("yes", "Proposition 5.2: a Laplace transform determines its measure")

    def __init__(self, rate: float = 1.0) -> None:
        if not 0 < rate < math.inf:
            raise ValueError(f"rate must be positive, not {rate}.")
        super().__init__(_Laplacian(rate))
