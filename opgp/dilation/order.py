"""Comparing two positive kernels: order, the Radon-Nikodym derivative, and T-equivalence."""

from dataclasses import dataclass, replace

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.arrays import ArrayLike
from ..kernels import OperatorKernel
from ..linalg.matrices import on_kronecker, sandwich
from ..linalg.spectrum import (
    NEGLIGIBLE,
    TOLERANCE,
    Spectrum,
    balanced,
    dense_matrix,
    kronecker_factors,
    outer_product,
    output_scales,
    require_hermitian,
    require_positive,
)
from ..linalg.terms import Terms, common_dtype, total
from ..operators import LinearMap
from .factor import Dilation, HypothesisError, dilate
from .realization import Realization, as_transform, common_gram, discrepancy, signed_parts
from .rkhs import frozen, sample_points


@dataclass(frozen=True, repr=False)
class RadonNikodym:
    """Φ = dK1/dK2 on H(K2), with K1(s, t) = V(s)* Φ V(t) and 0 ≤ Φ ≤ I, where V dilates K2.

    `radon_nikodym` makes it. Below, r is the rank of V.

    Attributes:
        dilation: V, in whose coordinates `operator` and `root` act.
        kernel: a snapshot of K1.
        rotation: the eigenvectors of Φ, as a lazy (r, r) matrix.
        values: the eigenvalues that go with them, (r,).

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel, x = kernels.Separable(RBFKernel(), torch.eye(2)), [0.0, 1.0, 2.0]
        >>> dilation.radon_nikodym(0.25 * kernel, kernel, x).root.to_dense().diagonal()[:2]
        tensor([0.5000, 0.5000], dtype=torch.float64)
    """

    kernel: OperatorKernel  # K1
    dilation: Dilation
    rotation: LinearMap  # Φ = rotation · diag(values) · rotation*
    values: Tensor

    def __repr__(self) -> str:
        return f"RadonNikodym(rank={len(self.values)})"

    @property
    def eigenvalues(self) -> Tensor:
        """The generalised eigenvalues of the two Gram matrices, (r,), ascending."""
        return self.values.sort().values

    def _power(self, power: float) -> LinearMap:
        return self.rotation @ LinearMap.diagonal_of(self.values**power) @ self.rotation.mH

    @property
    def operator(self) -> LinearMap:
        """Φ, as a lazy (r, r) matrix."""
        return self._power(1.0)

    @property
    def root(self) -> LinearMap:
        """Φ^½, as a lazy (r, r) matrix. Φ^½ V is a factor of K1."""
        return self._power(0.5)

    @torch.no_grad()
    def realize(self, T: ArrayLike = 1.0, L: Kernel | None = None) -> Realization:
        """The realization in which V_K1 is Φ^½ V_K2, so that T12(s) V_K2(s) = Φ^½ V_K2(s).

        Args:
            T: an (e, d) matrix, or a number for that multiple of the identity.
            L: witnesses L1 - L2. By default L1 = 0 and L2 = T⁺* (K2 - K1) T⁺, for which T12 is
                constant and equals Φ^½. Other witnesses give only the restricted identity.

        Returns:
            The realization of K1 - K2 on the sample.

        Raises:
            HypothesisError: if K1 - K2 ≠ T* L T, or L is not given and no witnesses exist.
            ValueError: if T is not finite or has the wrong shape.
        """
        k1, k2, x = self.kernel, self.dilation.kernel, self.dilation.x
        transform = as_transform(T, x, None, self.dilation.d)
        if L is None:
            witnesses = equivalence(k1, k2, transform, x)
            l1, l2 = witnesses[0] * 0, witnesses[1] - witnesses[0]
            gram = dense_matrix(k2.terms(x, x))
        else:
            l1, l2 = signed_parts(L, x, "L")
            gram = common_gram((k1, k2), (l1, l2), transform, x, 1e-9)
        own = dilate(k1, x)
        framed = replace(own, frame=self.root @ self.dilation.V @ own.pseudoinverse)
        v1, v2 = (dilate(part.to(x.device), x) for part in (l1, l2))
        return Realization.of(framed, self.dilation, v1, v2, transform, gram)


def _pair(k1: Kernel, k2: Kernel, x: ArrayLike) -> tuple[OperatorKernel, OperatorKernel, Tensor]:
    first, second = frozen(k1, x, "k1"), frozen(k2, x, "k2")
    points = sample_points(first, x, second)
    if (d := first.output_space(points).d) != (e := second.output_space(points).d):
        raise ValueError(f"k1 has {d} outputs, but k2 has {e}.")
    return first, second, points


