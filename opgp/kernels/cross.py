"""Stationary kernels in which each output has its own smoothness, width or spectrum.

Each is a learned coupling B times, entry by entry, a kernel that is positive for every value of its
parameters and has 1 on its diagonal. So B holds the variances, and bounds the correlations.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._utils.arrays import spread
from ..linalg.terms import DenseTerm, Terms, total
from .algebra import OperatorKernel
from .base import Scaling
from .covariance import Covariance
from .parameters import Constrained, add_parameter
from .periodogram import mixture_peaks
from .profiles import decay
from .radial.bessel import matern
from .scalar import squared_distances
from .start import assign, is_untouched


def _centred(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """Both less one of the points, so that large values keep their digits."""
    centre = x2[..., :1, :].detach().sum(-2, keepdim=True)
    return x1 - centre, x2 - centre


class _PerOutput(OperatorKernel):
    output_scaling: Scaling = "each"
    lengthscales = Constrained()

    def __init__(self, d: int, columns: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.d, self.columns = d, columns

    def _check(self, x1: Tensor, x2: Tensor, copies: int = 1) -> None:
        if self.columns not in (1, x1.shape[-1]):
            raise ValueError(
                f"x has {x1.shape[-1]} columns, but the kernel has columns={self.columns}."
            )
        self.require_room(x1, x2, 3 * copies * self.d**2)

    def _widths(self, x: Tensor) -> Tensor:
        return spread(x) * x.shape[1] ** 0.5 if self.columns > 1 else spread(x).norm()

    def scanned(self) -> list[Tensor]:
        return [self.raw_lengthscales]

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        if is_untouched(self.raw_lengthscales):
            assign(self, "raw_lengthscales", self._widths(x))
        return self


class MultivariateMatern(_PerOutput):
    """Output i is Matérn with its own smoothness `nu[i]` and `lengthscales[i]`.

    Cross terms are Matérn with ν_ij = (ν_i + ν_j)/2 and α_ij² = (α_i² + α_j²)/2, where α = √(2ν)/ℓ,
    and are scaled so that the whole is a mixture of products, hence valid in any dimension.

    Args:
        d: the number of outputs.
        nu: the starting smoothness, a positive number or (d,). It is learned.
        columns: 1, or the number p of input columns, to learn a `stretch` of each that all outputs
            share.
        complex: whether the kernel is complex.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Attributes:
        lengthscales: ℓ, (d,), which can be assigned, as can `nu` and `stretch`.
        coupling: a `Covariance`, which holds the variances and bounds the correlations.

    Raises:
        ValueError: if `nu` is not positive, or, on evaluation, `columns` is neither 1 nor p.

    Examples:
        >>> from opgp import kernels
        >>> kernel = kernels.MultivariateMatern(2, nu=[0.5, 2.5])
        >>> kernel.blocks([0.0, 1.0, 2.0], [0.5]).shape
        torch.Size([3, 1, 2, 2])
    """

    nu = Constrained()
    stretch = Constrained()

    def __init__(
        self, d: int, *, nu: Any = 1.5, columns: int = 1, complex: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(d, columns, **kwargs)
        self.coupling = Covariance(d, complex=complex)
        add_parameter(self, "nu", d, value=nu)
        add_parameter(self, "lengthscales", d)
        if columns > 1:
            add_parameter(self, "stretch", columns)

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        self._check(x1, x2, copies=2)
        nu, coupling = self.nu.to(x1).clamp_min(1e-3), self.coupling(x1.dtype)
        rates = 2 * nu / self.lengthscales.to(x1).square()  # α²
        mean_nu, mean_rates = (nu[:, None] + nu) / 2, (rates[:, None] + rates) / 2
        logs = mean_nu.lgamma() - mean_nu * mean_rates.log()
        weights = coupling * (logs - (logs.diagonal()[:, None] + logs.diagonal()) / 2).exp()
        stretch = self.stretch.to(x1) if self.columns > 1 else 1.0
        squares = squared_distances(*(x / stretch for x in _centred(x1, x2)))
        d = self.d
        shapes = {
            (i, j): matern(squares * mean_rates[i, j], mean_nu[i, j])
            for i in range(d)
            for j in range(i + 1)
        }
        rows = [torch.stack([shapes[max(i, j), min(i, j)] for j in range(d)], -1) for i in range(d)]
        return (DenseTerm(torch.stack(rows, -3) * weights[:, None]),)

    def _widths(self, x: Tensor) -> Tensor:
        return spread(x / self.stretch if self.columns > 1 else x).norm()

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        self.coupling.start(covariance)
        if self.columns > 1 and is_untouched(self.raw_stretch):
            assign(self, "raw_stretch", spread(x))
        return super().start(x, covariance)


def _gaussian_pair(lengthscales: Tensor) -> tuple[Tensor, Tensor]:
    """For widths (d, p): the rates 2/(ℓ_i² + ℓ_j²), and the logarithm of the overlap, (d, d, p)."""
    rates = 2 / (lengthscales.square()[:, None] + lengthscales.square())
    return rates, (rates * lengthscales[:, None] * lengthscales).log() / 2


class Convolved(_PerOutput):
    """Each output is white noise smoothed by its own Gaussian, so is RBF with its own lengthscales.

    The noises are correlated by `coupling`; at rank 1 they are one latent process. Add kernels for
    latent processes of several widths.

    Args:
        d: the number of outputs.
        columns: 1, or the number p of input columns, for a lengthscale for each output and column.
        rank: the number of latent noises, d by default.
        complex: whether the kernel is complex.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Attributes:
        lengthscales: of each output, (d, columns), which can be assigned.
        coupling: the `Covariance` of the noises.

    Raises:
        ValueError: unless 1 ≤ rank ≤ d, or, on evaluation, if `columns` is neither 1 nor p.

    Examples:
        >>> from opgp import kernels
        >>> kernel = kernels.Convolved(2, rank=1)
        >>> kernel.lengthscales = [[0.5], [2.0]]
        >>> kernel.blocks([0.0, 1.0, 2.0], [0.5]).shape
        torch.Size([3, 1, 2, 2])
    """

    def __init__(
        self,
        d: int,
        *,
        columns: int = 1,
        rank: int | None = None,
        complex: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(d, columns, **kwargs)
        self.coupling = Covariance(d, rank=rank, complex=complex)
        add_parameter(self, "lengthscales", d, columns)

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        self._check(x1, x2)
        rates, overlap = _gaussian_pair(self.lengthscales.to(x1).expand(self.d, x1.shape[-1]))
        squares = (x1[..., :, None, :] - x2[..., None, :, :]).square()
        weights = self.coupling(x1.dtype) * overlap.sum(-1).exp()
        exponents = squares[..., None, :, :] @ (rates.mT / 2)
        return (DenseTerm(decay(exponents) * weights[:, None]),)

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        self.coupling.start(covariance)
        return super().start(x, covariance)


class SpectralMixture(_PerOutput):
    """The multi-output spectral mixture of Parra and Tobar (2017), with delays and phases.

    In each component, output i has a Gaussian spectrum about `frequencies[q, i]` (radians per unit
    of x) of width 1/`lengthscales[q, i]`, and is shifted by `delays[q, i]`. The phases are those of
    the complex `couplings[q]`. A real kernel is the real part. `fit` starts from the peaks of the
    periodogram.

    Args:
        d: the number of outputs.
        components: the number Q of spectral peaks.
        columns: the number of input columns.
        complex: whether the kernel is complex.
        **kwargs: options of `gpytorch.kernels.Kernel`, such as `active_dims`.

    Attributes:
        lengthscales: the inverse widths of the spectra, (Q, d, columns), which can be assigned.
        couplings: a complex `Covariance` for each component.

    Raises:
        ValueError: on evaluation, if `columns` is neither 1 nor the number of columns of x.

    Examples:
        >>> from opgp import kernels
        >>> kernel = kernels.SpectralMixture(2, components=3)
        >>> kernel.frequencies.shape
        torch.Size([3, 2, 1])
    """

    def __init__(
        self, d: int, components: int = 2, *, columns: int = 1, complex: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(d, columns, **kwargs)
        if components < 1:
            raise ValueError(f"components must be at least 1, not {components}.")
        self.complex = complex
        self.couplings: Any = nn.ModuleList(Covariance(d, complex=True) for _ in range(components))
        add_parameter(self, "lengthscales", components, d, columns)
        # Raw values count in natural units, so that an optimiser's steps suit any scale of x.
        self.raw_frequencies = nn.Parameter(torch.zeros(components, d, columns))
        self.raw_delays = nn.Parameter(torch.zeros(components, d, columns))
        peaks = torch.arange(1.0, components + 1)[:, None, None].repeat(1, 1, columns)
        self.register_buffer("peaks", peaks)
        self.register_buffer("units", torch.ones(columns))
        self._cross_spectra: Tensor | None = None

    @property
    def frequencies(self) -> Tensor:
        """The centres in radians per unit of x, (Q, d, columns). It can be assigned."""
        return self.peaks + self.raw_frequencies / self.units

    @frequencies.setter
    def frequencies(self, value: Any) -> None:
        offsets = torch.as_tensor(value).to(self.peaks) - self.peaks
        self.raw_frequencies.data.copy_(offsets * self.units)

    @property
    def delays(self) -> Tensor:
        """The shifts in units of x, (Q, d, columns). It can be assigned."""
        return self.raw_delays * self.units / 10

    @delays.setter
    def delays(self, value: Any) -> None:
        self.raw_delays.data.copy_(10 * torch.as_tensor(value).to(self.units) / self.units)

    def scanned(self) -> list[Tensor]:
        return []

    def structure(self, x1: Tensor, x2: Tensor) -> Terms:
        self._check(x1, x2, copies=3 * len(self.couplings))
        s, t = _centred(x1, x2)
        lag = s[..., :, None, :] - t[..., None, :, :]
        powers = torch.cat([lag.square(), lag, torch.ones_like(lag[..., :1])], -1).mT
        shape = len(self.couplings), self.d, x1.shape[-1]
        values = self.lengthscales, self.frequencies, self.delays
        parts = zip(self.couplings, *(v.to(x1).expand(shape) for v in values), strict=True)
        blocks = total(self._component(s, t, powers, c(x1.dtype), *rest) for c, *rest in parts)
        return (DenseTerm(blocks.mT),)

    def _component(
        self,
        s: Tensor,
        t: Tensor,
        powers: Tensor,
        coupling: Tensor,
        widths: Tensor,
        centres: Tensor,
        delays: Tensor,
    ) -> Tensor:
        """(..., n, d, d, m). The exponent is a polynomial in the lag, and the wave a product."""
        rates, overlap = _gaussian_pair(widths)
        squares, shifts = widths.square(), delays[:, None] - delays
        means = rates / 2 * ((squares * centres)[:, None] + squares * centres)
        gaps = (centres[:, None] - centres).square()
        overlap = overlap - rates / 8 * squares[:, None] * squares * gaps
        weights = coupling * torch.complex(overlap.sum(-1), (means * shifts).sum(-1)).exp()
        constant = (rates * shifts.square()).sum(-1, keepdim=True) / 2
        polynomial = torch.cat([rates / 2, rates * shifts, constant], -1).flatten(0, 1)
        envelope = (-polynomial @ powers).clamp_min(-90).exp().unflatten(-2, (self.d, self.d))
        left = (weights * torch.exp(1j * torch.tensordot(s, means, ([-1], [-1]))))[..., None]
        right = torch.exp(-1j * torch.tensordot(t, means, ([-1], [-1])))
        right = right.movedim(-3, -1).unsqueeze(-4)
        if self.complex:
            return envelope * (left * right.contiguous())
        waves = left.real * right.real.contiguous()
        return envelope * waves.addcmul(left.imag, right.imag.contiguous(), value=-1)

    def inspect(self, x: Tensor, y: Tensor) -> None:
        fits = x.shape[1] == self.columns and y.shape[1] == self.d
        if fits and is_untouched(self.raw_frequencies):
            is_complex = self.complex or y.is_complex()
            peaks, amplitudes = mixture_peaks(x, y, len(self.couplings), complex=is_complex)
            self.peaks.copy_(peaks[:, None])
            self.units.copy_(spread(x))
            products = amplitudes[:, :, None] * amplitudes[:, None].conj()
            self._cross_spectra = products if self.complex else products / 2

    def start(self, x: Tensor, covariance: Tensor) -> OperatorKernel:
        share, found = covariance / len(self.couplings), self._cross_spectra
        for q, coupling in enumerate(self.couplings):
            coupling.start(share if found is None else 0.1 * share + found[q])
        self._cross_spectra = None
        return super().start(x, covariance)
