"""The minimal factor of a kernel on a sample."""

from dataclasses import dataclass
from functools import cached_property

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.arrays import ArrayLike
from ..kernels import OperatorKernel
from ..linalg.matrices import diagonal, squared_modulus, white_noise
from ..linalg.spectrum import Spectrum
from ..linalg.terms import flatten, total
from ..operators import LinearMap
from ..process.latent import matching_points
from .rkhs import Element, InducedKernel, as_values, frozen, point_blocks, sample_points


class HypothesisError(ValueError):
    """A hypothesis of the theory fails on the sample.

    Args:
        message: what failed, and by how much.
        hypothesis: its name, such as "order" or "span".
        amount: the size of the failure.

    Attributes:
        hypothesis: which one.
        amount: by how much, as the message explains.

    Examples:
        >>> from opgp import dilation
        >>> error = dilation.HypothesisError("k1 is not below k2.", "order", 2.0)
        >>> error.hypothesis, isinstance(error, ValueError)
        ('order', True)
    """

    def __init__(self, message: str, hypothesis: str = "", amount: float = 0.0) -> None:
        super().__init__(message)
        self.hypothesis, self.amount = hypothesis, amount


@dataclass(frozen=True, repr=False)
class Dilation:
    """V with V(s)* V(t) = K(s, t) on the sample x, from G = U Λ U* as V = Λ^½ U*.

    V is unique only up to a unitary on the left. Its r rows are coordinates in an orthonormal basis
    φ_i(s) = V(s)* e_i of the RKHS, as far as the sample spans it.

    `dilate` makes it. The sample has n points, the kernel has d outputs, and G is their (nd, nd)
    Gram matrix, ordered by point and then by output.

    Attributes:
        kernel: a snapshot of K.
        x: the sample, (n, p).
        spectrum: the eigenvalues and eigenvectors of G that were kept.
        complex: whether draws are complex even though K is real.
        frame: None, or an isometry that carries V into other coordinates.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel, x = kernels.Separable(RBFKernel(), torch.eye(2)), [0.0, 1.0, 2.0]
        >>> factor = dilation.dilate(kernel, x)
        >>> torch.allclose(factor.at(0).mH @ factor.at(1), kernel.blocks(x, x)[0, 1])
        True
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
        """The number of outputs."""
        return self.kernel.output_space(self.x).d

    @property
    def rank(self) -> int:
        """The number r of eigenvalues that were kept."""
        return len(self.spectrum.values)

    @property
    def eigenvalues(self) -> Tensor:
        """The eigenvalues of G that were kept, (r,), in descending order.

        If no truncation was asked for and the outputs' variances differ by over 1e4, they are those
        of G scaled to unit variances.
        """
        return self.spectrum.values

    @property
    def dtype(self) -> torch.dtype:
        """The type of the draws: `torch.float64` or `torch.complex128`."""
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
        """The factor, with V* V = G, as a lazy (r, nd) matrix."""
        return self._scaled(0.5)

    @property
    def pseudoinverse(self) -> LinearMap:
        """V⁺, as a lazy (nd, r) matrix."""
        return self._scaled(-0.5).mH

    def _columns(self, rows: slice) -> Tensor:
        columns = self.eigenvalues.sqrt()[:, None] * self.spectrum.rows(rows).mH
        return columns if self.frame is None else self.frame @ columns

    def at(self, i: int) -> Tensor:
        """The factor at one point of the sample.

        Args:
            i: the position of a point in the sample x.

        Returns:
            V(x[i]), (r, d).

        Raises:
            IndexError: if there is no such point.
        """
        start = range(len(self.x))[i] * self.d
        return self._columns(slice(start, start + self.d))

    def dense(self) -> Tensor:
        """Forms the factor.

        Returns:
            V as a tensor, (r, nd).
        """
        return self._columns(slice(0, len(self.x) * self.d))

    def _project(self, s: ArrayLike) -> tuple[Tensor, Tensor, Tensor]:
        """At each new point: the projection of V(s), what its Gram lacks, and K(s, s)."""
        points = matching_points(self.kernel.encode(s, "s"), self.x, self.kernel, "s")
        cross = flatten(total(term.dense() for term in self.kernel.terms(self.x, points)))
        values = (self.pseudoinverse.mH @ cross).unflatten(1, (len(points), self.d)).transpose(0, 1)
        prior = point_blocks(self.kernel, points)
        return values, prior - values.mH @ values, prior

    def shortfall(self, s: ArrayLike) -> Tensor:
        """K(s, s) less what the sample spans of it.

        Args:
            s: m new points, (m,) or (m, p).

        Returns:
            The posterior covariance at each point, given exact values on the sample, (m, d, d).
        """
        return self._project(s)[1]

    def extend(self, s: ArrayLike, *, project: bool = False) -> Tensor:
        """The factor at new points. Its conjugate transposes are the values of the basis.

        Args:
            s: m new points, (m,) or (m, p).
            project: whether to accept points outside the span of the sample, where only a
                projection of V(s) has coordinates.

        Returns:
            V(s), (m, r, d).

        Raises:
            HypothesisError: if a point lies outside that span and `project` is not set.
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
        """The projection onto the range of V(s), at s = x[i].

        Args:
            i: the position of a point in the sample x.

        Returns:
            P = V(s) K(s, s)⁺ V(s)*, as a lazy (r, r) matrix.
        """
        block = self.at(i)
        block = block if self.spectrum.scales is None else block / self.spectrum.scales
        return LinearMap.of(block) @ LinearMap.of(torch.linalg.pinv(block, rtol=3e-7))

    @property
    def scalar_kernel(self) -> InducedKernel:
        """The scalar kernel ⟨a, K(s, t) b⟩ on pairs of a point and a vector."""
        return InducedKernel(self.kernel, self.d, complex=self.dtype.is_complex)

    def element(self, coordinates: ArrayLike) -> Element:
        """The function with given coordinates in the basis.

        Args:
            coordinates: h, (r,).

        Returns:
            V(·)* h, whose norm is that of h.
        """
        vector = as_values(coordinates, "coordinates", self.x)
        return Element(self.kernel, self.x, (self.pseudoinverse @ vector).view(len(self.x), self.d))

    def basis(self, i: int) -> Element:
        """A function of the orthonormal basis, which is ordered as `eigenvalues` is.

        Args:
            i: its position, from 0 to r - 1.

        Returns:
            φ_i.
        """
        unit = self.x.new_zeros(self.V.shape[0])
        unit[i] = 1
        return self.element(unit)

    def coordinates(self, function: Element) -> Tensor:
        """The coordinates of a function in the basis.

        Args:
            function: F, an element of the RKHS of this kernel.

        Returns:
            ⟨φ_i, F⟩ for each i, (r,).
        """
        return self.pseudoinverse.mH @ function(self.x).flatten()

    def expand(self, z: Tensor) -> Tensor:
        """Combines the basis functions on the sample.

        Args:
            z: coordinates, (count, r).

        Returns:
            Σ_i φ_i(x) z_i, (count, n, d).
        """
        return (self.V.mH @ z.T).T.reshape(len(z), len(self.x), self.d)

    def sample(self, count: int = 1, *, generator: torch.Generator | None = None) -> Tensor:
        """Draws W = Σ_i φ_i Z_i on the sample. For a complex process Z is circular.

        Args:
            count: the number of draws.
            generator: the source of random numbers; by default torch's global one.

        Returns:
            The draws, (count, n, d).
        """
        like = self.x.new_empty(0, dtype=self.dtype)
        return self.expand(white_noise(count, self.V.shape[0], like=like, generator=generator))

    @cached_property
    def _variances(self) -> Tensor:
        return total(t.diagonal()[:, 0].real for t in self.kernel.terms(*2 * [self.x[:, None]]))

    @property
    def omitted_variance(self) -> Tensor:
        """The variance that truncation leaves out of each value, (n, d)."""
        squares = [squared_modulus(factor) for factor in self.spectrum.factors]
        weights = Spectrum(squares, self.spectrum.index, self.eigenvalues)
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
        kernel: a positive kernel with d outputs.
        x: the sample, (n,) or (n, p).
        rank: keeps at most this many eigenvalues of the Gram matrix.
        tolerance: keeps those above this fraction of the largest; 1e-13 by default.
        complex: makes the draws circular complex even though the kernel is real.

    Returns:
        The factor V, of shape (r, nd) for the rank r.

    Raises:
        TypeError: if `kernel` is not a kernel.
        ValueError: if x is empty or not finite, `rank` is negative, or `tolerance` is outside [0,
            1).
        NotPositiveDefinite: if the Gram matrix is not positive semidefinite.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel, x = kernels.Separable(RBFKernel(), torch.eye(2)), [0.0, 1.0, 2.0]
        >>> dilation.dilate(kernel, x, rank=4).V.shape
        torch.Size([4, 6])
    """
    if (rank is not None and rank < 0) or not (tolerance is None or 0 <= tolerance < 1):
        raise ValueError(f"rank must be ≥ 0 and tolerance in [0, 1), not {rank} and {tolerance}.")
    kernel = frozen(kernel, x)
    points = sample_points(kernel, x)
    spectrum = Spectrum.of(kernel.terms(points, points), tolerance=tolerance, rank=rank)
    return Dilation(kernel, points, spectrum, complex)