def _factor_pairs(*terms: Terms) -> list[tuple[Tensor, Tensor]]:
    """Two Gram matrices, factor by factor if both are Kronecker products of the same sizes."""
    first, second = map(kronecker_factors, terms)
    if first is None or second is None or [len(f) for f in first] != [len(f) for f in second]:
        first, second = ([dense_matrix(part)] for part in terms)
    return list(zip(first, second, strict=True))


@torch.no_grad()
def radon_nikodym(k1: Kernel, k2: Kernel, x: ArrayLike) -> RadonNikodym:
    """The derivative of k1 with respect to k2 on the points x: Φ = (V⁺)* G_K1 V⁺.

    Two separable kernels cost O(n³ + d³), and others O((nd)³).

    Args:
        k1: a positive kernel with d outputs.
        k2: another, with as many outputs.
        x: the sample, (n,) or (n, p).

    Returns:
        Φ, with the dilation V of k2 in whose coordinates it acts.

    Raises:
        HypothesisError: if k1 is not below k2.
        ValueError: if x is empty, or the kernels differ in their number of outputs.
        NotPositiveDefinite: if either kernel is not positive on x.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel, x = kernels.Separable(RBFKernel(), torch.eye(2)), [0.0, 1.0, 2.0]
        >>> dilation.radon_nikodym(0.5 * kernel, kernel, x).eigenvalues[:2]
        tensor([0.5000, 0.5000], dtype=torch.float64)
    """
    first, second, points = _pair(k1, k2, x)
    factors, spectra, rotations, shares, ratio = [], [], [], [], 1.0
    terms = first.terms(points, points), second.terms(points, points)
    units = output_scales(sum(terms, ()), NEGLIGIBLE)
    for small, large in _factor_pairs(*(balanced(part, units) for part in terms)):
        require_hermitian(small)
        require_hermitian(large)
        values, vectors = torch.linalg.eigh(large)
        require_positive(values, values.abs().max(), "k2")
        rotated = sandwich(vectors.mH, small)
        # Against G2 + δI the order is tested on the null space too, and clear of rounding.
        padded = (values.clamp_min(0) + 1e-9 * values[-1].clamp_min(1e-150)).rsqrt()
        relative = torch.linalg.eigvalsh(padded[:, None] * rotated * padded)
        require_positive(relative, relative.abs().max().clamp_min(1e-3), "k1")
        ratio *= relative[-1].item()
        keep = values > TOLERANCE * values[-1]
        scale = values[keep].rsqrt()
        share, rotation = torch.linalg.eigh(scale[:, None] * rotated[keep][:, keep] * scale)
        factors.append(vectors[:, keep])
        spectra.append(values[keep])
        rotations.append(rotation)
        shares.append(share.clamp_min(0))
    if ratio > 1 + 1e-6:
        how = f"{ratio:.6g} times its variance" if ratio < 1e6 else "variance where it has none"
        raise HypothesisError(
            f"k1 is not below k2 on x: in some direction it has, against k2, {how}.", "order", ratio
        )
    values, index = outer_product(spectra).sort(descending=True, stable=True)
    place = index.argsort()
    rotation = LinearMap(
        points.new_empty(0, dtype=common_dtype(rotations)),
        size=(len(index), len(index)),
        action=lambda columns: on_kronecker(rotations, columns)[index],
        adjoint=lambda columns: on_kronecker([r.mH for r in rotations], columns[place]),
    )
    dilation = Dilation(second, points, Spectrum(factors, index, values).in_units(units))
    return RadonNikodym(first, dilation, rotation, outer_product(shares).clamp_max(1))


def is_below(k1: Kernel, k2: Kernel, x: ArrayLike) -> bool:
    """Whether k2 - k1 is positive semidefinite on x, so that H(K1) lies in H(K2).

    Args:
        k1: a positive kernel with d outputs.
        k2: another, with as many outputs.
        x: the sample, (n,) or (n, p).

    Returns:
        True if it is, to within rounding.

    Raises:
        ValueError: if x is empty, or the kernels differ in their number of outputs.
        NotPositiveDefinite: if either kernel is not positive on x.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel, x = kernels.Separable(RBFKernel(), torch.eye(2)), [0.0, 1.0, 2.0]
        >>> dilation.is_below(kernel, 2 * kernel, x), dilation.is_below(2 * kernel, kernel, x)
        (True, False)
    """
    try:
        radon_nikodym(k1, k2, x)
    except HypothesisError:
        return False
    return True


