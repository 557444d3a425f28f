"""Couplings with more structure than a free matrix."""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.arrays import (
    ArrayLike,
    as_covariance,
    as_indices,
    correlation,
    pack,
    unpack,
    with_precision,
)
from ..linalg.matrices import sandwich, sum_rows
from ..linalg.terms import TensorTerm, Term
from .covariance import Coupling
from .parameters import Constrained, add_parameter
from .start import assign, is_untouched


class Fixed(Coupling):
    """A given Hermitian positive semidefinite matrix.

    Args:
        matrix: (d, d), real or complex.

    Raises:
        ValueError: if it is not square, finite, Hermitian and positive semidefinite.
    """

    def __init__(self, matrix: ArrayLike) -> None:
        matrix = as_covariance(matrix, "coupling")
        super().__init__(len(matrix))
        if matrix.real.dtype == torch.float32 and not matrix.requires_grad:
            matrix = _without_negative_rounding(matrix)
        self.register_buffer("raw_matrix", pack(matrix))

    def forward(self, dtype: torch.dtype | None = None) -> Tensor:
        return with_precision(unpack(self.raw_matrix), dtype or self.raw_matrix.dtype)


def _without_negative_rounding(matrix: Tensor) -> Tensor:
    """A singular matrix rounded to single precision is indefinite in double, by about 1e-8."""
    precise = with_precision(matrix, torch.float64)
    values, vectors = torch.linalg.eigh(correlation(precise + precise.mH))
    if values[0] >= 0 and torch.equal(precise, precise.mH):
        return matrix
    root = vectors * values.clamp_min(0).sqrt() * precise.diagonal().real.abs().sqrt()[:, None]
    return root @ root.mH


def as_coupling(coupling: Coupling | ArrayLike) -> Coupling:
    return coupling if isinstance(coupling, Coupling) else Fixed(coupling)


