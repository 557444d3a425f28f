"""The solving half of the `LinearOperator` contract, done exactly.

`LinearOperator` switches to conjugate gradients and Lanczos above a size set in global settings,
and never conjugates. Every public method that would do either is replaced here.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import wraps
from itertools import product
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import RootLinearOperator, TriangularLinearOperator
from torch import Tensor

from .._utils.guards import guarded
from ..linalg.inverse import Inverse, Report
from ..linalg.matrices import half_solve, identity, mm, semidefinite_root
from ..linalg.system import System


def real_only(method: Callable) -> Callable:
    """For methods whose code or result comes from linear_operator, which never conjugates."""

    @wraps(method)
    def guarded(self: LinearOperator, *args: Any, **kwargs: Any) -> Any:
        if self.dtype.is_complex:
            raise NotImplementedError(
                f"{method.__name__.strip('_')} is not available for a complex operator; "
                "call it on operator.to_dense() or operator.real_form()."
            )
        return method(self, *args, **kwargs)

    return guarded


@guarded
class ExactOperator(LinearOperator):
    """An operator that hands its structure to opgp's solvers."""

    @abstractmethod
    def system(self, *batch_index: int) -> System:
        """One batch element, as the solvers see it."""

    def factored(self, *batch_index: int) -> Inverse:
        """The factorization of one batch element. It is made again only if values changed."""
        if not self.is_square:
            raise RuntimeError(f"Only a square operator can be inverted, not {tuple(self.shape)}.")
        system, cache = self.system(*batch_index), self.__dict__.setdefault("_factored", {})
        versions = [tensor._version for tensor in system.tensors if not tensor.is_inference()]
        if batch_index not in cache or cache[batch_index][0] != versions:
            cache[batch_index] = versions, Inverse.of(system)
        return cache[batch_index][1].attach(system)

    @property
    def report(self) -> Report:
        """Which solver serves this operator, and why."""
        return self.factored(*(0 for _ in self.batch_shape)).report

    def _each(
        self, function: Callable[[Inverse, Tensor], tuple[Tensor, ...]], rhs: Tensor
    ) -> list[Tensor]:
        """`function` on every batch element, with rhs (..., N, k) as vectors (n, q, k)."""
        if rhs.shape[-2] != self.shape[-1]:
            raise RuntimeError(f"Cannot solve {tuple(self.shape)} against {tuple(rhs.shape)}.")
        batch = torch.broadcast_shapes(self.batch_shape, rhs.shape[:-2])
        rhs, results = rhs.expand(*batch, -1, -1), []
        for index in product(*map(range, batch)):
            own = zip(index[len(batch) - self.batch_dim :], self.batch_shape, strict=True)
            inverse = self.factored(*(i % size for i, size in own))
            results.append(function(inverse, rhs[index].unflatten(0, inverse.system.shape)))
        stacks = [torch.stack(parts) for parts in zip(*results, strict=True)]
        return [stack.reshape((*batch, *stack.shape[1:])) for stack in stacks]

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        """Solves exactly with this Hermitian positive matrix A, (..., N, N).

        Args:
            right_tensor: the right-hand sides R, (N,) or (..., N, k).
            left_tensor: None, or a matrix L, (..., j, N).

        Returns:
            A⁻¹ R, in the shape of R; or L A⁻¹ R.

        Raises:
            RuntimeError: if A is not square, or R does not fit it.
            NotPositiveDefinite: if A is not positive semidefinite.
        """
        is_vector = right_tensor.ndim == 1
        rhs = right_tensor[:, None] if is_vector else right_tensor
        (result,) = self._each(lambda inverse, y: (inverse.solve(y).flatten(0, 1),), rhs)
        result = result if left_tensor is None else mm(left_tensor, result)
        return result[..., 0] if is_vector else result

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        """The two terms of a Gaussian log density, exactly, for this matrix A.

        Args:
            inv_quad_rhs: None, or columns R, (N,) or (..., N, k).
            logdet: whether to return log det A.
            reduce_inv_quad: whether to sum over the columns.

        Returns:
            A pair. The first is r* A⁻¹ r for the columns r, (...,) if summed and else (..., k). The
            second is log det A, (...,). Each is None if it was not asked for.

        Raises:
            RuntimeError: if A is not square, or R does not fit it.
            ValueError: if R holds NaN.
        """
        rhs = inv_quad_rhs
        if rhs is None:
            rhs = torch.zeros(self.shape[-1], dtype=self.dtype, device=self.device)
        if rhs.isnan().any():
            raise ValueError("The targets hold NaN. To train with gaps, use opgp.ExactModel.")
        quadratic, determinant = self._each(
            Inverse.quadratic_logdet, rhs[:, None] if rhs.ndim == 1 else rhs
        )
        quadratic = quadratic.sum(-1) if reduce_inv_quad else quadratic
        return None if inv_quad_rhs is None else quadratic, determinant if logdet else None

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor | None:
        return self.inv_quad_logdet(inv_quad_rhs, reduce_inv_quad=reduce_inv_quad)[0]

    @real_only
    def _cholesky(self, upper: bool = False) -> LinearOperator:
        factor = semidefinite_root(self.to_dense())
        return TriangularLinearOperator(factor.mT if upper else factor, upper=upper)

    @real_only
    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return RootLinearOperator(self.cholesky())

    @real_only
    def root_inv_decomposition(self, *args: Any, **kwargs: Any) -> LinearOperator:
        factor = self.cholesky().to_dense()
        return RootLinearOperator(half_solve(factor, identity(self.shape[-1], factor)).mT)

    def eigvalsh(self) -> Tensor:
        """The eigenvalues of this Hermitian matrix, from its dense form.

        Returns:
            A tensor (..., N), ascending and not clamped at zero.
        """
        return torch.linalg.eigvalsh(self.to_dense())

    @real_only
    def diagonalization(self, method: str | None = None) -> tuple[Tensor, LinearOperator]:
        return self._symeig(eigenvectors=True)

    _symeig = real_only(LinearOperator._symeig)
    _prod_batch = real_only(LinearOperator._prod_batch)
    cat_rows = real_only(LinearOperator.cat_rows)
    add_low_rank = real_only(LinearOperator.add_low_rank)
    pivoted_cholesky = real_only(LinearOperator.pivoted_cholesky)
    sqrt_inv_matmul = real_only(LinearOperator.sqrt_inv_matmul)
    _bilinear_derivative = real_only(LinearOperator._bilinear_derivative)
