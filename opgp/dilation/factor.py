"""The minimal factor of a kernel on a sample."""

from dataclasses import dataclass
from functools import cached_property

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.arrays import ArrayLike, as_tensor, with_precision
from ..kernels import OperatorKernel
from ..linalg.matrices import diagonal, squared_modulus, white_noise
from ..linalg.spectrum import Spectrum
from ..linalg.terms import flatten, total
from ..operators import LinearMap
from ..process.latent import matching_points
from .rkhs import Element, InducedKernel, frozen, point_blocks, sample_points


class HypothesisError(ValueError):
    """A hypothesis of the theory fails on the sample.

    Attributes:
        hypothesis: which one.
        amount: by how much, as the message explains.
    """

    def __init__(self, message: str, hypothesis: str = "", amount: float = 0.0) -> None:
        super().__init__(message)
        self.hypothesis, self.amount = hypothesis, amount


@dataclass(frozen=True, repr=False)
class Dilation:
    """V with V(s)* V(t) = K(s, t) on the sample x, from G = U Λ U* as V = Λ^½ U*.

    V is unique only up to a unitary on the left. Its r rows are coordinates in an orthonormal basis
    φ_i(s) = V(s)* e_i of the RKHS, as far as the sample spans it.
    """

    kernel: OperatorKernel
    x: Tensor
    spectrum: Spectrum
    complex: bool = False
    frame: LinearMap | None = None  # an isometry into other coordinates

    def __repr__(self) -> str:
        return f"Dilation(rank={self.rank}, points={len(self.x)}, outputs={self.d})"

    @cached_property
    def d(self) -> int:
        return self.kernel.output_space(self.x).d

    @property
    def rank(self) -> int:
        return len(self.spectrum.values)

    @property
    def eigenvalues(self) -> Tensor:
        """Those of G that were kept, descending. If no truncation was asked for and the outputs'
        variances differ by over 1e4, those of G scaled to unit variances."""
        return self.spectrum.values

    @property
    def dtype(self) -> torch.dtype:
        return torch.complex128 if self.complex else self.spectrum.dtype

    def _framed(self, operator: LinearMap) -> LinearMap:
        return operator if self.frame is None else self.frame @ operator

    def _scaled(self, power: float) -> LinearMap:
        """Λ^power U*."""
        spectrum = self.spectrum if power > 0 else self.spectrum.dual
        like, size = self.x.new_empty(0, dtype=spectrum.dtype), (self.rank, len(self.x) * self.d)
        analysis = LinearMap(like, size=size, action=spectrum.analyse, adjoint=spectrum.synthesise)
        return self._framed(LinearMap.diagonal_of(self.eigenvalues**power) @ analysis)

    @property
    def V(self) -> LinearMap:
        """(r, nd), lazy."""
        return self._scaled(0.5)

    @property
    def pseudoinverse(self) -> LinearMap:
        """V⁺, (nd, r), lazy."""
        return self._scaled(-0.5).mH

    def _columns(self, rows: slice) -> Tensor:
        columns = self.eigenvalues.sqrt()[:, None] * self.spectrum.rows(rows).mH
        return columns if self.frame is None else self.frame @ columns

    def at(self, i: int) -> Tensor:
        """V(x[i]), (r, d)."""
        start = range(len(self.x))[i] * self.d
        return self._columns(slice(start, start + self.d))

    def dense(self) -> Tensor:
        """V as a tensor, (r, nd)."""
        return self._columns(slice(0, len(self.x) * self.d))

    def _project(self, s: ArrayLike) -> tuple[Tensor, Tensor, Tensor]:
        """At each new point: the projection of V(s), what its Gram lacks, and K(s, s)."""
        points = matching_points(self.kernel.encode(s, "s"), self.x, self.kernel, "s")
        cross = flatten(total(term.dense() for term in self.kernel.terms(self.x, points)))
        values = (self.pseudoinverse.mH @ cross).unflatten(1, (len(points), self.d)).transpose(0, 1)
        prior = point_blocks(self.kernel, points)
        return values, prior - values.mH @ values, prior

    def shortfall(self, s: ArrayLike) -> Tensor:
        """K(s, s) less what the sample spans of it, (m, d, d): the posterior covariance at s."""
        return self._project(s)[1]

    def extend(self, s: ArrayLike, *, project: bool = False) -> Tensor:
        """V(s) at new points, (m, r, d). Its conjugate transposes are the values of the basis.

        Outside the sample's span only a projection of V(s) has coordinates. That is an error
        unless `project` is set.
        """
        values, lacking, prior = self._project(s)
        if not project and len(values):
            variances = diagonal(prior).real
            floor = (1e-6 * variances.amax(1, keepdim=True)).clamp_min(1e-300)
            floor = floor if self.spectrum.scales is None else 1e-6 * self.spectrum.scales.square()
            shares = (diagonal(lacking).real / variances.maximum(floor)).amax(1)
            if shares.max() > 1e-8:
                raise HypothesisError(
                    f"s[{shares.argmax()}] lies outside the span of the sample: a fraction "
                    f"{shares.max():.3g} of K(s, s) is missed. Add it to x.",
                    "span",
                    shares.max().item(),
                )
        return values

    def projection(self, i: int) -> LinearMap:
        """P = V(s) K(s, s)⁺ V(s)* at s = x[i], the projection onto the range of V(s), (r, r)."""
        block = self.at(i)
        block = block if self.spectrum.scales is None else block / self.spectrum.scales
        return LinearMap.of(block) @ LinearMap.of(torch.linalg.pinv(block, rtol=3e-7))

    @property
    def scalar_kernel(self) -> InducedKernel:
        return InducedKernel(self.kernel, self.d, complex=self.dtype.is_complex)

    def element(self, coordinates: ArrayLike) -> Element:
        """The function V(·)* h, whose norm is that of h, (r,)."""
        vector = with_precision(as_tensor(coordinates, "coordinates"), self.x.dtype).to(
            self.x.device
        )
        return Element(self.kernel, self.x, (self.pseudoinverse @ vector).view(len(self.x), self.d))

    def basis(self, i: int) -> Element:
        """φ_i. The basis is orthonormal, and ordered by the variance it carries on the sample."""
        unit = self.x.new_zeros(self.V.shape[0])
        unit[i] = 1
        return self.element(unit)

    def coordinates(self, function: Element) -> Tensor:
        """<φ_i, F> for each i, (r,)."""
        return self.pseudoinverse.mH @ function(self.x).flatten()

    def expand(self, z: Tensor) -> Tensor:
        """Σ_i φ_i(x) z_i, for z of shape (count, r), as (count, n, d)."""
        return (self.V.mH @ z.T).T.reshape(len(z), len(self.x), self.d)

    def sample(self, count: int = 1, *, generator: torch.Generator | None = None) -> Tensor:
        """(count, n, d) draws of W = Σ_i φ_i Z_i. For a complex process Z is circular."""
        like = self.x.new_empty(0, dtype=self.dtype)
        return self.expand(white_noise(count, self.V.shape[0], like=like, generator=generator))

    @cached_property
    def _variances(self) -> Tensor:
        return total(t.diagonal()[:, 0].real for t in self.kernel.terms(*2 * [self.x[:, None]]))

    @property
    def omitted_variance(self) -> Tensor:
        """(n, d): the variance that truncation leaves out of each value."""
        weights = Spectrum(
            [squared_modulus(f) for f in self.spectrum.factors],
            self.spectrum.index,
            self.eigenvalues,
        )
        kept = weights.synthesise(self.eigenvalues[:, None]).view(len(self.x), self.d)
        return (self._variances - kept).clamp_min(0)

    @property
    def omitted_fraction(self) -> float:
        """The share of the total variance on the sample that is left out."""
        return (self.omitted_variance.sum() / self._variances.sum().clamp_min(1e-300)).item()


@torch.no_grad()
def dilate(
    kernel: Kernel,
    x: ArrayLike,
    *,
    rank: int | None = None,
    tolerance: float | None = None,
    complex: bool = False,
) -> Dilation:
    """The minimal dilation of `kernel` on the points x.

    It costs O(n³ + d³) for a separable kernel, O(n d r²) for a factored one, and else O((nd)³).

    Args:
        rank: keeps at most this many eigenvalues of the Gram matrix.
        tolerance: keeps those above this fraction of the largest; 1e-13 by default.
        complex: makes the draws circular complex even though the kernel is real.
    """
    if (rank is not None and rank < 0) or not (tolerance is None or 0 <= tolerance < 1):
        raise ValueError(f"rank must be ≥ 0 and tolerance in [0, 1), not {rank} and {tolerance}.")
    kernel = frozen(kernel, x)
    points = sample_points(kernel, x)
    spectrum = Spectrum.of(kernel.terms(points, points), tolerance=tolerance, rank=rank)
    return Dilation(kernel, points, spectrum, complex)