class Isotropic(Coupling):
    """A learned multiple of the identity.

    Args:
        d: the number of outputs.
        start: `fit` starts the variance at this multiple of its usual guess.

    Examples:
        >>> from opgp import kernels
        >>> kernels.Isotropic(3).matrix.shape
        torch.Size([3, 3])
    """

    def __init__(self, d: int, *, start: float = 1.0) -> None:
        super().__init__(d)
        if d < 1:
            raise ValueError(f"d must be at least 1, not {d}.")
        self.share = start
        add_parameter(self, "variance")

    @property
    def variance(self) -> Tensor:
        """The variance that all outputs share, a scalar."""
        return self.raw_variance_constraint.transform(self.raw_variance)

    def forward(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.diag(self.variance.to(dtype).expand(self.d))

    def start(self, covariance: Tensor) -> None:
        if is_untouched(self.raw_variance):
            assign(self, "raw_variance", self.share * covariance.diagonal().real.mean())


class Grouped(Coupling):
    """Uncorrelated outputs, with one learned variance for each group of them.

    Args:
        groups: (d,), for each output the number of its group: 0, 1, 2, ...
        variances: where they start, one for each group. By default `fit` takes them from the data.

    Attributes:
        variances: one for each group, which can be assigned.

    Raises:
        ValueError: if `groups` is not a vector of one or more whole numbers ≥ 0, or a variance is
            not positive.

    Examples:
        >>> from opgp import kernels
        >>> kernels.Grouped([0, 0, 1], [1.0, 4.0]).matrix.diagonal().round().tolist()
        [1.0, 1.0, 4.0]
    """

    variances = Constrained()

    def __init__(self, groups: ArrayLike, variances: ArrayLike | None = None) -> None:
        numbers = as_indices(groups, "groups")
        if numbers.ndim != 1 or not len(numbers):
            raise ValueError(f"groups must have shape (d,), not {tuple(numbers.shape)}.")
        super().__init__(len(numbers))
        self.register_buffer("groups", numbers)
        add_parameter(self, "variances", int(numbers.max()) + 1, value=variances)

    def forward(self, dtype: torch.dtype | None = None) -> Tensor:
        return torch.diag(self.variances.to(dtype)[self.groups])

    def start(self, covariance: Tensor) -> None:
        if is_untouched(self.raw_variances):
            sums = sum_rows(covariance.diagonal().real, self.groups, len(self.raw_variances))
            assign(self, "raw_variances", sums / self.groups.bincount())

    def noise(self) -> Coupling:
        return Grouped(self.groups)


class TensorProduct(Coupling):
    """B1 ⊗ B2 ⊗ ..., for outputs of shape (d1, d2, ...).

    With complete data and one noise variance for all values, inference works on the factors, in
    O(n³ + d1³ + d2³ + n d (n + d1 + d2)). More than two factors are multiplied out into two.

    Args:
        *factors: couplings, or fixed matrices (d1, d1), (d2, d2), ...

    Raises:
        ValueError: if there are fewer than two, or a matrix is not Hermitian positive semidefinite.

    Examples:
        >>> from opgp import kernels
        >>> coupling = kernels.TensorProduct(kernels.Covariance(3), [[1.0, 0.5], [0.5, 1.0]])
        >>> coupling.output_shape, coupling.matrix.shape
        ((3, 2), torch.Size([6, 6]))
    """

    def __init__(self, *factors: Coupling | ArrayLike) -> None:
        if len(factors) < 2:
            raise ValueError("TensorProduct needs at least two factors.")
        couplings = [as_coupling(factor) for factor in factors]
        super().__init__(*(coupling.d for coupling in couplings))
        self.factors: Any = nn.ModuleList(couplings)

    def _product(self, factors: slice, dtype: torch.dtype | None) -> Tensor:
        return reduce(torch.kron, (f(dtype).contiguous() for f in list(self.factors)[factors]))

    def forward(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._product(slice(None), dtype)

    def term(self, kernel: Tensor) -> Term:
        shape = self.output_shape
        cut = min(range(1, len(shape)), key=lambda i: math.prod(shape[:i]) + math.prod(shape[i:]))
        halves = (self._product(half, kernel.dtype) for half in (slice(cut), slice(cut, None)))
        return TensorTerm(kernel, *(half.to(kernel.device) for half in halves))

    def start(self, covariance: Tensor) -> None:
        """Starts each factor from the partial trace over the others.

        Args:
            covariance: (d, d), which the product should come near.
        """
        size, before = covariance.diagonal().real.mean(), 1
        for factor in self.factors:
            blocks = covariance.view(2 * (before, factor.d, self.d // (before * factor.d)))
            partial = torch.einsum("iajibj->ab", blocks) * (factor.d / self.d) / size
            factor.start(partial * size ** (1 / len(self.factors)))
            before *= factor.d

    def noise(self) -> Coupling:
        return Isotropic(self.d)


class Lifted(Coupling):
    """T B T* + diag(rest): the coupling B of a few outputs, for all that follow from them."""

    raw_transform: Tensor
    rest: Tensor

    def __init__(self, coupling: Coupling, transform: Tensor, rest: Tensor) -> None:
        super().__init__(len(transform))
        if transform.shape != (len(rest), coupling.d) or not (rest >= 0).all():
            raise ValueError("The transform must be (d, e) for e outputs, with d variances ≥ 0.")
        self.coupling = coupling
        self.register_buffer("raw_transform", pack(transform))
        self.register_buffer("rest", rest)

    def _lifted(self, matrices: Tensor) -> Tensor:
        transform = with_precision(unpack(self.raw_transform), matrices.dtype)
        return sandwich(transform, matrices) + with_precision(self.rest, matrices.dtype).diag()

    def forward(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._lifted(self.coupling(dtype))

    def at(self, x: Tensor) -> Tensor:
        return self._lifted(self.coupling.at(x))