@torch.no_grad()
def intertwiner(k1: Kernel, k2: Kernel, x: ArrayLike) -> LinearMap:
    """The one map U with U V_K2 = V_K1 at all points, for the factors that `dilate` gives.

    Args:
        k1: a positive kernel with d outputs.
        k2: another, with as many outputs.
        x: the sample, (n,) or (n, p).

    Returns:
        U, as a lazy (r1, r2) matrix, for the ranks r1 of k1 and r2 of k2 on x.

    Raises:
        HypothesisError: if there is none, as G_K1 is not zero on the null space of G_K2.
        ValueError: if x is empty, or the kernels differ in their number of outputs.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel, x = kernels.Separable(RBFKernel(), torch.eye(2)), [0.0, 1.0, 2.0]
        >>> dilation.intertwiner(2 * kernel, kernel, x).shape
        torch.Size([6, 6])
    """
    first, second, points = _pair(k1, k2, x)
    v1, v2 = dilate(first, points), dilate(second, points)
    result = v1.V @ v2.pseudoinverse
    factor = v1.dense()
    lost = factor - (v2.V.mH @ (v2.pseudoinverse.mH @ factor.mH)).mH
    sizes = [part.reshape(-1, v1.d).norm(dim=0) for part in (lost, factor)]
    missed = (sizes[0] / sizes[1].clamp_min(1e-7 * sizes[1].max() + 1e-300)).max().item()
    if missed > 1e-5:
        raise HypothesisError(
            f"No single map takes V_K2 to V_K1: a fraction {missed:.3g} of V_K1 lies on the null "
            "space of the Gram matrix of k2.",
            "null space",
            missed,
        )
    return result


@torch.no_grad()
def equivalence(
    k1: Kernel, k2: Kernel, T: ArrayLike, x: ArrayLike
) -> tuple[OperatorKernel, OperatorKernel]:
    """Witnesses L_i = (T⁺)* K_i T⁺ that K1 - K2 = T* (L1 - L2) T on x.

    They exist exactly if K1 - K2 = Π (K1 - K2) Π, with Π = T⁺T: for invertible T, always.

    Args:
        k1: a positive kernel with d outputs.
        k2: another, with as many outputs.
        T: an (e, d) matrix, or a number for that multiple of the identity.
        x: the sample, (n,) or (n, p).

    Returns:
        The kernels L1 and L2, each with e outputs.

    Raises:
        HypothesisError: if they do not.
        ValueError: if x is empty, or the sizes of the kernels and T do not fit.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel, x = kernels.Separable(RBFKernel(), torch.eye(2)), [0.0, 1.0, 2.0]
        >>> l1, l2 = dilation.equivalence(8 * kernel, kernel, 2.0, x)
        >>> l1.blocks(x, x)[0, 0].diagonal().tolist()
        [2.0, 2.0]
    """
    first, second, points = _pair(k1, k2, x)
    transform = as_transform(T, points, None, first.output_space(points).d)
    columns = transform.norm(dim=0).clamp_min(1e-300)
    if torch.linalg.matrix_rank(transform / columns) == len(columns):
        inverse = torch.linalg.pinv(transform / columns) / columns[:, None]
        return first.congruence(inverse), second.congruence(inverse)
    inverse = torch.linalg.pinv(transform)
    terms = (first - second).terms(points, points)
    kept = torch.linalg.svd(transform).Vh[: torch.linalg.matrix_rank(transform)]
    projected = tuple(term.congruence(*2 * [kept.mH @ kept]) for term in terms)
    sizes = total(term.diagonal().abs() for term in terms)
    if (gap := discrepancy(dense_matrix(terms), dense_matrix(projected), sizes)) > 1e-9:
        raise HypothesisError(
            f"k1 and k2 are not T-equivalent on x: on the null space of T they differ by {gap:.3g} "
            "of their variance.",
            "equivalence",
            gap,
        )
    return first.congruence(inverse), second.congruence(inverse)


def is_equivalent(k1: Kernel, k2: Kernel, T: ArrayLike, x: ArrayLike) -> bool:
    """Whether `equivalence` finds witnesses on x.

    Args:
        k1: a positive kernel with d outputs.
        k2: another, with as many outputs.
        T: an (e, d) matrix, or a number for that multiple of the identity.
        x: the sample, (n,) or (n, p).

    Returns:
        True if there are positive kernels with K1 - K2 = T* (L1 - L2) T on x.

    Raises:
        ValueError: if x is empty, or the sizes of the kernels and T do not fit.

    Examples:
        >>> import torch
        >>> from gpytorch.kernels import RBFKernel
        >>> from opgp import dilation, kernels
        >>> kernel, x = kernels.Separable(RBFKernel(), torch.eye(2)), [0.0, 1.0, 2.0]
        >>> dilation.is_equivalent(2 * kernel, kernel, [[1.0, 0.0]], x)
        False
    """
    try:
        equivalence(k1, k2, T, x)
    except HypothesisError:
        return False
    return True
